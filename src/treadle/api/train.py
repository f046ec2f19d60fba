"""`treadle.train`."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.api.objects import Objects
from treadle.api.recipes import load_checked
from treadle.recipe.load import Overrides, RecipeLike
from treadle.runtime.api_functions import registered
from treadle.runtime.errors import InputError
from treadle.runtime.extras import require


@dataclass(frozen=True)
class Result:
    folder: Path
    model: Path
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl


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
    loaded = load_checked(recipe, overrides, objects, overwrite)
    for tracker in loaded.output.trackers:
        require(tracker, "output.trackers")
    from treadle.runs.folder import RunFolder
    from treadle.runs.overwrite import advising_resume
    from treadle.training.start import start

    limit = loaded.recovery.time_limit
    names = list(map(objects.name, callbacks))
    token = secrets.token_hex(8) if overwrite else None
    folder = RunFolder.of(loaded)
    with registered(objects.functions), advising_resume(folder, token):
        start(loaded, callbacks=names, deadline=limit and began + limit, overwrite=token)
    return Result(folder.path, folder.model, folder.metrics())
