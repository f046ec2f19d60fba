"""Which checkpoint a run resumes from, and whether it can: only if the steps so far would have been the same."""

import functools
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from treadle.data.readers.digests import outline_digest
from treadle.data.readers.stream_edits import was_mended
from treadle.optim.schedule import learning_rate
from treadle.parallel.mesh import Mesh
from treadle.recipe.settings import Recipe
from treadle.runs.checkpoint.files import saved_steps
from treadle.runs.checkpoint.format import Checkpoint, DamagedCheckpoint
from treadle.runs.checkpoint.input_record import InputRecord
from treadle.runtime.errors import InputError

# The keys that may change in the middle of a run. An objective adds its own, in `free_on_resume`.
CHANGEABLE = (
    # Hardware, speed and logging.
    *("parallel", "kernels", "output", "recovery", "sampler", "batch.micro_tokens"),
    *("train.precision", "train.device", "train.recompute", "train.deterministic", "train.compile"),
    *(f"data.{key}" for key in ("cache", "workers", "bad_rows", "train.name")),
    *(f"optimizer.muon.{key}" for key in ("dtype", "gram", "chunk_size", "warmup_step", "share_replicas")),
    # Evaluation.
    *("eval", "data.eval", "train.eval_every"),
    # The length of the run, which is checked by its effect on the rate.
    *("train.steps", "train.epochs"),
    # Where things are, which is checked by their contents.
    *("model", "lora.init"),
    *(f"data.{key}" for key in ("train.path", "train.split", "train.files", "chat_template", "fallback_template")),
    *(f"media.{key}" for key in ("dir", "max_mb", "max_seconds")),
)
RESTART_ADVICE = "choose another output.dir, or start again with --overwrite"


def latest_intact(checkpoints: Path, mesh: Mesh, warn: Callable[[str], None]) -> Checkpoint | None:
    """Return the latest undamaged checkpoint, or None if there is no checkpoint. The ranks share the checking.

    If all are damaged it raises, rather than let the run start afresh, since the user may yet restore one.
    """

    def read(folder: Path) -> Checkpoint | str:
        try:
            return Checkpoint.open(folder).verify(mesh.rank, mesh.world)
        except DamagedCheckpoint as error:
            return str(error)

    problems: list[str] = []
    for folder in reversed(mesh.on_rank0(lambda: saved_steps(checkpoints)).values()):
        found = mesh.on_all_ranks(functools.partial(read, folder))
        own_damage = found if isinstance(found, str) else ""
        damage = [text for text in mesh.gather(own_damage) if text]
        if isinstance(found, Checkpoint) and not damage:
            for problem in problems:
                warn(f"{problem}; falling back to {folder.name}")
            return found
        problems.append(damage[0])
    if problems:
        raise InputError(f"{', and '.join(problems)}. None is whole: restore one, {RESTART_ADVICE}.")
    return None


def check_resumable(checkpoint: Checkpoint, now: InputRecord, evaluating: bool, stopped_early: bool) -> bool:
    """Refuse inputs with which the steps so far would have been different. Returns whether steps remain.

    `stopped_early` is whether `eval.patience` has ended the run.
    """
    then = checkpoint.state.inputs
    step = checkpoint.state.step
    # Through today's types, so that a key added since has its default.
    old = Recipe.model_validate(then.recipe)
    new = Recipe.model_validate(now.recipe)
    check_settings(checkpoint, new, evaluating)
    _refuse(checkpoint, _model_changes(then, now, old, new))
    files = _files_in_todays_terms(checkpoint, now, new)
    if checkpoint.format == 1 and _read_differently(then, now, files):
        same_length = (old.train.steps, old.train.epochs) == (new.train.steps, new.train.epochs)
        if evaluating or stopped_early or (step == then.total and same_length):
            return False
        raise InputError(
            "These rows give other tokens than when the run began. Either their template, tokenizer or media have "
            "changed, or this release has mended how such rows are read (see CHANGELOG.md). If the prompts have only "
            "gained a system, input or context column, the run goes on with data.columns.system=false "
            f"data.columns.input=false. {earlier_release_advice(checkpoint)}"
        )
    _refuse(checkpoint, _data_changes(then, now, files))
    if not _evaluates_another_file(old, new, evaluating):
        _refuse(checkpoint, _length_changes(then.total, now.total, old, new, step))
    return step < now.total and not stopped_early


