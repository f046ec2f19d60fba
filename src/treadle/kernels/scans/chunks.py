"""Cutting a pack into chunks of one size, so that a scan is matmuls within each chunk and a short loop between them."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.layout import AttentionLayout

CHUNK_TOKENS = 64
NEGLIGIBLE_LOG = -40.0

# Takes the first states of some chunks and those chunks' inputs. Returns their output and their last states.
Step = Callable[..., tuple[Tensor, Tensor]]


def decay(log: Tensor) -> Tensor:
    """Return exp(log), or zero where that is negligible. Denormal numbers slow a CPU's matmuls many times over."""
    return F.threshold(log, NEGLIGIBLE_LOG, -torch.inf).exp()


def pairwise_decay(cumulative: Tensor) -> Tensor:
    """Return the decay from token j to each token i >= j, [..., i, j], given the cumulative log decay, [..., i]."""
    size = cumulative.shape[-1]
    future = cumulative.new_full((size, size), -torch.inf).triu(1)
    past = cumulative.new_ones(size, size).tril(-1)  # the diagonal's gradients would cancel, and leave their rounding
    return decay(torch.addcmul(future, cumulative[..., :, None] - cumulative[..., None, :], past))


class Chunk(NamedTuple):
    """A run of tokens within one segment."""

    start: int
    length: int
    previous: int | None  # the index of the chunk before it on its path


def chunks_of(layout: AttentionLayout, size: int) -> list[Chunk]:
    """Cut each segment into chunks of at most `size` tokens. They are in the order of the tokens."""
    chunks: list[Chunk] = []
    last_chunks: dict[int | None, int | None] = {None: None}  # by segment
    start = 0
    for segment, (length, parent) in enumerate(zip(layout.lengths, layout.parents, strict=True)):
        previous = last_chunks[parent]
        for offset in range(0, length, size):
            chunks.append(Chunk(start + offset, min(size, length - offset), previous))
            previous = len(chunks) - 1
        last_chunks[segment] = previous
        start += length
    return chunks


class Chunks:
    """The chunks of a pack. Each lies within one segment, whose last chunk is padded with zeros.

    They are ordered by level: the number of chunks before them on their path. Those of one level run as a batch.
    """

    def __init__(self, layout: AttentionLayout) -> None:
        self.size = min(CHUNK_TOKENS, 1 << (max(layout.lengths) - 1).bit_length())  # a power of two
        chunks = chunks_of(layout, self.size)
        self._lengths = [chunk.length for chunk in chunks]
        self._previous = [chunk.previous for chunk in chunks]
        levels: list[int] = []
        for previous in self._previous:
            levels.append(0 if previous is None else levels[previous] + 1)
        self._order = sorted(range(len(levels)), key=levels.__getitem__)
        self._level_sizes = [count for _, count in sorted(Counter(levels).items())]

    def cut(self, x: Tensor) -> Tensor:
        """Turn [tokens, ...] into [chunks, size, ...], in fp32."""
        pieces = x.split(self._lengths)
        zeros = x.new_zeros(self.size, *x.shape[1:])
        padded = []
        for chunk in self._order:
            padded.append(pieces[chunk])
            if self._lengths[chunk] < self.size:
                padded.append(zeros[self._lengths[chunk] :])
        return torch.cat(padded).unflatten(0, (-1, self.size)).float()

    def join(self, x: Tensor) -> Tensor:
        """Turn [chunks, size, ...] into [tokens, ...]."""
        rows = dict(zip(self._order, x.unbind(), strict=True))
        return torch.cat([rows[chunk][:length] for chunk, length in enumerate(self._lengths)])

    def carry(self, step: Step, inputs: Sequence[Tensor], state_shape: Sequence[int]) -> Tensor:
        """Run `step` a level at a time on inputs of [chunks, ...], and return its outputs, [chunks, ...]."""
        order = iter(self._order)
        outputs = []
        chunks: list[int] = []
        states = inputs[0].new_zeros(self._level_sizes[0], *state_shape)
        for level in zip(*(x.split(self._level_sizes) for x in inputs), strict=True):
            earlier = chunks
            chunks = list(itertools.islice(order, len(level[0])))
            needed = [self._previous[chunk] for chunk in chunks]
            if earlier and needed != earlier:
                by_chunk: dict[int | None, Tensor] = dict(zip(earlier, states.unbind(), strict=True))
                states = torch.stack([by_chunk[chunk] for chunk in needed])
            output, states = step(states, *level)
            outputs.append(output)
        return torch.cat(outputs)
