"""The Python API. Each function does what the command of its name does, and imports torch only when called."""

import json
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from treadle.caller import lending
from treadle.data.files import check_files
from treadle.errors import InputError
from treadle.extras import require
from treadle.imports import check_exists
from treadle.objects import Objects, Overrides
from treadle.parallel.cluster import find_place
from treadle.recipe.load import RecipeLike
from treadle.recipe.settings import Recipe
from treadle.recipe.values import ExportDtype


@dataclass(frozen=True)
class Result:
    folder: Path
    model: Path
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl


def checked(recipe: RecipeLike, overrides: Overrides, objects: Objects | None = None) -> Recipe:
    """All the checks that need no heavy import. The recipe's Python functions are left in `objects`."""
    loaded = (objects or Objects()).load(recipe, overrides)
    if find_place().world == 1:  # ranks look once they have met, or the others would wait for one that has left
        check_files(loaded.data.train, "data.train")
        check_files(loaded.data.eval or (), "data.eval")
        for key, path in loaded.objective.code:
            check_exists(path, f"objective.{key}")
    return loaded


def train(
    recipe: RecipeLike, overrides: Overrides = (), *, callbacks: Sequence[Callable[[dict[str, Any]], Any]] = ()
) -> Result:
    """Train, or resume. `recipe` is a `Recipe`, a mapping or the path of a YAML file.

    `overrides` is a list of `key=value`, or a mapping with such keys. In a mapping, data may be rows or a
    `datasets.Dataset`, and rewards may be functions. Each callback gets each step's metrics, and may return "stop".
    """
    began, objects = time.time(), Objects()
    if callable(callbacks) or not all(map(callable, callbacks)):
        raise InputError("callbacks: give a list of functions, each of which takes a step's metrics")
    loaded = checked(recipe, overrides, objects)
    for tracker in loaded.output.trackers:
        require(tracker, "output.trackers")
    from treadle.training.folder import RunFolder
    from treadle.training.start import start

    limit, names = loaded.recovery.time_limit, list(map(objects.name, callbacks))
    with lending(objects.functions):
        start(loaded, callbacks=names, deadline=limit and began + limit)
    folder = RunFolder.of(loaded)
    return Result(folder.path, folder.model, folder.metrics())


def evaluate(
    recipe: RecipeLike, overrides: Overrides = (), *, step: int | None = None, quiet: bool = False
) -> dict[str, Any]:
    """The held-out metrics of a run's result, or of its checkpoint `step`. Step 0 is the model before training."""
    loaded = checked(recipe, overrides, objects := Objects())
    if not loaded.data.evaluates:
        raise InputError("data.eval is required for an evaluation")
    from treadle.training.folder import EVALUATION, RunFolder
    from treadle.training.start import start

    with lending(objects.functions):
        start(loaded, evaluating=True, step=step, quiet=quiet)
    return dict(json.loads((RunFolder.of(loaded).path / EVALUATION).read_bytes()))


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
    """Write a run's checkpoint, by default its latest, as a transformers or PEFT folder.

    `model` is where the run's source model is now, if it has moved. `experts` is the layout of a LLaDA2 model's; to
    convert one, give its folder as `run`.
    """
    from treadle.training.export import export_run

    source = None if model is None else str(Path(model).absolute()) if Path(model).is_dir() else os.fspath(model)
    return export_run(Path(run), Path(out), step, merge, dtype, source, experts)


def generate(
    model: str | os.PathLike[str],
    prompt: str,
    *,
    system: str | None = None,
    max_tokens: int = 256,
    temperature: float = 0.0,
    precision: str = "auto",
    trust_remote_code: bool = False,
    threshold: float | None = None,
    images: Sequence[Any] = (),
    videos: Sequence[Any] = (),
    audios: Sequence[Any] = (),
) -> str:
    """One answer from a run folder, an export or a hub name. `threshold` is a diffusion model's.

    Media are paths, addresses or bytes. They go where the prompt says `<image>`, `<video>` or `<audio>`, or before it.
    """
    from treadle.sampling.chat import Chat, Wishes

    return (
        Chat(os.fspath(model), trust_remote_code, system=system, precision=precision)
        .answer(
            prompt,
            Wishes(max_tokens, temperature, threshold=threshold),
            media={"images": images, "videos": videos, "audios": audios},
        )
        .text
    )


def verify(recipe: RecipeLike, overrides: Overrides = ()) -> list[dict[str, str]]:
    """Check the invariants on a recipe. Each check has a `name`, a `status` (pass, fail or skipped) and a `detail`."""
    loaded = checked(recipe, overrides, objects := Objects())
    from treadle.checks.verify import run_checks

    with lending(objects.functions):
        return [vars(check) for check in run_checks(loaded)]


def plan(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    device: str | None = None,
    memory: float | None = None,
    data: bool = True,
) -> dict[str, Any]:
    """Predict each rank's memory, and pick a layout. `device` is a kind, and `memory` the GB of one."""
    loaded = Objects().load(recipe, overrides)
    from treadle.checks.plan import plan_recipe

    return plan_recipe(loaded, device=device, memory=memory, data=data)
