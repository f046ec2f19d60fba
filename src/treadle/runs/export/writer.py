"""Writes a checkpoint as a folder that stock transformers or PEFT loads. It needs no device and no other rank."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from treadle import hub
from treadle.data.formats.prompting import Prompting
from treadle.hub.llada2 import TYPES, is_llada2
from treadle.models.export.source_files import copy_adapters_files, copy_prompting_files
from treadle.models.export.writer import DTYPES, TrainedWeights
from treadle.models.lora.merged_model import with_adapter_merged
from treadle.models.objective_head import HEAD_PREFIX
from treadle.models.weights.adaptation import Adaptation
from treadle.models.weights.four_bit.selection import FrozenBase
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import read_whole
from treadle.objectives.build import export_class
from treadle.objectives.objective import HEAD_FILE
from treadle.recipe.adapter_folder import base_of, is_adapter
from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.runs.best import ResultStep, result_of
from treadle.runs.checkpoint.files import pinned, saved_steps
from treadle.runs.checkpoint.format import Checkpoint, DamagedCheckpoint
from treadle.runs.checkpoint.input_record import InputRecord
from treadle.runs.export.model_card import model_card
from treadle.runs.folder import RunFolder
from treadle.runs.ownership import CARD, NotOurs, is_empty, move_in, staging_folder
from treadle.runtime.errors import InputError, TreadleError
from treadle.runtime.file_names import ADAPTER_CONFIG, EXPORT_STAMP


@dataclass(frozen=True)
class Exported:
    """An export that has been written."""

    path: Path
    step: ResultStep | None  # None for a model that was only converted
    note: str | None  # about its dtype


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
    folder = RunFolder(run)
    if is_adapter(run) and step is None:
        if not merge:
            raise InputError(f"{run} is an adapter already; add --merge to write a whole model")
        return Exported(out, None, _merge_adapter(run.resolve(), out.resolve(), dtype or "auto", model))
    if (run / "config.json").is_file() and not folder.checkpoints.exists() and step is None:
        return Exported(out, None, _convert(run, out.resolve(), dtype or "auto", experts))

    with _pinned_checkpoint(folder, step) as (checkpoint, chosen):
        recipe = Recipe.model_validate(checkpoint.state.inputs.recipe)
        if experts and recipe.lora and not merge:
            raise InputError("experts: an adapter has no experts; merge it")
        settings = _located(recipe.model, checkpoint.state.inputs.commit, model)
        if model:
            recipe = recipe.model_copy(update={"model": settings})
        source = _check_experts(_unchanged_source(settings, recipe, checkpoint), experts)
        with _staging(out.resolve(), checkpoint.folder, source) as staging:
            note = _write_files(
                staging, folder, checkpoint, source, recipe, merge, dtype or recipe.output.dtype, experts
            )
            move_in(staging, out.resolve())
    return Exported(out, chosen, note)


def _located(recorded: ModelSettings, commit: str | None, moved_to: str | None) -> ModelSettings:
    """Return a run's model, at the commit that it trained on or in its new place."""
    settings = recorded.model_copy(update={"revision": commit})
    if moved_to is None:
        return settings
    if not (recorded.adapter and is_adapter(Path(moved_to))):
        return recorded.model_copy(update={"name": moved_to, "revision": None})
    base_is_there = commit or Path(recorded.name).is_dir()
    base = recorded.name if base_is_there else base_of(Path(moved_to))["name"]
    return settings.model_copy(update={"name": base, "adapter": moved_to})


def check_destination(out: Path, dtype: str | None) -> None:
    """Refuse an unknown dtype, or a folder that holds something already."""
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"dtype: {dtype} is not one of {', '.join(DTYPES)}")
    if os.path.lexists(out) and not (out.is_dir() and is_empty(out)):
        raise InputError(f"{out} exists and is not an empty folder; choose another")


@contextmanager
def _pinned_checkpoint(folder: RunFolder, step: int | None) -> Iterator[tuple[Checkpoint, ResultStep]]:
    """Open and verify a checkpoint, and keep a running job from deleting it meanwhile."""
    while True:
        chosen = result_of(folder) if step is None else ResultStep(step, "as asked")
        if chosen is None:
            raise InputError(f"{folder.path} is not a run folder with a checkpoint")
        with pinned(folder.checkpoints / f"step-{chosen.step}") as exists:
            if not exists and step is None:  # the job has just replaced it
                continue
            try:
                checkpoint = folder.open(chosen.step)
                assert checkpoint is not None
                checkpoint.verify()
            except DamagedCheckpoint as error:
                steps = ", ".join(map(str, saved_steps(folder.checkpoints)))
                raise InputError(f"{error}. Name another with --step; the run has {steps}") from None
            yield checkpoint, chosen
            return


def source_of(settings: ModelSettings, recipe: Recipe, record: InputRecord) -> SourceModel:
    """Open the model that `settings` names, as the run with this recipe and these inputs used it."""
    source = SourceModel.open(settings).prepared(record.new_tokens, FrozenBase.of(recipe.lora), record.frozen)
    source = with_adapter_merged(source, recipe.merged_adapter)
    return source.adapted(Adaptation.model_validate(record.adaptation))


def _unchanged_source(settings: ModelSettings, recipe: Recipe, checkpoint: Checkpoint) -> SourceModel:
    """Open the run's source model, and refuse one that differs from what the run started from."""
    try:
        source = source_of(settings, recipe, checkpoint.state.inputs)
        if source.fingerprint != checkpoint.state.inputs.model:
            raise InputError(f"model.name: {settings.name} is no longer the model that this run started from")
    except InputError as error:
        raise InputError(f"{error}. If the source model has moved, name it with `treadle export --model`") from None
    return source


