"""From a checkpoint to a folder that stock transformers or PEFT loads. It needs no device and no other rank."""

import json
import shutil
from pathlib import Path

from treadle.errors import InputError, TreadleError
from treadle.models.export import DTYPES, Trained
from treadle.models.weights import SourceModel
from treadle.recipe.settings import Recipe
from treadle.training.checkpoint import Checkpoint, flush
from treadle.training.folder import RunFolder

STAMP = "treadle.json"


def export_run(
    run: Path, out: Path, step: int | None, merge: bool, dtype: str | None, model: str | None = None
) -> Path:
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"dtype: {dtype} is not one of {', '.join(DTYPES)}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder; choose another")
    folder = RunFolder(run)
    if (checkpoint := folder.open(step)) is None:
        raise InputError(f"{run} is not a run folder with a checkpoint")
    recipe = Recipe.model_validate(checkpoint.state.inputs.recipe)
    where = {"name": model, "revision": None} if model else {"revision": checkpoint.state.inputs.commit}
    settings = recipe.model.model_copy(update=where)
    try:
        source = SourceModel.open(settings)
        if source.fingerprint != checkpoint.state.inputs.model:
            raise InputError(f"model.name: {settings.name} is no longer the model that this run started from")
    except InputError as error:
        raise InputError(f"{error}. If the source model has moved, name it with --model") from None
    recipe = recipe.model_copy(update={"model": settings}) if model else recipe
    write_export(folder, checkpoint, source, recipe, out.resolve(), merge=merge, dtype=dtype or recipe.output.dtype)
    return out


def is_current(out: Path, step: int, dtype: str) -> bool:
    try:
        return bool(json.loads((out / STAMP).read_bytes()) == {"step": step, "dtype": dtype})
    except (OSError, ValueError):
        return False


def write_export(
    folder: RunFolder,
    checkpoint: Checkpoint,
    source: SourceModel,
    recipe: Recipe,
    out: Path,
    *,
    merge: bool,
    dtype: str,
) -> None:
    """An earlier export at `out` stays until the new one is whole."""
    partial, old = (out.with_name(f".{out.name}.{suffix}") for suffix in ("partial", "old"))
    trained = Trained(source, checkpoint.model_tensors, recipe.lora)
    try:
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)
        shutil.copytree(folder.tokenizer, partial)
        if recipe.lora and not merge:
            trained.write_adapter(partial, recipe.model, DTYPES[dtype])
        else:
            trained.write_model(partial, DTYPES[dtype])
        (partial / STAMP).write_text(json.dumps({"step": checkpoint.state.step, "dtype": dtype}) + "\n")
        for path in partial.iterdir():
            flush(path)
        if out.exists():
            out.rename(old)
        partial.rename(out)
    except OSError as error:
        raise TreadleError(f"{out} could not be written: {error}. {checkpoint.folder} is intact.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)
