"""Tensors that lie in files as rectangular pieces.

One idea serves a source model (a stack of experts is stored expert by expert) and a checkpoint (each rank stores its
shard). Distributed Checkpoint plans which pieces a reader needs; its own storage is not used, because it unpickles.
"""

import json
import math
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from treadle.runtime.errors import InputError, first_line
from treadle.runtime.file_stamps import Stamp, stamp_of

Shape = tuple[int, ...]
Region = tuple[slice, ...]

BAND = 2**21  # elements in a band: a run of whole rows that is read or written at once

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Span:
    """The bytes that a tensor takes in its file, with the shape and dtype that the file's header gives them."""

    start: int
    shape: Shape
    dtype: torch.dtype
    stamp: Stamp = field(compare=False)  # of the file, when its header was read
    read_entries: Callable[[Path], list["TensorEntry"]] = field(compare=False)  # reads that header again
    stride: Shape | None = None  # None if it is contiguous, as in safetensors

    @property
    def end(self) -> int:
        count = math.prod(self.shape)
        if count and self.stride is not None:
            count = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return self.start + count * self.dtype.itemsize

    def map(self, file: Path) -> Tensor:
        """Map the tensor into memory. Writing to it leaves the file as it is.

        A file is not kept open, since its pages count as this process's memory until they are unmapped. And
        `safe_open` would parse the header for each tensor, of which one file of an MoE model has over a thousand.
        """
        storage = torch.UntypedStorage.from_file(str(file), shared=False, nbytes=self.end)
        flat = torch.empty(0, dtype=self.dtype, device="cpu").set_(storage[self.start :])
        return flat.view(self.shape) if self.stride is None else flat.as_strided(self.shape, self.stride)


class Decoder(Protocol):
    """A tensor whose values are computed from stored ones, such as codes and scales. `formats/` has them."""

    def decode(self, region: Region) -> Tensor:
        """Return a region's values in fp32. It has a slice with both bounds for each dimension."""


@dataclass(frozen=True)
class TensorEntry:
    """One tensor in one file, or a run of its rows."""

    file: Path
    key: str
    shape: Shape
    dtype: torch.dtype
    span: Span
    encoding: Decoder | None = field(default=None, compare=False)  # `dtype` is then the one that an export gives it
    start: int | None = None  # it is only some rows of the stored tensor, from this one on
    stored_transposed: bool = False  # it is stored with its last two dimensions swapped

    def read(self, region: tuple[slice, ...] = ()) -> Tensor:
        """Read a region of it, or all of it. An encoded tensor is decoded to fp32."""
        if self.stored_transposed:
            *outer, rows, columns = *region, *[slice(None)] * (len(self.shape) - len(region))
            return self.as_stored().read((*outer, columns, rows)).mT
        if self.start is not None:
            first, end, _ = (region[0] if region else slice(None)).indices(self.shape[0])
            region = (slice(self.start + first, self.start + end), *region[1:])
        if self.encoding:
            return self._decoded(self.encoding, region)
        return self._current_span().map(self.file)[region]

    def as_stored(self) -> "TensorEntry":
        """Return the entry with its dimensions in the file's order."""
        if not self.stored_transposed:
            return self
        *outer, rows, columns = self.shape
        return replace(self, shape=(*outer, columns, rows), stored_transposed=False)

    def _decoded(self, encoding: Decoder, wanted: Region) -> Tensor:
        """Decode a region tile by tile, since decoding takes several times the memory of its result."""
        spans = [*wanted, *[slice(None)] * (len(self.shape) - len(wanted))]
        if self.start is None:  # else `read` has bounded the rows, which count from the stored tensor's first
            spans[0] = slice(*spans[0].indices(self.shape[0])[:2])
        spans[1:] = [slice(*span.indices(size)[:2]) for span, size in zip(spans[1:], self.shape[1:], strict=True)]
        values = torch.empty(size_of(tuple(spans)), dtype=torch.float32, device="cpu")
        for tile in tiles(values.shape):
            values[tile] = encoding.decode(_within(tuple(spans), tile))
        return values

    def _current_span(self) -> Span:
        """Return where the tensor lies now. A file that has been saved again may hold it at other bytes."""
        if self.span.stamp == stamp_of(self.file):
            return self.span
        for entry in self.span.read_entries(self.file):
            if (entry.key, entry.shape, entry.dtype) == (self.key, self.span.shape, self.span.dtype):
                return entry.span
        raise InputError(f"{self.file} was replaced while it was in use, and no longer has the same {self.key}")


@dataclass(frozen=True)
class Piece:
    """An entry's place in a whole tensor, which may have more leading dimensions than the entry."""

    entry: TensorEntry
    offset: Shape

    @property
    def size(self) -> Shape:
        return (1,) * (len(self.offset) - len(self.entry.shape)) + self.entry.shape


def region(offset: Shape, size: Shape) -> tuple[slice, ...]:
    """Return the slices that select `size` elements from `offset` on."""
    return tuple(slice(start, start + length) for start, length in zip(offset, size, strict=True))


def size_of(region: Region) -> Shape:
    """Return the shape of a region whose slices have both bounds."""
    return tuple(span.stop - span.start for span in region)


