"""NVIDIA's ModelOpt: NVFP4, MXFP4 and fp8. A weight keeps its key, beside `_scale` and, in NVFP4, `_scale_2`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from treadle.models.stock import Model
from treadle.models.weights.formats.grid import Grid, mxfp4_grid, nvfp4_grid
from treadle.models.weights.formats.layers import Layer
from treadle.models.weights.formats.scaled import E2M1, E8M0_DTYPES, PER_CHANNEL, PER_TENSOR, Scaled
from treadle.models.weights.formats.stored_tensors import FP8_DTYPES, StoredTensors, block_of, check_shape
from treadle.models.weights.storage import TensorEntry

FP4_BLOCKS = ((1, 16), (1, 32))
FP8_BLOCKS = (PER_TENSOR, PER_CHANNEL, (128, 128), (1, 32))


def join(tensors: StoredTensors, settings: Mapping[str, Any], model: Model) -> None:
    """Replace each weight's codes and scales with one entry."""
    for module in tensors.stems(".weight_scale"):
        _join_weight(tensors, f"{module}.weight", f"{module}.weight_scale", transposed=False)
    # Llama 4's and gpt-oss's stacks are quantised along their inputs, and then stored as [experts, inputs, outputs].
    for stack in tensors.stems("_weight_scale"):
        _join_weight(tensors, stack, f"{stack}_weight_scale", transposed=True)


def expected_grid(layer: Layer, settings: Mapping[str, Any], config: Any) -> Grid | None:
    """Return the 4-bit grid that the config puts this layer on."""
    if layer.is_listed(settings.get("ignore") or settings.get("exclude_modules")):
        return None
    if listed := settings.get("quantized_layers"):
        settings = next((own for path, own in listed.items() if layer.is_listed([path])), {})
    algorithm = (settings.get("quant_algo") or "").upper()
    if "NVFP4" in algorithm:
        return nvfp4_grid(settings.get("group_size") or 16)
    return mxfp4_grid() if "MXFP4" in algorithm else None


def _join_weight(tensors: StoredTensors, key: str, scale_key: str, transposed: bool) -> None:
    codes = tensors.take(key, torch.uint8, *FP8_DTYPES)
    scales = tensors.take(scale_key)
    if transposed:
        codes = _inputs_last(codes)
        scales = _inputs_last(scales)
    if codes.dtype in FP8_DTYPES:
        encoding = Scaled(codes.shape, codes, scales, block_of(codes.shape, scales, FP8_BLOCKS))
    else:
        shape = (*codes.shape[:-1], 2 * sum(codes.shape[-1:]))
        encoding = Scaled(shape, codes, scales, block_of(shape, scales, FP4_BLOCKS), E2M1)
        if scales.dtype not in E8M0_DTYPES:
            factor = tensors.take(f"{scale_key}_2")
            check_shape(factor, (), (1,), shape[:-2], (*shape[:-2], 1, 1))
            encoding = replace(encoding, factor=factor.read)
    tensors.add(key, encoding.shape, encoding, codes, transposed)


def _inputs_last(entry: TensorEntry) -> TensorEntry:
    if len(entry.shape) != 3:
        return entry
    experts, inputs, outputs = entry.shape
    return replace(entry, shape=(experts, outputs, inputs), stored_transposed=True)
