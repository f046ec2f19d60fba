"""The Python API. Each function does what the command of its name does, and imports torch only when called."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from treadle.data.files import check_files
from treadle.errors import InputError
from treadle.imports import check_exists
from treadle.parallel.cluster import find_place
from treadle.recipe.load import RecipeLike, load_recipe
from treadle.recipe.settings import Recipe
from treadle.recipe.values import ExportDtype


@dataclass(frozen=True)
class Result:
    folder: Path
    model: Path
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl


def checked(recipe: RecipeLike, overrides: Iterable[str]) -> Recipe:
    """All the checks that need no heavy import."""
    loaded = load_recipe(recipe, overrides)
    if find_place().world == 1:  # ranks look once they have met, or the others would wait for one that has left
        check_files(loaded.data.train, "data.train")
        check_files(loaded.data.eval or (), "data.eval")
        for key, path in loaded.objective.code:
            check_exists(path, f"objective.{key}")
    return loaded


def train(recipe: RecipeLike, overrides: Iterable[str] = ()) -> Result:
    """Train, or resume. `recipe` is a `Recipe`, a mapping or the path of a YAML file; overrides are `key=value`."""
    loaded = checked(recipe, overrides)
    from treadle.training.folder import RunFolder
    from treadle.training.start import start

    start(loaded)
    folder = RunFolder.of(loaded)
    return Result(folder.path, folder.model, folder.metrics())


def evaluate(
    recipe: RecipeLike, overrides: Iterable[str] = (), *, step: int | None = None, quiet: bool = False
) -> dict[str, Any]:
    """The held-out metrics of a run's result, or of its checkpoint `step`. Step 0 is the model before training."""
    loaded = checked(recipe, overrides)
    if not loaded.data.evaluates:
        raise InputError("data.eval is required for an evaluation")
    from treadle.training.folder import EVALUATION, RunFolder
    from treadle.training.start import start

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
        Chat(os.fspath(model), trust_remote_code, system=system)
        .answer(
            prompt,
            Wishes(max_tokens, temperature, threshold=threshold),
            media={"images": images, "videos": videos, "audios": audios},
        )
        .text
    )


def verify(recipe: RecipeLike, overrides: Iterable[str] = ()) -> list[dict[str, str]]:
    """Check the invariants on a recipe. Each check has a `name`, a `status` (pass, fail or skipped) and a `detail`."""
    loaded = checked(recipe, overrides)
    from treadle.checks.verify import run_checks

    return [vars(check) for check in run_checks(loaded)]
