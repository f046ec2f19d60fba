"""What is special about the attention of a few families."""

from typing import Any

import torch
from torch import Tensor, nn

# The decoders in which an image attends to itself both ways only in the sliding layers. In others it does in all.
TWO_WAY_ONLY_IF_SLIDING = ("gemma4_text", "gemma4_unified_text")
# The keyword with which a layer passes its attention a factor for each token's queries, [1, tokens].
QUERY_SCALE = "treadle_query_scale"


def attends_both_ways(config: Any, window: int | None) -> bool:
    """Return whether two-way spans apply to a decoder's layers with this sliding window."""
    return window is not None or config.model_type not in TWO_WAY_ONLY_IF_SLIDING


def take_temperature_from_positions(layers: nn.ModuleList) -> None:
    """Make Llama 4's layers without RoPE scale each query by its position in its sample.

    Their own code goes by the index in the row, which in a pack counts the earlier samples too.
    """
    for layer in layers:
        attention: Any = getattr(layer, "self_attn", None)
        if getattr(attention, "attn_temperature_tuning", False) and not attention.use_rope:
            attention.attn_temperature_tuning = False
            layer.register_forward_pre_hook(_pass_query_scale, with_kwargs=True)


def _pass_query_scale(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Add the queries' scale to a layer's arguments: 1 + attn_scale * log(1 + floor((position + 1) / floor_scale))."""
    attention: Any = layer.self_attn
    positions: Tensor = kwargs["position_ids"].float()
    scale = torch.log1p(torch.floor((positions + 1) / attention.floor_scale)) * attention.attn_scale + 1
    return args, kwargs | {QUERY_SCALE: scale}
