"""Attention over the KV cache, in the two passes of batched decoding."""

import dataclasses

from torch import Tensor

from treadle.kernels.attention import Attend, AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.paged_attention import paged_attention
from treadle.kernels.prefix_attention import with_prefixes
from treadle.kernels.sparse_attention import SparseRule, with_sparse
from treadle.sampling.engine.cache.budget import Reach
from treadle.sampling.engine.cache.storage import Stream
from treadle.sampling.engine.layers.passes import PagedEntries, Prefill, Step
from treadle.sampling.engine.layers.sparse import attend_in_pages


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
        firsts = [0 if isinstance(rule, SparseRule) else reach.first(start) for start in prefill.starts]
        keys, values = self._by_layer[_kv_owner(rule)]
        key = prefill.with_earlier(key, keys, firsts)
        value = prefill.with_earlier(value, values, firsts)
        key_lengths = tuple(stop - first for first, stop in zip(firsts, prefill.stops, strict=True))
        layout = layout.cached(("continued", key_lengths), lambda: _with_key_lengths(layout, key_lengths))
        return with_sparse(with_prefixes(self.attend))(query, key, value, layout, rule)


def _with_key_lengths(layout: AttentionLayout, key_lengths: tuple[int, ...]) -> AttentionLayout:
    key_bounds = AttentionLayout.of(key_lengths).bounds.to(layout.bounds.device)
    return dataclasses.replace(layout, key_lengths=key_lengths, key_bounds=key_bounds)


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
