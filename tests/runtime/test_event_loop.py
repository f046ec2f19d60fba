"""The background event loop, and calls of the user's functions with a time-out."""

import asyncio
import os
import sys
import threading

import pytest

from treadle.runtime import event_loop, timed_calls


def call(function, timeout=10, **options):
    return event_loop.submit(timed_calls.call(function, {}, timeout, **options))


async def running_loop():
    return asyncio.get_running_loop()


def test_treadles_coroutines_share_one_loop_and_the_users_share_another():
    ours = {event_loop.submit(running_loop()).result() for _ in range(2)}
    theirs = {call(running_loop).result() for _ in range(2)}
    assert len(ours) == len(theirs) == 1
    assert ours != theirs


def test_it_can_be_used_where_a_loop_is_already_running_as_in_a_notebook():
    async def cell():
        return event_loop.submit(asyncio.sleep(0, "done")).result()

    assert asyncio.run(cell()) == "done"


def test_a_forked_process_gets_a_loop_of_its_own():
    event_loop.submit(running_loop()).result()
    if not (pid := os.fork()):
        try:
            os._exit(event_loop.submit(asyncio.sleep(0, 7)).result(10))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


def test_an_async_function_that_blocks_times_out_and_stalls_nothing_else():
    blocking = threading.Event()
    released = threading.Event()

    async def blocks():
        blocking.set()
        released.wait(60)

    try:
        blocked = call(blocks, 0.3)
        blocking.wait()
        queued = call(running_loop, 1)
        assert event_loop.submit(asyncio.sleep(0, "alive")).result(10) == "alive"
        with pytest.raises(TimeoutError, match=r"no result after 0\.3 seconds"):
            blocked.result()
        assert queued.result() is not None
        assert call(running_loop).result() is not None
    finally:
        released.set()


def interrupts():
    raise KeyboardInterrupt


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("function", "message"), [(lambda: sys.exit(3), r"sys\.exit\(3\)"), (interrupts, "raised KeyboardInterrupt")]
)
def test_a_function_that_tries_to_end_the_program_fails_only_its_call(function, message, is_async):
    async def wrapped():
        function()

    with pytest.raises(RuntimeError, match=message):
        call(wrapped if is_async else function).result()
    assert call(lambda: 1).result() == 1
