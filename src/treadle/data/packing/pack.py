"""`Pack`: a micro-batch of unpadded samples, laid end to end. A prefix that samples share is stored once."""

import dataclasses
import itertools
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.data.packing.prefixes import shared_prefix_lengths
from treadle.data.sample import Media, Sample
from treadle.kernels.layout import AttentionLayout, each_tensor

TILE = 256  # tokens in one segment of a block-diffusion sample


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass: a micro-batch of unpadded samples."""

    # What the objective sees. These describe the whole pack, also under sequence parallelism.
    samples: tuple[Sample, ...]
    weights: Tensor  # [targets]
    owners: Tensor  # [targets], the index of the sample that each target belongs to
    values: dict[str, Tensor]  # the samples' `values`, concatenated: [targets] or [samples]

    # What the model sees. Under sequence parallelism, all but `layout` and `media` describe this rank's slice.
    layout: AttentionLayout
    tokens: Tensor  # [length]
    positions: Tensor  # [length], from 0 in each sample
    copies: Tensor  # [length], how many samples a token stands for: 0 in padding, and several in a shared prefix
    scored: Tensor  # the token index at which each target is scored. In a shared prefix, several have the same index
    scored_unique: Tensor  # the distinct values of `scored`: the only positions whose hidden states the head needs
    targets: Tensor  # the token id of each target
    target_slice: slice  # which of the whole pack's targets these are
    # Each image or clip at its index in the whole pack, with the end of the tokens that attend to it.
    media: tuple[tuple[Media, int], ...] = ()
    offset: int = 0  # the index of this slice's first token in the whole pack
    rows: int = 1  # over 1 for a model that cannot be packed: its samples are padded to one length, and run as a batch
    # For routing replay, if the samples have routes.
    routes: Tensor | None = None  # [length, layers, picks], the experts of each token
    has_route: Tensor | None = None  # [length], false in padding and where the sampler never read the token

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
        """Pack the samples of `rows`, and return slice number `part` of `parts` equal slices.

        With `share`, a prefix that consecutive samples have in common is stored once. With `batch`, all samples are
        padded to one length. With no samples the pack is all padding, and changes nothing in a step.
        """
        samples = tuple(itertools.chain(*rows))
        # A slice must hold consecutive targets. So with several slices, no target may lie in a shared prefix.
        prefix_lengths = shared_prefix_lengths(samples, share_targets=parts == 1) if share else [0] * len(samples)
        segments, paths = _forest(samples, prefix_lengths)
        batch_rows = len(segments) if batch and segments else 1
        if batch_rows > 1:
            longest = max(segment.end for segment in segments)
            segments = [piece for segment in segments for piece in (segment, _padding(longest - segment.end))]
        total = sum(segment.end - segment.start for segment in segments)
        slice_length = max(1, math.ceil(total / parts))
        padding = slice_length * parts - total
        if padding:
            segments.append(_padding(padding))

        def joined(name: str) -> Tensor:
            """Concatenate an array of the samples over all segments. An absent array counts up from 0.

            That is the default for positions. For the block labels of padding, it makes a token attend to few others.
            """
            pieces = []
            for segment in segments:
                array = getattr(segment.sample, name)
                pieces.append((np.arange(segment.end) if array is None else array)[segment.start : segment.end])
            return torch.from_numpy(np.concatenate(pieces))

        def at_targets(arrays: Iterable[NDArray[Any]], dtype: Any) -> Tensor:
            """Concatenate one array for each sample, keeping only the scored positions."""
            pieces = (array[sample.weights > 0] for array, sample in zip(arrays, samples, strict=True))
            return torch.from_numpy(np.concatenate([np.empty(0, dtype), *pieces], dtype=dtype))

        lengths = [segment.end - segment.start for segment in segments]
        token_indices = np.split(np.arange(slice_length * parts), np.cumsum(lengths[:-1]))
        indices_of = dict(zip(segments, token_indices, strict=True))
        scored = at_targets((np.concatenate([indices_of[segment] for segment in path]) for path in paths), np.int64)
        here = slice(part * slice_length, (part + 1) * slice_length)
        target_slice = slice(*torch.searchsorted(scored, torch.tensor([here.start, here.stop])).tolist())
        blocks = joined("blocks") if samples and samples[0].blocks is not None else None
        names = samples[0].values if samples else ()
        parents = [segment.parent for segment in segments]
        media = _place_media(segments)
        two_way = [span for item, _ in media for span in item.two_way_spans]
        routes, has_route = _routes_in(segments, here)
        return cls(
            samples=samples,
            weights=at_targets((sample.weights for sample in samples), np.float32),
            owners=torch.repeat_interleave(torch.tensor([sample.trained for sample in samples], dtype=torch.int64)),
            values={name: torch.from_numpy(np.concatenate([s.values[name] for s in samples])) for name in names},
            layout=AttentionLayout.of(lengths, parents, padding > 0, blocks, two_way),
            tokens=joined("tokens")[here].long(),
            positions=joined("positions")[here],
            copies=torch.from_numpy(np.repeat([segment.copies for segment in segments], lengths))[here],
            scored=scored[target_slice] - here.start,
            scored_unique=scored[target_slice].unique() - here.start,
            targets=at_targets((sample.targets for sample in samples), np.int64)[target_slice],
            target_slice=target_slice,
            media=media,
            offset=here.start,
            rows=batch_rows,
            routes=routes,
            has_route=has_route,
        )

    def sums(self, values: Tensor) -> Tensor:
        """Sum a value for each target, [targets], into one for each sample, [samples]."""
        return values.new_zeros(len(self.samples)).index_add(0, self.owners, values)

    def to(self, device: torch.device, layout: AttentionLayout | None = None) -> Self:
        """Return the pack on `device`. Pass `layout` if an equal one is on that device already."""
        return self.mapped(lambda tensor: tensor.to(device, non_blocking=True), layout)

    def mapped(self, move: Callable[[Tensor], Tensor], layout: AttentionLayout | None = None) -> Self:
        """Return a copy with `move` applied to each tensor."""
        layout = layout or self.layout.mapped(move)
        values = each_tensor(self.values, move)
        if not self.samples:  # an objective may still look its values up, and finds each of them empty
            values = defaultdict(move(self.weights).clone)
        return dataclasses.replace(self, layout=layout, values=values, **each_tensor(vars(self), move))


@dataclass(frozen=True, eq=False)
class _Segment:
    """The tokens `start:end` of a sample: one node of the attention layout's forest."""

    sample: Sample
    start: int
    end: int
    parent: int | None = None  # the index of its parent segment
    copies: int = 1  # how many samples share it


