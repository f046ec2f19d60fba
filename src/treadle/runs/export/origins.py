"""Finds the run or the folder that an export was made from, so that `verify` can compare the two.

An export may be published, so it holds no path. Its stamp has an id instead, and the user's cache has a record for it.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from treadle.runs.checkpoint.format import checkpoint_id
from treadle.runs.folder import RunFolder
from treadle.runtime.file_names import EXPORT_STAMP
from treadle.runtime.machine import cache_folder

ID = re.compile(r"[0-9a-f]{16,64}")


@dataclass(frozen=True)
class Origin:
    """What `treadle export` was given."""

    path: Path  # a run, or the folder of a model or an adapter
    step: int | None  # of a run
    model: str | None = None  # where the source model had moved to


def stamp_of(export: Path) -> dict[str, object]:
    """Return the stamp of a whole export, with its `step`, or else nothing."""
    try:
        return dict(json.loads((export / EXPORT_STAMP).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def write_stamp(export: Path, **fields: object) -> None:
    """Write the stamp, which marks an export as whole."""
    (export / EXPORT_STAMP).write_text(json.dumps(fields) + "\n")


def remember(export: Path, origin: Origin) -> None:
    """Record where an export came from. A cache that cannot be written only means that `verify` needs `--run`."""
    record = _record_of(export)
    if record is None:
        return
    fields = {"path": str(origin.path.resolve()), "step": origin.step, "model": origin.model}
    with suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        with record.open("a") as file:  # copies of a run share the id, and any of them may be deleted
            file.write(json.dumps(fields) + "\n")


def origin_of(export: Path) -> Origin | None:
    """Return where an export came from, or None if that is unknown, gone, or has been trained anew.

    A run may no longer have the checkpoint of that step.
    """
    step = stamp_of(export).get("step")
    if isinstance(step, int) and (run := run_around(export)):
        return Origin(run, step)
    record = _record_of(export)
    if record is None:
        return None
    try:
        entries = [json.loads(line) for line in record.read_bytes().splitlines()]
        origins = [Origin(Path(fields["path"]), fields["step"], fields["model"]) for fields in entries]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return next((origin for origin in reversed(origins) if _is_still_there(origin, record.stem)), None)


def _is_still_there(origin: Origin, export_id: str) -> bool:
    checkpoint = RunFolder(origin.path).checkpoints / f"step-{origin.step}"
    return checkpoint_id(checkpoint) == export_id if checkpoint.is_dir() else origin.path.is_dir()


def run_around(export: Path) -> Path | None:
    """Return the run that has `export` as its `model/` or among its `exports/`, if there is one."""
    export = export.resolve()
    if export.name == "model":
        run = export.parent
    elif export.parent.name == "exports":
        run = export.parent.parent
    else:
        return None
    return run if RunFolder(run).is_run else None


def _record_of(export: Path) -> Path | None:
    export_id = str(stamp_of(export).get("id"))
    return cache_folder() / "origins" / f"{export_id}.jsonl" if ID.fullmatch(export_id) else None
