"""`treadle.evaluate`."""

from collections.abc import Mapping
from typing import Any

from treadle.api.objects import Objects
from treadle.api.recipes import load_checked
from treadle.recipe.load import Overrides, RecipeLike
from treadle.runtime.api_functions import registered
from treadle.runtime.errors import InputError


def evaluate(
    recipe: RecipeLike, overrides: Overrides = (), *, step: int | None = None, quiet: bool = False
) -> dict[str, Any]:
    """Return the held-out metrics of a run's result, or of its checkpoint `step`. Step 0 is the untrained model."""
    objects = Objects()
    loaded = load_checked(recipe, _replacing_held_out(overrides), objects)
    if not loaded.data.evaluates:
        raise InputError("data.eval is required for an evaluation; add data.eval=FILE")
    from treadle.runs.folder import RunFolder
    from treadle.training.start import start

    with registered(objects.functions):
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
