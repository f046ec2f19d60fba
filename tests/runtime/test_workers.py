"""Worker processes: calls, failures, time-outs, cancellation, signals and the pool."""

import functools
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest

import worker_services
from treadle.runtime.workers.pool import WorkerPool
from treadle.runtime.workers.worker import Worker, WorkerLost
from worker_services import Async, Plain


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(closing(Worker(*args, **options)))


@pytest.fixture
def pool():
    with closing(WorkerPool(functools.partial(Worker, Plain), 2)) as pool:
        yield pool


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_plain_calls_run_in_order_on_one_object(start):
    worker = start(Plain, 10)
    futures = [worker.call("add", number) for number in (1, 2, 3)]
    assert [future.result() for future in futures] == [11, 13, 16]


def test_a_call_runs_on_the_main_thread_of_a_process_without_heavy_imports(start):
    assert start(Plain, env={"FLAVOUR": "mint"}).call("surroundings").result() == (True, "mint", set())


def test_a_worker_finds_its_parents_modules_but_they_hide_no_installed_one(start, tmp_path, monkeypatch):
    for name in ("mine", "psutil"):
        (tmp_path / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    worker = start(Plain)
    assert worker.call("file_of", "mine").result() == str(tmp_path / "mine.py")
    assert worker.call("file_of", "psutil").result() == psutil.__file__


def test_a_large_call_to_a_busy_worker_does_not_hold_the_caller_up(start):
    worker = start(Plain)
    payload = os.urandom(2**23)
    assert worker.call("echo", payload).result() == payload
    worker.call("hang")
    assert not worker.call("echo", payload).done()


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("raises", FileNotFoundError, "^no such thing$"),
        ("awkward", RuntimeError, "^Awkward: 1 and 2$"),
        ("unpicklable", TypeError, "cannot pickle"),
    ],
)
def test_an_exception_fails_only_its_call(how, error, message, start):
    worker = start(Plain)
    with pytest.raises(error, match=message) as caught:
        worker.call("fail", how).result()
    assert "Traceback" in str(caught.value.__cause__)
    assert worker.call("add", 1).result() == 1


def test_an_argument_that_cannot_be_pickled_is_refused_at_once(start):
    worker = start(Plain)
    with pytest.raises(TypeError, match="cannot pickle"):
        worker.call("echo", threading.Lock())
    assert worker.call("add", 1).result() == 1
    children = set(psutil.Process().children())
    with pytest.raises(TypeError, match="cannot pickle"):
        Worker(Plain, threading.Lock())
    assert set(psutil.Process().children()) <= children


def test_an_error_at_the_start_fails_every_call(start):
    worker = start(Plain, "ten")
    for future in (worker.call("add", 1), worker.started):
        with pytest.raises(ValueError, match="ten"):
            future.result()
    assert worker.call("add", 1).exception() is worker.failure


def test_the_start_has_its_own_time_out(start):
    assert start(Plain, 0, 1.5).call("add", 1, timeout=1).result() == 1
    with pytest.raises(WorkerLost, match=r"no result after 0\.2 seconds"):
        start(Plain, 0, 600, start_timeout=0.2).started.result()


def test_a_worker_that_exits_reports_its_own_status(start):
    worker = start(Plain)
    for future in (worker.call("exit", 3), worker.call("add", 1)):
        with pytest.raises(WorkerLost, match="the worker process ended with status 3"):
            future.result()


def test_a_hung_worker_is_killed_with_the_programs_that_it_started(start):
    worker = start(Plain)
    program = worker.call("start_program").result()
    with pytest.raises(WorkerLost, match=r"no result after 0\.2 seconds"):
        worker.call("hang", timeout=0.2).result()
    assert not psutil.pid_exists(worker.pid)
    wait_until(lambda: is_gone(program))


def test_the_wait_behind_other_calls_does_not_count_as_time(start):
    worker = start(Plain)
    futures = [worker.call("add", 1, 0.3, timeout=1) for _ in range(6)]
    assert futures[-1].result() == 6


