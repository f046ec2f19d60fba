"""Resolves the model name that a user gives a command: a run folder, an export or a hub name."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from treadle.runs.best import result_of
from treadle.runs.export.origins import run_around, stamp_of
from treadle.runs.export.writer import export_run
from treadle.runs.folder import RunFolder
from treadle.runtime.errors import InputError
from treadle.runtime.machine import cache_folder


@dataclass(frozen=True)
class ModelToAsk:
    """A model that can be loaded, and the run that it is from."""

    name: str  # a folder that transformers or PEFT loads, or a hub name
    run: Path | None = None  # the run whose folder holds it
    note: str | None = None  # which step that is


@contextmanager
def model_to_ask(name: str) -> Iterator[ModelToAsk]:
    """Resolve a run folder, an export or a hub name. A run whose `model/` is not its result gets a temporary export."""
    folder = RunFolder(Path(name).expanduser())
    if not folder.is_run:
        yield ModelToAsk(name, run_around(folder.path))
        return
    result = result_of(folder)
    exported = stamp_of(folder.model).get("step")
    if result is None and exported is None:
        raise InputError(f"{name} has no checkpoint yet; train it first")
    if result is None or result.step == exported:
        yield ModelToAsk(str(folder.model), folder.path, f"Using {result or f'step {exported}'}.")
        return
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="export-", dir=cache_folder()) as scratch:
        export = export_run(folder.path, Path(scratch, "model"), step=None, merge=False, dtype=None)
        yield ModelToAsk(str(export.path), folder.path, f"Using {export.step}.")
