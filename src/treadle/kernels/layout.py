"""The attention layout of a pack: which tokens attend to which."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from treadle.kernels.gather import gather_rows

Derived = TypeVar("Derived")


@dataclass(frozen=True)
class AttentionLayout:
    """A pack's tokens as a forest of segments. It generalises flash attention's `cu_seqlens`.

    A token attends to the earlier tokens of its own segment, and to all tokens of the segment's ancestors. Packed
    samples are roots, and a shared prefix is a parent. Kernels need not know about ancestors: each segment is given the
    keys of its whole path from the root, laid end to end, and its queries are aligned with the last of those keys.

    A two-way span is a run of tokens in one segment, such as an image, whose tokens also attend to the later ones of
    that run. A sliding window limits only how far back they see.

    Block diffusion attends both ways within a block. Each token then has a label:

        label = 2 * block number + (1 in the noisy copy, 0 in the clean one)

    Among the keys of its path, a token attends to those with its own label and to the earlier clean blocks. One segment
    holds several blocks, because a segment for each would repeat the keys of a long sample too often.
    """

    lengths: tuple[int, ...]  # queries in each segment
    parents: tuple[int | None, ...]  # the index of each segment's parent, or None for a root
    bounds: Tensor  # [segments + 1], int32, the cumulative `lengths`
    key_lengths: tuple[int, ...]  # keys on each segment's path
    key_bounds: Tensor  # [segments + 1], int32, the cumulative `key_lengths`
    paths: Tensor | None  # [sum(key_lengths)], the token index of each of those keys. None if all segments are roots
    padded: bool  # whether the last segment is padding
    blocks: Tensor | None = None  # [tokens], block diffusion's labels
    two_way: tuple[range, ...] = ()  # the token indices of each two-way span, in order
    ahead: Tensor | None = None  # [tokens], int32, how many later tokens each attends to. None without two-way spans
    causal: bool = True  # if not, a query attends to all later keys of its path. Only `kernels/two_way.py` makes these
    # What is derived from the layout, and shared by all layers. `dataclasses.replace` starts an empty one.
    _cache: dict[object, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(
        cls,
        lengths: Sequence[int],
        parents: Sequence[int | None] = (),
        padded: bool = False,
        blocks: Tensor | None = None,
        two_way: Sequence[range] = (),
    ) -> Self:
        """Build a layout from each segment's length and the index of its parent. A parent comes before its children."""
        bounds = _bounds(lengths)
        rest = padded, blocks, tuple(two_way), _ahead(sum(lengths), two_way)
        if all(parent is None for parent in parents):
            return cls(tuple(lengths), (None,) * len(lengths), bounds, tuple(lengths), bounds, None, *rest)
        paths: list[Tensor] = []
        for own, parent in zip(torch.arange(sum(lengths)).split(list(lengths)), parents, strict=True):
            paths.append(own if parent is None else torch.cat([paths[parent], own]))
        key_lengths = tuple(map(len, paths))
        key_bounds = _bounds(key_lengths)
        return cls(tuple(lengths), tuple(parents), bounds, key_lengths, key_bounds, torch.cat(paths), *rest)

    def cached(self, key: object, make: Callable[[], Derived]) -> Derived:
        """Return what `make` derives from this layout. It is called once for each `key`."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def for_layer(self, chunk: int | None, two_way: bool) -> "AttentionLayout":
        """Return the layout of a layer that attends within chunks of this size, and that may ignore two-way spans."""
        if chunk and max(self.key_lengths) > chunk and self.blocks is None:
            return self.cached(("chunks", chunk), lambda: self._cut_into_chunks(chunk))
        if self.two_way and not two_way:
            return self.cached("one way", lambda: dataclasses.replace(self, two_way=(), ahead=None))
        return self

    def _cut_into_chunks(self, chunk: int) -> "AttentionLayout":
        """Return a layout with a segment for each chunk that a segment's queries lie in, and only that chunk's keys.

        Chunks are counted from the start of each path. The result is for kernels, which do not read `parents`.
        """
        lengths: list[int] = []
        key_lengths: list[int] = []
        kept: list[range] = []  # of each path, the keys from its first query's chunk on
        for index, (queries, keys) in enumerate(zip(self.lengths, self.key_lengths, strict=True)):
            prefix = keys - queries
            first_key = prefix - prefix % chunk
            path_start = kept[-1].stop if kept else 0
            kept.append(range(path_start + first_key, path_start + keys))
            is_padding = self.padded and index == len(self.lengths) - 1  # which has to stay one segment
            cuts = [first_key] if is_padding else range(first_key, keys, chunk)
            for start, end in itertools.pairwise([*cuts, keys]):
                lengths.append(end - max(start, prefix))
                key_lengths.append(end - start)
        device = self.bounds.device
        paths = self.paths
        if sum(key_lengths) < sum(self.key_lengths):
            indices = indices_in(kept, device)
            paths = indices if paths is None else paths[indices]
        return self.of_runs(lengths, key_lengths, device, paths, self.padded)

    @classmethod
    def of_runs(
        cls,
        lengths: Sequence[int],
        key_lengths: Sequence[int],
        device: torch.device,
        paths: Tensor | None = None,
        padded: bool = False,
        causal: bool = True,
    ) -> Self:
        """Build a layout for one call of a kernel, from the number of queries and of keys in each segment."""
        bounds, key_bounds = (_bounds(sizes).to(device, non_blocking=True) for sizes in (lengths, key_lengths))
        parents = (None,) * len(lengths)
        return cls(tuple(lengths), parents, bounds, tuple(key_lengths), key_bounds, paths, padded, causal=causal)

    def along_paths(self, keys: Tensor) -> Tensor:
        """Gather [tokens, ...] into the keys of each segment's path, laid end to end."""
        return keys if self.paths is None else gather_rows(keys, self.paths)

    def block_masks(self, dtype: torch.dtype) -> list[Tensor]:
        """Return block diffusion's additive mask for each segment, [queries, keys]. All layers share them."""

        def make() -> list[Tensor]:
            assert self.blocks is not None
            query_labels = self.blocks[:, None].split(self.lengths)
            key_labels = self.along_paths(self.blocks).split(self.key_lengths)
            pairs = zip(query_labels, key_labels, strict=True)
            return [_additive(sees_block(query, key), dtype) for query, key in pairs]

        return self.cached(("block masks", dtype), make)

    def causal_mask(self, queries: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return the additive causal mask of the last queries of the longest path.

        The mask of any smaller tile is its lower right corner.
        """

        def make() -> Tensor:
            return _additive(visible(queries, max(self.key_lengths), window, self.bounds.device), dtype)

        return self.cached(("causal mask", queries, window, dtype), make)

    def window_mask(self, queries: int, keys: int, window: int, dtype: torch.dtype) -> Tensor:
        """Return the additive mask that hides only the keys behind the window, [queries, keys]."""

        def make() -> Tensor:
            everything = torch.ones(queries, keys, dtype=torch.bool, device=self.bounds.device)
            return _additive(everything.triu(keys - queries + 1 - window), dtype)

        return self.cached(("window mask", queries, keys, window, dtype), make)

    def same_as(self, other: "AttentionLayout") -> bool:
        """Return whether two layouts are equal. Both must be on the host."""
        return (
            self.lengths == other.lengths
            and self.padded == other.padded
            and self.two_way == other.two_way
            and _equal(self.paths, other.paths)
            and _equal(self.blocks, other.blocks)
        )

    def to(self, device: torch.device) -> Self:
        return self.mapped(lambda tensor: tensor.to(device, non_blocking=True))

    def mapped(self, move: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `move` applied to each tensor, and without what is cached."""
        moved = each_tensor(vars(self), move)
        if self.key_lengths == self.lengths:
            moved["key_bounds"] = moved["bounds"]
        return dataclasses.replace(self, **moved)


def each_tensor(fields: Mapping[str, Any], move: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Apply `move` to the fields that are tensors, and return only those."""
    return {name: move(value) for name, value in fields.items() if torch.is_tensor(value)}


def sees_block(query: Tensor, key: Tensor) -> Tensor:
    """Return whether a query attends to a key in block diffusion, given their labels."""
    return (key == query) | ((key % 2 == 0) & (key // 2 < query // 2))


def visible(queries: int, keys: int, window: int | None, device: torch.device, ahead: Tensor | int = 0) -> Tensor:
    """Return a boolean mask, [queries, keys], with the queries aligned to the last keys.

    It is causal, except that each query also attends to `ahead` later keys.
    """
    lasts = torch.arange(keys - queries, keys, device=device) + ahead
    mask = torch.arange(keys, device=device) <= lasts[:, None]
    return mask.triu(keys - queries + 1 - window) if window else mask


def indices_in(runs: Sequence[range], device: torch.device) -> Tensor:
    """Return the indices in all of `runs`, end to end."""
    return torch.cat([torch.arange(run.start, run.stop) for run in runs]).to(device, non_blocking=True)


def _ahead(tokens: int, two_way: Sequence[range]) -> Tensor | None:
    if not two_way:
        return None
    ahead = torch.zeros(tokens, dtype=torch.int32)
    for span in two_way:
        ahead[span.start : span.stop] = torch.arange(len(span) - 1, -1, -1)
    return ahead


def _bounds(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return torch.equal(a, b)
