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

from treadle.data.sample import Media, Sample
from treadle.kernels.layout import Layout

Bundle = Sequence[Sample]  # samples that go into one pack, and have the same prefix
TILE = 256  # tokens in a segment of blocks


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
    media: tuple[
        tuple[Media, int], ...
    ] = ()  # at their places in the whole pack, each with the end of those that see it
    first: int = 0  # the place of this slice
    rows: int = 1  # for a model that cannot be packed: its samples are padded to one length, and go as a batch

    @classmethod
    def of(
        cls, bundles: Sequence[Bundle], part: int = 0, parts: int = 1, *, share: bool = True, batch: bool = False
    ) -> Self:
        """Slice `part` of `parts` equal ones. No samples give a pack of padding, which changes nothing."""
        segments: list[_Segment] = []
        for bundle in bundles:
            segments += (
                _branches(bundle, len(segments), share)
                if bundle[0].blocks is None
                else _tiles(bundle[0], len(segments))
            )
        if (rows := len(segments) if batch and segments else 1) > 1:
            longest = max(segment.end for segment in segments)
            segments = [part for segment in segments for part in (segment, _padding(longest - segment.end))]
        real = sum(segment.end - segment.start for segment in segments)
        size = max(1, math.ceil(real / parts))
        if padding := size * parts - real:
            segments.append(_padding(padding))

        def joined(name: str) -> Tensor:
            """Positions count up unless given. So do the blocks of padding, which then see little but themselves."""
            given = ((s, getattr(s.sample, name)) for s in segments)
            return torch.from_numpy(
                np.concatenate([(np.arange(s.end) if a is None else a)[s.start : s.end] for s, a in given])
            )

        samples, lengths = tuple(itertools.chain(*bundles)), [segment.end - segment.start for segment in segments]
        blocks = joined("blocks") if samples and samples[0].blocks is not None else None
        weights = joined("weights")
        scored, here = weights.nonzero().squeeze(1), slice(part * size, (part + 1) * size)
        mine = slice(*torch.searchsorted(scored, torch.tensor([here.start, here.stop])).tolist())
        names = samples[0].values if samples else ()
        return cls(
            samples=samples,
            weights=weights[scored],
            owners=torch.repeat_interleave(torch.tensor([sample.trained for sample in samples], dtype=torch.int64)),
            values={name: torch.from_numpy(np.concatenate([s.values[name] for s in samples])) for name in names},
            layout=Layout.of(lengths, [segment.parent for segment in segments], padding > 0, blocks),
            tokens=joined("tokens")[here].long(),
            positions=joined("positions")[here],
            copies=torch.from_numpy(np.repeat([segment.copies for segment in segments], lengths))[here],
            scored=scored[mine] - here.start,
            targets=joined("targets")[scored[mine]].long(),
            mine=mine,
            media=_spots(segments),
            first=here.start,
            rows=rows,
        )

    def sums(self, values: Tensor) -> Tensor:
        """[targets] -> [samples]"""
        return values.new_zeros(len(self.samples)).index_add(0, self.owners, values)

    def to(self, device: torch.device, layout: Layout | None = None) -> Self:
        """`layout` is its own, if that is there already."""
        moved: dict[str, Any] = {
            name: value.to(device, non_blocking=True) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        values = {name: value.to(device, non_blocking=True) for name, value in self.values.items()}
        return dataclasses.replace(self, layout=layout or self.layout.to(device), values=values, **moved)


@dataclass(frozen=True)
class _Segment:
    sample: Sample
    start: int
    end: int
    parent: int | None = None
    copies: int = 1


def _padding(length: int) -> _Segment:
    return _Segment(Sample.from_labels(np.zeros(length), np.zeros(length)), 0, length, copies=0)


def _spots(segments: list[_Segment]) -> tuple[tuple[Media, int], ...]:
    """A segment's descendants follow it directly."""
    starts = [0, *itertools.accumulate(segment.end - segment.start for segment in segments)]
    reach = starts[1:]
    for index, segment in reversed(list(enumerate(segments))):
        if segment.parent is not None:
            reach[segment.parent] = max(reach[segment.parent], reach[index])
    return tuple(
        (dataclasses.replace(media, start=start + media.start - segment.start), end)
        for segment, start, end in zip(segments, starts, reach, strict=False)
        for media in segment.sample.media
        if segment.start <= media.start < segment.end
    )


def _branches(bundle: Bundle, number: int, share: bool) -> list[_Segment]:
    """`number` is that of the first segment in the pack."""
    if len(bundle) == 1 or not share or not bundle[0].prefix:
        return [_Segment(sample, 0, len(sample)) for sample in bundle]
    prefix = _Segment(bundle[0], 0, bundle[0].prefix, copies=len(bundle))
    return [prefix, *(_Segment(sample, prefix.end, len(sample), number) for sample in bundle)]


def _tiles(sample: Sample, number: int) -> list[_Segment]:
    """The clean copy as a chain, and each stretch of the noisy copy as a child of the last clean tile that it needs."""
    assert sample.blocks is not None
    if len(sample) <= 2 * TILE:
        return [_Segment(sample, 0, len(sample))]
    noisy, block = sample.blocks % 2, sample.blocks // 2
    tile = block // max(1, TILE // int(np.sum(sample.blocks == sample.blocks[-1])))
    starts = [0, *(np.flatnonzero(np.diff(2 * tile + noisy)) + 1).tolist(), len(sample)]
    clean = len(np.unique(tile[noisy == 0]))
    parents = [min(int(tile[start] + noisy[start]), clean) - 1 for start in starts[:-1]]
    return [
        _Segment(sample, start, end, None if parent < 0 else number + parent)
        for (start, end), parent in zip(itertools.pairwise(starts), parents, strict=True)
    ]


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
    together: int = 1  # neighbours that stay in one pack, in their order: 2 for pairs
    batch: bool = False  # the model cannot be packed

    def __call__(self, samples: Sequence[Sample]) -> list[Pack]:
        shares = self._spread(self._bundles(samples), self.ranks)
        most = max(map(len, shares))
        needed = max(
            math.ceil(sum(min(self._cost(b), self.capacity) for b in share) / self.capacity) for share in shares
        )
        count = max(1, needed, min(self.at_least, most))  # the same on every rank, since each pack has collectives
        while not all(self._fits(group) for share in shares for group in self._spread(share, count)):
            count += 1
        # Longest first: the later packs' activations then fit the holes that its own leave among the gradients.
        groups = sorted(self._spread(shares[self.rank], count), key=lambda group: -sum(map(self._cost, group)))
        return [Pack.of(group, self.part, self.parts, share=self.share, batch=self.batch) for group in groups]

    def in_parts(self, samples: Sequence[Sample]) -> list[Pack]:
        """For more samples than a step has, since the search for the fewest packs grows faster than they do."""
        return [pack for start in range(0, max(1, len(samples)), 1024) for pack in self(samples[start : start + 1024])]

    def _bundles(self, samples: Sequence[Sample]) -> list[Bundle]:
        """A family that is too large for a pack, or for one rank's share, is split. Each part repeats the prefix."""
        if self.together > 1:
            return [samples[start : start + self.together] for start in range(0, len(samples), self.together)]
        families: dict[object, list[Sample]] = defaultdict(list)
        for index, sample in enumerate(samples):
            families[sample.start(sample.prefix) if self.share and sample.prefix else index].append(sample)
        wanted, bundles = self.ranks * max(1, self.at_least), list[Bundle]()
        for family in families.values():
            for count in range(min(len(family), math.ceil(wanted / len(families))), len(family) + 1):
                split = [[sample for (sample,) in group] for group in self._spread([[s] for s in family], count)]
                if all(len(bundle) < 2 or self._cost(bundle) <= self.capacity for bundle in split):
                    break
            bundles += split
        return bundles

    def _fits(self, group: list[Bundle]) -> bool:
        return len(group) < 2 or sum(map(self._cost, group)) <= self.capacity

    def _cost(self, bundle: Bundle) -> int:
        return sum(map(len, bundle)) - (len(bundle) - 1) * bundle[0].prefix * self.share

    def _spread(self, bundles: Sequence[Bundle], count: int) -> list[list[Bundle]]:
        """Longest first, each into the lightest group."""
        groups: list[list[Bundle]] = [[] for _ in range(count)]
        loads = [(0, index) for index in range(count)]
        for bundle in sorted(bundles, key=self._cost, reverse=True):
            load, index = loads[0]
            groups[index].append(bundle)
            heapq.heapreplace(loads, (load + self._cost(bundle), index))
        return groups
