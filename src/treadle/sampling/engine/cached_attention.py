"""Attention over the KV cache, in the two passes of batched decoding."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels import attention
from treadle.kernels.attention import Attend, AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.sparse_attention import SparseRule, with_sparse
from treadle.sampling.engine.passes import Prefill, Step
from treadle.sampling.engine.sparse import attend_in_slots


class PrefillAttention:
    """Records each layer's keys and values, and attends to them and to those of the prefixes."""

    def __init__(self, prefill: Prefill, attend: Attend, device: torch.device) -> None:
        self.prefill = prefill
        self.attend = with_sparse(attend)
        self.whole = AttentionLayout.of([state.length for state in prefill.states]).to(device)
        self._by_layer: dict[int | None, list[list[Tensor]]] = {}  # each prompt's keys, and each one's values

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule
    ) -> Tensor:
        if rule.kv_layer is None:
            new = (x.transpose(0, 1).split(self.prefill.lengths, 1) for x in (key, value))
            self._by_layer[_kv_owner(rule)] = [self.prefill.extend(entries) for entries in new]
        keys, values = self._by_layer[_kv_owner(rule)]
        if not any(self.prefill.starts):
            return self.attend(query, key, value, layout, rule)
        key = torch.cat(keys, 1).transpose(0, 1)
        value = torch.cat(values, 1).transpose(0, 1)
        layout = dataclasses.replace(layout, key_lengths=self.whole.lengths, key_bounds=self.whole.bounds)
        # The fast kernels have been tested only with as many keys as queries.
        attend = attention.reference if rule.cap or rule.sinks is not None else attention.sdpa
        return with_sparse(attend)(query, key, value, layout, rule)


class StepAttention:
    """Adds each slot's new key and value to the cache, and attends to all of that slot's."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self._distances = step.places[:, None] - torch.arange(step.longest, device=step.places.device)
        self._masks: dict[tuple[int | None, int | None], Tensor] = {}
        self._by_layer: dict[int | None, tuple[Tensor, Tensor]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule
    ) -> Tensor:
        if rule.kv_layer is None:
            self._by_layer[_kv_owner(rule)] = self.step.extend(key), self.step.extend(value)
        keys, values = self._by_layer[_kv_owner(rule)]
        if isinstance(rule, SparseRule):
            return attend_in_slots(query, keys, values, self.step, rule)
        query = query.unflatten(1, (key.shape[1], -1))  # heads that share keys take the place of a sequence
        if rule.cap or rule.sinks is not None:
            output = attention.eager_attention(query, keys, values, self._visible(rule), rule, (key.shape[1], -1))
        else:
            output = F.scaled_dot_product_attention(query, keys, values, self._visible(rule), scale=rule.scale)
        return output.flatten(1, 2)

    def _visible(self, rule: AttentionRule) -> Tensor:
        """Return which cached keys each slot's query sees, [slots, 1, 1, keys]. Layers of one kind share the mask."""
        kind = rule.window, rule.chunk
        if kind not in self._masks:
            reach = self.step.places[:, None] % rule.chunk + 1 if rule.chunk else rule.window or self.step.longest
            self._masks[kind] = ((self._distances >= 0) & (self._distances < reach))[:, None, None]
        return self._masks[kind]


def _kv_owner(rule: AttentionRule) -> int | None:
    """Return the index of the layer whose keys and values a call attends to. Only that layer stores them."""
    return getattr(rule.module, "layer_idx", None) if rule.kv_layer is None else rule.kv_layer
