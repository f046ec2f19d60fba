"""Comparing the model that a vLLM server has loaded with the recipe's, where the server's files can be read here."""

from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache

from treadle import hub
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import TensorEntry, read_header
from treadle.runtime.errors import InputError

MAX_TENSORS = 512  # that are compared, of which only the first row is read


def differing_tensor(root: str, source: SourceModel) -> str | None:
    """Return the name of a tensor that differs between the source model and `root`, the server's folder or hub name.

    The result is None if they agree, and also if the files cannot tell: when they are on another machine, or quantised.
    This finds a fine-tune that is too close to its base for log-probabilities to tell the two apart.
    """
    served_entries = _unquantised_entries(root)
    pairs = [
        (ours, served_entries[ours.key]) for ours in source.entries if ours.key in served_entries and not ours.encoding
    ]
    for ours, served in pairs[:: 1 + len(pairs) // MAX_TENSORS]:
        if not _starts_alike(ours.as_stored(), served):
            return ours.key
    return None


def is_quantised(root: str) -> bool:
    """Return whether the server's folder or hub name is known here as a quantised model."""
    folder = _folder_of(root)
    try:
        return folder is not None and hub.read_quantization(folder) is not None
    except InputError:  # a format that treadle cannot read
        return True


def _folder_of(root: str) -> Path | None:
    try:
        config = Path(root, "config.json") if Path(root).is_absolute() else try_to_load_from_cache(root, "config.json")
    except (OSError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str | Path) else None


def _unquantised_entries(root: str) -> dict[str, TensorEntry]:
    folder = _folder_of(root)
    if folder is None or is_quantised(root):
        return {}
    try:
        files = sorted(folder.glob("model*.safetensors"))
        return {entry.key: entry for file in files for entry in read_header(file)[0]}
    except (OSError, ValueError, TypeError, InputError):
        return {}


def _starts_alike(ours: TensorEntry, served: TensorEntry) -> bool:
    """Return whether two tensors have the same first row."""
    if ours.shape[1:] != served.shape[1:]:  # an embedding may be padded with more rows
        return False
    first_row = (slice(0, 1),) * (len(ours.shape) - 1)
    expected = ours.read(first_row).double()
    actual = served.read(first_row).double()
    if expected.shape != actual.shape:
        return False
    if ours.dtype == served.dtype:
        return torch.equal(expected, actual)
    return torch.allclose(expected, actual, rtol=2**-7, atol=1e-7)  # one may be the other, rounded to 16 bits
