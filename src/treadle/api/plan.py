"""`treadle.plan`."""

from typing import Any

from treadle.api.objects import Objects
from treadle.recipe.load import Overrides, RecipeLike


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
    from treadle.api.plan_report import plan_recipe

    return plan_recipe(loaded, device=device, memory=memory, data=data)