def test_closing_fails_the_calls_and_leaves_nothing_behind(start):
    threads = set(threading.enumerate())
    worker = start(Plain)
    hanging = worker.call("hang")
    worker.close(failure := RuntimeError("enough"))
    assert hanging.exception(0) is failure
    assert not psutil.pid_exists(worker.pid)
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_async_calls_overlap_and_fail_alone(start):
    worker = start(Async)
    futures = [worker.call("meet", number) for number in (1, 2)]
    with pytest.raises(KeyError, match="no such thing"):
        worker.call("fail").result()
    futures.append(worker.call("meet", 3))
    assert [future.result() for future in futures] == [1, 2, 3]


def test_an_async_call_may_outlast_its_time_out_but_not_block_for_so_long(start):
    worker = start(Async)
    assert worker.call("sleep", 1.6, timeout=1).result() == 1.6
    futures = [worker.call("sleep", 600, timeout=1), worker.call("block", timeout=1)]
    for future in futures:
        with pytest.raises(WorkerLost, match="no result after 1 seconds") as caught:
            future.result()
        assert caught.value.calls == 2


def test_cancelling_a_future_cancels_its_coroutine(start):
    worker = start(Async)
    sleeping = worker.call("sleep", 600)
    assert worker.call("history").result() == ["began"]
    assert sleeping.cancel()
    assert worker.call("history").result() == ["began", "cancelled"]


def test_a_cancelled_plain_call_harms_no_other(start):
    worker = start(Plain)
    assert worker.call("add", 1, 0.2).cancel()
    assert worker.call("echo", 2).result() == 2


def test_a_worker_outlives_the_signals_that_stop_a_run_even_as_it_starts(start):
    worker = start(Plain)
    os.kill(worker.pid, signal.SIGHUP)
    worker.call("signal_self").result()
    assert worker.call("add", 1).result() == 1
    assert os.getsid(worker.pid) != os.getsid(0)  # so the terminal's Ctrl-C does not reach it


def test_a_worker_does_not_run_the_script_again_and_ends_when_that_is_killed(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from treadle.runtime.workers.worker import Worker\n"
        "from worker_services import Plain\n"
        "print('running', flush=True)\n"
        "worker = Worker(Plain)\n"
        "worker.started.result()\n"
        "print(worker.pid, flush=True)\n"
        "worker.call('hang').result()\n"
    )
    paths = [str(Path(worker_services.__file__).parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True, env=env) as parent:
        try:
            assert parent.stdout.readline() == "running\n"
            pid = int(parent.stdout.readline())
            time.sleep(0.2)  # for the call to begin
        finally:
            parent.kill()
    wait_until(lambda: is_gone(pid))


def test_a_pool_starts_only_the_workers_that_it_needs(pool):
    assert len(pool) == 0
    assert len({pool.call("pid").result() for _ in range(3)}) == len(pool) == 1
    futures = [pool.call("pid", 0.2) for _ in range(4)]
    pids = {future.result() for future in futures}
    assert len(pids) == len(pool) == 2
    pool.release_idle()
    assert not any(map(psutil.pid_exists, pids))
    assert pool.call("add", 1).result() == 1


def test_a_pool_replaces_lost_workers_and_fails_no_other_call(pool):
    pool.start_all()
    lost = [pool.call("exit", 3), pool.call("hang", timeout=0.2)]
    others = [pool.call("echo", number) for number in range(4)]
    assert [str(future.exception()) for future in lost] == [
        "the worker process ended with status 3",
        "no result after 0.2 seconds",
    ]
    assert [future.result() for future in others] == [0, 1, 2, 3]


def test_closing_a_pool_ends_its_busy_workers(pool):
    pool.start_all()
    pids = {pool.call("pid").result() for _ in range(2)}
    futures = [pool.call("hang") for _ in range(3)]
    wait_until(lambda: futures[0].running() and futures[1].running())
    pool.close()
    assert [type(future.exception()) for future in futures[:2]] == [WorkerLost] * 2
    assert futures[2].cancelled()
    assert (len(pids), any(map(psutil.pid_exists, pids))) == (2, False)
