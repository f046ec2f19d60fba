"""The back ends of the attention slot. Queries, keys, values and outputs are [tokens, heads, head size]."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.cpu.attention import native_attention
from treadle.kernels.keep import keep
from treadle.kernels.layout import AttentionLayout, visible
from treadle.kernels.libraries import cudnn, flash
from treadle.kernels.two_way import attend_both_ways

# How SDPA splits a segment's queries into tiles, by device type. The first number is the fewest queries in a tile. Up
# to the second, a segment's length, tiles skip more masked work than SDPA's own causal kernel does.
TILES = {"cpu": (96, 1024)}


@dataclass(frozen=True)
class AttentionRule:
    """The settings of one layer's attention."""

    scale: float
    window: int | None = None  # the sliding window: a token attends to this many tokens, itself included
    cap: float | None = None  # the soft cap: scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # [heads], an extra logit that takes part in the softmax and has no value
    dropout: float = 0.0
    module: Any = None  # the attention module
    chunk: int | None = None  # chunked attention: a token attends only within its chunk of this many tokens
    two_way: bool = False  # whether the layout's two-way spans apply to this layer
    kv_layer: int | None = None  # the index of the earlier layer whose keys and values this one reuses

    @property
    def reach(self) -> int | None:
        """The most keys that a token attends to, itself and earlier ones, or None if there is no limit."""
        return self.window or self.chunk


Attend = Callable[[Tensor, Tensor, Tensor, AttentionLayout, AttentionRule], Tensor]


def _on_layers_layout(backend: Attend) -> Attend:
    """Give a back end the layout as this layer sees it, so that it need not read `rule.chunk` or `rule.two_way`."""

    @functools.wraps(backend)
    def attend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
        return backend(query, key, value, layout.for_layer(rule.chunk, rule.two_way), rule)

    return attend


def _along_paths(kernel: Attend) -> Attend:
    """Make a back end of a kernel that takes each segment's keys end to end, and knows `layout.causal` but no spans."""

    @_on_layers_layout
    @functools.wraps(kernel)
    def attend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
        def under_rule(q: Tensor, k: Tensor, v: Tensor, part: AttentionLayout) -> Tensor:
            return kernel(q, k, v, part, rule)

        key = layout.along_paths(key)
        value = layout.along_paths(value)
        return attend_both_ways(under_rule, query, key, value, layout, rule.window)

    return attend


@_on_layers_layout
def reference(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    """Compute eager attention, one segment at a time."""
    key = repeat_kv(layout.along_paths(key), query.shape[1])
    value = repeat_kv(layout.along_paths(value), query.shape[1])
    aheads = None if layout.ahead is None else layout.ahead.split(list(layout.lengths))
    results = []
    for index, (q, k, v) in enumerate(_segments(layout, query, key, value)):
        if layout.blocks is None:
            mask = visible(q.shape[2], k.shape[2], rule.window, q.device, aheads[index] if aheads else 0)
        else:
            mask = layout.block_masks(torch.float32)[index] == 0
        results.append(eager_attention(q, k, v, mask, rule, (-1, 1)))
    return _concatenate(results)


def eager_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rule: AttentionRule, sinks: tuple[int, int]
) -> Tensor:
    """Compute attention with the full score matrix, on [batch, heads, length, head size].

        softmax(scale * q @ k.T) @ v

    `mask` is true where a query may attend. `sinks` is the shape of the sinks along the two middle dimensions.
    """
    scores = (q @ k.mT).float() * rule.scale
    if rule.cap:
        scores = rule.cap * torch.tanh(scores / rule.cap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if rule.sinks is not None:
        sink_logits = rule.sinks.float().view(*sinks, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sink_logits], dim=-1)
    probs = scores.softmax(-1)[..., : k.shape[2]]
    return F.dropout(probs, rule.dropout).to(v.dtype) @ v


