"""Checking the model that a vLLM server has loaded against the recipe's, by its files too if they can be read here."""

import math
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache

from treadle import hub
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import TensorEntry, read_header
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError
from treadle.runtime.terminal import printable
from treadle.sampling.vllm.server import Server
from treadle.sampling.vllm.transfer.tensors import needs_unquantised_server

MAX_TENSORS = 512  # that are compared, of which only the first row is read


def check_served_model(server: Server, recipe: Recipe, source: SourceModel, adapters: bool, max_length: int) -> None:
    """Find the server's model, and refuse one that is too short or cannot take this run's weights.

    Adapters need the source model's base weights. Whole weights of a quantised model are sent decoded, so the server
    must then hold it unquantised.
    """
    with server.reading():
        served = next(model for model in server.models() if not model.get("parent"))
        server.model = served["id"]
        root = str(served.get("root") or server.model)
        length = float(served.get("max_model_len") or math.inf)
    name = recipe.model.name
    if not adapters and needs_unquantised_server(source) and (root == name or is_quantised(root)):
        raise InputError(
            f"sampler.url: {server.name} holds {printable(root)} quantised, and so cannot take whole trained weights. "
            f"Write a decoded copy with `treadle export {source.folder} --out DIR` and start it with "
            "`vllm serve DIR`, or use lora with sampler.adapters"
        )
    if source.untied and root == name:
        raise InputError(
            f"sampler.url: {server.name} holds {printable(root)} with its head tied to its embedding, and this run's "
            "adapter has trained the two apart. Serve a merged copy of the adapter, or remove sampler.url"
        )
    if adapters and root != name and (tensor := differing_tensor(root, source)):
        raise InputError(
            f"sampler.url: {server.name} does not serve this recipe's model: it has loaded {printable(root)}, "
            f"whose {tensor} differs. Start it again with `vllm serve {name}`."
        )
    if length < max_length:
        raise InputError(
            f"sampler.url: {server.name} takes {length:.0f} tokens; start it with --max-model-len {max_length}"
        )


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
