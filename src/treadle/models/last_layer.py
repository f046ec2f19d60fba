"""In the last layer, a token without a target is needed only for its keys and values."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from treadle.models.attention import places_wanted
from treadle.models.moe import experts_of
from treadle.models.stock import Model, layers_of, wrap_forward

AFTER_ATTENTION = ("o_proj", "mlp")  # they go token by token. The probe checks that


def prune_last_layer(model: Model) -> None:
    """But for a mixture's, whose balance counts every token."""
    layer = layers_of(model)[-1]
    wanted = list[Tensor | None]([None])
    if set(experts_of(model).values()) & set(layer.modules()):
        return

    def noting(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:  # again in a recomputation
        wanted[0] = places_wanted([*args, *kwargs.values()])
        return forward(*args, **kwargs)

    def only_there(forward: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (places := wanted[0]) is None:
            return forward(x, *args, **kwargs)
        y = forward(x.index_select(1, places), *args, **kwargs)
        return y.new_zeros(*x.shape[:2], y.shape[2]).index_copy(1, places, y)

    wrap_forward(layer, noting)
    for name, module in layer.named_modules():
        if name.rpartition(".")[2] in AFTER_ATTENTION:
            wrap_forward(module, only_there)
