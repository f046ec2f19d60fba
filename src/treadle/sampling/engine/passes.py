"""The two forward passes of batched decoding, as a module with state sees them.

Attention and each `StatefulModule` ask a pass for their state with `extend` (the KV cache) and `fixed_state`. State is
handed out in the order of the calls, so a module must make the same calls in the same order in both passes.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from treadle.kernels.layout import AttentionLayout
from treadle.sampling.engine.slot_cache import FixedState, SequenceState, SlotCache, Stream


class Prefill:
    """A pass over the new tokens of several prompts, laid end to end. A prompt may continue from a prefix."""

    def __init__(self, totals: Sequence[int], prefixes: Sequence[SequenceState | None], device: torch.device) -> None:
        self.prefixes = prefixes
        self.starts = [prefix.length if prefix else 0 for prefix in prefixes]  # the tokens before each one's new ones
        self.lengths = [total - start for total, start in zip(totals, self.starts, strict=True)]  # the new tokens
        self.layout = AttentionLayout.of(self.lengths).to(device)
        self.states = [SequenceState(total) for total in totals]  # the result, which the modules fill in

    def extend(self, new: Sequence[Tensor], stride: int = 1) -> list[Tensor]:
        """Add each prompt's new entries to a stream, and return all of its entries. Both are [heads, entries, size].

        A prompt of n tokens must then have n // stride entries.
        """
        for state, prefix, entries in zip(self.states, self.prefixes, new, strict=True):
            whole = torch.cat([prefix.streams[len(state.streams)].entries, entries], 1) if prefix else entries
            state.streams.append(Stream(whole, stride))
        return [state.streams[-1].entries for state in self.states]

    def fixed_state(self) -> list[FixedState]:
        """Return a module's state for each prompt: its prefix's, or an empty one.

        The module puts the prompt's last state into it. It must not write to a prefix's tensors, which are shared.
        """
        for state, prefix in zip(self.states, self.prefixes, strict=True):
            state.fixed.append(dict(prefix.fixed[len(state.fixed)]) if prefix else {})
        return [state.fixed[-1] for state in self.states]


class Step:
    """A pass over one token for each of the first slots, laid end to end.

    A CUDA graph captures it, so nothing in it may wait for the device. Shapes may depend only on `count` and `longest`.
    The last slots may be spare ones, at place 0, whose outputs are dropped.
    """

    def __init__(self, cache: SlotCache, places: Tensor, longest: int) -> None:
        self.places = places  # [slots], the index of each new token in its sequence
        self.longest = longest  # greater than every place
        self.count = len(places)
        self.slots = torch.arange(self.count, device=places.device)
        bounds = torch.arange(self.count + 1, dtype=torch.int32, device=places.device)  # a graph cannot copy them there
        self.layout = dataclasses.replace(AttentionLayout.of([1] * self.count), bounds=bounds, key_bounds=bounds)
        self._cache = cache
        self._streams = iter(cache.kv.streams)
        self._fixed_indices = itertools.count()

    def extend(self, new: Tensor) -> Tensor:
        """Write each slot's entry, [slots, heads, size], at `place // stride` of a stream, and return the stream.

        That is [slots, heads, ceil(longest / stride), size]. Entries from (place + 1) // stride on must be masked.
        """
        stream = next(self._streams)
        entries = stream.entries[: self.count, :, : -(-self.longest // stream.stride)]
        indices = self.places if stream.stride == 1 else self.places // stream.stride
        entries[self.slots, :, indices] = new
        return entries

    def fixed_state(self) -> FixedState:
        """Return a module's state, in tensors of [slots, ...], for it to update in place."""
        state = self._cache.fixed.states[next(self._fixed_indices)]
        return {name: tensor[: self.count] for name, tensor in state.items()}


class StatefulModule(Protocol):
    """Decodes a module that looks at earlier tokens in another way than through the attention interface.

    Both methods take the place of the module's `forward`, and get its arguments after the pass.
    """

    @property
    def module(self) -> nn.Module: ...

    def prefill(self, prefill: Prefill, /, *args: Any, **kwargs: Any) -> Any: ...

    def step(self, step: Step, /, *args: Any, **kwargs: Any) -> Any: ...
