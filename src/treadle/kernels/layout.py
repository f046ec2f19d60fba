"""Who sees whom in a pack: a forest of segments."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class AttentionLayout:
    """A token sees its segment's ancestors whole, and the earlier tokens of its own segment.

    Kernels need not know of ancestors. Each segment is given the keys of its whole path, laid end to end, and its
    queries are the last of them.

    Diffusion attends by blocks, both ways. A token's label is twice its block's number, plus 1 in the noisy copy. Among
    the keys of its path it sees those of its own label, and the earlier clean blocks. A segment then holds several
    blocks: one for each would repeat the keys of a long sample too often.
    """

    lengths: tuple[int, ...]
    bounds: Tensor  # [segments + 1], int32, where they start and end
    key_lengths: tuple[int, ...]
    key_bounds: Tensor
    paths: Tensor | None  # [sum(key_lengths)], the place of each of those keys. None if all segments are roots
    padded: bool  # the last segment is padding
    blocks: Tensor | None = None  # [tokens], those labels
    _masks: dict[object, list[Tensor]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        lengths: Sequence[int],
        parents: Sequence[int | None] = (),
        padded: bool = False,
        blocks: Tensor | None = None,
    ) -> Self:
        """A parent comes before its children."""
        bounds = _bounds(lengths)
        if all(parent is None for parent in parents):
            return cls(tuple(lengths), bounds, tuple(lengths), bounds, None, padded, blocks)
        paths: list[Tensor] = []
        for own, parent in zip(torch.arange(sum(lengths)).split(list(lengths)), parents, strict=True):
            paths.append(own if parent is None else torch.cat([paths[parent], own]))
        key_lengths = tuple(map(len, paths))
        return cls(tuple(lengths), bounds, key_lengths, _bounds(key_lengths), torch.cat(paths), padded, blocks)

    def along_paths(self, keys: Tensor) -> Tensor:
        return keys if self.paths is None else keys.index_select(0, self.paths)

    def block_masks(self, dtype: torch.dtype) -> list[Tensor]:
        """Additive, [queries, keys] for each segment. They are built on the device, once for all layers."""
        assert self.blocks is not None
        if dtype not in self._masks:
            pairs = zip(
                self.blocks[:, None].split(self.lengths),
                self.along_paths(self.blocks).split(self.key_lengths),
                strict=True,
            )
            seen = itertools.starmap(sees_block, pairs)
            self._masks[dtype] = [torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf) for mask in seen]
        return self._masks[dtype]

    def causal_mask(self, queries: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Additive, for the last queries of the longest path. Its lower right corner serves any others."""
        if (kind := (queries, window, dtype)) not in self._masks:
            seen = visible(queries, max(self.key_lengths), window, self.bounds.device)
            self._masks[kind] = [torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)]
        return self._masks[kind][0]

    def same_as(self, other: "AttentionLayout") -> bool:
        """Both on the host."""
        pairs = (self.paths, other.paths), (self.blocks, other.blocks)
        alike = (self.lengths, self.padded) == (other.lengths, other.padded)
        return alike and all(a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs)

    def to(self, device: torch.device) -> Self:
        return self.mapped(lambda tensor: tensor.to(device, non_blocking=True))

    def mapped(self, move: Callable[[Tensor], Tensor]) -> Self:
        moved = each_tensor(vars(self), move)
        if self.paths is None:
            moved["key_bounds"] = moved["bounds"]
        return dataclasses.replace(self, _masks={}, **moved)


def each_tensor(fields: Mapping[str, Any], move: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    return {name: move(value) for name, value in fields.items() if torch.is_tensor(value)}


def sees_block(query: Tensor, key: Tensor) -> Tensor:
    """Diffusion's rule, on the tokens' labels."""
    return (key == query) | ((key % 2 == 0) & (key // 2 < query // 2))


def visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys], where the queries are the last of the keys."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask.triu(keys - queries + 1 - window) if window else mask


def _bounds(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
