"""The two forward passes of batched decoding, as a module with state sees them.

Attention and each `StatefulModule` ask a pass for their state with `extend` (the KV cache) and `fixed_state`. State is
handed out in the order of the calls, so a module must make the same calls in the same order in both passes.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from treadle.kernels.layout import AttentionLayout
from treadle.sampling.engine.cache.budget import EVERYTHING, Reach
from treadle.sampling.engine.cache.storage import CacheStorage, FixedState, Stream, StreamShape
from treadle.sampling.engine.decoder import Chunk


class Prefill:
    """A pass over a chunk of each of several sequences, laid end to end.

    Without `storage`, nothing is stored. Such a pass shows which tensors the model needs.
    """

    def __init__(self, chunks: Sequence[Chunk], storage: CacheStorage | None, device: torch.device) -> None:
        self.chunks = chunks
        self.starts = [chunk.start for chunk in chunks]  # the tokens before each chunk
        self.stops = [chunk.stop for chunk in chunks]
        self.lengths = [chunk.stop - chunk.start for chunk in chunks]
        self.layout = AttentionLayout.of(self.lengths).to(device)
        self.shapes: list[StreamShape] = []  # of the streams so far
        self.states: list[list[FixedState]] = [[] for _ in chunks]  # after each chunk, which the modules fill in
        self._storage = storage
        self._places: dict[object, Tensor] = {}

    def extend(self, new: Tensor, stride: int = 1, reach: Reach = EVERYTHING) -> Stream | None:
        """Add the chunks' entries to a stream, and return the stream. They are laid end to end, [entries, heads, size].

        A sequence of n tokens must then have n // stride entries. Those out of `reach` may be dropped later.
        """
        self.shapes.append(StreamShape(new.shape[1], new.shape[2], new.dtype, stride, reach))
        if self._storage is None:
            return None
        stream = self._storage.streams[len(self.shapes) - 1]
        pages, offsets = self._locate(stream, self.starts, self.stops)
        stream.pages[pages, :, offsets] = new.to(stream.pages.dtype)
        return stream

    def with_earlier(self, new: Tensor, stream: Stream | None, firsts: Sequence[int]) -> Tensor:
        """Put before each chunk's new entries those of its sequence's earlier tokens, from the one at `firsts` on."""
        if stream is None or list(firsts) == self.starts:
            return new
        pages, offsets = self._locate(stream, firsts, self.starts)
        earlier = stream.pages[pages, :, offsets].to(new.dtype).split(_counts(firsts, self.starts, stream.stride))
        own = new.split(_counts(self.starts, self.stops, stream.stride))
        return torch.cat([part for pair in zip(earlier, own, strict=True) for part in pair])

    def fixed_state(self) -> list[FixedState]:
        """Return a module's state for each sequence: that before its chunk, or an empty one.

        The module puts the state after the chunk into it. It must not write to the tensors in it, which are shared.
        """
        for states, chunk in zip(self.states, self.chunks, strict=True):
            before = chunk.context.state
            states.append(dict(before[len(states)]) if before else {})
        return [states[-1] for states in self.states]

    def _locate(self, stream: Stream, starts: Sequence[int], stops: Sequence[int]) -> Tensor:
        """Return the page and the offset of each entry that these tokens of each sequence finish, [2, entries]."""
        key = stream.pool, stream.stride, *starts, *stops
        if key not in self._places:
            places = []
            for chunk, start, stop in zip(self.chunks, starts, stops, strict=True):
                entries = np.arange(start // stream.stride, stop // stream.stride)
                columns, offsets = np.divmod(entries, stream.pages.shape[2])
                places.append(np.stack([chunk.context.tables[stream.pool, columns], offsets]))
            self._places[key] = torch.from_numpy(np.concatenate(places, 1)).to(stream.pages.device)
        return self._places[key]


def _counts(starts: Sequence[int], stops: Sequence[int], stride: int) -> list[int]:
    return [stop // stride - start // stride for start, stop in zip(starts, stops, strict=True)]


@dataclass(frozen=True)
class PagedEntries:
    """The entries of one stream, for each slot of a step."""

    pages: Tensor  # [pages, heads, entries in a page, size]
    table: Tensor  # [slots, pages], int32

    def gather(self, indices: Tensor) -> Tensor:
        """Return some of each slot's entries, [slots, count], as [slots, count, heads, size]."""
        per_page = self.pages.shape[2]
        indices = indices.long()
        return self.pages[self.table.gather(1, indices // per_page), :, indices % per_page]


class Step:
    """A pass over one token for each of the first slots, laid end to end.

    A CUDA graph captures it, so nothing in it may wait for the device. Shapes may depend only on `count` and `longest`.
    The last slots may be spare ones, at place 0 of no page, whose outputs are dropped.
    """

    def __init__(self, storage: CacheStorage, places: Tensor, tables: Tensor, longest: int) -> None:
        """`tables` has the block tables, [pools, slots, pages]."""
        self.places = places  # [slots], the index of each new token in its sequence
        self.longest = longest  # greater than every place
        self.count = len(places)
        self.lengths = (places + 1).int()
        bounds = torch.arange(self.count + 1, dtype=torch.int32, device=places.device)  # a graph cannot copy them there
        self.layout = dataclasses.replace(AttentionLayout.of([1] * self.count), bounds=bounds, key_bounds=bounds)
        self._storage = storage
        self._tables = tables.unbind()
        columns = places[:, None] // storage.page_size
        self._pages = [table.gather(1, columns)[:, 0].long() for table in self._tables]  # of the new tokens
        self._offsets = places % storage.page_size
        self._streams = iter(storage.streams)
        self._fixed_indices = itertools.count()

    def extend(self, new: Tensor) -> PagedEntries:
        """Write each slot's entry, [slots, heads, size], at `place // stride` of a stream, and return the stream.

        With a stride, that entry is of an unfinished group until the group's last token writes it again.
        """
        stream = next(self._streams)
        offsets = self._offsets if stream.stride == 1 else self._offsets // stream.stride
        stream.pages[self._pages[stream.pool], :, offsets] = new.to(stream.pages.dtype)
        return PagedEntries(stream.pages, self._tables[stream.pool])

    def fixed_state(self) -> FixedState:
        """Return a module's state, in tensors of [slots, ...], for it to update in place."""
        state = self._storage.fixed[next(self._fixed_indices)]
        return {name: stored.tensor[: self.count] for name, stored in state.items()}


class StatefulModule(Protocol):
    """Decodes a module that looks at earlier tokens in another way than through the attention interface.

    Both methods take the place of the module's `forward`, and get its arguments after the pass.
    """

    @property
    def module(self) -> nn.Module: ...

    def prefill(self, prefill: Prefill, /, *args: Any, **kwargs: Any) -> Any: ...

    def step(self, step: Step, /, *args: Any, **kwargs: Any) -> Any: ...
