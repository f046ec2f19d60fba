"""Timing rivals fairly on a machine whose speed drifts, as a shared or a hot one's does.

All are started at once but only one runs at a time, for half a second, while the others are paused. Each has its own
clock, which counts only its turns. They go through each step together, so whatever slows one slows the others too.
"""

import contextlib
import json
import os
import select
import subprocess
import time
from dataclasses import dataclass, field

import psutil

TURN = 0.5  # seconds


@dataclass
class Runner:
    """A command that prints a line starting with `step ` as each step ends."""

    command: list
    env: dict = field(default_factory=dict)
    seconds: list = field(default_factory=list)  # of each step; the first counts from the start of the process
    output: str = ""
    peak_mb: float = 0  # of its largest process, over the whole run
    spent: float = 0  # on the current step
    process: subprocess.Popen = None

    @property
    def result(self):
        """Its last line, which is JSON."""
        return json.loads(self.output.splitlines()[-1])

    def take_turn(self):
        began = time.perf_counter()
        if self.process:
            self.signal(psutil.Process.resume)
        else:
            self.process = subprocess.Popen(map(str, self.command), stdout=subprocess.PIPE, env=os.environ | self.env)
        stepped = False
        while (
            not stepped and select.select([self.process.stdout], [], [], max(0, began + TURN - time.perf_counter()))[0]
        ):
            if not (more := os.read(self.process.stdout.fileno(), 1 << 16)):
                raise SystemExit(f"{' '.join(map(str, self.command))} ended early:\n{self.output}")
            self.output += more.decode(errors="replace")
            stepped = f"\n{self.output}".count("\nstep ") > len(self.seconds)
        self.signal(psutil.Process.suspend)
        self.spent += time.perf_counter() - began
        if stepped:
            self.seconds.append(self.spent)
            self.spent = 0

    def signal(self, send):
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.process.pid)
            for process in [parent, *parent.children(recursive=True)]:
                send(process)

    def finish(self):
        self.signal(psutil.Process.resume)
        self.output += self.process.stdout.read().decode(errors="replace")
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process.returncode, self.peak_mb = status, usage.ru_maxrss / 1024
        if status:
            raise SystemExit(f"{' '.join(map(str, self.command))} failed:\n{self.output}")


def race(runners, steps):
    try:
        for step in range(steps):
            while behind := [runner for runner in runners if len(runner.seconds) == step]:
                min(behind, key=lambda runner: runner.spent / (runner.seconds[-1] if step else 1)).take_turn()
        for runner in runners:
            runner.finish()
    finally:
        for runner in runners:
            if runner.process and runner.process.returncode is None:
                runner.signal(psutil.Process.kill)
