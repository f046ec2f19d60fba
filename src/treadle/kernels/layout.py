"""The attention layout of a pack: which tokens attend to which."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from treadle.kernels.gather import gather_rows


@dataclass(frozen=True)
class AttentionLayout:
    """A pack's tokens as a forest of segments. It generalises flash attention's `cu_seqlens`.

    A token attends to the earlier tokens of its own segment, and to all tokens of the segment's ancestors. Packed
    samples are roots, and a shared prefix is a parent. Kernels need not know about ancestors: each segment is given the
    keys of its whole path from the root, laid end to end, and its queries are aligned with the last of those keys.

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
    _masks: dict[object, list[Tensor]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        lengths: Sequence[int],
        parents: Sequence[int | None] = (),
        padded: bool = False,
        blocks: Tensor | None = None,
    ) -> Self:
        """Build a layout from each segment's length and the index of its parent. A parent comes before its children."""
        bounds = _bounds(lengths)
        if all(parent is None for parent in parents):
            return cls(tuple(lengths), (None,) * len(lengths), bounds, tuple(lengths), bounds, None, padded, blocks)
        paths: list[Tensor] = []
        for own, parent in zip(torch.arange(sum(lengths)).split(list(lengths)), parents, strict=True):
            paths.append(own if parent is None else torch.cat([paths[parent], own]))
        key_lengths = tuple(map(len, paths))
        key_bounds = _bounds(key_lengths)
        return cls(tuple(lengths), tuple(parents), bounds, key_lengths, key_bounds, torch.cat(paths), padded, blocks)

    def along_paths(self, keys: Tensor) -> Tensor:
        """Gather [tokens, ...] into the keys of each segment's path, laid end to end."""
        return keys if self.paths is None else gather_rows(keys, self.paths)

    def block_masks(self, dtype: torch.dtype) -> list[Tensor]:
        """Return block diffusion's additive mask for each segment, [queries, keys]. All layers share them."""
        assert self.blocks is not None
        if dtype not in self._masks:
            query_labels = self.blocks[:, None].split(self.lengths)
            key_labels = self.along_paths(self.blocks).split(self.key_lengths)
            self._masks[dtype] = [
                _additive(sees_block(query, key), dtype) for query, key in zip(query_labels, key_labels, strict=True)
            ]
        return self._masks[dtype]

    def causal_mask(self, queries: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return the additive causal mask of the last queries of the longest path.

        The mask of any smaller tile is its lower right corner.
        """
        cache_key = (queries, window, dtype)
        if cache_key not in self._masks:
            allowed = visible(queries, max(self.key_lengths), window, self.bounds.device)
            self._masks[cache_key] = [_additive(allowed, dtype)]
        return self._masks[cache_key][0]

    def same_as(self, other: "AttentionLayout") -> bool:
        """Return whether two layouts are equal. Both must be on the host."""
        return (
            self.lengths == other.lengths
            and self.padded == other.padded
            and _equal(self.paths, other.paths)
            and _equal(self.blocks, other.blocks)
        )

    def to(self, device: torch.device) -> Self:
        return self.mapped(lambda tensor: tensor.to(device, non_blocking=True))

    def mapped(self, move: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `move` applied to each tensor, and without the cached masks."""
        moved = each_tensor(vars(self), move)
        if self.paths is None:
            moved["key_bounds"] = moved["bounds"]
        return dataclasses.replace(self, _masks={}, **moved)


def each_tensor(fields: Mapping[str, Any], move: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Apply `move` to the fields that are tensors, and return only those."""
    return {name: move(value) for name, value in fields.items() if torch.is_tensor(value)}


def sees_block(query: Tensor, key: Tensor) -> Tensor:
    """Return whether a query attends to a key in block diffusion, given their labels."""
    return (key == query) | ((key % 2 == 0) & (key // 2 < query // 2))


def visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """Return a boolean causal mask, [queries, keys], with the queries aligned to the last keys."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask.triu(keys - queries + 1 - window) if window else mask


def _bounds(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return torch.equal(a, b)
