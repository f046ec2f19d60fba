"""Encodings: how a tensor's values follow from what the files hold. These two only rearrange other entries."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.models.weights import storage
from treadle.models.weights.formats.grid import Blocks, Grid
from treadle.models.weights.storage import Piece, Region, Shape, TensorEntry, overlaps, read_into, size_of

Blocking = tuple[Grid, int]  # a 4-bit grid, and the dimension that its blocks run along: -1 or -2


class Encoding(ABC):
    """A tensor that is computed from stored ones. A region has a slice with both bounds for each dimension."""

    @abstractmethod
    def decode(self, region: Region) -> Tensor:
        """Return a region's values in fp32."""

    @property
    @abstractmethod
    def blocking(self) -> Blocking | None:
        """None unless the tensor is whole blocks of one 4-bit grid."""

    @abstractmethod
    def blocks(self, region: Region) -> Blocks:
        """Return the codes and scales of a region of whole blocks, with their dimensions in the tensor's order."""


@dataclass(frozen=True, eq=False)
class Transposed(Encoding):
    """Another entry with its last two dimensions swapped. An export holds it swapped, unlike `stored_transposed`."""

    entry: TensorEntry

    def decode(self, region: Region) -> Tensor:
        return self.entry.read(_swapped(region)).mT.float()

    @property
    def blocking(self) -> Blocking | None:
        return _other_way(blocking_of([self.entry]))

    def blocks(self, region: Region) -> Blocks:
        return _blocks_of(self.entry, _swapped(region)).transposed()


@dataclass(frozen=True, eq=False)
class Assembled(Encoding):
    """Other entries side by side."""

    pieces: list[Piece]

    def decode(self, region: Region) -> Tensor:
        values = torch.empty(size_of(region), dtype=torch.float32, device="cpu")
        read_into(values, tuple(span.start for span in region), self.pieces)
        return values

    @property
    def blocking(self) -> Blocking | None:
        return blocking_of(piece.entry for piece in self.pieces)

    def blocks(self, region: Region) -> Blocks:
        size = size_of(region)
        found = list(overlaps(tuple(span.start for span in region), size, self.pieces))
        blocking = blocking_of([found[0][0]])
        assert blocking is not None
        grid, dim = blocking
        whole: dict[str, Tensor] = {}
        for entry, wanted, place in found:
            for name, part in _blocks_of(entry, wanted).parts().items():
                step = 1 if name == "codes" else grid.block
                if name not in whole:
                    rows = size[-3 - dim]  # in memory the blocks lie along rows, as they do in the files
                    whole[name] = part.new_empty(*size[:-2], rows, size[dim] // step).movedim(-1, dim)
                own = list(place)
                own[dim] = slice(place[dim].start // step, place[dim].stop // step)
                whole[name][tuple(own)] = part
        return Blocks(**whole)


def blocking_of(entries: Iterable[TensorEntry]) -> Blocking | None:
    """Return the blocking that all these entries have, or None."""
    found = set()
    for entry in entries:
        if not isinstance(entry.encoding, Encoding) or entry.start is not None:
            return None
        blocking = entry.encoding.blocking
        found.add(_other_way(blocking) if entry.stored_transposed else blocking)
    return found.pop() if len(found) == 1 else None


def read_blocks(pieces: list[Piece], offset: Shape, size: Shape) -> Blocks:
    """Return the codes and scales of a region of a 4-bit weight, with its blocks along the last dimension."""
    blocking = blocking_of([pieces[0].entry])
    assert blocking is not None
    grid, dim = blocking
    assert not offset[dim] % grid.block
    assert not size[dim] % grid.block
    blocks = Assembled(pieces).blocks(storage.region(offset, size))
    return blocks if dim == -1 else blocks.transposed()


def _blocks_of(entry: TensorEntry, region: Region) -> Blocks:
    assert isinstance(entry.encoding, Encoding)
    if entry.stored_transposed:
        return entry.encoding.blocks(_swapped(region)).transposed()
    return entry.encoding.blocks(region)


def _swapped(region: Region) -> Region:
    *outer, rows, columns = region
    return (*outer, columns, rows)


def _other_way(blocking: Blocking | None) -> Blocking | None:
    return blocking and (blocking[0], -3 - blocking[1])
