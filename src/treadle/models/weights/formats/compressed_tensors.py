"""compressed-tensors, which llm-compressor writes: fp8, int8, packed integers, NVFP4 and MXFP4.

The library decodes only whole tensors, and its current release no longer reads GPTQ's activation order.
"""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from treadle.models.stock import Model
from treadle.models.weights.formats.grid import Grid, int4_grid, mxfp4_grid, nvfp4_grid
from treadle.models.weights.formats.layers import WRAPPERS, Layer
from treadle.models.weights.formats.scaled import (
    E2M1,
    E8M0_DTYPES,
    PER_CHANNEL,
    PER_TENSOR,
    BlockSize,
    Packing,
    Scaled,
    block_counts,
)
from treadle.models.weights.formats.stored_tensors import FP8_DTYPES, StoredTensors, block_of, check_shape, damaged
from treadle.models.weights.storage import Shape, TensorEntry

Scheme = Mapping[str, Any]  # the `weights` of one of the config's groups
PACKED_INTEGERS = {bits: Packing.integers(bits) for bits in (2, 4, 8)}


def join(tensors: StoredTensors, settings: Mapping[str, Any], model: Model) -> None:
    """Replace each weight's codes, scales, zero points and order with one entry.

    A weight's tensors tell which of the config's schemes it has. The groups' targets would not do, as they name the
    modules of the transformers version that wrote them.
    """
    schemes = [group["weights"] for group in _groups(settings)]
    for module in dict.fromkeys(tensors.stems(".weight_scale", ".weight_packed")):
        key = f"{module}.weight"
        codes = tensors.take_optional(f"{key}_packed") or tensors.take(key, torch.int8, *FP8_DTYPES)
        shape, packing = _unpacked(codes, tensors.take_optional(f"{key}_shape"))
        kind = "int" if codes.dtype in (torch.int8, torch.int32) else "float"
        own = [scheme for scheme in schemes if scheme.get("type", "int") == kind]
        scales = tensors.take(f"{key}_scale")
        encoding = Scaled(shape, codes, scales, block_of(shape, scales, map(_block_size, own)), packing)
        encoding = _with_global_scale(encoding, tensors, f"{key}_global_scale")
        encoding = _with_zero_points(encoding, tensors, f"{key}_zero_point", own)
        encoding = _with_order(encoding, tensors, f"{key}_g_idx", own)
        tensors.add(key, shape, encoding, codes)


def expected_grid(layer: Layer, settings: Mapping[str, Any], config: Any) -> Grid | None:
    """Return the 4-bit grid that the config puts this layer on."""
    if _is_named(layer, settings.get("ignore")):
        return None
    by_name = [group for group in _groups(settings) if _is_named(layer, group.get("targets"))]
    by_class = [group for group in _groups(settings) if "Linear" in (group.get("targets") or ())]
    group = next(iter(by_name + by_class), None)
    if group is None or "pack" not in (group.get("format") or settings["format"]):
        return None
    scheme = group["weights"]
    rows, columns = _block_size(scheme)
    if scheme.get("num_bits") != 4 or rows != 1 or _is_shuffled(scheme):
        return None
    if scheme.get("type") == "float":
        return mxfp4_grid() if columns == 32 else nvfp4_grid()
    return int4_grid(columns or layer.inputs, config.dtype or torch.bfloat16, not scheme.get("symmetric", True))


def _groups(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]


def _is_named(layer: Layer, names: list[str] | None) -> bool:
    """Return whether the layer is among module names, of which those that begin with `re:` are patterns."""
    patterns = [name.removeprefix("re:") for name in names or () if name.startswith("re:")]
    paths = (layer.path, WRAPPERS.sub("", layer.path), layer.path.removeprefix("model."))
    return layer.is_listed(names) or any(re.match(pattern, path) for pattern in patterns for path in paths)


