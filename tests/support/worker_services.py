"""Objects for the tests to put in workers. It imports nothing heavy, so those start quickly."""

import asyncio
import ctypes
import importlib
import os
import signal
import subprocess
import sys
import threading
import time


class Awkward(Exception):
    """It pickles, but cannot be unpickled."""

    def __init__(self, left, right):
        super().__init__(f"{left} and {right}")


class Plain:
    def __init__(self, total=0, delay=0):
        time.sleep(delay)
        self.total = int(total)

    def add(self, number, delay=0):
        time.sleep(delay)
        self.total += number
        return self.total

    def pid(self, delay=0):
        time.sleep(delay)
        return os.getpid()

    def echo(self, value):
        return value

    def file_of(self, module):
        return importlib.import_module(module).__file__

    def surroundings(self):
        asyncio.run(asyncio.sleep(0))  # fails if a loop is running
        is_main = threading.current_thread() is threading.main_thread()
        return is_main, os.environ.get("FLAVOUR"), {"torch", "numpy", "pydantic"} & sys.modules.keys()

    def fail(self, how):
        if how == "awkward":
            raise Awkward(1, 2)
        if how == "unpicklable":
            return threading.Lock()
        raise FileNotFoundError("no such thing")

    def exit(self, status):
        sys.exit(status)

    def hang(self):
        ctypes.PyDLL(None).sleep(600)  # holds Python's lock

    def start_program(self):
        self.program = subprocess.Popen(["sleep", "600"])
        return self.program.pid

    def signal_self(self):
        for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
            signal.raise_signal(number)


class Async:
    def __init__(self):
        self.barrier = asyncio.Barrier(3)
        self.events = []

    async def meet(self, value):
        await self.barrier.wait()
        return value

    async def sleep(self, seconds):
        self.events.append("began")
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            self.events.append("cancelled")
            raise
        return seconds

    async def block(self):
        time.sleep(600)

    async def fail(self):
        raise KeyError("no such thing")

    def history(self):
        return self.events