def _within(outer: Region, inner: Region) -> Region:
    """Return where a region of a region lies in the whole."""
    pairs = zip(outer, inner, strict=True)
    return tuple(slice(around.start + span.start, around.start + span.stop) for around, span in pairs)


def extent(pieces: list[Piece]) -> Shape:
    """Return the shape of the whole tensor."""
    return tuple(max(p.offset[dim] + p.size[dim] for p in pieces) for dim in range(len(pieces[0].offset)))


def overlaps(offset: Shape, size: Shape, pieces: list[Piece]) -> Iterator[tuple[TensorEntry, Region, Region]]:
    """Yield each entry that a region of the whole tensor overlaps, and the overlap in the entry and in the region."""
    by_offset = {piece.offset: piece for piece in pieces}
    chunks = [ChunkStorageMetadata(torch.Size(piece.offset), torch.Size(piece.size)) for piece in by_offset.values()]
    stored = TensorStorageMetadata(TensorProperties(), torch.Size(extent(pieces)), chunks)
    wanted = ChunkStorageMetadata(torch.Size(offset), torch.Size(size))
    filled = 0
    for item in create_read_items_for_chunk_list("", stored, [wanted]):
        piece = by_offset[tuple(item.storage_index.offset or ())]
        stacked = len(piece.offset) - len(piece.entry.shape)
        yield piece.entry, region(item.storage_offsets, item.lengths)[stacked:], region(item.dest_offsets, item.lengths)
        filled += math.prod(item.lengths)
    if filled != math.prod(size):
        raise InputError(f"{pieces[0].entry.file.parent}: part of {pieces[0].entry.key} is missing")


@torch.no_grad()
def read_into(target: Tensor, offset: Shape, pieces: list[Piece]) -> None:
    """Fill `target`, which starts at `offset` in the whole tensor, reading only what it overlaps."""
    if not target.numel():
        return
    for entry, wanted, place in overlaps(offset, target.shape, pieces):
        if entry.encoding is None:
            target[place] = entry.read(wanted)
            continue
        part = target[place].view(size_of(wanted))  # without the dimensions along which entries are stacked
        for band in bands(part.shape):  # so that the region is never whole in fp32
            part[band] = entry.read(_within(wanted, band))


def tiles(shape: Shape) -> list[Region]:
    """Return regions like those of `bands`, but that also cut each matrix of a stack if it is large."""
    if not math.prod(shape):
        return []
    if len(shape) < 3 or math.prod(shape[1:]) <= BAND:
        return bands(shape)
    return [(slice(index, index + 1), *tile) for index in range(shape[0]) for tile in tiles(shape[1:])]


def bands(shape: Shape) -> list[tuple[slice, ...]]:
    """Return regions that cut a tensor into runs of whole rows, none much larger than `BAND` elements."""
    if math.prod(shape) <= BAND:
        return [region((0,) * len(shape), shape)]
    rows = max(1, BAND // math.prod(shape[1:]))
    rest = region((0,) * len(shape[1:]), shape[1:])
    return [(slice(start, min(start + rows, shape[0])), *rest) for start in range(0, shape[0], rows)]


def read_whole(pieces: list[Piece]) -> Tensor:
    """Read a whole tensor, in its stored dtype, or in fp32 if it is encoded."""
    entry = pieces[0].entry
    whole = torch.empty(extent(pieces), dtype=torch.float32 if entry.encoding else entry.dtype)
    read_into(whole, (0,) * whole.ndim, pieces)
    return whole


def read_header(path: Path) -> tuple[list[TensorEntry], dict[str, str]]:
    """Return the entries of a safetensors file, sorted by key, and its metadata."""
    stamp = stamp_of(path)
    try:
        with safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.offset_keys()}
            layouts = {key: (tuple(part.get_shape()), DTYPES[part.get_dtype()]) for key, part in slices.items()}
            metadata = file.metadata() or {}
    except (OSError, SafetensorError, KeyError) as error:
        raise InputError(f"{path}: not a readable safetensors file ({first_line(error)})") from None
    # `safe_open` has checked that the tensors follow one another without a gap, up to the end of the file.
    start = path.stat().st_size - sum(math.prod(shape) * dtype.itemsize for shape, dtype in layouts.values())
    entries = []
    for key, (shape, dtype) in layouts.items():
        span = Span(start, shape, dtype, stamp, _read_entries)
        entries.append(TensorEntry(path, key, shape, dtype, span))
        start = span.end
    return sorted(entries, key=lambda entry: entry.key), metadata


def _read_entries(path: Path) -> list[TensorEntry]:
    return read_header(path)[0]


def write_file(
    path: Path,
    shapes: Mapping[str, tuple[Shape, torch.dtype]],
    produce: Callable[[str], Iterable[Tensor]],
    metadata: Mapping[str, str],
) -> None:
    """Write safetensors from each tensor's bands of rows in turn; the library's own writer wants all at once."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    order = sorted(shapes, key=lambda key: -shapes[key][1].itemsize)  # widest first keeps every tensor aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for key in order:
        shape, dtype = shapes[key]
        start = end
        end += math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": names[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for key in order:
            shape, dtype = shapes[key]
            written = 0
            for band in produce(key):
                assert (band.shape[1:], band.dtype) == (shape[1:], dtype), key
                file.write(band.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
                written += band.numel()
            assert written == math.prod(shape), key
        file.flush()
        os.fsync(file.fileno())
