"""MXFP4 as gpt-oss is released: a stack of experts is `NAME_blocks` and `NAME_scales`, with its last axes swapped."""

from collections.abc import Mapping
from typing import Any

import torch

from treadle.models.stock import Model
from treadle.models.weights.formats.grid import Grid, mxfp4_grid
from treadle.models.weights.formats.layers import Layer
from treadle.models.weights.formats.scaled import E2M1, E8M0_DTYPES, Scaled
from treadle.models.weights.formats.stored_tensors import StoredTensors, check_shape, damaged

BLOCK = 32


def join(tensors: StoredTensors, settings: Mapping[str, Any], model: Model) -> None:
    """Replace each stack's codes and scales with one entry."""
    for key in dict.fromkeys(tensors.stems("_blocks", "_scales")):
        codes = tensors.take(f"{key}_blocks", torch.uint8)
        scales = tensors.take(f"{key}_scales", *E8M0_DTYPES)
        if len(scales.shape) != 3:
            raise damaged(f"{scales.key} is {scales.shape}, and not [experts, outputs, blocks]")
        check_shape(codes, (*scales.shape, BLOCK // 2))
        experts, outputs, blocks = scales.shape
        shape = (experts, outputs, blocks * BLOCK)
        tensors.add(key, shape, Scaled(shape, codes, scales, (1, 1, BLOCK), E2M1), codes, transposed=True)


def expected_grid(layer: Layer, settings: Mapping[str, Any], config: Any) -> Grid | None:
    """Return the 4-bit grid that the config puts this layer on."""
    return mxfp4_grid() if layer.is_stack and not layer.is_listed(settings.get("modules_to_not_convert")) else None
