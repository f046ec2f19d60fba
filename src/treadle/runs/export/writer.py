"""Writes a checkpoint as a folder that stock transformers or PEFT loads. It needs no device and no other rank."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from treadle import hub
from treadle.hub.llada2 import TYPES, is_llada2
from treadle.models.export.source_files import copy_prompting_files, copy_tokenizer_files
from treadle.models.export.writer import DTYPES
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import read_whole
from treadle.objectives.build import export_class
from treadle.objectives.objective import HEAD_FILE
from treadle.recipe.adapter_folder import is_adapter
from treadle.recipe.settings import Recipe
from treadle.runs.best import ResultStep
from treadle.runs.export.exportable import Exportable, ModelFolder, RunStep, open_exportable
from treadle.runs.export.model_card import model_card
from treadle.runs.export.origins import stamp_of, write_stamp
from treadle.runs.export.stock_template import bake_templates
from treadle.runs.folder import RunFolder
from treadle.runs.ownership import CARD, NotOurs, is_empty, move_in, staging_folder
from treadle.runtime.errors import InputError, TreadleError
from treadle.runtime.file_names import ADAPTER_CONFIG


@dataclass(frozen=True)
class Exported:
    """An export that has been written."""

    path: Path
    step: ResultStep | None  # None for a model that was only converted
    note: str | None  # about its dtype
    made_from: Path  # a run, or the folder of a model or an adapter
    trust_remote_code: bool  # as the run's recipe has it


def export_run(
    run: Path,
    out: Path,
    step: int | None,
    merge: bool,
    dtype: str | None,
    model: str | None = None,
    experts: str | None = None,
) -> Exported:
    """Write a run's result, or its checkpoint `step`, into a new or empty folder.

    `model` is where the source model, or the adapter that was merged into it, has moved to.
    """
    check_destination(out, dtype)
    if experts is not None and experts not in TYPES:
        raise InputError(f"experts: {experts} is not one of {', '.join(TYPES)}")
    if is_adapter(run) and step is None and not merge:
        raise InputError(f"{run} is an adapter already; add --merge to write a whole model")

    with open_exportable(run, step, model) as opened:
        if experts and not is_llada2(opened.source.config):
            raise InputError("experts: only LLaDA2 models have two layouts")
        if experts and opened.weights.adapter and not merge:
            raise InputError("experts: an adapter has no experts; merge it")
        with staging_for(out.resolve(), opened) as staging:
            if isinstance(opened, RunStep):
                dtype = dtype or opened.recipe.output.dtype
                note = _write_files(staging, opened, merge, dtype, experts)
                write_stamp(staging, step=opened.step, dtype=dtype, id=opened.id)
            else:
                note = _write_folder_again(staging, opened, dtype or "auto", experts)
            move_in(staging, out.resolve())
    return Exported(out, opened.chosen, note, opened.given, opened.source.trust_remote_code)


def check_destination(out: Path, dtype: str | None) -> None:
    """Refuse an unknown dtype, or a folder that holds something already."""
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"dtype: {dtype} is not one of {', '.join(DTYPES)}")
    if os.path.lexists(out) and not (out.is_dir() and is_empty(out)):
        raise InputError(f"{out} exists and is not an empty folder; choose another")


def _write_folder_again(staging: Path, model: ModelFolder, dtype: str, experts: str | None) -> str | None:
    """Write a model's folder in another dtype or layout, or an adapter's as a whole model."""
    chosen = DTYPES[dtype]
    if is_adapter(model.path):
        copy_tokenizer_files(model.path, staging)
        chosen = chosen or DTYPES["fp32"]  # no run tells how much of the update 16 bits would round away
    elif (model.path / HEAD_FILE).is_file():
        (staging / HEAD_FILE).parent.mkdir()
        shutil.copyfile(model.path / HEAD_FILE, staging / HEAD_FILE)
    note = model.weights.write_model(staging, chosen, experts)
    copy_prompting_files(model.prompting_folder, staging)
    return note


def export_step(
    recipe: Recipe, source: SourceModel, folder: RunFolder, step: int, final: bool = False, old: bool = False
) -> str | None:
    """Write a step's checkpoint to `exports/`, or as the `final` one to `model/`. Returns a note for the user.

    An `old` checkpoint is from an earlier command, so it may have been exported already, or have been damaged since.
    """
    out = folder.model if final else folder.path / "exports" / f"step-{step}"
    if old and stamp_of(out) == {"step": step, "dtype": recipe.output.dtype} and not _base_has_moved(out, recipe):
        return None
    checkpoint = folder.open(step)
    assert checkpoint is not None
    if old:
        checkpoint.verify()
    run = RunStep(folder, checkpoint, recipe, source)
    with staging_for(out, run) as staging:
        own = folder.own_files()
        note = _write_files(staging, run, False, recipe.output.dtype, None)
        write_stamp(staging, step=step, dtype=recipe.output.dtype)
        own.replace_folder(staging, out)
    notes = [note] if note else []
    if own.is_foreign(out / CARD):
        notes.append(f"{out / CARD} is yours, so it stays in place of a new model card.")
    return "\n".join(notes) or None


def _base_has_moved(out: Path, recipe: Recipe) -> bool:
    """Return whether an exported adapter names a base model's folder that is gone, and the recipe names another."""
    base = str(hub.read_object(out / ADAPTER_CONFIG).get("base_model_name_or_path"))
    return base != recipe.model.name and Path(base).is_absolute() and not Path(base).exists()


def _write_files(staging: Path, run: RunStep, merge: bool, dtype: str, experts: str | None) -> str | None:
    """Write all of an export's files but its stamp. Returns a note about its dtype."""
    recipe = run.recipe
    if recipe.lora and not merge:
        note = run.weights.write_adapter(staging, recipe.model, DTYPES[dtype])
    else:
        note = run.weights.write_model(staging, DTYPES[dtype], experts)
        run.source.folder.stat()  # if it has gone, its optional files were silently left out
    shutil.copytree(run.prompting_folder, staging, dirs_exist_ok=True, copy_function=shutil.copyfile)
    run.prompting.shared().write(staging)
    bake_templates(staging, run.prompting, run.source.trust_remote_code)
    if run.head:
        weights = {name: read_whole(pieces) for name, pieces in run.head.items()}
        widened = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in weights.items()}
        export_class(recipe.objective).export_head(widened, staging)
    card = model_card(run, merge)
    (staging / CARD).write_text(card, encoding="utf-8", errors="backslashreplace")
    return note


@contextmanager
def staging_for(out: Path, exported: Exportable) -> Iterator[Path]:
    """Yield an empty folder for the files of `out`, and name the cause if they cannot be written."""
    source = exported.source
    try:
        with staging_folder(out) as staging:
            yield staging
    except (OSError, InputError) as error:
        failed_path = Path(getattr(error, "filename", None) or out)
        source_unreadable = failed_path.is_relative_to(source.folder) and not out.is_relative_to(source.folder)
        if source_unreadable or not source.folder.is_dir():
            raise TreadleError(
                f"model.name: the source model was moved or deleted from {source.folder}, and the export needs it. "
                f"{exported.path} is intact. "
                "Put it back, or give its new place as model.name, and run the command again."
            ) from None
        if isinstance(error, InputError):
            raise
        advice = ", and run the command again" if isinstance(error, NotOurs) else ""
        raise TreadleError(f"{out} could not be written: {error}{advice}. {exported.path} is intact.") from None
