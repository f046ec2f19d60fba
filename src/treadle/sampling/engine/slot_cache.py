"""What the sampler remembers of each sequence. There are two kinds of state, which are stored apart.

The KV cache grows with the sequence: keys, values, or any other stream of entries. Fixed state, such as that of a
recurrence or a convolution, has the same size at any length. The first prompt shows which tensors a model needs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

FixedState = dict[str, Tensor]  # that of one module, by name


@dataclass(frozen=True)
class Stream:
    """One tensor of the KV cache. It gains an entry after every `stride` tokens."""

    entries: Tensor  # [heads, entries, size] for a sequence, and [slots, heads, capacity, size] in the cache
    stride: int = 1


@dataclass(frozen=True)
class SequenceState:
    """The state of one sequence outside any slot, in the order in which the model asks for it. It is never changed."""

    length: int  # in tokens
    streams: list[Stream] = field(default_factory=list)
    fixed: list[FixedState] = field(default_factory=list)


class KVCache:
    """The streams of all slots, each with room for `length` tokens."""

    def __init__(self, example: Sequence[Stream], slots: int, length: int) -> None:
        self.streams: list[Stream] = []
        for stream in example:
            heads, _, size = stream.entries.shape
            capacity = -(-length // stream.stride)
            self.streams.append(Stream(stream.entries.new_zeros(slots, heads, capacity, size), stream.stride))

    def read(self, slot: int, length: int) -> list[Stream]:
        """Return views of the entries that a slot has after `length` tokens."""
        return [Stream(stream.entries[slot, :, : length // stream.stride], stream.stride) for stream in self.streams]

    def write(self, slot: int, length: int, streams: Sequence[Stream]) -> None:
        copy_all([stream.entries for stream in self.read(slot, length)], [stream.entries for stream in streams])


class FixedStates:
    """The fixed state of all slots, in tensors of [slots, ...]."""

    def __init__(self, example: Sequence[FixedState], slots: int) -> None:
        self.states = [{name: x.new_zeros(slots, *x.shape) for name, x in state.items()} for state in example]

    def read(self, slots: int | slice) -> list[FixedState]:
        """Return views of the state of one slot, or of several."""
        return [{name: tensor[slots] for name, tensor in state.items()} for state in self.states]

    def write(self, slot: int, states: Sequence[FixedState]) -> None:
        sources = [state[name] for state, stored in zip(states, self.states, strict=True) for name in stored]
        copy_all(list(self.tensors(slot)), sources)

    def tensors(self, slots: int | slice) -> Iterator[Tensor]:
        return (tensor for state in self.read(slots) for tensor in state.values())


class SlotCache:
    """Both kinds of state, for `slots` sequences of up to `length` tokens. Its tensors never move, as graphs need."""

    def __init__(self, example: SequenceState, slots: int, length: int) -> None:
        self.kv = KVCache(example.streams, slots, length)
        self.fixed = FixedStates(example.fixed, slots)

    def view(self, slot: int, length: int) -> SequenceState:
        """Return the state of a slot that holds `length` tokens. It is valid until the slot changes."""
        return SequenceState(length, self.kv.read(slot, length), self.fixed.read(slot))

    def copy(self, slot: int, length: int) -> SequenceState:
        state = self.view(slot, length)
        streams = [Stream(stream.entries.clone(), stream.stride) for stream in state.streams]
        return SequenceState(length, streams, [{name: x.clone() for name, x in one.items()} for one in state.fixed])

    def place(self, slot: int, state: SequenceState) -> None:
        self.kv.write(slot, state.length, state.streams)
        self.fixed.write(slot, state.fixed)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source to its target, in few launches. A model may have no tensors of one kind."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))
