"""Attention for prefill chunks that continue from cached prefixes, where a segment has more keys than queries."""

import functools
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from treadle.kernels import attention
from treadle.kernels.attention import Attend, AttentionCall, AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.self_test import disagreement
from treadle.kernels.sparse_attention import tile_elements


def with_prefixes(attend: Attend) -> Attend:
    """Return a back end for layouts from `AttentionLayout.of_runs`, whose queries are the last of their keys.

    A model's own back end was self-tested with as many keys as queries, so it has to pass another test first.
    """

    def attend_after_prefixes(
        query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule
    ) -> Tensor:
        # The window, the chunk and the cap are made small enough to change the test's result.
        small = AttentionRule(key.shape[2] ** -0.5, rule.window and 5, rule.cap and 1.0, chunk=rule.chunk and 140)
        call = AttentionCall(small, query.shape[1], key.shape[2], value.shape[2], key.shape[1])
        backend = _tested_backend(attend, call, rule.sinks is not None, query.device, value.dtype)
        if backend is attention.reference and not layout.two_way:
            return _reference_in_tiles(query, key, value, layout, rule)
        return backend(query, key, value, layout, rule)

    return attend_after_prefixes


@functools.cache
def _tested_backend(
    attend: Attend, call: AttentionCall, has_sinks: bool, device: torch.device, dtype: torch.dtype
) -> Attend:
    """Return `attend` if it agrees with the reference after prefixes, and otherwise a back end in plain torch."""
    plain = attention.reference if call.rule.cap or has_sinks else attention.sdpa
    if attend in (plain, attention.reference):
        return attend
    layout = AttentionLayout.of_runs((149, 1, 18), (200, 77, 18), device)

    def run(function: Attend, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> Tensor:
        with torch.autocast(device.type, enabled=False):
            return function(query, key, value, layout, replace(call.rule, sinks=sinks if has_sinks else None))

    shapes = [
        (sum(layout.lengths), call.heads, call.key_size),
        (sum(layout.key_lengths), call.key_heads, call.key_size),
        (sum(layout.key_lengths), call.key_heads, call.value_size),
        (call.heads,),
    ]
    tested = functools.partial(run, attend)
    expected = functools.partial(run, attention.reference)
    if failure := disagreement(tested, expected, shapes, device, dtype, backward=False):
        warnings.warn(f"kernels.attention is passed over after a cached prefix, because {failure}", stacklevel=2)
        return plain
    return attend


def _reference_in_tiles(
    query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule
) -> Tensor:
    """Run eager attention on a few queries at a time, so that a long sequence's scores never exist whole."""
    outputs = []
    keys, values = (tensor.split(list(layout.key_lengths)) for tensor in (key, value))
    for q, k, v in zip(query.split(list(layout.lengths)), keys, values, strict=True):
        end = len(k) - len(q)
        for tile in q.split(max(1, tile_elements(q.device) // (q.shape[1] * len(k)))):
            end += len(tile)
            tile_layout = AttentionLayout.of_runs([len(tile)], [end], q.device)
            outputs.append(attention.reference(tile, k[:end], v[:end], tile_layout, rule))
    return torch.cat(outputs)
