"""The tensors in a quantised model's files, from which a format's module takes each weight's parts."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from treadle.models.weights.formats.encoding import Encoding, Transposed
from treadle.models.weights.formats.scaled import BlockSize, matching_block
from treadle.models.weights.storage import Shape, TensorEntry
from treadle.runtime.errors import InputError

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class StoredTensors:
    """Entries by key. A format takes out the parts of each weight, and adds one entry that decodes them."""

    def __init__(self, entries: Iterable[TensorEntry], dtype: torch.dtype) -> None:
        self.entries = {entry.key: entry for entry in entries}
        self.dtype = dtype  # which a decoded weight has in an export

    def stems(self, *suffixes: str) -> list[str]:
        """Return the keys that end in one of the suffixes, without it."""
        return [key.removesuffix(suffix) for key in self.entries for suffix in suffixes if key.endswith(suffix)]

    def take(self, key: str, *dtypes: torch.dtype) -> TensorEntry:
        """Remove and return an entry that must be there, in one of the `dtypes` if any are given."""
        if key not in self.entries:
            raise damaged(f"{key} is missing")
        entry = self.entries.pop(key)
        if dtypes and entry.dtype not in dtypes:
            raise damaged(f"{key} is {entry.dtype}, where its format has {dtypes[0]}")
        return entry

    def take_optional(self, *keys: str) -> TensorEntry | None:
        """Remove and return the first of these entries that is there."""
        return next((self.entries.pop(key) for key in keys if key in self.entries), None)

    def add(self, key: str, shape: Shape, encoding: Encoding, beside: TensorEntry, transposed: bool = False) -> None:
        """Add a decoded weight, which an export puts in the file of `beside`. `transposed` swaps it as it is read."""
        entry = TensorEntry(beside.file, key, shape, self.dtype, beside.span, encoding)
        self.entries[key] = swapped(entry) if transposed else entry


def swapped(entry: TensorEntry) -> TensorEntry:
    """Return an entry that reads as this one with its last two dimensions swapped."""
    *outer, rows, columns = entry.shape
    return replace(entry, shape=(*outer, columns, rows), encoding=Transposed(entry))


def block_of(shape: Shape, scales: TensorEntry, candidates: Iterable[BlockSize]) -> Shape:
    """Return the block size, among those that the config allows, with which `scales` fit a weight of this shape."""
    block = matching_block(shape, scales.shape, candidates)
    if block is None:
        raise damaged(f"{scales.key} is {scales.shape}, which fits no block size of its config for a weight of {shape}")
    return block


def check_shape(entry: TensorEntry, *shapes: Shape) -> None:
    """Refuse an entry that has none of these shapes."""
    if entry.shape not in shapes:
        raise damaged(f"{entry.key} is {entry.shape}, where the weight's other tensors imply {shapes[0]}")


def damaged(problem: str) -> InputError:
    """Return the error for quantised tensors that do not fit together."""
    return InputError(
        f"model.name: its quantised weights are damaged or do not match its config: {problem}. "
        "Download it again, or name the unquantised model"
    )
