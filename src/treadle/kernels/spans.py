"""A layout as one range of keys for each query, which is how tiled kernels read it."""

import torch
from torch import Tensor

from treadle.kernels.layout import AttentionLayout


def spans(layout: AttentionLayout, window: int | None) -> tuple[Tensor, Tensor]:
    """The first and last key that each token may see, among the keys along the paths. Each is [tokens], int32."""
    places = torch.arange(sum(layout.lengths), dtype=torch.int32, device=layout.bounds.device)
    ends = torch.searchsorted(layout.bounds, places, right=True)
    firsts = layout.key_bounds[ends - 1]
    lasts = layout.key_bounds[ends] - 1
    if layout.blocks is not None:  # their labels decide the rest
        return firsts, lasts
    lasts = lasts - (layout.bounds[ends] - 1 - places)
    return torch.maximum(firsts, lasts - (window - 1)) if window else firsts, lasts
