"""The FlexAttention back end. It supports every layout, sliding windows, soft caps and sinks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from treadle.kernels.compiler import compiled
from treadle.kernels.keep import keep
from treadle.kernels.layout import AttentionLayout, sees_block
from treadle.kernels.spans import spans

TILE = 128


@functools.cache
def kernel() -> Callable[..., Any]:
    return compiled(flex_attention, fullgraph=True)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: AttentionLayout,
    scale: float,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Run compiled FlexAttention with the layout's block mask."""

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        assert cap
        return cap * torch.tanh(score / cap)

    mask = layout.cached(("block mask", window), lambda: block_mask(layout, window))
    inputs = (x.contiguous()[None].transpose(1, 2) for x in (query, layout.along_paths(key), layout.along_paths(value)))
    with torch.autocast(query.device.type, enabled=False):
        result, aux = keep(
            kernel(),
            *inputs,
            score_mod=capped if cap else None,
            block_mask=mask,
            scale=scale,
            enable_gqa=True,
            # Otherwise short packs compile a second, decoding kernel.
            kernel_options={"FORCE_USE_FLEX_ATTENTION": True},
            return_aux=AuxRequest(lse=sinks is not None),
        )
    if sinks is not None:  # scale by the share of the softmax that the sink does not take
        result = (result * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(result.dtype)
    return result.squeeze(0).transpose(0, 1)


def block_mask(layout: AttentionLayout, window: int | None) -> BlockMask:
    """Build the block mask from each query's range of keys, without ever making a [queries, keys] tensor."""
    queries = sum(layout.lengths)
    keys = sum(layout.key_lengths)
    firsts, lasts = spans(layout, window)
    firsts = _pad_to_tiles(firsts, keys)
    lasts = _pad_to_tiles(lasts, -1)
    starts = torch.arange(0, keys, TILE, device=firsts.device)  # of the tiles of keys
    min_first, max_first = firsts.view(-1, TILE).aminmax(dim=1, keepdim=True)
    min_last, max_last = lasts.view(-1, TILE).aminmax(dim=1, keepdim=True)
    touched = (min_first < starts + TILE) & (starts <= max_last)  # tiles in which some query attends to some key
    full = (max_first <= starts) & (starts + TILE - 1 <= min_last)  # tiles that need no mask

    def in_range(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (firsts[q] <= k) & (k <= lasts[q])

    mask_mod = in_range
    if layout.blocks is not None:
        query_labels = _pad_to_tiles(layout.blocks, 0)
        key_labels = _pad_to_tiles(layout.along_paths(layout.blocks), 0)
        full = full & False

        def mask_mod(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return in_range(batch, head, q, k) & sees_block(query_labels[q], key_labels[k])

    return BlockMask.from_kv_blocks(
        *_counts_and_indices(touched & ~full),
        *_counts_and_indices(full),
        BLOCK_SIZE=TILE,
        mask_mod=mask_mod,
        seq_lengths=(queries, keys),
    )


def _pad_to_tiles(values: Tensor, fill: int) -> Tensor:
    return F.pad(values, (0, -len(values) % TILE), value=fill)


def _counts_and_indices(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many tiles are set in each row, and their indices, as `BlockMask.from_kv_blocks` takes them."""
    tiles = tiles[None, None].int()
    return tiles.sum(-1, dtype=torch.int32), tiles.argsort(dim=-1, descending=True, stable=True).int()