def sdpa(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    """Run torch's `scaled_dot_product_attention` on each segment, or on each tile of one."""
    dtype = value.dtype
    if query.device.type == "cpu":  # on a CPU the fp32 kernel is the fastest
        query = query.float()
        key = key.float()
        value = value.float()
    else:  # on an accelerator, grouped-query attention can rule out the memory-efficient kernel
        key = repeat_kv(key, query.shape[1])
        value = repeat_kv(value, query.shape[1])
    return _sdpa_on_tiles(query, key, value, layout, rule).to(dtype)


@_along_paths
def _sdpa_on_tiles(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    kernel: Callable[..., Tensor] = F.scaled_dot_product_attention
    if not rule.dropout:  # a recomputation has to draw the same random numbers
        kernel = functools.partial(keep, kernel)
    options = {"scale": rule.scale, "enable_gqa": query.device.type == "cpu"}
    with torch.autocast(query.device.type, enabled=False):
        results = [
            kernel(q, k, v, mask, rule.dropout, is_causal=mask is None and layout.causal, **options)
            for q, k, v, mask in _tiles(layout, query, key, value, rule.window)
        ]
    return _concatenate(results)


def _tiles(
    layout: AttentionLayout, query: Tensor, key: Tensor, value: Tensor, window: int | None
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """Yield tiles of queries, each with the keys and values that it can reach, and its mask if it needs one.

    SDPA computes every score that a mask hides, so each tile is given only the keys that it needs.
    """
    min_tile_rows, max_tiled_length = TILES.get(query.device.type, (1024, 0))
    tile_rows = max(min_tile_rows, max(layout.lengths) // 16)
    for index, (q, k, v) in enumerate(_segments(layout, query, key, value)):
        queries = q.shape[2]
        keys = k.shape[2]
        # With more keys than queries, is_causal would align their starts instead of their ends.
        is_causal = queries == keys and keys <= (window or keys)
        tiles_are_faster = tile_rows < queries <= max_tiled_length
        if layout.blocks is not None:
            yield q, k, v, layout.block_masks(q.dtype)[index]
        elif not layout.causal:
            yield q, k, v, layout.window_mask(queries, keys, window, q.dtype) if window and keys > window else None
        elif is_causal and not tiles_are_faster:
            yield q, k, v, None
        else:
            end = keys - queries
            mask = layout.causal_mask(tile_rows, window, q.dtype)
            for tile in q.chunk(math.ceil(queries / tile_rows), 2):
                start = max(0, end + 1 - window) if window else 0
                end = end + tile.shape[2]
                yield tile, k[:, :, start:end], v[:, :, start:end], mask[-tile.shape[2] :, start - end :]


def _variable_length(kernel: Attend) -> Attend:
    """Make a back end of a varlen kernel, which needs the values padded to the head size of the keys."""

    @_along_paths
    @functools.wraps(kernel)
    def attend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
        value_size = value.shape[-1]
        if value_size == query.shape[-1]:
            return kernel(query, key, value, layout, rule)
        value = F.pad(value, (0, query.shape[-1] - value_size))
        return kernel(query, key, value, layout, rule)[..., :value_size]

    return attend


@_variable_length
def varlen(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    return flash.torch_attention(query, key, value, layout, rule.scale, rule.window)


def _flash(backend: str) -> Attend:
    """Return the back end on one version of the flash-attention package."""

    def attend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
        settings = rule.scale, rule.window, rule.cap, rule.sinks
        return flash.package_attention(backend, query, key, value, layout, *settings)

    return _variable_length(attend)


def cudnn_from(min_tokens: int) -> Attend:
    """Return the back end that gives cuDNN the samples of at least `min_tokens` tokens."""

    def attend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
        return cudnn.attention(query, key, value, layout, rule.scale, rule.window, min_tokens)

    return _variable_length(attend)


@_variable_length
def ascend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    from treadle.kernels.libraries.ascend import attention

    return keep(attention, query, key, value, layout, rule.scale, rule.window)


@_on_layers_layout
def flex(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    from treadle.kernels.libraries.flex import attention

    return attention(query, key, value, layout, rule.scale, rule.window, rule.cap, rule.sinks)


@_on_layers_layout
def native(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    return keep(native_attention, query, key, value, layout, rule.scale, rule.window)


# Fastest first.
BACKENDS: dict[str, Attend] = {
    "flash3": _flash("flash3"),
    "flash4": _flash("flash4"),
    "cudnn": cudnn_from(cudnn.MIN_TOKENS),
    "flash2": _flash("flash2"),
    "varlen": varlen,
    "ascend": ascend,
    "flex": flex,
    "native": native,
    "sdpa": sdpa,
    "reference": reference,
}


@dataclass(frozen=True)
class AttentionCall:
    """The settings and shapes of one layer's attention, as observed in a forward pass."""

    rule: AttentionRule
    heads: int
    key_size: int
    value_size: int
    key_heads: int = 1


def repeat_kv(kv: Tensor, heads: int) -> Tensor:
    """Repeat each key or value head until there are `heads` of them, with the copies of a head side by side."""
    repeats = heads // kv.shape[1]
    return kv if repeats == 1 else kv[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2)


def _segments(layout: AttentionLayout, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield each segment's queries, keys and values, as [1, heads, length, head size]. Keys lie along the paths."""
    # One split has a cheap backward pass. A slice for each segment would not.
    keys, values = (tensor.split(list(layout.key_lengths)) for tensor in (key, value))
    for pieces in zip(query.split(list(layout.lengths)), keys, values, strict=True):
        yield tuple(piece.unsqueeze(0).transpose(1, 2) for piece in pieces)


def _concatenate(results: list[Tensor]) -> Tensor:
    """Join the segments' outputs into [tokens, heads, head size]."""
    return torch.cat([result.transpose(1, 2).squeeze(0) for result in results])
