"""`treadle.export`."""

import os
from pathlib import Path
from typing import Literal

from treadle.recipe.sections.values import ExportDtype
from treadle.runtime import terminal


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    step: int | None = None,
    merge: bool = False,
    dtype: ExportDtype | None = None,
    model: str | os.PathLike[str] | None = None,
    experts: Literal["per-expert", "merged"] | None = None,
) -> Path:
    """Write a run's result, or its checkpoint `step`, as a transformers or PEFT folder.

    `model` is where the run's source model is now, if it has moved. `experts` is the layout of a LLaDA2 model's; to
    convert one, give its folder as `run`.
    """
    from treadle.runs.export.origins import Origin, remember
    from treadle.runs.export.writer import export_run

    source = None if model is None else str(Path(model).absolute()) if Path(model).is_dir() else os.fspath(model)
    exported = export_run(Path(run).expanduser(), Path(out).expanduser(), step, merge, dtype, source, experts)
    remember(exported.path, Origin(Path(run).expanduser(), exported.step.step if exported.step else None, source))
    if exported.step:
        terminal.say(f"Exported {exported.step}.")
    if exported.note:
        terminal.say(exported.note)
    return exported.path