def _padding(length: int) -> _Segment:
    """Return filler tokens. Their id is 1: token 0's embedding may be zero, where Gemma 3n's gradient is NaN."""
    return _Segment(Sample.from_labels(np.ones(length), np.zeros(length)), 0, length, copies=0)


def _place_media(segments: list[_Segment]) -> tuple[tuple[Media, int], ...]:
    """Return each image or clip at its index in the pack, with the end of the tokens that attend to it."""
    starts = [0, *itertools.accumulate(segment.end - segment.start for segment in segments)]
    # A segment's descendants come directly after it, so the tokens that attend to it are one range.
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


def _routes_in(segments: list[_Segment], here: slice) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Return the routes of the tokens in a slice of the pack, and which of them have one."""
    example = next((segment.sample.routes for segment in segments if segment.sample.routes is not None), None)
    if example is None:
        return None, None
    starts = [0, *itertools.accumulate(segment.end - segment.start for segment in segments)]
    routes = np.zeros((starts[-1], *example.shape[1:]), example.dtype)
    has_route = np.zeros(starts[-1], bool)
    for segment, start in zip(segments, starts, strict=False):
        if segment.sample.routes is not None:
            known = segment.sample.routes[segment.start : segment.end]
            routes[start : start + len(known)] = known
            has_route[start : start + len(known)] = True
    return torch.from_numpy(routes[here].copy()), torch.from_numpy(has_route[here])


def _forest(samples: Sequence[Sample], shared: list[int]) -> tuple[list[_Segment], list[list[_Segment]]]:
    """Build the prefix tree of the samples. Return all segments, and for each sample those that make it up.

    `shared[i]` is the length of the prefix that sample i has in common with sample i - 1.
    """
    segments: list[_Segment] = []
    paths: list[list[_Segment]] = []
    # Each item is the samples `low:high`, and the indices of the segments that they all begin with.
    stack: list[tuple[int, int, list[int]]] = [(0, len(samples), [])] if samples else []
    while stack:
        low, high, ancestors = stack.pop()
        parent = ancestors[-1] if ancestors else None
        start = 0 if parent is None else segments[parent].end
        if high - low == 1:
            own = _own_segments(samples[low], start, parent, len(segments))
            paths.append([segments[index] for index in ancestors] + own)
            segments += own
            continue
        end = min(shared[low + 1 : high])
        if end > start:
            ancestors = [*ancestors, len(segments)]
            segments.append(_Segment(samples[low], start, end, parent, copies=high - low))
        branches = [low, *(index for index in range(low + 1, high) if shared[index] == end), high]
        stack += reversed([(first, last, ancestors) for first, last in itertools.pairwise(branches)])
    return segments, paths


def _own_segments(sample: Sample, start: int, parent: int | None, first_index: int) -> list[_Segment]:
    """Return the segments of a sample from token `start` on. The first will have the index `first_index` in the pack.

    Most samples are one segment. A long block-diffusion sample is split into tiles of whole blocks. The tiles of its
    clean copy form a chain, and each tile of its noisy copy is a child of the last clean tile that it attends to.
    """
    if sample.blocks is None or len(sample) - start <= 2 * TILE:
        return [_Segment(sample, start, len(sample), parent)]
    noisy = sample.blocks % 2
    block = sample.blocks // 2
    block_size = int(np.sum(sample.blocks == sample.blocks[-1]))
    tile_label = 2 * (block // max(1, TILE // block_size)) + noisy
    starts = [start, *(np.flatnonzero(np.diff(tile_label[start:])) + start + 1).tolist()]
    clean_labels = [tile_label[index] for index in starts if not noisy[index]]
    segments = []
    for tile_start, tile_end in itertools.pairwise([*starts, len(sample)]):
        clean_tiles_before = bisect_left(clean_labels, tile_label[tile_start])
        tile_parent = first_index + clean_tiles_before - 1 if clean_tiles_before else parent
        segments.append(_Segment(sample, tile_start, tile_end, tile_parent))
    return segments
