"""fp8 with a scale for each block, row or tensor, as DeepSeek, Qwen, Mistral and Meta release it.

DeepSeek-V4 holds its experts in MXFP4 under the same names, as int8 bytes.
"""

from collections.abc import Mapping
from typing import Any

import torch

from treadle.models.stock import Model
from treadle.models.weights.formats.grid import Grid, mxfp4_grid
from treadle.models.weights.formats.layers import Layer
from treadle.models.weights.formats.scaled import E2M1, PER_CHANNEL, PER_TENSOR, BlockSize, Scaled
from treadle.models.weights.formats.stored_tensors import FP8_DTYPES, StoredTensors, block_of, damaged

MX_BLOCK = (1, 32)


def join(tensors: StoredTensors, settings: Mapping[str, Any], model: Model) -> None:
    """Replace each weight's codes and scales with one entry."""
    for key, codes in list(tensors.entries.items()):
        module = key.removesuffix(".weight")
        scale_keys = (f"{key}_scale_inv", f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight")
        if codes.dtype not in (*FP8_DTYPES, torch.int8) or not (scales := tensors.take_optional(*scale_keys)):
            continue
        if codes.dtype == torch.int8 and codes.shape:
            shape = (*codes.shape[:-1], 2 * codes.shape[-1])
            encoding = Scaled(shape, codes, scales, block_of(shape, scales, [MX_BLOCK]), E2M1)
        else:
            encoding = Scaled(codes.shape, codes, scales, block_of(codes.shape, scales, _block_sizes(settings)))
        tensors.add(key, encoding.shape, encoding, codes)


def expected_grid(layer: Layer, settings: Mapping[str, Any], config: Any) -> Grid | None:
    """Return the 4-bit grid that the config puts this layer on."""
    experts = settings.get("expert_dtype") or getattr(config, "expert_dtype", None)
    return mxfp4_grid() if layer.is_stack and experts == "fp4" else None


def _block_sizes(settings: Mapping[str, Any]) -> list[BlockSize]:
    match settings.get("weight_block_size"):
        case None:
            return [PER_TENSOR, PER_CHANNEL, (128, 128), MX_BLOCK]
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return [(rows, columns), PER_TENSOR]
        case other:
            raise damaged(f"weight_block_size is {other}, and not two positive integers")
