"""Cutting a step into packs: samples laid end to end, evenly over ranks and forward passes."""

import dataclasses
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from treadle.data.sample import Sample
from treadle.kernels.layout import Layout

Bundle = Sequence[Sample]  # samples with the same prefix, which is computed once; or one sample


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass."""

    # What an objective sees. It is the whole pack's, also under sequence parallelism.
    samples: tuple[Sample, ...]
    weights: Tensor  # [targets]
    owners: Tensor  # [targets], the sample that each belongs to
    values: dict[str, Tensor]  # the samples' own, joined: [targets] or [samples]
    # What the model sees. Under sequence parallelism all but the layout is this rank's slice.
    layout: Layout
    tokens: Tensor  # [length]
    positions: Tensor  # [length], from 0 in each sample
    copies: Tensor  # [length], how many samples a token stands for: 0 in padding, and several in a shared prefix
    scored: Tensor  # the places that have a target
    targets: Tensor
    mine: slice  # where these lie among all the pack's targets

    @classmethod
    def of(cls, bundles: Sequence[Bundle], part: int = 0, parts: int = 1) -> Self:
        """Slice `part` of `parts` equal ones. No samples give a pack of padding, which changes nothing."""
        segments: list[tuple[Sample, slice, int | None, int]] = []  # a stretch of a sample, its parent and its copies
        for bundle in bundles:
            start, parent = (bundle[0].prefix, len(segments)) if len(bundle) > 1 else (0, None)
            segments += [(bundle[0], slice(0, start), None, len(bundle))] if start else []
            segments += [(sample, slice(start, len(sample)), parent, 1) for sample in bundle]
        real = sum(map(_cost, bundles))
        size = max(1, math.ceil(real / parts))
        if padding := size * parts - real:
            segments.append((Sample.from_labels(np.zeros(padding), np.zeros(padding)), slice(0, padding), None, 0))

        def joined(arrays: list[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays))

        samples, lengths = tuple(itertools.chain(*bundles)), [span.stop - span.start for _, span, _, _ in segments]
        weights = joined([sample.weights[span] for sample, span, _, _ in segments])
        scored, here = weights.nonzero().squeeze(1), slice(part * size, (part + 1) * size)
        mine = slice(*torch.searchsorted(scored, torch.tensor([here.start, here.stop])).tolist())
        names = samples[0].values if samples else ()
        return cls(
            samples=samples,
            weights=weights[scored],
            owners=torch.repeat_interleave(torch.tensor([sample.trained for sample in samples], dtype=torch.int64)),
            values={name: joined([sample.values[name] for sample in samples]) for name in names},
            layout=Layout.of(lengths, [parent for _, _, parent, _ in segments], padding > 0),
            tokens=joined([sample.tokens[span] for sample, span, _, _ in segments])[here].long(),
            positions=joined([np.arange(span.start, span.stop) for _, span, _, _ in segments])[here],
            copies=torch.from_numpy(np.repeat([copies for *_, copies in segments], lengths))[here],
            scored=scored[mine] - here.start,
            targets=joined([sample.targets[span] for sample, span, _, _ in segments])[scored[mine]].long(),
            mine=mine,
        )

    def sums(self, values: Tensor) -> Tensor:
        """[targets] -> [samples]"""
        return values.new_zeros(len(self.samples)).index_add(0, self.owners, values)

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {
            name: value.to(device, non_blocking=True) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        values = {name: value.to(device, non_blocking=True) for name, value in self.values.items()}
        return dataclasses.replace(self, layout=self.layout.to(device), values=values, **moved)


@dataclass(frozen=True)
class Packer:
    """This rank's share of a step. Every rank works out the same split, so none has to be told."""

    capacity: int  # tokens in a pack; a longer sample goes alone
    rank: int = 0  # among those that take different samples
    ranks: int = 1
    part: int = 0  # among those that take slices of the same packs
    parts: int = 1
    at_least: int = 1  # packs, as far as the samples go round: a pipeline needs several to stay busy
    share: bool = False  # compute the samples' common prefixes once

    def __call__(self, samples: Sequence[Sample]) -> list[Pack]:
        shares = _spread(self._bundles(samples), self.ranks)
        most = max(map(len, shares))
        needed = max(math.ceil(sum(min(_cost(b), self.capacity) for b in share) / self.capacity) for share in shares)
        count = max(1, needed, min(self.at_least, most))  # the same on every rank, since each pack has collectives
        while not all(self._fits(group) for share in shares for group in _spread(share, count)):
            count += 1
        # Longest first: the later packs' activations then fit the holes that its own leave among the gradients.
        groups = sorted(_spread(shares[self.rank], count), key=lambda group: -sum(map(_cost, group)))
        return [Pack.of(group, self.part, self.parts) for group in groups]

    def _bundles(self, samples: Sequence[Sample]) -> list[Bundle]:
        """A family that is too large for a pack, or for one rank's share, is split. Each part repeats the prefix."""
        families: dict[object, list[Sample]] = defaultdict(list)
        for index, sample in enumerate(samples):
            families[sample.tokens[: sample.prefix].tobytes() if self.share and sample.prefix else index].append(sample)
        wanted, bundles = self.ranks * max(1, self.at_least), list[Bundle]()
        for family in families.values():
            for count in range(min(len(family), math.ceil(wanted / len(families))), len(family) + 1):
                split = [[sample for (sample,) in group] for group in _spread([[s] for s in family], count)]
                if all(len(bundle) < 2 or _cost(bundle) <= self.capacity for bundle in split):
                    break
            bundles += split
        return bundles

    def _fits(self, group: list[Bundle]) -> bool:
        return len(group) < 2 or sum(map(_cost, group)) <= self.capacity


def _cost(bundle: Bundle) -> int:
    return sum(map(len, bundle)) - (len(bundle) - 1) * bundle[0].prefix


def _spread(bundles: Sequence[Bundle], count: int) -> list[list[Bundle]]:
    """Longest first, each into the lightest group."""
    groups: list[list[Bundle]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for bundle in sorted(bundles, key=_cost, reverse=True):
        load, index = loads[0]
        groups[index].append(bundle)
        heapq.heapreplace(loads, (load + _cost(bundle), index))
    return groups
