"""TensorBoard, Weights & Biases and Trackio. Each has a process, so it can fail, hang or crash without harm to the run.

Run as a module, this is that process; so it imports nothing heavy.
"""

import contextlib
import importlib
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.runtime.background import Child, parent
from treadle.runtime.errors import first_line

Send = Callable[[int, dict[str, float]], object]


@dataclass(frozen=True)
class Tracked:
    """A run, as a tracker knows it."""

    folder: Path
    id: str  # the same after a resume
    project: str | None
    entity: str | None  # the user or team in wandb
    settings: dict[str, Any]  # only those that may be shared
    done: int  # steps


class Trackers:
    def __init__(self, names: Sequence[str], run: Tracked, warn: Callable[[str], None]) -> None:
        self._each = [_Tracker(name, run, warn) for name in dict.fromkeys(names)]

    def send(self, row: Mapping[str, Any]) -> None:
        numbers = {name: float(v) for name, v in row.items() if isinstance(v, int | float) and math.isfinite(v)}
        for tracker in self._each:
            if tracker.thread.is_alive():
                tracker.waiting.put((int(numbers["step"]), {n: v for n, v in numbers.items() if n != "step"}))

    def close(self, patience: float) -> None:
        """They have this many seconds to send what is left."""
        deadline = time.monotonic() + patience
        each = self._each
        self._each = []
        try:
            for tracker in each:
                tracker.waiting.put(None)
            for tracker in each:
                tracker.thread.join(max(0, deadline - time.monotonic()))
                if tracker.thread.is_alive():
                    tracker.fail(f"it had not finished after {patience:g} seconds")
        finally:
            for tracker in each:
                tracker.failed = True  # its end is no news
                tracker.end()


class _Tracker:
    def __init__(self, name: str, run: Tracked, warn: Callable[[str], None]) -> None:
        self.name = name
        self.warn = warn
        self.failed = False
        self.waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.waiting.put((name, vars(run)))
        self.child: Child | None = None
        self.thread = threading.Thread(target=self._forward, daemon=True)
        try:
            self.child = Child("treadle.reporting.trackers")
        except OSError as error:
            self.fail(first_line(error))
        self.thread.start()

    def _forward(self) -> None:
        try:
            while self.child:
                self.child.connection.send(message := self.waiting.get())
                if problem := self.child.connection.recv():
                    self.fail(problem)
                if message is None:
                    break
        except (EOFError, OSError):
            self.fail("its process has ended")

    def fail(self, problem: str) -> None:
        if not self.failed:
            self.failed = True
            self.warn(f"the tracker {self.name} failed ({problem}). Training goes on, and metrics.jsonl is whole.")

    def end(self) -> None:
        if self.child:
            self.child.kill()


@contextlib.contextmanager
def _tensorboard(run: Tracked) -> Iterator[Send]:
    events = importlib.import_module("tensorboard.compat.proto.event_pb2")
    writers = importlib.import_module("tensorboard.summary.writer.event_file_writer")

    def send(step: int, numbers: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in numbers.items()]
        writer.add_event(events.Event(wall_time=time.time(), step=step, summary={"value": values}))
        writer.flush()

    with contextlib.closing(writers.EventFileWriter(str(run.folder / "tensorboard"))) as writer:
        # It hides the later steps that a lost run had logged.
        writer.add_event(events.Event(wall_time=time.time(), step=run.done + 1, session_log={"status": "START"}))
        yield send


@contextlib.contextmanager
def _wandb(run: Tracked) -> Iterator[Send]:
    project = run.project or os.environ.get("WANDB_PROJECT") or "treadle"
    given = {"name": run.folder.name, "id": run.id, "resume": "allow", "dir": str(run.folder), "config": run.settings}
    tracker = importlib.import_module("wandb").init(project=project, entity=run.entity, allow_val_change=True, **given)
    tracker.define_metric("*", step_metric="step")  # its own counter cannot go back to a checkpoint
    yield lambda step, numbers: tracker.log({"step": step, **numbers})
    tracker.finish()


@contextlib.contextmanager
def _trackio(run: Tracked) -> Iterator[Send]:
    trackio = importlib.import_module("trackio")
    name = f"{run.folder.name}-{run.id}"
    trackio.init(project=run.project or "treadle", name=name, config=run.settings, resume="allow")
    yield lambda step, numbers: trackio.log(numbers, step=step)
    trackio.finish()


SINKS = {"tensorboard": _tensorboard, "wandb": _wandb, "trackio": _trackio}


def _serve() -> None:
    """It answers each message with what went wrong, if anything. A row that fails does not end it."""
    connection = parent()
    name, run = connection.recv()
    try:
        with SINKS[name](Tracked(**run)) as send:
            connection.send(None)
            while message := connection.recv():
                try:
                    send(*message)
                except Exception as error:
                    connection.send(_described(error))
                else:
                    connection.send(None)
        connection.send(None)
    except Exception as error:
        connection.send(_described(error))


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve()