def _block_size(scheme: Scheme) -> BlockSize:
    match scheme.get("strategy"), scheme.get("group_size"), scheme.get("block_structure"):
        case "block", _, [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
        case "group" | "tensor_group" | None, int(size), _ if size > 0:
            return 1, size
        case ("channel", _, _) | (None, -1, _):
            return PER_CHANNEL
        case "tensor" | None, _, _:
            return PER_TENSOR
    raise damaged(f"a config group has the strategy {scheme.get('strategy')} without a valid size for it")


def _is_shuffled(scheme: Scheme) -> bool:
    return scheme.get("actorder") in ("group", "dynamic", True)


def _unpacked(codes: TensorEntry, stored_shape: TensorEntry | None) -> tuple[Shape, Packing | None]:
    """Return the shape of the weight that these codes hold, and how they are packed."""
    if not codes.key.endswith("_packed"):
        return codes.shape, None
    if codes.dtype == torch.uint8 and codes.shape:
        return (*codes.shape[:-1], 2 * codes.shape[-1]), E2M1
    if codes.dtype != torch.int32 or stored_shape is None:
        raise damaged(f"{codes.key} is neither uint8, nor int32 beside a weight_shape")
    shape = tuple(int(size) for size in stored_shape.read().flatten().tolist())
    for bits in (4, 8, 2):
        if shape and codes.shape == (*shape[:-1], math.ceil(shape[-1] * bits / 32)):
            return shape, PACKED_INTEGERS[bits]
    raise damaged(f"{codes.key} is {codes.shape}, but {stored_shape.key} says {shape}")


def _with_global_scale(encoding: Scaled, tensors: StoredTensors, key: str) -> Scaled:
    """Add NVFP4's scale for the whole tensor. It divides, whereas ModelOpt's multiplies."""
    is_nvfp4 = encoding.packing == E2M1 and encoding.scales.dtype not in E8M0_DTYPES
    divisor = tensors.take(key) if is_nvfp4 else tensors.take_optional(key)
    if divisor is None:
        return encoding
    check_shape(divisor, (1,), ())
    return replace(encoding, factor=lambda: 1 / divisor.read().float())


def _with_zero_points(encoding: Scaled, tensors: StoredTensors, key: str, schemes: list[Scheme]) -> Scaled:
    symmetric = [scheme.get("symmetric", True) for scheme in schemes]
    stored = tensors.take_optional(key) if any(symmetric) else tensors.take(key)
    if stored is None or (all(symmetric) and not stored.read().float().any()):  # early releases stored zeros
        return encoding
    packing = encoding.packing
    if stored.dtype != torch.int32 or packing is None:
        check_shape(stored, encoding.scales.shape)
        return replace(encoding, zero_points=stored.read)
    *outer, rows, columns = block_counts(encoding.shape, encoding.block)
    check_shape(stored, (*outer, math.ceil(rows * packing.bits / 32), columns))
    return replace(encoding, zero_points=functools.partial(_unpack_rows, stored, packing, rows))


def _unpack_rows(stored: TensorEntry, packing: Packing, rows: int) -> Tensor:
    """Return zero points, which are packed along the rows."""
    packed = stored.read().mT.flatten().view(torch.uint8).view(*stored.shape[:-2], stored.shape[-1], -1)
    return packing.numbers(packed, slice(0, rows)).mT


def _with_order(encoding: Scaled, tensors: StoredTensors, key: str, schemes: list[Scheme]) -> Scaled:
    stored = tensors.take(key) if all(map(_is_shuffled, schemes)) else tensors.take_optional(key)
    if stored is None:
        return encoding
    columns = encoding.shape[-1]
    check_shape(stored, (columns,))
    groups = stored.read()
    in_order = torch.arange(columns, device="cpu") // encoding.block[-1]
    if (groups == -1).all() or (groups == in_order).all():  # -1 is an order that was never set
        return encoding
    if (groups.sort().values != in_order).any():
        raise damaged(f"{key} does not put {encoding.block[-1]} columns in each group")
    return replace(encoding, groups=stored)
