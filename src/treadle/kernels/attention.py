"""Attention under a pack's layout. Queries, keys, values and results are [tokens, heads, size]."""

import functools
import importlib
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels import self_test
from treadle.kernels.cpu import attention as in_c
from treadle.kernels.layout import AttentionLayout, visible
from treadle.kernels.slots import PLATFORMS, UnsupportedReason, lacking

# The fewest queries in a tile, and the length up to which the causal kernel skips less than tiles do.
TILES = {"cpu": (96, 1024)}


@dataclass(frozen=True)
class AttentionRule:
    """One layer's way of scoring keys."""

    scale: float
    window: int | None = None  # a token sees this many, itself included
    cap: float | None = None  # scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # [heads], one more score that takes a share of the softmax and has no value
    dropout: float = 0.0
    caller: Any = None  # the attention module


Attend = Callable[[Tensor, Tensor, Tensor, AttentionLayout, AttentionRule], Tensor]


def reference(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    key = repeated(key, query.shape[1])
    value = repeated(value, query.shape[1])
    results = []
    for index, (q, k, v) in enumerate(_segments(layout, query, key, value)):
        if layout.blocks is None:
            mask = visible(q.shape[2], k.shape[2], rule.window, q.device)
        else:
            mask = layout.block_masks(torch.float32)[index] == 0
        results.append(explicit(q, k, v, mask, rule, sinks=(-1, 1)))
    return _joined(results)


def explicit(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rule: AttentionRule, sinks: tuple[int, int]) -> Tensor:
    """The formula, on [batch, heads, length, size]. `sinks` is their shape along the two middle dimensions."""
    scores = (q @ k.mT).float() * rule.scale
    if rule.cap:
        scores = rule.cap * torch.tanh(scores / rule.cap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if rule.sinks is not None:
        scores = torch.cat([scores, rule.sinks.float().view(*sinks, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    return F.dropout(scores.softmax(-1)[..., : k.shape[2]], rule.dropout).to(v.dtype) @ v


def sdpa(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    dtype = value.dtype
    on_cpu = query.device.type == "cpu"
    if on_cpu:  # there the fp32 kernel is the faster one
        query = query.float()
        key = key.float()
        value = value.float()
    else:  # there grouped heads can rule out the memory-efficient kernel
        key = repeated(key, query.shape[1])
        value = repeated(value, query.shape[1])
    with torch.autocast(query.device.type, enabled=False):
        results = [
            F.scaled_dot_product_attention(
                q, k, v, mask, rule.dropout, is_causal=mask is None, scale=rule.scale, enable_gqa=on_cpu
            )
            for q, k, v, mask in _tiles(layout, query, key, value, rule.window)
        ]
    return _joined(results).to(dtype)


def _tiles(
    layout: AttentionLayout, query: Tensor, key: Tensor, value: Tensor, window: int | None
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """Runs of queries, with the keys in their reach and their mask. A kernel computes all that a mask hides."""
    least, short = TILES.get(query.device.type, (1024, 0))
    rows = max(least, max(layout.lengths) // 16)
    for index, (q, k, v) in enumerate(_segments(layout, query, key, value)):
        queries = q.shape[2]
        keys = k.shape[2]
        if layout.blocks is not None:
            yield q, k, v, layout.block_masks(q.dtype)[index]
        # With more keys than queries, is_causal would align their starts, and not their ends.
        elif queries == keys <= (window or keys) and not rows < queries <= short:
            yield q, k, v, None
        else:
            end = keys - queries
            corner = layout.causal_mask(rows, window, q.dtype)
            for tile in q.chunk(math.ceil(queries / rows), 2):
                start = max(0, end + 1 - window) if window else 0
                end = end + tile.shape[2]
                yield tile, k[:, :, start:end], v[:, :, start:end], corner[-tile.shape[2] :, start - end :]


def _variable_length(kernel: Attend) -> Attend:
    """Such kernels take each segment's keys end to end, and want the values as wide as the keys."""

    @functools.wraps(kernel)
    def attend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
        key, value, size = layout.along_paths(key), layout.along_paths(value), value.shape[-1]
        if size == query.shape[-1]:
            return kernel(query, key, value, layout, rule)
        return kernel(query, key, F.pad(value, (0, query.shape[-1] - size)), layout, rule)[..., :size]

    return attend


def _bounds(layout: AttentionLayout) -> tuple[Tensor, Tensor, int, int]:
    return layout.bounds, layout.key_bounds, max(layout.lengths), max(layout.key_lengths)


@_variable_length
def varlen(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    options: dict = {"scale": rule.scale, "window_size": (rule.window - 1 if rule.window else -1, 0)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True
    else:
        key = repeated(key, query.shape[1])
        value = repeated(value, query.shape[1])
    result = varlen_attn(query, key, value, *_bounds(layout), **options)
    assert isinstance(result, Tensor)
    return result


def _flash(
    entry: str, query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule
) -> Tensor:
    result = importlib.import_module(PLATFORMS[entry].module).flash_attn_varlen_func(
        query,
        key,
        value,
        *_bounds(layout),
        softmax_scale=rule.scale,
        causal=True,
        window_size=(rule.window - 1, 0) if rule.window else (-1, -1),
        softcap=rule.cap or 0.0,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    return result[0] if isinstance(result, tuple) else result  # early builds of version 3 add the logsumexp


@_variable_length
def ascend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    from treadle.kernels.libraries.ascend import attention

    return attention(query, key, value, layout, rule.scale, rule.window)


def flex(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    from treadle.kernels.libraries.flex import attention

    return attention(query, key, value, layout, rule.scale, rule.window, rule.cap, rule.sinks)


def native(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    return in_c.attention(query, key, value, layout, rule.scale, rule.window)


BACKENDS: dict[str, Attend] = {
    **{entry: _variable_length(functools.partial(_flash, entry)) for entry in ("flash3", "flash2")},
    **{"varlen": varlen, "ascend": ascend, "flex": flex, "native": native, "sdpa": sdpa, "reference": reference},
}
# What each can do beyond causal attention in a window. `odd` is a head size that the flash kernels lack.
SERVES = {
    "flash3": {"cap"},
    "flash2": {"cap"},
    "varlen": set(),
    "ascend": set(),
    "flex": {"cap", "sinks", "blocks"},
    "native": {"fp32"},
    "sdpa": {"blocks", "fp32", "dropout", "odd"},
    "reference": {"cap", "sinks", "blocks", "fp32", "dropout", "odd"},
}


@dataclass(frozen=True)
class AttentionCall:
    """What a layer was seen to ask for."""

    rule: AttentionRule
    heads: int
    key_size: int
    value_size: int
    key_heads: int = 1


def obstacles(
    calls: list[AttentionCall], device: torch.device, dtype: torch.dtype, blocks: bool = False
) -> dict[str, UnsupportedReason]:
    asked = {
        "blocks": (blocks, "it cannot attend by blocks"),
        "cap": (any(call.rule.cap for call in calls), "the model caps its attention scores"),
        "sinks": (any(call.rule.sinks is not None for call in calls), "the model has attention sinks"),
        "fp32": (dtype == torch.float32, "it needs bf16 or fp16"),
        "dropout": (any(call.rule.dropout for call in calls), "the model has attention dropout"),
        "odd": (
            any(call.key_size % 8 or not call.value_size <= call.key_size <= 256 for call in calls),
            "it needs a head size that is a multiple of 8, up to 256",
        ),
    }

    def unsupported_reason(entry: str) -> UnsupportedReason:
        unserved = next((why for need, (applies, why) in asked.items() if applies and need not in SERVES[entry]), None)
        if entry not in PLATFORMS:
            return unserved
        tried = functools.partial(_trial, entry, calls, device, dtype, forest=blocks, blocks=blocks)
        return lacking(entry, device) or unserved or tried

    return {entry: unsupported_reason(entry) for entry in BACKENDS}


def forest_unsupported_reason(
    entry: str, calls: list[AttentionCall], device: torch.device, dtype: torch.dtype
) -> str | None:
    """Why segments cannot have parents with this entry, if they cannot."""
    if entry not in BACKENDS:
        return "samples go through the model one at a time"
    return _trial(entry, calls, device, dtype, forest=True) if entry in PLATFORMS else None


def _trial(entry: str, calls: list[AttentionCall], device: torch.device, dtype: torch.dtype, **how: bool) -> str | None:
    kinds = {(call.rule.window is None, call.key_size, call.value_size): call for call in calls}
    return next(filter(None, (disagreement(BACKENDS[entry], c, device, dtype, **how) for c in kinds.values())), None)


def disagreement(
    attend: Attend,
    call: AttentionCall,
    device: torch.device,
    dtype: torch.dtype,
    forest: bool = False,
    blocks: bool = False,
) -> str | None:
    """Try an entry on what a layer asks for. The window and the cap are made small enough to matter."""
    lengths = (149, 1, 118)
    window = None if blocks else call.rule.window and 5
    cap = call.rule.cap and 1.0
    labels = torch.arange(sum(lengths)) // 4 if blocks else None
    layout = AttentionLayout.of(lengths, (None, 0, 0) if forest else (), blocks=labels).to(device)

    def run(entry: Attend, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        return entry(query, key, value, layout, AttentionRule(0.5 * call.key_size**-0.5, window, cap, sinks))

    sizes = (call.heads, call.key_size), (call.key_heads, call.key_size), (call.key_heads, call.value_size)
    shapes = [*((sum(lengths), *size) for size in sizes), *[(call.heads,)] * (call.rule.sinks is not None)]
    return self_test.disagreement(
        functools.partial(run, attend), functools.partial(run, reference), shapes, device, dtype
    )


def repeated(shared: Tensor, heads: int) -> Tensor:
    """Each key or value head as often as it takes to make `heads`, next to its copies."""
    times = heads // shared.shape[1]
    return shared if times == 1 else shared[:, :, None].expand(-1, -1, times, -1).flatten(1, 2)


def _segments(layout: AttentionLayout, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each as [1, heads, length, size]. One split has a cheap backward pass, where a slice for each has not."""
    seen = (layout.along_paths(tensor).split(list(layout.key_lengths)) for tensor in (key, value))
    for pieces in zip(query.split(list(layout.lengths)), *seen, strict=True):
        yield tuple(piece.unsqueeze(0).transpose(1, 2) for piece in pieces)


def _joined(results: list[Tensor]) -> Tensor:
    return torch.cat([result.transpose(1, 2).squeeze(0) for result in results])
