"""In the last layer, a token without a target is needed only for its keys and values."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from treadle.models.attention import wanted_tokens
from treadle.models.families.names import AFTER_ATTENTION
from treadle.models.moe import experts_of
from treadle.models.patching import wrap_forward
from treadle.models.stock import Model, layers_of


def prune_last_layer(model: Model, short_of_memory: Callable[[], bool] = lambda: False) -> None:
    """Make the last layer skip the tokens without a target, after attention.

    An MoE layer is left alone, because its balance loss counts every token. Pruning copies the wanted tokens, so while
    memory is short it is done only if they are few.
    """
    layer = layers_of(model)[-1]
    if experts_of(layer):
        return
    wanted: Tensor | None = None

    def record_wanted(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal wanted  # activation checkpointing sets it again when it recomputes the layer
        wanted = wanted_tokens([*args, *kwargs.values()])
        return forward(*args, **kwargs)

    def on_wanted_only(forward: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if wanted is None or (short_of_memory() and 4 * len(wanted) > x.shape[1]):
            return forward(x, *args, **kwargs)
        y = forward(x.index_select(1, wanted), *args, **kwargs)
        return y.new_zeros(*x.shape[:2], y.shape[2]).index_copy(1, wanted, y)

    wrap_forward(layer, record_wanted)
    vars(layer)["treadle_pruned"] = True
    for name, module in layer.named_modules():
        if name.rpartition(".")[2] in AFTER_ATTENTION:
            wrap_forward(module, on_wanted_only)


def is_pruned(layer: nn.Module) -> bool:
    """Return whether `prune_last_layer` has changed this layer."""
    return "treadle_pruned" in vars(layer)
