"""`treadle train --overwrite`: clearing an earlier run out of its folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.runs.checkpoint import files
from treadle.runs.checkpoint.files import saved_steps
from treadle.runs.folder import RECIPE, RunFolder
from treadle.runs.ownership import REPORT
from treadle.runtime.errors import InputError, TreadleError

NOTES = ("held-out", "predictions")  # those that describe a run


def is_due(folder: RunFolder, token: str | None) -> bool:
    """Return whether the folder has yet to be cleared. `token` identifies one command, whose ranks may restart."""
    cleared_by = folder.note("overwrite")
    # torchrun and Slurm run the whole command again, which then has another token.
    restarted = any(os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
    return token is not None and cleared_by != token and not (restarted and cleared_by)


@contextmanager
def advising_resume(folder: RunFolder, token: str | None) -> Iterator[None]:
    """Add to any error that the new run resumes without --overwrite, since repeating the command would delete it."""
    try:
        yield
    except TreadleError as error:
        if token and folder.note("overwrite") == token and saved_steps(folder.checkpoints):
            error.args = (f"{error}\nTo go on from this run's checkpoint, leave out --overwrite.",)
        raise


def check(folder: RunFolder, recipe: Recipe, data_files: Mapping[str, Sequence[str]]) -> None:
    """Refuse to clear what the new run reads, or linked checkpoints. `data_files` has the paths of each key."""
    for linked in saved_steps(folder.checkpoints).values():
        if linked.is_symlink():
            raise InputError(f"--overwrite: {linked} is a link of your own; remove it first")
    to_delete = [path.resolve() for path in folder.own_files().under(folder.path) if path.name != RECIPE]
    for key, name in _inputs(recipe, data_files):
        read = Path(name).resolve()
        loses_a_file = read != folder.path.resolve() and any(path.parent == read for path in to_delete)
        if read in to_delete or loses_a_file:
            raise InputError(
                f"{key}: --overwrite would delete {name}, which this run reads. Copy it out of {folder.path} first, "
                "or choose another output.dir."
            )


def _inputs(recipe: Recipe, data_files: Mapping[str, Sequence[str]]) -> list[tuple[str, str]]:
    """Return the paths that a run reads, each with its key."""
    inputs = [("model.name", recipe.model.name), ("data.chat_template", recipe.data.chat_template)]
    inputs.append(("model.name", recipe.model.adapter))
    if recipe.lora:
        inputs.append(("lora.init", recipe.lora.init))
    frozen_model = recipe.objective.reference_model
    if isinstance(frozen_model, ModelSettings):
        inputs += [(recipe.objective.reference_key, path) for path in (frozen_model.name, frozen_model.adapter)]
    inputs += [(key, path) for key, paths in data_files.items() for path in paths]
    return [(key, name) for key, name in inputs if name and os.path.exists(name)]  # noqa: PTH110 (never raises)


def clear(folder: RunFolder, token: str) -> None:
    """Delete what treadle wrote, in an order that leaves a run that can be resumed or overwritten after a kill."""
    own = folder.own_files()
    own.remove(own.under(folder.model) + own.under(folder.path / "exports"))
    for checkpoint in saved_steps(folder.checkpoints).values():
        if not files.delete(checkpoint):
            raise InputError(f"--overwrite: an export is reading {checkpoint}; wait for it to end")
    for pattern in ("step-*.partial", "step-*.damaged"):
        for leftover in folder.checkpoints.glob(pattern):
            files.erase(leftover)
    # The recipe stays until the new one replaces it, since it marks the folder as a run's.
    own.remove([path for path in [*own.under(folder.path), folder.path / REPORT] if path.name != RECIPE])
    for name in NOTES:
        folder.write_note(name, None)
    folder.write_note("overwrite", token)
