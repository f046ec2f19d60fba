"""Runs each job in a process of its own, so that no crash, hang or leak reaches the next, within its part's time."""

import importlib
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpu import summary
from gpu.parts import MACHINE, model_job

PART_SECONDS = 520  # which leaves 20 of the nine minutes for ending
SHORTEST_JOB = 15  # seconds; with less left, no job is begun
WARM_PROCESSES = 2  # they do their imports while the job before them runs
PRELOADED = ["gpu.treadle_runs", "gpu.stock_loops", "treadle.training.rank"]
OUTPUT_LINES = 60  # of each job's own, that the results keep
REHEARSAL_PATIENCE = 20  # times the limits, since a CPU may be slow and shared


class Unavailable(Exception):
    """This machine lacks something that a job needs, which is no failure."""


@dataclass(frozen=True)
class Bench:
    """What a job is given."""

    rehearsal: bool
    folder: Path  # for models and rows, which all jobs of one command share
    earlier: dict  # the results of other jobs, by name
    report: Callable[..., None]  # adds its keyword arguments to this job's results, and saves them at once

    @property
    def device(self):
        return "cpu" if self.rehearsal else "cuda"


class JobProcess:
    """A process that does its imports, waits for one job, and runs it."""

    def __init__(self, context, log, preloaded):
        self.log = log
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, log, preloaded))
        self.process.start()
        theirs.close()

    def results(self, request, seconds):
        """Yield what the job reports. The last of it has the job's `status`."""
        deadline = time.monotonic() + seconds
        try:
            self.pipe.send(request)
            while self.pipe.poll(max(0, deadline - time.monotonic())):
                found = self.pipe.recv()
                yield found
                if "status" in found:
                    return
                if time.monotonic() > deadline:
                    break
            yield {"status": "timed out", "error": f"It had {seconds:.0f} seconds."}
        except (EOFError, OSError):
            self.process.join(5)
            yield {"status": "crashed", "error": f"Its process ended with status {self.process.exitcode}."}

    def output(self):
        with suppress(FileNotFoundError):
            return [line[:400] for line in self.log.read_text(errors="replace").splitlines()[-OUTPUT_LINES:]]
        return []

    def end(self):
        """End it with all that it has started, and wait until its memory is free."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()  # it may not have made its group yet
        self.process.join(20)
        self.pipe.close()


class Runner:
    """A context in which parts are run, into `results`."""

    def __init__(self, results, rehearsal, preloaded=PRELOADED, part_seconds=PART_SECONDS):
        self.results = results
        self.rehearsal = rehearsal
        self.started = []  # the names of the jobs, in order
        self._patience = REHEARSAL_PATIENCE if rehearsal else 1
        self._part_seconds = part_seconds * self._patience
        self._preloaded = preloaded
        # A process that was forked after an import had touched CUDA cannot use it. A CPU has no such trouble.
        self._context = multiprocessing.get_context("forkserver" if rehearsal else "spawn")
        if rehearsal:
            self._context.set_forkserver_preload(preloaded)
        self._folder = tempfile.TemporaryDirectory(prefix="treadle-gpu-", ignore_cleanup_errors=True)
        self._warm = deque()
        self._processes = 0
        self._models = set()  # those that have been written

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while self._warm:
            self._warm.pop().end()
        self._folder.cleanup()

    def run_part(self, name, jobs):
        """Run the jobs in order, as far as the part's time allows. Returns False if this machine can run none."""
        print(f"Part {name}")
        deadline = time.monotonic() + self._part_seconds
        if self._run(MACHINE, name, deadline) != "ok":
            return False
        for job in jobs:
            model = job.workload.model if job.workload else None
            if model and model not in self._models and self._run(model_job(model), name, deadline) == "ok":
                self._models.add(model)
            if self._run(job, name, deadline) in ("failed", "crashed") and job.fallback:
                self._run(job.fallback, name, deadline)
        return True

    def _run(self, job, part, deadline):
        """Run one job, and return its status."""
        began = time.monotonic()
        seconds = min(job.seconds * self._patience, deadline - began)
        self.started.append(job.name)
        if seconds < min(SHORTEST_JOB, job.seconds):
            self.results.skip(job.name, part, "The part's time was used up; run this job by its name.")
            return "not run"

        arguments = dict(job.arguments)
        if job.workload:
            arguments["workload"] = job.workload.toy() if self.rehearsal else job.workload
        request = job.function, arguments, self.rehearsal, Path(self._folder.name), dict(self.results.jobs)
        self.results.begin(job.name, part, arguments)
        process = self._next_process()
        try:
            for found in process.results(request, seconds):
                self.results.update(job.name, found)
        finally:
            process.end()
            self.results.update(job.name, {"seconds": round(time.monotonic() - began, 1), "output": process.output()})
        print(f"  {summary.job_line(job.name, self.results.jobs[job.name])}")
        return self.results.jobs[job.name]["status"]

    def _next_process(self):
        while len(self._warm) <= WARM_PROCESSES:
            self._processes += 1
            log = Path(self._folder.name, f"job-{self._processes}.log")
            self._warm.append(JobProcess(self._context, log, self._preloaded))
        return self._warm.popleft()


def _serve(pipe, log, preloaded):
    """Be a `JobProcess`."""
    os.setsid()
    threading.Thread(target=_end_with_runner, daemon=True).start()
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    for module in preloaded:
        with suppress(Exception):  # a job that needs it reports the error
            importlib.import_module(module)

    function, arguments, rehearsal, folder, earlier = pipe.recv()
    bench = Bench(rehearsal, folder, earlier, lambda **found: pipe.send(found))
    try:
        pkgutil.resolve_name(function)(bench, **arguments)
        ending = {"status": "ok"}
    except Unavailable as reason:
        ending = {"status": "unavailable", "error": str(reason)}
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        status = "out of memory" if "out of memory" in str(error).lower() else "failed"
        ending = {"status": status, "error": f"{type(error).__name__}: {error}"[:2000]}
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send(ending)


def _end_with_runner():
    """A job that outlived a killed runner would keep the GPU's memory."""
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)
