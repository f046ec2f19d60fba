"""TensorBoard, Weights & Biases and Trackio. Each has a process, so it can fail, hang or crash without harm to the run.

Their workers import this module, so it imports nothing heavy.
"""

import concurrent.futures
import contextlib
import importlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.runtime.errors import TreadleError, first_line
from treadle.runtime.workers.worker import Worker

LogMetrics = Callable[[int, dict[str, float]], object]  # takes a step and its metrics


@dataclass(frozen=True)
class TrackedRun:
    """What the trackers are told about a run."""

    folder: Path
    id: str  # the same after a resume
    project: str | None
    entity: str | None  # the user or team in wandb
    settings: dict[str, Any]  # only those that may be shared
    done: int  # steps that were finished before this start


class Trackers:
    """The run's trackers. A tracker that fails gives one warning, and nothing here raises or waits until `close`."""

    def __init__(self, names: Sequence[str], run: TrackedRun, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._silenced: set[str] = set()  # the trackers that get no further warning
        self._lock = threading.Lock()
        self._workers: dict[str, Worker] = {}
        for name in dict.fromkeys(names):
            try:
                self._workers[name] = Worker(_TrackerService, name, run)
            except OSError as error:
                self._warn_once(name, first_line(error))
            else:
                self._watch(name, self._workers[name].started)

    def send(self, row: Mapping[str, Any]) -> None:
        """Queue the finite numbers of one step's metrics for every tracker."""
        metrics = {key: float(value) for key, value in row.items() if _is_finite_number(value)}
        step = int(metrics.pop("step"))
        for name, worker in self._workers.items():
            self._watch(name, worker.call("log", step, metrics))

    def close(self, timeout: float) -> None:
        """Give the trackers this many seconds to send what is left, and end them."""
        workers = self._workers
        self._workers = {}
        try:
            finishing = {name: worker.call("finish") for name, worker in workers.items()}
            concurrent.futures.wait(finishing.values(), timeout)
            for name, future in finishing.items():
                if not future.done():
                    self._warn_once(name, f"it had not finished after {timeout:g} seconds")
                elif error := future.exception():
                    self._warn_once(name, str(error))
        finally:
            self._silenced.update(workers)
            for worker in workers.values():
                worker.close()

    def _watch(self, name: str, future: Future[None]) -> None:
        def warn_if_failed(done: Future[None]) -> None:
            if error := done.exception():
                self._warn_once(name, str(error))

        future.add_done_callback(warn_if_failed)

    def _warn_once(self, name: str, problem: str) -> None:
        with self._lock:
            if name in self._silenced:
                return
            self._silenced.add(name)
        self._warn(f"the tracker {name} failed ({problem}). Training goes on, and metrics.jsonl is whole.")


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


@contextlib.contextmanager
def _tensorboard(run: TrackedRun) -> Iterator[LogMetrics]:
    events = importlib.import_module("tensorboard.compat.proto.event_pb2")
    writers = importlib.import_module("tensorboard.summary.writer.event_file_writer")

    def log(step: int, metrics: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        writer.add_event(events.Event(wall_time=time.time(), step=step, summary={"value": values}))
        writer.flush()

    with contextlib.closing(writers.EventFileWriter(str(run.folder / "tensorboard"))) as writer:
        # This hides any later steps that were logged before a resume.
        writer.add_event(events.Event(wall_time=time.time(), step=run.done + 1, session_log={"status": "START"}))
        yield log


@contextlib.contextmanager
def _wandb(run: TrackedRun) -> Iterator[LogMetrics]:
    project = run.project or os.environ.get("WANDB_PROJECT") or "treadle"
    options = {"name": run.folder.name, "id": run.id, "resume": "allow", "dir": str(run.folder), "config": run.settings}
    tracker = importlib.import_module("wandb").init(
        project=project, entity=run.entity, allow_val_change=True, **options
    )
    tracker.define_metric("*", step_metric="step")  # its own counter cannot go back to a checkpoint
    yield lambda step, metrics: tracker.log({"step": step, **metrics})
    tracker.finish()


@contextlib.contextmanager
def _trackio(run: TrackedRun) -> Iterator[LogMetrics]:
    trackio = importlib.import_module("trackio")
    name = f"{run.folder.name}-{run.id}"
    trackio.init(project=run.project or "treadle", name=name, config=run.settings, resume="allow")
    yield lambda step, metrics: trackio.log(metrics, step=step)
    trackio.finish()


BACKENDS = {"tensorboard": _tensorboard, "wandb": _wandb, "trackio": _trackio}


class _TrackerService:
    """The object in a tracker's worker. A row that fails does not end it."""

    def __init__(self, name: str, run: TrackedRun) -> None:
        self._stack = contextlib.ExitStack()
        with _errors_as_text():
            self._log = self._stack.enter_context(BACKENDS[name](run))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        with _errors_as_text():
            self._log(step, metrics)

    def finish(self) -> None:
        with _errors_as_text():
            self._stack.close()


@contextlib.contextmanager
def _errors_as_text() -> Iterator[None]:
    """Replace a library's exception with its description, since unpickling it would import that library."""
    try:
        yield
    except Exception as error:
        raise TreadleError(f"{type(error).__name__}: {first_line(error)}") from None
