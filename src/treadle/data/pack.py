"""Cutting a step into packs: samples laid end to end, evenly over ranks and forward passes."""

import dataclasses
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from treadle.data.sample import Sample


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass. Under sequence parallelism it holds this rank's slice of the tokens."""

    tokens: Tensor  # [length]
    positions: Tensor  # [length], from 0 in each sample
    real: int  # the tokens from here on are padding
    lengths: tuple[int, ...]  # of the segments of the whole pack; padding is a segment of its own
    padded: bool  # the last segment is padding
    bounds: Tensor  # [segments + 1], where they start and end
    scored: Tensor  # [targets], the places that have a target
    targets: Tensor  # [targets]
    weights: Tensor  # [targets]

    @classmethod
    def of(cls, samples: Sequence[Sample], part: int = 0, parts: int = 1) -> Self:
        """Slice `part` of `parts` equal ones. No samples give a pack of padding, which changes nothing."""
        real = sum(map(len, samples))
        size = max(1, math.ceil(real / parts))
        if padding := size * parts - real:
            samples = [*samples, Sample.from_labels(np.zeros(padding), np.zeros(padding))]
        mine = slice(part * size, (part + 1) * size)

        def joined(arrays: list[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays)[mine])

        lengths = tuple(map(len, samples))
        weights = joined([sample.weights for sample in samples])
        scored = weights.nonzero().squeeze(1)
        return cls(
            tokens=joined([sample.tokens for sample in samples]).long(),
            positions=joined([np.arange(length) for length in lengths]),
            real=min(size, max(0, real - mine.start)),
            lengths=lengths,
            padded=padding > 0,
            bounds=torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32),
            scored=scored,
            targets=joined([sample.targets for sample in samples]).long()[scored],
            weights=weights[scored],
        )

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {
            name: value.to(device, non_blocking=True) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        return dataclasses.replace(self, **moved)


@dataclass(frozen=True)
class Packer:
    """This rank's share of a step. Every rank works out the same split, so none has to be told."""

    capacity: int  # tokens in a pack; a longer sample goes alone
    rank: int = 0  # among those that take different samples
    ranks: int = 1
    part: int = 0  # among those that take slices of the same packs
    parts: int = 1
    at_least: int = 1  # packs, as far as the samples go round: a pipeline needs several to stay busy

    def __call__(self, samples: Sequence[Sample]) -> list[Pack]:
        shares = _spread(samples, self.ranks)
        most = max(map(len, shares))
        needed = max(math.ceil(sum(min(len(s), self.capacity) for s in share) / self.capacity) for share in shares)
        count = max(1, needed, min(self.at_least, most))  # the same on every rank, since each pack has collectives
        while not all(self._fits(group) for share in shares for group in _spread(share, count)):
            count += 1
        # Longest first: the later packs' activations then fit the holes that its own leave among the gradients.
        groups = sorted(_spread(shares[self.rank], count), key=lambda group: -sum(map(len, group)))
        return [Pack.of(group, self.part, self.parts) for group in groups]

    def _fits(self, group: list[Sample]) -> bool:
        return len(group) < 2 or sum(map(len, group)) <= self.capacity


def _spread(samples: Sequence[Sample], count: int) -> list[list[Sample]]:
    """Longest first, each into the lightest group."""
    groups: list[list[Sample]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for sample in sorted(samples, key=len, reverse=True):
        load, index = loads[0]
        groups[index].append(sample)
        heapq.heapreplace(loads, (load + len(sample), index))
    return groups
