"""The weights that learn at another rate than `optimizer.lr`: the towers' and LoRA's B matrices."""

from collections.abc import Callable

from treadle.models.lora.adapters import is_lora_b
from treadle.models.stock import Model, tower_weights, towers_of
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError


def lr_multipliers(recipe: Recipe, model: Model) -> Callable[[str], float]:
    """Return a function from a weight's name to the multiplier of its learning rate. `model` has no adapters yet."""
    tower_prefixes = tuple(f"{name}." for name in towers_of(model))
    tower_lr = recipe.towers.lr
    if not tower_prefixes and (keys := recipe.towers.changed("freeze", "lr")):
        raise InputError(f"towers.{keys[0]}: this model has no towers")
    if tower_lr is not None and not any(weight.requires_grad for _, weight, _ in tower_weights(model)):
        raise InputError("towers.lr has no effect: the towers are frozen, or no row has media for them")

    def multiplier(name: str) -> float:
        ratio = 1.0
        if tower_lr is not None and name.startswith(tower_prefixes):
            ratio = tower_lr / recipe.optimizer.lr
        if recipe.lora and is_lora_b(name):
            ratio *= recipe.lora.lr_ratio
        return ratio

    return multiplier
