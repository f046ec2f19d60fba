"""Flex attention: any layout, with windows, caps and sinks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.utils.weak import WeakIdKeyDictionary

from treadle.kernels.compiler import compiled
from treadle.kernels.layout import AttentionLayout, sees_block
from treadle.kernels.spans import spans

TILE = 128

_masks = WeakIdKeyDictionary()  # for each layout and window, so that the layers share one


@functools.cache
def kernel() -> Callable[..., Any]:
    return compiled(flex_attention, whole=True)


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
    def capped(score: Tensor, *_: Tensor) -> Tensor:
        assert cap
        return cap * torch.tanh(score / cap)

    if window not in (masks := _masks.setdefault(layout, {})):
        masks[window] = block_mask(layout, window)
    inputs = (x.contiguous()[None].transpose(1, 2) for x in (query, layout.along_paths(key), layout.along_paths(value)))
    with torch.autocast(query.device.type, enabled=False):
        result, aux = kernel()(
            *inputs,
            score_mod=capped if cap else None,
            block_mask=masks[window],
            scale=scale,
            enable_gqa=True,
            kernel_options={"FORCE_USE_FLEX_ATTENTION": True},  # or short packs get a second kernel
            return_aux=AuxRequest(lse=sinks is not None),
        )
    if sinks is not None:  # the share of the softmax that the sink leaves
        result = (result * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(result.dtype)
    return result.squeeze(0).transpose(0, 1)


def block_mask(layout: AttentionLayout, window: int | None) -> BlockMask:
    """From the ends of each query's span, so that no [queries, keys] tensor is ever made."""
    queries = sum(layout.lengths)
    keys = sum(layout.key_lengths)
    firsts = _tiled(spans(layout, window)[0], keys)
    lasts = _tiled(spans(layout, window)[1], -1)
    starts = torch.arange(0, keys, TILE, device=firsts.device)
    (earliest, latest), (shortest, longest) = (x.view(-1, TILE).aminmax(dim=1, keepdim=True) for x in (firsts, lasts))
    touched = (earliest < starts + TILE) & (starts <= longest)
    full = (latest <= starts) & (starts + TILE - 1 <= shortest)

    def within(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (firsts[q] <= k) & (k <= lasts[q])

    sees = within
    if layout.blocks is not None:
        own = _tiled(layout.blocks, 0)
        others = _tiled(layout.along_paths(layout.blocks), 0)
        full = full & False

        def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return within(batch, head, q, k) & sees_block(own[q], others[k])

    return BlockMask.from_kv_blocks(
        *_listed(touched & ~full), *_listed(full), BLOCK_SIZE=TILE, mask_mod=sees, seq_lengths=(queries, keys)
    )


def _tiled(values: Tensor, fill: int) -> Tensor:
    return F.pad(values, (0, -len(values) % TILE), value=fill)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """How many each row has, and which."""
    tiles = tiles[None, None].int()
    return tiles.sum(-1, dtype=torch.int32), tiles.argsort(dim=-1, descending=True, stable=True).int()
