"""Which checkpoint a run goes on from, and whether it can: only if the steps so far would have been the same."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.optim.schedule import learning_rate
from treadle.parallel.mesh import Mesh
from treadle.recipe.settings import Recipe
from treadle.training.checkpoint import Checkpoint, Damaged, saved_steps
from treadle.training.inputs import Inputs

# Hardware and logging. The length of the run is checked by its effect on the rate, and paths by their contents.
FREE = (
    *("parallel", "kernels", "output", "recovery", "batch.micro_tokens", "data.eval", "train.eval_every"),
    *("train.precision", "train.device", "train.recompute", "train.deterministic", "train.compile"),
    *("train.steps", "train.epochs", "model", "data.train.path", "data.chat_template"),
    *(f"data.{key}" for key in ("fallback_template", "cache", "workers", "bad_rows", "train.name")),
    *(f"media.{key}" for key in ("dir", "max_mb", "max_seconds")),
    *(f"optimizer.muon.{key}" for key in ("dtype", "gram", "chunk_size", "warmup_step", "share_replicas")),
    *("eval", "lora.init", "objective.teacher", "objective.cache_reference"),
    *("sampler", "objective.num_generations_eval", "objective.log_groups", "objective.reward_num_workers"),
    *(f"objective.{key}" for key in ("reward_timeout", "tool_timeout", "shared_prompt", "skip_zero_advantage")),
)


def latest_whole(checkpoints: Path, mesh: Mesh, warn: Callable[[str], None]) -> Checkpoint | None:
    """The ranks share the reading. With only damaged ones the run does not start afresh: they may yet be restored."""

    def read(folder: Path) -> Checkpoint | str:
        try:
            return Checkpoint.open(folder).verify(mesh.rank, mesh.world)
        except Damaged as error:
            return str(error)

    problems: list[str] = []
    for folder in reversed(mesh.first(lambda: saved_steps(checkpoints)).values()):
        found = mesh.together(functools.partial(read, folder))
        seen = list(filter(None, mesh.gather(found if isinstance(found, str) else "")))
        if isinstance(found, Checkpoint) and not seen:
            for problem in problems:
                warn(f"{problem}; falling back to {folder.name}")
            return found
        problems.append(seen[0])
    if problems:
        raise InputError(f"{', and '.join(problems)}. None is whole: restore one, or choose another output.dir.")
    return None


def check_resumable(checkpoint: Checkpoint, now: Inputs) -> None:
    if change := next(_changes(checkpoint.state.inputs, now, checkpoint.state.step), None):
        raise InputError(
            f"{change}, so {checkpoint.folder} cannot be resumed. Undo the change, or choose another output.dir."
        )


def _changes(then: Inputs, now: Inputs, step: int) -> Iterator[str]:
    # Through today's types, so that a key added since has its default.
    old, new = Recipe.model_validate(then.recipe), Recipe.model_validate(now.recipe)
    if changed := list(_differences("", old.model_dump(mode="json"), new.model_dump(mode="json"))):
        yield ", and ".join(changed)
    if then.model != now.model:
        yield f"model.name: {new.model.name} has other weights or another config than {old.model.name} had"
    if then.teacher != now.teacher:
        yield "objective.teacher has other weights or another config than it had"
    for (_, before), (path, after) in zip(then.files, now.files, strict=False):
        if before != after:
            yield f"data.train: {path} differs from the file that was trained on"
    if len(then.files) != len(now.files):
        yield f"data.train has {len(now.files)} files where it had {len(then.files)}"
    if then.tokens != now.tokens:
        yield "The rows give other tokens now: their media, the chat template or the tokenizer has changed"
    key = "train.steps" if new.train.steps else "train.epochs"
    if now.total < step:
        yield f"{key} ends the run at step {now.total}, which is already past"
    rate = learning_rate
    if any(
        rate(old.optimizer, done, then.total) != rate(new.optimizer, done, now.total) for done in range(1, step + 1)
    ):
        yield f"{key} changes the length from {then.total} to {now.total} steps, and with it the rates already used"


def _differences(key: str, old: Any, new: Any) -> Iterator[str]:
    if key in FREE or old == new:
        return
    if key == "objective" and old["name"] != new["name"]:
        yield f"objective.name was {old['name']} and is now {new['name']}"
    elif isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(f"{key}.{name}".lstrip("."), old.get(name), new.get(name))
    elif key in ("data.train", "objective.rewards", "objective.tools") and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from _differences(key, *pair)
    elif not (
        isinstance(old, str) and ".py:" in old and Path(old).name == Path(str(new)).name
    ):  # the user's code may move, and change
        yield f"{key} was {old} and is now {new}"