def _convert(model: Path, out: Path, dtype: str, experts: str | None) -> str | None:
    """Write a model's folder again, in another dtype or layout."""
    source = _check_experts(SourceModel.open(ModelSettings(name=str(model.resolve()))), experts)
    with _staging(out, model, source) as staging:
        note = TrainedWeights(source, {}, None).write_model(staging, DTYPES[dtype], experts)
        copy_prompting_files(model, staging)
        if (model / HEAD_FILE).is_file():
            (staging / HEAD_FILE).parent.mkdir()
            shutil.copyfile(model / HEAD_FILE, staging / HEAD_FILE)
        move_in(staging, out)
    return note


def _merge_adapter(adapter: Path, out: Path, dtype: str, base: str | None) -> str | None:
    """Write an adapter's folder as a whole model. `base` is where its base model has moved to."""
    settings = ModelSettings(**base_of(adapter, base), adapter=str(adapter))
    source = SourceModel.open(settings)
    tokenizer = hub.model_tokenizer(settings)
    added = hub.tokens_of_adapter(settings, tokenizer, source.config.get_text_config().vocab_size)
    source = with_adapter_merged(source.prepared(added, base=None), settings.adapter)
    with _staging(out, adapter, source) as staging:
        copy_adapters_files(adapter, staging)
        # No run tells how much of the update 16 bits would round away.
        note = TrainedWeights(source, {}, None).write_model(staging, DTYPES[dtype] or DTYPES["fp32"])
        copy_prompting_files(hub.folder_with(settings, "tokenizer_config.json"), staging)
        move_in(staging, out)
    return note


def _check_experts(source: SourceModel, experts: str | None) -> SourceModel:
    if experts and not is_llada2(source.config):
        raise InputError("experts: only LLaDA2 models have two layouts")
    return source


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
    with _staging(out, checkpoint.folder, source) as staging:
        own = folder.own_files()
        note = _write_files(staging, folder, checkpoint, source, recipe, False, recipe.output.dtype, None)
        own.replace_folder(staging, out)
    notes = [note] if note else []
    if own.is_foreign(out / CARD):
        notes.append(f"{out / CARD} is yours, so it stays in place of a new model card.")
    return "\n".join(notes) or None


def _base_has_moved(out: Path, recipe: Recipe) -> bool:
    """Return whether an exported adapter names a base model's folder that is gone, and the recipe names another."""
    base = str(hub.read_object(out / ADAPTER_CONFIG).get("base_model_name_or_path"))
    return base != recipe.model.name and Path(base).is_absolute() and not Path(base).exists()


def stamp_of(out: Path) -> dict[str, object]:
    """Return the `step` and `dtype` of a whole export, or else nothing."""
    try:
        return dict(json.loads((out / EXPORT_STAMP).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _write_files(
    staging: Path,
    folder: RunFolder,
    checkpoint: Checkpoint,
    source: SourceModel,
    recipe: Recipe,
    merge: bool,
    dtype: str,
    experts: str | None,
) -> str | None:
    """Write all of an export's files. Returns a note about its dtype."""
    tensors = checkpoint.named_for(source.config.model_type).model_tensors
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith(HEAD_PREFIX)}
    trained = TrainedWeights(source, tensors, recipe.lora)
    if recipe.lora and not merge:
        note = trained.write_adapter(staging, recipe.model, DTYPES[dtype])
    else:
        note = trained.write_model(staging, DTYPES[dtype], experts)
        source.folder.stat()  # if it has gone, its optional files were silently left out
    shutil.copytree(folder.tokenizer, staging, dirs_exist_ok=True, copy_function=shutil.copyfile)
    prompting = Prompting.read(folder.tokenizer) or Prompting.of(recipe.data)
    prompting.shared().write(staging)
    if head:
        weights = {name.removeprefix(HEAD_PREFIX): read_whole(pieces) for name, pieces in head.items()}
        widened = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in weights.items()}
        export_class(recipe.objective).export_head(widened, staging)
    card = model_card(folder, checkpoint, recipe, source, merge)
    (staging / CARD).write_text(card, encoding="utf-8", errors="backslashreplace")
    (staging / EXPORT_STAMP).write_text(json.dumps({"step": checkpoint.state.step, "dtype": dtype}) + "\n")
    return note


@contextmanager
def _staging(out: Path, origin: Path, source: SourceModel) -> Iterator[Path]:
    """Yield an empty folder for the files of `out`, and name the cause if they cannot be written."""
    try:
        with staging_folder(out) as staging:
            yield staging
    except (OSError, InputError) as error:
        failed_path = Path(getattr(error, "filename", None) or out)
        source_unreadable = failed_path.is_relative_to(source.folder) and not out.is_relative_to(source.folder)
        if source_unreadable or not source.folder.is_dir():
            raise TreadleError(
                f"model.name: the source model was moved or deleted from {source.folder}, and the export needs it. "
                f"{origin} is intact. Put it back, or give its new place as model.name, and run the command again."
            ) from None
        if isinstance(error, InputError):
            raise
        advice = ", and run the command again" if isinstance(error, NotOurs) else ""
        raise TreadleError(f"{out} could not be written: {error}{advice}. {origin} is intact.") from None
