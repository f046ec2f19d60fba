"""Who sees whom in a pack: a forest of segments."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """A token sees its segment's ancestors whole, and the earlier tokens of its own segment.

    Kernels need not know of ancestors. Each segment is given the keys of its whole path, laid end to end, and its
    queries are the last of them.
    """

    lengths: tuple[int, ...]
    bounds: Tensor  # [segments + 1], int32, where they start and end
    key_lengths: tuple[int, ...]
    key_bounds: Tensor
    paths: Tensor | None  # [sum(key_lengths)], the place of each of those keys. None if all segments are roots
    padded: bool  # the last segment is padding

    @classmethod
    def of(cls, lengths: Sequence[int], parents: Sequence[int | None] = (), padded: bool = False) -> Self:
        """A parent comes before its children."""
        bounds = _bounds(lengths)
        if all(parent is None for parent in parents):
            return cls(tuple(lengths), bounds, tuple(lengths), bounds, None, padded)
        paths: list[Tensor] = []
        for own, parent in zip(torch.arange(sum(lengths)).split(list(lengths)), parents, strict=True):
            paths.append(own if parent is None else torch.cat([paths[parent], own]))
        key_lengths = tuple(map(len, paths))
        return cls(tuple(lengths), bounds, key_lengths, _bounds(key_lengths), torch.cat(paths), padded)

    def along_paths(self, keys: Tensor) -> Tensor:
        return keys if self.paths is None else keys.index_select(0, self.paths)

    def to(self, device: torch.device) -> Self:
        bounds = self.bounds.to(device, non_blocking=True)
        if self.paths is None:
            return dataclasses.replace(self, bounds=bounds, key_bounds=bounds)
        key_bounds, paths = (tensor.to(device, non_blocking=True) for tensor in (self.key_bounds, self.paths))
        return dataclasses.replace(self, bounds=bounds, key_bounds=key_bounds, paths=paths)


def _bounds(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
