"""The input of a forward pass: samples laid end to end, with what they begin with alike laid down once."""

import dataclasses
import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.data.packing.prefixes import common
from treadle.data.sample import Media, Sample
from treadle.kernels.layout import AttentionLayout, each_tensor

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
    layout: AttentionLayout
    tokens: Tensor  # [length]
    positions: Tensor  # [length], from 0 in each sample
    copies: Tensor  # [length], how many samples a token stands for: 0 in padding, and several in a shared prefix
    scored: Tensor  # the place of each target. Several may have the same, in a shared prefix
    wanted: Tensor  # those places, each once
    targets: Tensor
    mine: slice  # where these lie among all the pack's targets
    # At their places in the whole pack, each with the end of those that see it.
    media: tuple[tuple[Media, int], ...] = ()
    first: int = 0  # the place of this slice
    rows: int = 1  # for a model that cannot be packed: its samples are padded to one length, and go as a batch

    @classmethod
    def of(
        cls,
        rows: Sequence[Sequence[Sample]],
        part: int = 0,
        parts: int = 1,
        *,
        share: bool = False,
        batch: bool = False,
    ) -> Self:
        """Slice `part` of `parts` equal ones. No samples give a pack of padding, which changes nothing."""
        samples = tuple(itertools.chain(*rows))
        # A slice has a run of the targets, which it would not if their places went back into a prefix.
        segments, paths = _forest(samples, common(samples, targets=parts == 1) if share else [0] * len(samples))
        if (height := len(segments) if batch and segments else 1) > 1:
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

        def at_targets(values: Iterable[NDArray[Any]], kind: Any) -> Tensor:
            kept = (own[sample.weights > 0] for own, sample in zip(values, samples, strict=True))
            return torch.from_numpy(np.concatenate([np.empty(0, kind), *kept], dtype=kind))

        lengths = [segment.end - segment.start for segment in segments]
        places = dict(zip(segments, np.split(np.arange(size * parts), np.cumsum(lengths[:-1])), strict=True))
        blocks = joined("blocks") if samples and samples[0].blocks is not None else None
        scored = at_targets((np.concatenate([places[segment] for segment in path]) for path in paths), np.int64)
        here = slice(part * size, (part + 1) * size)
        mine = slice(*torch.searchsorted(scored, torch.tensor([here.start, here.stop])).tolist())
        names = samples[0].values if samples else ()
        return cls(
            samples=samples,
            weights=at_targets((sample.weights for sample in samples), np.float32),
            owners=torch.repeat_interleave(torch.tensor([sample.trained for sample in samples], dtype=torch.int64)),
            values={name: torch.from_numpy(np.concatenate([s.values[name] for s in samples])) for name in names},
            layout=AttentionLayout.of(lengths, [segment.parent for segment in segments], padding > 0, blocks),
            tokens=joined("tokens")[here].long(),
            positions=joined("positions")[here],
            copies=torch.from_numpy(np.repeat([segment.copies for segment in segments], lengths))[here],
            scored=scored[mine] - here.start,
            wanted=scored[mine].unique() - here.start,
            targets=at_targets((sample.targets for sample in samples), np.int64)[mine],
            mine=mine,
            media=_spots(segments),
            first=here.start,
            rows=height,
        )

    def sums(self, values: Tensor) -> Tensor:
        """[targets] -> [samples]"""
        return values.new_zeros(len(self.samples)).index_add(0, self.owners, values)

    def to(self, device: torch.device, layout: AttentionLayout | None = None) -> Self:
        """`layout` is its own, if that is there already."""
        return self.mapped(lambda tensor: tensor.to(device, non_blocking=True), layout)

    def mapped(self, move: Callable[[Tensor], Tensor], layout: AttentionLayout | None = None) -> Self:
        layout = layout or self.layout.mapped(move)
        values = each_tensor(self.values, move)
        return dataclasses.replace(self, layout=layout, values=values, **each_tensor(vars(self), move))


@dataclass(frozen=True, eq=False)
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


def _forest(samples: Sequence[Sample], shared: list[int]) -> tuple[list[_Segment], list[list[_Segment]]]:
    """The segments, and those that make up each sample. `shared` is what each has in common with the one before."""
    segments = list[_Segment]()
    paths = list[list[_Segment]]()
    waiting: list[tuple[int, int, list[int]]] = [(0, len(samples), [])] if samples else []
    while waiting:  # samples from `low` to `high`, and the numbers of the segments that they all begin with
        low, high, above = waiting.pop()
        start, parent = (segments[above[-1]].end, above[-1]) if above else (0, None)
        if high - low == 1:
            own = _tiles(samples[low], start, parent, len(segments))
            paths.append([segments[number] for number in above] + own)
            segments += own
            continue
        if (end := min(shared[low + 1 : high])) > start:
            above = [*above, len(segments)]
            segments.append(_Segment(samples[low], start, end, parent, copies=high - low))
        cuts = [low, *(at for at in range(low + 1, high) if shared[at] == end), high]
        waiting += reversed([(first, last, above) for first, last in itertools.pairwise(cuts)])
    return segments, paths


def _tiles(sample: Sample, start: int, parent: int | None, number: int) -> list[_Segment]:
    """A sample from `start` on. `number` is that of its first segment in the pack.

    Diffusion's clean copy is a chain, and each stretch of the noisy copy a child of the last clean tile that it needs.
    """
    if sample.blocks is None or len(sample) - start <= 2 * TILE:
        return [_Segment(sample, start, len(sample), parent)]
    noisy = sample.blocks % 2
    block = sample.blocks // 2
    label = 2 * (block // max(1, TILE // int(np.sum(sample.blocks == sample.blocks[-1])))) + noisy
    starts = [start, *(np.flatnonzero(np.diff(label[start:])) + start + 1).tolist()]
    clean = [label[at] for at in starts if not noisy[at]]
    return [
        _Segment(sample, at, end, number + earlier - 1 if (earlier := bisect_left(clean, label[at])) else parent)
        for at, end in itertools.pairwise([*starts, len(sample)])
    ]
