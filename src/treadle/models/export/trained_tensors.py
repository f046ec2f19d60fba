"""Reading a model as a run left it, a region of one tensor at a time, and measuring what rounding would lose."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from treadle.models.export import rounding
from treadle.models.lora import merging
from treadle.models.lora.init_adapter import InitAdapter
from treadle.models.stock import Model
from treadle.models.weights.residuals import original_of
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import Piece, Shape, bands, extent, read_into, read_whole, region
from treadle.recipe.sections.model import LoraSettings
from treadle.runtime.errors import InputError

MEASURED_BANDS = 4  # of each stored tensor, evenly spaced, on which the rounding is measured


@dataclass(frozen=True)
class _Part:
    """Some rows of a weight, on which the rounding is measured."""

    name: str
    offset: Shape
    stored: Tensor  # as in the source's files
    base: Tensor  # as under the adapter, which differs after PiSSA and its kin
    stands_for: float = 1  # parts of this size


@dataclass(frozen=True)
class TrainedTensors:
    """The tensors that a run trained (whole weights, or adapters), with the source model that they belong to."""

    source: SourceModel
    tensors: dict[str, list[Piece]]
    adapter: LoraSettings | None
    _adapters: dict[str, dict[str, Tensor]] = field(default_factory=dict, init=False)

    def mergeable(self) -> Self:
        """Return them ready to merge: with the head untied, if it or the embedding has an adapter."""
        source, tensors = merging.mergeable(self.source, self.tensors)
        return replace(self, source=source, tensors=tensors)

    def changed_weights(self) -> list[str]:
        """Return the stored names of the weights that were trained whole, or that have an adapter or trained rows."""
        names = (name for name, _ in self.source.architecture.named_parameters())
        return [name for name in names if name in self.tensors or (self.adapter and merging.beside(name, self.tensors))]

    def read(self, name: str, offset: Shape, size: Shape) -> Tensor:
        """Return whole rows of a weight in fp32, with its adapter merged in."""

        def original() -> Tensor:
            if self.source.pieces is None:
                return self._whole_source.get_parameter(name).detach()[region(offset, size)]
            return read_region(self.source.pieces[name], offset, size, torch.float32)

        return self._value(name, offset, size, original).float()

    def read_stored(self, name: str, offset: Shape, size: Shape) -> Tensor:
        """Return whole rows of a weight in fp32, as the source model had them before the run."""
        if self.source.pieces is None:
            return self._whole_source.get_parameter(name).detach()[region(offset, size)]
        pieces = [replace(piece, entry=original_of(piece.entry)) for piece in self.source.pieces[name]]
        return read_region(pieces, offset, size, torch.float32)

    @functools.cached_property
    def _whole_source(self) -> Model:
        return self.source.load_whole(torch.float32)

    def _value(self, name: str, offset: Shape, size: Shape, original: Callable[[], Tensor]) -> Tensor:
        """Return a region of a tensor as the run left it. `original` reads that region of the source's."""
        if name in self.tensors:
            return read_region(self.tensors[name], offset, size)
        if self.adapter is None:
            return original()
        if name not in self._adapters:  # those of one weight, whose pieces come in turn
            self._adapters.clear()
            self._adapters[name] = {key: read_whole(self.tensors[key]) for key in merging.beside(name, self.tensors)}
        return self._merged(original(), name, self._adapters[name], offset)

    def _merged(self, base: Tensor, name: str, tensors: dict[str, Tensor], offset: Shape) -> Tensor:
        assert self.adapter is not None
        return merging.merged(base, name, tensors, self.source, self.source.architecture, self.adapter, offset)

    def rounding_loss(self, dtype: torch.dtype, names: Iterable[str]) -> float | None:
        """Return the share of these weights' update that rounding loses, or None if the run's start is not known.

        After `lora.init` there are two updates, and the worse counts: from the source, and from that adapter.
        """
        start = self._init_adapter
        if start is None:
            return None
        from_source = rounding.RoundingLoss(dtype)
        from_start = rounding.RoundingLoss(dtype)
        pieces = self.source.pieces
        for part in self._parts_in_memory(names) if pieces is None else self._parts_on_disk(names, pieces):
            after = self._value(part.name, part.offset, part.base.shape, part.base.detach)
            computed = self.source.as_computed(part.name, part.stored, part.offset)
            from_source.add(part.name, computed, after, part.stands_for)
            if part.name in start:
                before = start[part.name][region(part.offset, part.base.shape)]
            elif start and self.adapter:
                before = self._merged(part.base, part.name, start, part.offset)
            else:
                continue
            from_start.add(part.name, before, after, part.stands_for)
        return max(from_source.share, from_start.share)

    def adapter_rounding_loss(self, dtype: torch.dtype) -> float | None:
        """Return the same for the adapter itself. A new B starts at zero and is safe; other tensors are not."""
        start = self._init_adapter
        if start is None:
            return None
        loss = rounding.RoundingLoss(dtype)
        for name, pieces in self.tensors.items():
            after = read_whole(pieces)
            if name in start:
                loss.add(name, start[name], after)
            elif stored := (self.source.pieces or {}).get(name):
                loss.add(name, read_whole(stored), after)
            else:
                loss.add(name, torch.zeros(()), after)
        return loss.share

    @functools.cached_property
    def _init_adapter(self) -> dict[str, Tensor] | None:
        """The tensors of `lora.init`: empty without one, and None if it is no longer what the run started from."""
        if not self.adapter or not self.adapter.init:
            return {}
        try:
            adapter = InitAdapter.open(self.adapter, self.source.architecture)
            if adapter.digest != self.source.adaptation.init_digest:
                return None
            return adapter.read({name: extent(pieces) for name, pieces in self.tensors.items()}, self.source)
        except InputError:
            return None

    def _parts_on_disk(self, names: Iterable[str], pieces: dict[str, list[Piece]]) -> Iterator[_Part]:
        for name in names:
            for piece in pieces[name]:
                all_bands = bands(piece.entry.shape)
                measured = all_bands[:: math.ceil(len(all_bands) / MEASURED_BANDS)]
                for band in measured:
                    offset, size = place_of(piece, band)
                    base = piece.entry.read(band).reshape(size)
                    original = original_of(piece.entry)
                    stored = base if original is piece.entry else original.read(band)
                    yield _Part(name, offset, stored, base, len(all_bands) / len(measured))

    def _parts_in_memory(self, names: Iterable[str]) -> Iterator[_Part]:
        model = self.source.load_whole()
        for name in names:
            weight = model.get_parameter(name).detach()
            yield _Part(name, (0,) * weight.ndim, weight, weight)


def place_of(piece: Piece, band: tuple[slice, ...]) -> tuple[Shape, Shape]:
    """Return the offset and the size, in the whole tensor, of a band of a piece's entry."""
    stacked = len(piece.offset) - len(band)
    offset = tuple(map(operator.add, piece.offset, [0] * stacked + [span.start for span in band]))
    return offset, (1,) * stacked + tuple(span.stop - span.start for span in band)


def read_region(pieces: list[Piece], offset: Shape, size: Shape, dtype: torch.dtype | None = None) -> Tensor:
    """Read a region of the whole tensor, in its stored dtype unless another is given."""
    value = torch.empty(size, dtype=dtype or pieces[0].entry.dtype)
    read_into(value, offset, pieces)
    return value