def check_settings(checkpoint: Checkpoint, new: Recipe, evaluating: bool) -> None:
    """Refuse a change to a key that the steps so far depend on. This needs neither the data nor the model."""
    old = Recipe.model_validate(checkpoint.state.inputs.recipe)
    if bool(old.data.train) != bool(new.data.train):
        writer = "`treadle train`" if old.data.train else "a loop that called treadle.Trainer"
        run = shlex.quote(str(checkpoint.folder.parent.parent))
        key = "lora.init" if old.lora else "model.name"
        problem = (
            "so measure it with trainer.evaluate" if evaluating else f"and only that can resume it; {RESTART_ADVICE}"
        )
        raise InputError(
            f"output.dir: {checkpoint.folder} was saved by {writer}, {problem}. To use its weights here, run "
            f"`treadle export {run} --out DIR`, and set {key} to DIR, in another output.dir."
        )
    changeable = (*CHANGEABLE, "data.held_out") if _evaluates_another_file(old, new, evaluating) else CHANGEABLE
    if checkpoint.format == 1:  # these are the way to keep its tokens, which are compared too
        changeable = (*changeable, "data.columns", "data.train.columns")
    recorded = ""
    storage_changed = (old.train.weights, old.optimizer.bits) != (new.train.weights, new.optimizer.bits)
    if checkpoint.format == 1 or storage_changed:  # an earlier release may have imported the same file differently
        recipe = shlex.quote(str(checkpoint.folder.parent.parent / "recipe.yaml"))
        recorded = f" If your recipe is another tool's and is unchanged, go on with `treadle train {recipe}`."
    _refuse(checkpoint, _settings_changes(old, new, changeable), recorded)


def _evaluates_another_file(old: Recipe, new: Recipe, evaluating: bool) -> bool:
    """Return whether `treadle eval` measures a file in place of `data.held_out`, which makes an epoch look longer."""
    return evaluating and bool(old.data.held_out and new.data.eval)


def earlier_release_advice(checkpoint: Checkpoint) -> str:
    """Return the advice for a run of an earlier release whose rows this one reads differently, or refuses."""
    run = shlex.quote(str(checkpoint.folder.parent.parent))
    key = "lora.init" if checkpoint.state.inputs.recipe["lora"] else "model.name"
    return (
        f"{checkpoint.folder} is from an earlier release, and nothing of it is lost. To go on from its weights, run "
        f"`treadle export {run} --out DIR`, and train with {key}=DIR in another output.dir. To start again, add "
        "--overwrite."
    )


def _refuse(checkpoint: Checkpoint, changes: Iterator[str], more_advice: str = "") -> None:
    """Raise an `InputError` for the first of the changes, if there is any."""
    if change := next(changes, None):
        problem = f"{change}, so {checkpoint.folder} cannot be resumed."
        raise InputError(f"{problem} Undo the change, {RESTART_ADVICE}.{more_advice}")


def _settings_changes(old: Recipe, new: Recipe, changeable: tuple[str, ...]) -> Iterator[str]:
    changeable += tuple(f"objective.{key}" for key in new.objective.free_on_resume)
    if changed := list(_differences("", old.model_dump(mode="json"), new.model_dump(mode="json"), changeable)):
        yield ", and ".join(changed)
    if old.model.config != new.model.config:
        yield f"model.config was {old.model.config} and is now {new.model.config}"


