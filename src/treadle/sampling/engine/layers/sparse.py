"""Batched decoding of sparse attention. An indexer's or a compressor's entries are one more stream of the KV cache."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans.paths import ALL_TOKENS
from treadle.kernels.sparse_attention import SparseRule, attend_gathered, entry_indices, window_indices
from treadle.models.sparse.modules import Call, Entries, dense_length, sparse_attention_of
from treadle.models.sparse.packing import parts_of, run_part
from treadle.models.sparse.paths import entries_along_paths, joined, picks_along_paths
from treadle.models.stock import Model
from treadle.sampling.engine.layers.passes import PagedEntries, Prefill, Step


@dataclass(frozen=True)
class SparsePart:
    """The `StatefulModule` of an attention module's indexer or compressor."""

    module: nn.Module

    def prefill(self, prefill: Prefill, /, *args: Any, **kwargs: Any) -> Any:
        return run_part(self.module, _PrefillHistory(prefill), *args, **kwargs)

    def step(self, step: Step, /, *args: Any, **kwargs: Any) -> Any:
        return run_part(self.module, _StepHistory(step), *args, **kwargs)


def sparse_parts(model: Model) -> Iterator[SparsePart]:
    """Yield the decoding of each indexer and compressor."""
    return (SparsePart(part) for attention in sparse_attention_of(model) for part in parts_of(attention))


class _PrefillHistory:
    """The `History` of prompts, each of which may continue from a prefix."""

    def __init__(self, prefill: Prefill) -> None:
        self.prefill = prefill
        self.layout = dataclasses.replace(AttentionLayout.of(prefill.lengths), key_lengths=tuple(prefill.stops))

    def compress(self, call: Call) -> Tensor:
        return joined(self._extend(call))

    def pick(self, call: Call, rate: int) -> Tensor | None:
        paths = self._extend(call)  # also if attention is dense for now, as later tokens will pick among these
        if max(self.layout.key_lengths) <= dense_length(call.module, rate):
            return None
        return picks_along_paths(call, self.layout, paths, ALL_TOKENS)

    def _extend(self, call: Call) -> list[Entries]:
        """Record the new tokens' entries, and return those of each whole prompt."""
        states = self.prefill.fixed_state()
        new = entries_along_paths(call, self.layout, [state.get("tail") for state in states])
        for state, entries in zip(states, new, strict=True):
            if entries.tail is not None:
                state["tail"] = entries.tail
        rate = new[0].rate
        added = joined(new)[:, None]
        whole = self.prefill.with_earlier(added, self.prefill.extend(added, rate), firsts=[0] * len(new))
        paths = whole.transpose(0, 1).split([stop // rate for stop in self.prefill.stops], 1)
        return [dataclasses.replace(entries, values=values) for entries, values in zip(new, paths, strict=True)]


@dataclass(frozen=True)
class _StepHistory:
    """The `History` of one new token in each slot. The module runs on all slots at once, as a batch."""

    step: Step

    def compress(self, call: Call) -> Tensor:
        return self._extend(_as_batch(call))

    def pick(self, call: Call, rate: int) -> Tensor | None:
        call = _as_batch(call)
        keys = self._extend(call)
        if self.step.longest <= dense_length(call.module, rate):
            return None
        # To the indexer, padding lies between a slot's earlier tokens and its new one, which is last in every row.
        places = self.step.places[:, None]
        earlier = torch.arange(self.step.longest, device=places.device).minimum(places)
        picks = call.picks(torch.cat([earlier, places + 1], 1), keys)
        return picks[:, 0].minimum(places)

    def _extend(self, call: Call) -> Tensor:
        """Record the new token's entry, and return all entries, [slots, entries, size]. A slot's last one pads it."""
        places = self.step.places
        tail = self.step.fixed_state().get("tail")
        new = call.entries(torch.stack([places, places + 1], 1), None if tail is None else tail[:, 0])
        if tail is not None and new.tail is not None:
            tail[:, 0] = new.tail
        indices = torch.arange(-(-self.step.longest // new.rate), device=places.device)
        return self.step.extend(new.values).gather(indices.minimum(places[:, None] // new.rate))[:, :, 0]


def _as_batch(call: Call) -> Call:
    return call.mapped(lambda tensor: tensor.transpose(0, 1))


def attend_in_pages(
    query: Tensor, key_entries: PagedEntries, value_entries: PagedEntries, step: Step, rule: SparseRule
) -> Tensor:
    """Attend each slot's query, [slots, heads, size], reading only its window or its picks from the KV cache."""
    if rule.entries is None and rule.picks is not None:
        indices = rule.picks
    else:
        indices = window_indices(step.places, min(rule.window or step.longest, step.longest))
    keys = key_entries.gather(indices.clamp(min=0))  # [slots, keys, heads, size]
    values = value_entries.gather(indices.clamp(min=0))
    if rule.entries is not None:
        slots = torch.arange(step.count, device=query.device)[:, None]
        picked = entry_indices(step.places, rule.picks, rule.entries.shape[1], rule.rate)
        entries = rule.entries[slots, picked.clamp(min=0), None].to(keys.dtype)
        keys = torch.cat([keys, entries], 1)
        values = torch.cat([values, entries], 1)
        indices = torch.cat([indices, picked], 1)
    return attend_gathered(query, keys, values, indices >= 0, rule)
