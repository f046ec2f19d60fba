"""From a checkpoint to a folder that stock transformers or PEFT loads. It needs no device and no other rank."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle import hub
from treadle.errors import InputError, TreadleError
from treadle.llada2 import TYPES, is_llada2
from treadle.models.export import DTYPES, Trained
from treadle.models.weights import SourceModel
from treadle.recipe.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.training.card import model_card
from treadle.training.checkpoint import Checkpoint, Damaged, flush, saved_steps
from treadle.training.folder import RunFolder

STAMP = "treadle.json"


def export_run(
    run: Path,
    out: Path,
    step: int | None,
    merge: bool,
    dtype: str | None,
    model: str | None = None,
    experts: str | None = None,
) -> Path:
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"dtype: {dtype} is not one of {', '.join(DTYPES)}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder; choose another")
    if experts is not None and experts not in TYPES:
        raise InputError(f"experts: {experts} is not one of {', '.join(TYPES)}")
    folder = RunFolder(run)
    if (run / "config.json").is_file() and not folder.checkpoints.exists() and step is None:
        source = _check_experts(SourceModel.open(ModelSettings(name=str(run.resolve()))), experts)
        with _replacing(out.resolve(), run) as partial:
            partial.mkdir(parents=True)
            for template in run.glob("chat_template*"):
                shutil.copyfile(template, partial / template.name)
            Trained(source, {}, None).write_model(partial, DTYPES[dtype or "auto"], experts)
        return out
    try:
        if (checkpoint := folder.open(step)) is None:
            raise InputError(f"{run} is not a run folder with a checkpoint")
        checkpoint.verify()
    except Damaged as error:
        steps = ", ".join(map(str, saved_steps(folder.checkpoints)))
        raise InputError(f"{error}. Name another with --step; the run has {steps}") from None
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
    if experts and recipe.lora and not merge:
        raise InputError("experts: an adapter has no experts; merge it")
    source = _check_experts(source, experts).prepared(
        checkpoint.state.inputs.new_tokens, recipe.quantised, checkpoint.state.inputs.frozen
    )
    dtype = dtype or recipe.output.dtype
    write_export(folder, checkpoint, source, recipe, out.resolve(), merge=merge, dtype=dtype, experts=experts)
    return out


def _check_experts(source: SourceModel, experts: str | None) -> SourceModel:
    if experts and not is_llada2(source.config):
        raise InputError("experts: only LLaDA2 models have two layouts")
    return source


def export_step(
    recipe: Recipe, source: SourceModel, folder: RunFolder, step: int, final: bool = False, old: bool = False
) -> None:
    """A step's checkpoint to `exports/`, or as the `final` one to `model/`.

    An `old` one has lain on the disk: it may have been exported already, or have been damaged.
    """
    out = folder.model if final else folder.path / "exports" / f"step-{step}"
    if not (old and is_current(out, step, recipe.output.dtype)):
        checkpoint = folder.open(step)
        assert checkpoint is not None
        checkpoint = checkpoint.verify() if old else checkpoint
        write_export(folder, checkpoint, source, recipe, out, merge=False, dtype=recipe.output.dtype)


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
    experts: str | None = None,
) -> None:
    trained = Trained(source, checkpoint.model_tensors, recipe.lora)
    with _replacing(out, checkpoint.folder) as partial:
        shutil.copytree(folder.tokenizer, partial)
        if recipe.lora and not merge:
            trained.write_adapter(partial, recipe.model, DTYPES[dtype])
        else:
            trained.write_model(partial, DTYPES[dtype], experts)
        card = model_card(folder, checkpoint, recipe, _loader(source, recipe), merge)
        (partial / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")
        (partial / STAMP).write_text(json.dumps({"step": checkpoint.state.step, "dtype": dtype}) + "\n")


def _loader(source: SourceModel, recipe: Recipe) -> str | None:
    """transformers' class for it, unless that would need the model's own code or would decode it wrongly."""
    unusual = source.trust_remote_code or is_llada2(source.config) or recipe.objective.name == "diffusion"
    return None if unusual else str(hub.auto_class(source.config).__name__)


@contextmanager
def _replacing(out: Path, origin: Path) -> Iterator[Path]:
    """A folder to make and fill. An earlier export at `out` stays until the new one is whole."""
    partial, old = (out.with_name(f".{out.name}.{suffix}") for suffix in ("partial", "old"))
    try:
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)
        yield partial
        for path in partial.iterdir():
            flush(path)
        if out.exists():
            out.rename(old)
        partial.rename(out)
        flush(out.parent)
    except OSError as error:
        raise TreadleError(f"{out} could not be written: {error}. {origin} is intact.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)