def _model_changes(then: InputRecord, now: InputRecord, old: Recipe, new: Recipe) -> Iterator[str]:
    if then.model != now.model:
        yield f"model.name: {new.model.name} has other weights or another config than {old.model.name} had"
    if then.teacher != now.teacher:
        yield "objective.teacher has other weights or another config than it had"
    if then.digests.get("objective.reference") != now.digests.get("objective.reference"):
        yield "objective.reference has other weights or another config than it had"

    before = old.lora.init if old.lora else None
    after = new.lora.init if new.lora else None
    if "lora.init" in then.digests and "lora.init" in now.digests:
        same_adapter = then.digests["lora.init"] == now.digests["lora.init"]
    else:  # the adapter is gone, or format 1 recorded only its path, which may then change only by a move
        moved = bool(before) and "lora.init" in now.digests and not Path(str(before)).exists()
        same_adapter = before == after or moved
    if not same_adapter:
        yield f"lora.init: {after or 'no adapter'} is not what the run began with ({before or 'no adapter'})"


def _files_in_todays_terms(checkpoint: Checkpoint, now: InputRecord, new: Recipe) -> list[tuple[str, str]]:
    """Return the recorded training files, with today's digest for each streamed one that counts as the same."""
    files = list(checkpoint.state.inputs.files)
    if not new.data.stream:
        return files
    for index, ((name, before), (path, after)) in enumerate(zip(files, now.files, strict=False)):
        if before == after:
            continue
        if (checkpoint.format == 1 and before == outline_digest(path)) or was_mended(new, path, before):
            files[index] = (name, after)
    return files


def _read_differently(then: InputRecord, now: InputRecord, files: list[tuple[str, str]]) -> bool:
    """Return whether the same files, or those of them that still count as training data, give other tokens."""
    no_new_file = {digest for _, digest in now.files} <= {digest for _, digest in files}
    return no_new_file and then.tokens != now.tokens


def _data_changes(then: InputRecord, now: InputRecord, files: list[tuple[str, str]]) -> Iterator[str]:
    if len(files) != len(now.files):
        yield f"data.train has {len(now.files)} files where it had {len(files)}"
    for (_, before), (path, after) in zip(files, now.files, strict=False):
        if before != after:
            yield f"data.train: {path} differs from the file that was trained on"
    if then.tokens != now.tokens:
        yield "The rows give other tokens now: their media, data.transform, the chat template or the tokenizer changed"


def _length_changes(before: int, after: int, old: Recipe, new: Recipe, step: int) -> Iterator[str]:
    key = "train.steps" if new.train.steps else "train.epochs"
    if after < step and new.data.train:  # a loop over a `Trainer` may go on past the planned length
        yield f"{key} ends the run at step {after}, which is already past"
    steps = range(1, step + 1)
    if any(learning_rate(old.optimizer, done, before) != learning_rate(new.optimizer, done, after) for done in steps):
        yield f"{key} changes the length from {before} to {after} steps, and with it the rates already used"


def _differences(key: str, old: Any, new: Any, changeable: tuple[str, ...]) -> Iterator[str]:
    """Yield, in words, each change under `key` that a resume does not allow."""
    if key in changeable or old == new:
        return
    if key == "objective" and old["name"] != new["name"]:
        yield f"objective.name was {old['name']} and is now {new['name']}"
    elif key == "objective.reference" and isinstance(old, dict) and isinstance(new, dict):
        return  # two named models, which their digests compare
    elif key == "data.overlong" and {old, new} == {"auto", "turns"}:
        return  # the same tokens: only `auto` stops when it loses too many
    elif isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(f"{key}.{name}".lstrip("."), old.get(name), new.get(name), changeable)
    elif key in ("data.train", "objective.rewards", "objective.tools") and len(old) == len(new):
        for before, after in zip(old, new, strict=True):
            yield from _differences(key, before, after, changeable)
    elif not _same_function(old, new):
        yield f"{key} was {old} and is now {new}"


def _same_function(old: Any, new: Any) -> bool:
    """Return whether both name one function in a file of the user's, which may move, and change."""
    return isinstance(old, str) and ".py:" in old and Path(old).name == Path(str(new)).name
