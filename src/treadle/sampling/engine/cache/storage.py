"""The cache's tensors. They take memory only as far as they have been used."""

import contextlib
import math
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from treadle.sampling.engine.cache.budget import EVERYTHING, PAGE_SIZE, CacheNeeds, CacheSize, Reach
from treadle.sampling.engine.cache.paged_cache import PageCopy

FixedState = dict[str, Tensor]  # that of one module, by name

LAZY_MEMORY = ("cpu",)  # the devices whose memory is not taken until it is written
FIRST_SHARE = 1 / 32  # of its capacity that an accelerator's tensor starts with, since each move costs the CUDA graphs


class GrowingTensor:
    """A tensor of up to `capacity` rows.

    On a CPU it is address space, which the system backs with memory when it is written, so it never moves. On an
    accelerator it moves to one of twice the size.
    """

    def __init__(self, capacity: int, row: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.capacity = capacity
        size = capacity * math.prod(row) * dtype.itemsize
        if device.type in LAZY_MEMORY and size:
            self.tensor = torch.frombuffer(_untouched_memory(size), dtype=dtype).view(capacity, *row)
        else:
            self.tensor = torch.zeros(0, *row, dtype=dtype, device=device)
        self.rows = 0  # that take memory

    def reserve(self, rows: int) -> bool:
        """Make room for so many rows, and return whether the tensor has moved."""
        if rows <= len(self.tensor):
            self.rows = max(self.rows, rows)
            return False
        rows = min(self.capacity, max(rows, 2 * self.rows, int(FIRST_SHARE * self.capacity)))
        larger = self.tensor.new_zeros(rows, *self.tensor.shape[1:])
        larger[: self.rows] = self.tensor
        self.tensor = larger
        self.rows = rows
        return True

    @property
    def nbytes(self) -> int:
        return self.rows * math.prod(self.tensor.shape[1:]) * self.tensor.itemsize


def _untouched_memory(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, of which each tensor would take one
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory


class StreamShape(NamedTuple):
    """One tensor of the KV cache: a layer's keys, its values, or any other entries, one after every `stride` tokens."""

    heads: int
    size: int
    dtype: torch.dtype
    stride: int
    reach: Reach


@dataclass(frozen=True)
class CacheShapes:
    """The tensors that a model needs, in the order in which it asks for them."""

    streams: Sequence[StreamShape]
    fixed: Sequence[FixedState]  # an example

    def needs(self, max_length: int, continues: bool) -> CacheNeeds:
        page_size = math.lcm(PAGE_SIZE, *(stream.stride for stream in self.streams))
        page_bytes = {EVERYTHING: 0}
        for stream in self.streams:
            reach = stream.reach if (stream.reach.tokens or max_length) < max_length else EVERYTHING
            size = stream.heads * (page_size // stream.stride) * stream.size * stream.dtype.itemsize
            page_bytes[reach] = page_bytes.get(reach, 0) + size
        fixed_bytes = sum(tensor.nbytes for state in self.fixed for tensor in state.values())
        return CacheNeeds(page_size, page_bytes, fixed_bytes, continues)


@dataclass(frozen=True)
class Stream:
    """The pages of one tensor of the KV cache."""

    storage: GrowingTensor
    stride: int
    pool: int

    @property
    def pages(self) -> Tensor:
        """[pages, heads, entries in a page, size]"""
        return self.storage.tensor


class CacheStorage:
    """The pages of each stream, and the fixed state of each slot in tensors of [slots, ...]."""

    def __init__(self, shapes: CacheShapes, size: CacheSize, device: torch.device) -> None:
        self.device = device
        self.page_size = size.needs.page_size
        pools = {reach: index for index, reach in enumerate(size.needs.page_bytes)}
        self.streams: list[Stream] = []
        for shape in shapes.streams:
            pool = pools.get(shape.reach, 0)
            page = shape.heads, self.page_size // shape.stride, shape.size
            storage = GrowingTensor(1 + size.pages[pool], page, shape.dtype, device)
            self.streams.append(Stream(storage, shape.stride, pool))
        self.fixed = [
            {name: GrowingTensor(size.slots, x.shape, x.dtype, device) for name, x in state.items()}
            for state in shapes.fixed
        ]
        self.moves = 0  # how often a tensor has moved
        self._highest = [0] * len(pools)
        self._slots = 0

    @property
    def nbytes(self) -> int:
        """The memory that it has taken."""
        return sum(stream.storage.nbytes for stream in self.streams) + sum(x.nbytes for x in self._fixed_storage())

    def reserve_pages(self, highest: Sequence[int]) -> None:
        """Make room for each pool's pages up to these."""
        if highest != self._highest:
            for stream in self.streams:
                self.moves += stream.storage.reserve(1 + highest[stream.pool])
            self._highest = list(highest)

    def reserve_slots(self, slots: int) -> None:
        if slots > self._slots:
            for tensor in self._fixed_storage():
                self.moves += tensor.reserve(slots)
            self._slots = slots

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        """Make the copies at once: all sources are read before a target is written."""
        for pool in {copy.pool for copy in copies}:
            pairs = [(copy.source, copy.target) for copy in copies if copy.pool == pool]
            sources, targets = torch.tensor(pairs, device=self.device).T
            for stream in self.streams:
                if stream.pool == pool:
                    stream.pages[targets] = stream.pages[sources]

    def read_slots(self, slots: int | slice) -> list[FixedState]:
        """Return views of the fixed state of one slot, or of several."""
        return [{name: x.tensor[slots] for name, x in state.items()} for state in self.fixed]

    def write_slot(self, slot: int, states: Sequence[FixedState]) -> None:
        self.reserve_slots(slot + 1)
        if targets := [x.tensor[slot] for x in self._fixed_storage()]:
            sources = [state[name] for state, stored in zip(states, self.fixed, strict=True) for name in stored]
            torch._foreach_copy_(targets, sources)

    def fixed_tensors(self) -> Iterator[Tensor]:
        return (stored.tensor for stored in self._fixed_storage())

    def _fixed_storage(self) -> Iterator[GrowingTensor]:
        return (tensor for state in self.fixed for tensor in state.values())


def cloned(states: Sequence[FixedState]) -> list[FixedState]:
    return [{name: tensor.clone() for name, tensor in state.items()} for state in states]
