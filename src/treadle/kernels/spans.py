"""An attention layout as one range of keys for each query, which is the form that tiled kernels read."""

import torch
from torch import Tensor

from treadle.kernels.layout import AttentionLayout


def spans(layout: AttentionLayout, window: int | None) -> tuple[Tensor, Tensor]:
    """Return the first and the last key that each token may attend to, as indices into `layout.along_paths(keys)`.

    Each is [tokens], int32.
    """
    positions = torch.arange(sum(layout.lengths), dtype=torch.int32, device=layout.bounds.device)
    next_segment = torch.searchsorted(layout.bounds, positions, right=True)
    firsts = layout.key_bounds[next_segment - 1]
    lasts = layout.key_bounds[next_segment] - 1
    if layout.blocks is not None:  # within the path, the block labels decide
        return firsts, lasts
    own = lasts - (layout.bounds[next_segment] - 1 - positions)
    if window:
        firsts = torch.maximum(firsts, own - (window - 1))
    return firsts, own if layout.ahead is None else own + layout.ahead
