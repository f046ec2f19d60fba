"""From a model's folder to one entry for each of its tensors, whatever their format, and which are in 4 bits."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from treadle import hub
from treadle.hub.quantization import ADVICE, Quantization
from treadle.models.stock import Model
from treadle.models.weights.formats import bnb, compressed_tensors, fp8, modelopt, mxfp4, pickles
from treadle.models.weights.formats.encoding import blocking_of
from treadle.models.weights.formats.grid import Grid
from treadle.models.weights.formats.layers import Layer, layers_in
from treadle.models.weights.formats.stored_tensors import FP8_DTYPES, StoredTensors, damaged
from treadle.models.weights.storage import Piece, TensorEntry, read_header
from treadle.runtime.errors import InputError


class Format(Protocol):
    """What each quantised format's module provides. `settings` are the quantisation settings of the model's config."""

    def join(self, tensors: StoredTensors, settings: Mapping[str, Any], model: Model) -> None:
        """Replace the parts of each quantised weight with one entry."""

    def expected_grid(self, layer: Layer, settings: Mapping[str, Any], config: Any) -> Grid | None:
        """Return the 4-bit grid that the config puts this layer on."""


FORMATS: dict[str, Format] = {
    "bitsandbytes": bnb,
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "modelopt": modelopt,
    "mxfp4": mxfp4,
}
WEIGHT_SCALES = re.compile(r"(weight_scale|_scale_inv|\.absmax|\.SCB|_proj_scales)$")
# The scales of quantised activations and KV caches. treadle quantises neither, and an export leaves them out.
ACTIVATION_SCALES = re.compile(
    r"[._]((input|output|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point)|input_scale_ub|qscale_act)$"
    r"|_proj\.[kv]_bias$"
)


def read_entries(folder: Path, quantization: Quantization | None, model: Model) -> list[TensorEntry]:
    """Return an entry for each tensor of the model in `folder`. A quantised weight's parts are joined into one."""
    entries = []
    for file in hub.weight_files(folder):
        entries += read_header(file)[0] if file.suffix == ".safetensors" else pickles.read_entries(file)
    if packed := next((entry.key for entry in entries if entry.key.endswith(".qweight")), None):
        raise InputError(f"model.name: {packed} is quantised as GPTQ or AWQ, which treadle cannot read. {ADVICE}")
    if quantization is None:
        _refuse_undeclared(entries, folder)
        return entries
    tensors = StoredTensors(entries, _widened_dtype(entries))
    FORMATS[quantization.format].join(tensors, quantization.settings, model)
    for entry in tensors.entries.values():
        if entry.dtype in FP8_DTYPES and not ACTIVATION_SCALES.search(entry.key):
            raise damaged(f"{entry.key} is in fp8, and has no scales")
    return list(tensors.entries.values())


def grids_in_files(model: Model, pieces: Mapping[str, list[Piece]]) -> dict[str, Grid]:
    """Return the grid of each weight that is stored in 4 bits, as whole blocks along its inputs."""
    grids = {}
    for layer in layers_in(model):
        blocking = blocking_of(piece.entry for piece in pieces.get(layer.weight, ()))
        if blocking and blocking[1] == layer.input_dim:
            grids[layer.weight] = blocking[0]
    return grids


def grids_in_config(model: Model, quantization: Quantization, config: Any) -> dict[str, Grid]:
    """Return what `grids_in_files` would, as far as the config tells."""
    tied = model.get_input_embeddings().weight
    grids = {}
    for layer in layers_in(model):
        grid = FORMATS[quantization.format].expected_grid(layer, quantization.settings, config)
        if grid and not layer.inputs % grid.block and model.get_parameter(layer.weight) is not tied:
            grids[layer.weight] = grid
    return grids


def _refuse_undeclared(entries: list[TensorEntry], folder: Path) -> None:
    """Refuse codes with scales in a model that is not said to be quantised. Ignoring the scales would be no remedy."""
    has_codes = any(entry.dtype.itemsize == 1 or entry.key.endswith("_packed") for entry in entries)
    scales = next((entry.key for entry in entries if WEIGHT_SCALES.search(entry.key)), None)
    if scales and has_codes:
        raise InputError(
            f"model.name: {folder} has quantised tensors, such as {scales}, but its config.json has no "
            "quantization_config. Restore the config.json that came with them"
        )


def _widened_dtype(entries: list[TensorEntry]) -> torch.dtype:
    """Return the dtype that the model had before it was quantised: that of its largest unquantised matrix."""
    floats = (torch.bfloat16, torch.float16, torch.float32)
    matrices = [entry for entry in entries if entry.dtype in floats and len(entry.shape) == 2 and entry.shape[1] > 1]
    weights = [entry for entry in matrices if entry.key.endswith(".weight")]
    return max(weights, key=lambda entry: entry.shape[0] * entry.shape[1]).dtype if weights else torch.bfloat16
