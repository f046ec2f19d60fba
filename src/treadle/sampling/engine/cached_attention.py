"""Attention over the KV cache, in the two passes of batched decoding."""

import dataclasses

import torch
from torch import Tensor

from treadle.kernels import attention
from treadle.kernels.attention import Attend, AttentionCall, AttentionRule
from treadle.kernels.attention_choice import disagreement
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.paged_attention import paged_attention
from treadle.kernels.sparse_attention import SparseRule, sparse_attention, tile_elements, with_sparse
from treadle.sampling.engine.cache.budget import Reach
from treadle.sampling.engine.cache.storage import Stream
from treadle.sampling.engine.passes import PagedEntries, Prefill, Step
from treadle.sampling.engine.sparse import attend_in_pages

SOME_SINKS = torch.zeros(())  # a self-test only asks whether a layer has any


class PrefillAttention:
    """Stores each layer's keys and values, and attends to them and to those of the sequences' earlier tokens."""

    def __init__(self, prefill: Prefill, attend: Attend) -> None:
        self.prefill = prefill
        self.attend = attend
        self._by_layer: dict[int | None, list[Stream | None]] = {}  # the keys and the values

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule
    ) -> Tensor:
        prefill = self.prefill
        reach = Reach(rule.window, rule.chunk)
        if rule.kv_layer is None:
            self._by_layer[_kv_owner(rule)] = [prefill.extend(new, reach=reach) for new in (key, value)]
        if not any(prefill.starts):
            return with_sparse(self.attend)(query, key, value, layout, rule)

        # Sparse attention counts places from the first key. It gets them all, and reads none outside its window.
        is_sparse = isinstance(rule, SparseRule)
        firsts = [0 if is_sparse else reach.first(start) for start in prefill.starts]
        keys, values = self._by_layer[_kv_owner(rule)]
        key = prefill.with_earlier(key, keys, firsts)
        value = prefill.with_earlier(value, values, firsts)
        key_lengths = tuple(stop - first for first, stop in zip(firsts, prefill.stops, strict=True))
        layout = layout.cached(("continued", key_lengths), lambda: _with_key_lengths(layout, key_lengths))
        attend = sparse_attention if is_sparse else _continuing(self.attend, query, key, value, rule)
        return attend(query, key, value, layout, rule)  # type: ignore[arg-type]


def _with_key_lengths(layout: AttentionLayout, key_lengths: tuple[int, ...]) -> AttentionLayout:
    key_bounds = AttentionLayout.of(key_lengths).bounds.to(layout.bounds.device)
    return dataclasses.replace(layout, key_lengths=key_lengths, key_bounds=key_bounds)


def _continuing(attend: Attend, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Attend:
    """Return the back end for more keys than queries: the model's, if it passes the self-test of shared prefixes."""
    if attend not in (attention.sdpa, attention.reference):
        sinks = None if rule.sinks is None else SOME_SINKS
        kind = dataclasses.replace(rule, module=None, sinks=sinks, kv_layer=None)
        call = AttentionCall(kind, query.shape[1], key.shape[2], value.shape[2], key.shape[1])
        with torch.autocast(query.device.type, enabled=False):
            if not disagreement(attend, call, query.device, value.dtype, forest=True):
                return attend
    return _reference_in_tiles if rule.cap or rule.sinks is not None else attention.sdpa


def _reference_in_tiles(
    query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule
) -> Tensor:
    """Run eager attention on a few queries at a time, so that a long sequence's scores never exist whole."""
    if layout.two_way:
        return attention.reference(query, key, value, layout, rule)
    outputs = []
    keys, values = (tensor.split(list(layout.key_lengths)) for tensor in (key, value))
    for q, k, v in zip(query.split(list(layout.lengths)), keys, values, strict=True):
        end = len(k) - len(q)
        for tile in q.split(max(1, tile_elements(q.device) // (q.shape[1] * len(k)))):
            end += len(tile)
            tile_layout = AttentionLayout.of_runs([len(tile)], [end], q.device)
            outputs.append(attention.reference(tile, k[:end], v[:end], tile_layout, rule))
    return torch.cat(outputs)


class StepAttention:
    """Adds each slot's new key and value to its pages, and attends to all of that slot's."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self._by_layer: dict[int | None, tuple[PagedEntries, PagedEntries]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule
    ) -> Tensor:
        if rule.kv_layer is None:
            self._by_layer[_kv_owner(rule)] = self.step.extend(key), self.step.extend(value)
        keys, values = self._by_layer[_kv_owner(rule)]
        if isinstance(rule, SparseRule):
            return attend_in_pages(query, keys, values, self.step, rule)
        return paged_attention(query, keys.pages, values.pages, keys.table, self.step.lengths, rule)


def _kv_owner(rule: AttentionRule) -> int | None:
    """Return the index of the layer whose keys and values a call attends to. Only that layer stores them."""
    return getattr(rule.module, "layer_idx", None) if rule.kv_layer is None else rule.kv_layer
