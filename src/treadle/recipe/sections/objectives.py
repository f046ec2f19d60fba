"""Being moved to `recipe/objectives/`."""

from treadle.recipe.objectives.diffusion import DiffusionSettings

__all__ = ["DiffusionSettings"]
