"""The Python API. Each function does what the command of its name does, and imports torch only when called."""

import os
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from treadle.api.objects import Objects, Overrides
from treadle.data.readers.files import check_files
from treadle.parallel.launch.cluster import find_place
from treadle.recipe.load import RecipeLike
from treadle.recipe.sections.values import ExportDtype
from treadle.recipe.settings import Recipe
from treadle.runs.format1 import recorded_defaults
from treadle.runtime import terminal
from treadle.runtime.caller import lending
from treadle.runtime.errors import InputError
from treadle.runtime.extras import require
from treadle.runtime.user_imports import check_exists


@dataclass(frozen=True)
class Result:
    folder: Path
    model: Path
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl


def checked(
    recipe: RecipeLike, overrides: Overrides, objects: Objects | None = None, overwrite: bool = False
) -> Recipe:
    """Load a recipe, with all the checks that need no heavy import. Its Python functions are left in `objects`.

    Where a default has changed since the run in `output.dir` began, the key gets the value that the run recorded.
    """
    objects = objects or Objects()
    loaded = objects.load(recipe, overrides)
    if not overwrite and (recorded := recorded_defaults(Path(loaded.output.dir), loaded.objective.name)):
        loaded = objects.load(recipe, overrides, recorded)
    if find_place().world == 1:  # ranks look once they have met, or the others would wait for one that has left
        check_files(loaded.data.train, "data.train")
        check_files(loaded.data.eval or (), "data.eval")
        for key, path in loaded.data.code:
            check_exists(path, f"data.{key}")
        for key, path in loaded.objective.code:
            check_exists(path, f"objective.{key}")
    return loaded


def train(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    callbacks: Sequence[Callable[[dict[str, Any]], Any]] = (),
    overwrite: bool = False,
) -> Result:
    """Train, or resume. `recipe` is a `Recipe`, a mapping or the path of a YAML file.

    `overrides` is a list of `key=value`, or a mapping with such keys. In a mapping, data may be rows or a
    `datasets.Dataset`, and rewards may be functions. Each callback gets each step's metrics, and may return "stop".
    With `overwrite`, the files of an earlier run in `output.dir` are deleted, and the run starts again.
    """
    began = time.time()
    objects = Objects()
    if callable(callbacks) or not all(map(callable, callbacks)):
        raise InputError("callbacks: give a list of functions, each of which takes a step's metrics")
    loaded = checked(recipe, overrides, objects, overwrite)
    for tracker in loaded.output.trackers:
        require(tracker, "output.trackers")
    from treadle.runs.folder import RunFolder
    from treadle.runs.overwrite import advising_resume
    from treadle.training.start import start

    limit = loaded.recovery.time_limit
    names = list(map(objects.name, callbacks))
    token = secrets.token_hex(8) if overwrite else None
    folder = RunFolder.of(loaded)
    with lending(objects.functions), advising_resume(folder, token):
        start(loaded, callbacks=names, deadline=limit and began + limit, overwrite=token)
    return Result(folder.path, folder.model, folder.metrics())


def evaluate(
    recipe: RecipeLike, overrides: Overrides = (), *, step: int | None = None, quiet: bool = False
) -> dict[str, Any]:
    """Return the held-out metrics of a run's result, or of its checkpoint `step`. Step 0 is the untrained model."""
    loaded = checked(recipe, _replacing_held_out(overrides), objects := Objects())
    if not loaded.data.evaluates:
        raise InputError("data.eval is required for an evaluation; add data.eval=FILE")
    from treadle.runs.folder import RunFolder
    from treadle.training.start import start

    with lending(objects.functions):
        start(loaded, evaluating=True, step=step, quiet=quiet)
    return dict(RunFolder.of(loaded).note("evaluation"))


def _replacing_held_out(overrides: Overrides) -> Overrides:
    """Let an override of `data.eval` take the place of a recipe's `data.held_out`."""
    if isinstance(overrides, Mapping):
        return {"data.held_out": None, **overrides} if overrides.get("data.eval") is not None else overrides
    if isinstance(overrides, str):  # it is refused later
        return overrides
    given = list(overrides)
    keys = {override.partition("=")[0] for override in given if override != "data.eval=null"}
    return [*given, "data.held_out=null"] if "data.eval" in keys and "data.held_out" not in keys else given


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
    from treadle.runs.export.writer import export_run

    source = None if model is None else str(Path(model).absolute()) if Path(model).is_dir() else os.fspath(model)
    exported = export_run(Path(run), Path(out), step, merge, dtype, source, experts)
    if exported.step:
        terminal.say(f"Exported {exported.step}.")
    if exported.note:
        terminal.say(exported.note)
    return exported.path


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
    from treadle.api.chat import open_chat
    from treadle.sampling.chat import GenerationOptions

    options = GenerationOptions(max_tokens, temperature, threshold=threshold)
    media = {"images": images, "videos": videos, "audios": audios}
    with open_chat(os.fspath(model), trust_remote_code, system=system, precision=precision) as chat:
        return chat.answer(prompt, options, media=media).text


def verify(recipe: RecipeLike, overrides: Overrides = ()) -> list[dict[str, str]]:
    """Check the invariants on a recipe. Each check has a `name`, a `status` (pass, fail or skipped) and a `detail`."""
    loaded = checked(recipe, overrides, objects := Objects())
    from treadle.verification.checks import run_checks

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
    from treadle.planning.layout_search import plan_recipe

    return plan_recipe(loaded, device=device, memory=memory, data=data)
