"""A source model with its `adapter` merged in, for full tuning and for a frozen teacher or reference.

The merge happens in fp32 as each weight is read. So it needs no copy on disk, and is not rounded to the base's dtype.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from pydantic import ValidationError
from torch import Tensor

from treadle.models.lora import adapters, merging
from treadle.models.lora.adapter_files import nf4_scales_of
from treadle.models.lora.init_adapter import InitAdapter
from treadle.models.stock import stored_names, tensors_of
from treadle.models.weights.adaptation import Adaptation
from treadle.models.weights.four_bit.selection import FrozenBase
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import Piece, Shape, TensorEntry, region
from treadle.recipe.adapter_folder import lora_of
from treadle.recipe.sections.model import LoraSettings
from treadle.runtime.errors import InputError, first_line

Merge = Callable[[Tensor, Shape], Tensor]  # takes whole rows of the base, and their offset in the whole weight


@dataclass(frozen=True, kw_only=True)
class _MergedEntry(TensorEntry):
    """A stored tensor that reads as the adapter has changed it."""

    base: Piece
    merge: Merge = field(compare=False)

    def read(self, wanted: tuple[slice, ...] = ()) -> Tensor:
        entry = self.base.entry
        first, stop, _ = (wanted[0] if wanted else slice(None)).indices(entry.shape[0])
        offset = list(self.base.offset)
        offset[len(offset) - len(entry.shape)] += first
        merged = self.merge(entry.read((slice(first, stop),)), tuple(offset))
        return merged[(slice(None), *wanted[1:])]


def with_adapter_merged(source: SourceModel, folder: str | None) -> SourceModel:
    """Return the model with the adapter in `folder` merged into it. `source` already has the rows of its new tokens."""
    if folder is None:
        return source
    try:
        return _merged(source, Path(folder))
    except InputError as error:
        raise InputError(str(error).replace("lora.init", "model.name", 1)) from None


def _merged(source: SourceModel, folder: Path) -> SourceModel:
    try:
        settings = LoraSettings.model_validate(lora_of(folder, "model.name"))
    except ValidationError as error:
        raise InputError(f"model.name: {folder} has a config that treadle cannot follow: {first_line(error)}") from None
    if source.pieces is None:
        raise InputError("model.name: treadle cannot merge an adapter into this model as it loads it; merge it first")
    adapter = InitAdapter.open(settings, source.architecture)
    if adapter.unties(source.architecture):
        source = source.with_own_head()
    # It has all its towers, and is rounded as in the adapter's training.
    base = source.prepared((), FrozenBase.of(settings))
    rows = tuple(sorted(adapter.tokens(base) - set(base.new_tokens)))
    change = adapter.base_change(base)
    base = base.adapted(Adaptation(token_rows=rows, base_change=change, nf4_scales=nf4_scales_of(folder)))
    base, tensors = merging.mergeable(base, adapter.read(_trained_shapes(base, settings), base))

    def merge(name: str, rows: Tensor, offset: Shape) -> Tensor:
        if name in tensors:
            stacked = (1,) * (len(offset) - rows.ndim)
            return tensors[name][region(offset, stacked + rows.shape)].view(rows.shape).float()
        return merging.merged(rows, name, tensors, base, base.architecture, settings, offset)

    quantised = {name for name, weight in base.packed.items() if not weight.stored_as}
    pieces = dict(base.pieces or {})
    for name, stored in pieces.items():
        if name in tensors or name in quantised or merging.beside(name, tensors):
            pieces[name] = [_with_merge(piece, functools.partial(merge, name)) for piece in stored]
    digest = f"{adapter.digest} {settings.scale} {settings.quantize}"  # no recipe records these two
    return replace(source, config=base.config, pieces=pieces, merged_adapter=digest, untied=base.untied)


def _trained_shapes(source: SourceModel, settings: LoraSettings) -> dict[str, Shape]:
    """Return the shapes of the tensors that these settings train, by stored name."""
    model = source.skeleton()
    adapters.add_adapters(model, settings, source)
    names = stored_names(model)
    return {names[path]: tuple(tensor.shape) for path, tensor in tensors_of(model) if tensor.requires_grad}


def _with_merge(piece: Piece, merge: Merge) -> Piece:
    values = {own.name: getattr(piece.entry, own.name) for own in fields(TensorEntry)}
    values["encoding"] = None  # its values no longer lie on the stored grid
    return replace(piece, entry=_MergedEntry(**values, base=piece, merge=merge))
