"""Rewards, tools and an environment, as users write them."""

import asyncio
import ctypes
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import zlib
from pathlib import Path


def checksum(completion_ids, **kwargs):
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def some_flat(completion_ids, number, **kwargs):
    """Prompts 1, 4 and 7 get only zeros, and 2, 5 and 8 only ones."""
    return [(score, 0, 1)[n % 3] for score, n in zip(checksum(completion_ids), number, strict=True)]


def conventions(prompts, completions, completion_ids, number, trainer_state, log_metric, log_extra):
    assert len(prompts) == len(completions) == len(completion_ids) == len(number) == 3
    assert len(set(number)) == 1
    assert prompts[0].startswith(f"Question {number[0]}")
    assert all(isinstance(text, str) for text in completions)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # only a main thread may
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("pid", [os.getpid()] * 3)
    completion_ids[0].clear()
    return [1, None, 0]


_arrived = []


async def meets_another(completion_ids, **kwargs):
    """It ends only if another call is awaited beside it."""
    _arrived.append(1)
    while len(_arrived) % 2:
        await asyncio.sleep(0.01)
    completion_ids[1].clear()
    return [0.5, 0.5, None]


def flawed(completion_ids, number, how, pids=None, **kwargs):
    """Fails on prompt 0's completion whose checksum is the highest."""
    scores = checksum(completion_ids)
    if number[0] == 0:
        flawed_file = Path(pids).with_suffix(".worst")
        if len(scores) > 1:
            flawed_file.write_text(repr(max(scores)))
        if repr(max(scores)) == flawed_file.read_text():
            Path(pids).write_text(str(os.getpid()))
            FLAWS[how]()
    return scores


FLAWS = {
    "raises": lambda: 1 / 0,
    "dies": lambda: os._exit(3),
    "exits": lambda: sys.exit(3),
    "hangs": lambda: ctypes.PyDLL(None).sleep(600),  # and holds Python's lock
    "sleeps": lambda: time.sleep(600),
}


async def flawed_async(**kwargs):
    await asyncio.sleep(0.05)  # so that other calls are under way
    scores = flawed(**kwargs)
    await asyncio.sleep(0.05)
    return scores


def fails_on_odd_rows(number, **kwargs):
    return [1 / (1 - n % 2) * (1 + n) for n in number]


def signals_itself(completion_ids, **kwargs):
    """As Slurm does, or a login session that ends."""
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
        signal.raise_signal(number)
    return checksum(completion_ids)


def runs_code(number, **kwargs):
    helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
    helper.start()
    time.sleep(0.05)
    helper.terminate()
    helper.join()
    return importlib.import_module("numpy").array(number).squeeze()


def sized(prompts, completions, size, **kwargs):
    assert [len(prompt[-1]["content"]) for prompt in prompts] == size
    assert all(turns[0]["role"] == "assistant" for turns in completions)
    return size


def broken(completions, **kwargs):
    raise KeyError("no such thing")


def short(completions, **kwargs):
    return [1.0]


def scalar(completions, **kwargs):
    return 1.0


def words(completions, **kwargs):
    return ["1"] * len(completions)


def strict(completions):
    return [1.0] * len(completions)


def needs_solution(completions, solution, **kwargs):
    return [1.0] * len(completions)


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


async def wait(seconds: float) -> str:
    """Waits.

    Args:
        seconds: How long.
    """
    await asyncio.sleep(seconds)
    return "done"


def stall() -> str:
    """Never answers."""
    time.sleep(600)


class Counter:
    def __init__(self):
        self.lock = threading.Lock()  # so that it cannot be pickled

    def reset(self, starts, **row):
        self.value = start = starts.pop()  # each episode has its own copy
        return f" Start at {start}."

    def add(self, a: int, b: int) -> int:
        """Adds both to the counter.

        Args:
            a: One.
            b: The other.
        """
        self.value += a + b
        return self.value

    def get_reward(self):
        return self.value


def doubled(**kwargs):
    return [2 * environment.value for environment in kwargs["environments"]]
