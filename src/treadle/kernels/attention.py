"""Attention under a pack's layout. Queries, keys, values and results are [tokens, heads, size]."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.errors import first_line
from treadle.kernels.layout import Layout


@dataclass(frozen=True)
class Rule:
    """One layer's way of scoring keys."""

    scale: float
    window: int | None = None  # a token sees this many, itself included
    cap: float | None = None  # scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # [heads], one more score that takes a share of the softmax and has no value
    dropout: float = 0.0
    caller: Any = None  # the attention module


Attend = Callable[[Tensor, Tensor, Tensor, Layout, Rule], Tensor]


def reference(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
    key, value = repeated(key, query.shape[1]), repeated(value, query.shape[1])
    results = []
    for index, (q, k, v) in enumerate(_segments(layout, query, key, value)):
        if layout.blocks is None:
            mask = visible(q.shape[2], k.shape[2], rule.window, q.device)
        else:
            mask = layout.block_masks(torch.float32)[index] == 0
        results.append(explicit(q, k, v, mask, rule, sinks=(-1, 1)))
    return _joined(results)


def explicit(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rule: Rule, sinks: tuple[int, int]) -> Tensor:
    """The formula, on [batch, heads, length, size]. `sinks` is their shape along the two middle dimensions."""
    scores = (q @ k.mT).float() * rule.scale
    if rule.cap:
        scores = rule.cap * torch.tanh(scores / rule.cap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if rule.sinks is not None:
        scores = torch.cat([scores, rule.sinks.float().view(*sinks, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    return F.dropout(scores.softmax(-1)[..., : k.shape[2]], rule.dropout).to(v.dtype) @ v


def sdpa(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
    dtype, on_cpu = value.dtype, query.device.type == "cpu"
    if on_cpu:  # there the fp32 kernel is the faster one
        query, key, value = query.float(), key.float(), value.float()
    else:  # there grouped heads can rule out the memory-efficient kernel
        key, value = repeated(key, query.shape[1]), repeated(value, query.shape[1])
    results = []
    with torch.autocast(query.device.type, enabled=False):
        for index, (q, k, v) in enumerate(_segments(layout, query, key, value)):
            mask = None if layout.blocks is None else layout.block_masks(q.dtype)[index]
            # With more keys than queries, is_causal would align their starts, and not their ends.
            if mask is None and not q.shape[2] == k.shape[2] <= (rule.window or k.shape[2]):
                mask = visible(q.shape[2], k.shape[2], rule.window, q.device)
            results.append(
                F.scaled_dot_product_attention(
                    q, k, v, mask, rule.dropout, is_causal=mask is None, scale=rule.scale, enable_gqa=on_cpu
                )
            )
    return _joined(results).to(dtype)


def varlen(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    options: dict = {"scale": rule.scale, "window_size": (rule.window - 1 if rule.window else -1, 0)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True
    else:
        key, value = repeated(key, query.shape[1]), repeated(value, query.shape[1])
    key, value, size = layout.along_paths(key), layout.along_paths(value), value.shape[-1]
    if size < query.shape[-1]:  # latent attention; the kernel wants equal sizes
        value = F.pad(value, (0, query.shape[-1] - size))
    longest = max(layout.lengths), max(layout.key_lengths)
    result = varlen_attn(query, key, value, layout.bounds, layout.key_bounds, *longest, **options)
    assert isinstance(result, Tensor)
    return result if result.shape[-1] == size else result[..., :size]


ENTRIES: dict[str, Attend] = {"varlen": varlen, "sdpa": sdpa, "reference": reference}


@dataclass(frozen=True)
class Call:
    """What a layer was seen to ask for."""

    rule: Rule
    heads: int
    key_size: int
    value_size: int
    key_heads: int = 1


def obstacles(
    calls: list[Call], device: torch.device, dtype: torch.dtype, blocks: bool = False
) -> dict[str, str | None]:
    special = None
    if any(call.rule.cap or call.rule.sinks is not None for call in calls):
        special = "the model caps its attention scores or has attention sinks"
    flash = special
    if blocks:
        flash = "it cannot attend by blocks"
    elif device.type != "cuda" or dtype != torch.bfloat16:
        flash = "it needs CUDA and bf16"
    elif torch.cuda.get_device_capability(device) < (8, 0):
        flash = "it needs an Ampere GPU or later"
    elif any(call.rule.dropout for call in calls):
        flash = "the model has attention dropout"
    elif any(call.key_size % 8 or not call.value_size <= call.key_size <= 256 for call in calls):
        flash = "it needs a head size that is a multiple of 8, up to 256"
    return {"varlen": flash or _trial(calls, device, dtype, forest=False), "sdpa": special, "reference": None}


def forest_obstacle(entry: str, calls: list[Call], device: torch.device, dtype: torch.dtype) -> str | None:
    """Why segments cannot have parents with this entry, if they cannot."""
    if entry not in ENTRIES:
        return "samples go through the model one at a time"
    return _trial(calls, device, dtype, forest=True) if entry == "varlen" else None


def _trial(calls: list[Call], device: torch.device, dtype: torch.dtype, forest: bool) -> str | None:
    kinds = {(call.rule.window is None, call.key_size, call.value_size): call for call in calls}
    return next(filter(None, (disagreement(varlen, call, device, dtype, forest) for call in kinds.values())), None)


def disagreement(
    attend: Attend, call: Call, device: torch.device, dtype: torch.dtype, forest: bool = False
) -> str | None:
    """Try an entry against the reference, forward and backward. torch's varlen kernel changes with each release."""
    layout = Layout.of((37, 1, 18), (None, 0, 0) if forest else ()).to(device)
    rule, generator = Rule(0.5 * call.key_size**-0.5, call.rule.window and 5), torch.Generator().manual_seed(0)
    shapes = (4, call.key_size), (2, call.key_size), (2, call.value_size), (4, call.value_size)
    *inputs, outer = (torch.randn(56, *shape, generator=generator).to(device, dtype) for shape in shapes)

    @torch.enable_grad()
    def results(entry: Attend, kind: torch.dtype) -> list[Tensor]:
        query, key, value = leaves = [tensor.detach().to(kind).requires_grad_() for tensor in inputs]
        result = entry(query, key, value, layout, rule)
        return [result, *torch.autograd.grad(result, leaves, outer.to(kind))]

    try:
        pairs = zip(results(attend, dtype), results(reference, torch.float32), strict=True)
        agrees = all((found - expected).norm() <= 0.02 * expected.norm() for found, expected in pairs)
    except (RuntimeError, TypeError, ValueError, ImportError) as error:
        return f"it fails a trial: {first_line(error)}"
    return None if agrees else "it differs from the reference in a trial"


def repeated(shared: Tensor, heads: int) -> Tensor:
    """Each key or value head as often as it takes to make `heads`, next to its copies."""
    times = heads // shared.shape[1]
    return shared if times == 1 else shared[:, :, None].expand(-1, -1, times, -1).flatten(1, 2)


def visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys], where the queries are the last of the keys."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask.triu(keys - queries + 1 - window) if window else mask


def _segments(layout: Layout, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each as [1, heads, length, size]. One split has a cheap backward pass, where a slice for each has not."""
    seen = (layout.along_paths(tensor).split(list(layout.key_lengths)) for tensor in (key, value))
    for pieces in zip(query.split(list(layout.lengths)), *seen, strict=True):
        yield tuple(piece.unsqueeze(0).transpose(1, 2) for piece in pieces)


def _joined(results: list[Tensor]) -> Tensor:
    return torch.cat([result.transpose(1, 2).squeeze(0) for result in results])
