"""The check that a quantised model's real weights decode as the format's own library decodes them.

The other checks run on a decoded copy, or on random weights, so this one ties them to the user's files.
"""

import importlib.util
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from treadle import hub
from treadle.models.weights.formats.encoding import Transposed
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import TensorEntry
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime.extras import import_bitsandbytes
from treadle.verification.differences import LOSS, Check, check_limits, relative_error

NAME = "decoding"
MOST_WEIGHTS = 8
BF16_ROUNDING = 2**-7  # compressed-tensors decodes in the 16 bits of its scales
LAYOUTS_OF = {  # compressed-tensors' formats, by the dtype of their codes
    torch.int32: ("pack-quantized",),
    torch.uint8: ("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    torch.int8: ("int-quantized", "naive-quantized"),
    torch.float8_e4m3fn: ("float-quantized", "naive-quantized", "mxfp8-quantized"),
}
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)

Parts = dict[str, Tensor]  # a weight's stored tensors, by what their keys have after its module's name


class NoOracle(Exception):
    """Nothing on this machine but treadle can decode the weight."""


def check_stored_weights(model: ModelSettings) -> Check | None:
    """Compare one weight of each kind with another decoder's result. The result is None for an unquantised model."""
    folder = hub.fetch(model, weights=False)
    quantization = hub.read_quantization(folder)
    if quantization is None:
        return None
    if not hub.has_weights(folder):
        return Check(NAME, "skipped", "the weights have not been downloaded")
    files = hub.weight_files(folder)
    if files[0].suffix != ".safetensors":
        return Check(NAME, "skipped", "the weights are not in safetensors")
    decoder, decode, limit = DECODERS[quantization.format]
    errors = []
    for entry in _one_of_each_kind(SourceModel.open(model).entries):
        stem = entry.key.removesuffix(".weight")
        parts: Parts = {}
        for path in files:
            with safe_open(path, "pt") as file:
                own = (key for key in file.offset_keys() if key == stem or key.startswith((f"{stem}.", f"{stem}_")))
                parts |= {key.removeprefix(stem).lstrip("._"): file.get_tensor(key) for key in own}
        try:
            expected = decode(parts, quantization.settings).float()
        except NoOracle as reason:
            return Check(NAME, "skipped", str(reason))
        found = entry.read((slice(0, len(expected)),) if expected.ndim == 3 else ())
        if isinstance(entry.encoding, Transposed) and found.ndim == 2:  # GPT-2's, as bitsandbytes stores them
            found = found.T
        errors.append(relative_error(found, expected) if found.shape == expected.shape else math.inf)
    if not errors:
        return Check(NAME, "skipped", "its config says that it is quantised, but no weight is")
    worst = torch.tensor(errors).max().item()  # Python's `max` would pass over a NaN
    return check_limits(NAME, f"{len(errors)} quantised weights against {decoder}", {"values": (worst, limit)})


def _one_of_each_kind(entries: list[TensorEntry]) -> list[TensorEntry]:
    """Return the smallest of the quantised weights whose keys differ in more than their numbers."""
    encoded = (entry for entry in entries if entry.encoding)
    kinds = {"".join(letter for letter in entry.key if not letter.isdigit()): entry for entry in encoded}
    return sorted(kinds.values(), key=lambda entry: math.prod(entry.shape[-2:]))[:MOST_WEIGHTS]


def _require(library: str) -> None:
    if not importlib.util.find_spec(library.replace("-", "_")):
        raise NoOracle(f"it compares with {library}; run `pip install {library}`")


def _bitsandbytes(parts: Parts, settings: Mapping[str, Any]) -> Tensor:
    _require("bitsandbytes")
    import_bitsandbytes()
    from bitsandbytes import functional

    if "SCB" in parts:
        return functional.int8_vectorwise_dequant(parts["weight"], parts["SCB"])
    codes = parts["weight"] if "weight" in parts else parts[""]
    stored = {name: part for name, part in parts.items() if "absmax" in name or "quant_" in name}
    state = functional.QuantState.from_dict(stored, torch.device("cpu"))
    shape = state.shape
    state.shape = (shape.numel(), 1)  # its AVX-512 kernel misreads rows that are not whole blocks
    state.dtype = torch.float32
    with torch.compiler.set_stance("force_eager"):  # it would compile its decoder for each shape
        return functional.dequantize_4bit(codes.view(torch.uint8), state).reshape(shape)


def _mxfp4(parts: Parts, settings: Mapping[str, Any]) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(parts["blocks"][:2], parts["scales"][:2], dtype=torch.float32)


def _compressed_tensors(parts: Parts, settings: Mapping[str, Any]) -> Tensor:
    _require("compressed-tensors")
    if "weight_g_idx" in parts and (parts["weight_g_idx"].diff() < 0).any():
        raise NoOracle("compressed-tensors no longer reads weights in GPTQ's activation order")
    from compressed_tensors.compressors import BaseCompressor  # type: ignore[import-untyped]
    from compressed_tensors.quantization import QuantizationScheme  # type: ignore[import-untyped]

    codes = parts["weight_packed"] if "weight_packed" in parts else parts["weight"]
    for group in settings["config_groups"].values():
        layout = group.get("format") or settings["format"]
        if group.get("weights") and layout in LAYOUTS_OF.get(codes.dtype, ()):
            weights = {name: value for name, value in group["weights"].items() if name != "actorder"}
            scheme = QuantizationScheme(targets=["Linear"], weights=weights)
            return BaseCompressor.get_value_from_registry(layout).decompress(parts, scheme)["weight"]
    raise NoOracle(f"its config has no group for weights in {codes.dtype}")


def _by_formula(parts: Parts, settings: Mapping[str, Any]) -> Tensor:
    """Decode fp8 or fp4 codes, times their block's scale, times any scale of the tensor."""
    codes = parts["weight"] if "weight" in parts else parts[""]
    names = ("weight_scale", "weight_scale_inv", "scale_inv", "scale", "qscale_weight")
    scales = next(parts[name] for name in names if name in parts)
    factor = parts.get("weight_scale_2", torch.ones(())).reshape(-1, *[1] * (codes.ndim - 1))
    turned = codes.ndim == 3 and "weight_scale" in parts  # ModelOpt's stacks
    if codes.ndim == 3:  # two experts of the stack
        scales = scales[:2] if scales.numel() > 1 else scales
        codes = codes[:2]
        factor = factor[:2]
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    if scales.ndim == 4:  # ModelOpt's blocks of fp8
        scales = scales[:, 0, :, 0]
    scales = scales.reshape(*scales.shape, *[1] * (codes.ndim - scales.ndim))
    if turned:
        codes = codes.mT
        scales = scales.mT
    values = codes.float() if codes.is_floating_point() else _fp4_values(codes)
    for dim, size in zip((-2, -1), settings.get("weight_block_size") or (128, 128), strict=True):
        length = values.shape[dim]
        count = scales.shape[dim]
        repeats = size if count == math.ceil(length / size) else length // count
        scales = scales.repeat_interleave(repeats, dim).narrow(dim, 0, length)
    values = values * scales * factor
    return values.mT if turned else values


def _fp4_values(packed: Tensor) -> Tensor:
    """Return the E2M1 numbers of bytes that hold two each, the first in the low four bits."""
    codes = torch.stack([packed.long() & 15, packed.long() >> 4 & 15], -1).flatten(-2)
    return torch.tensor(E2M1)[codes & 7] * torch.where(codes < 8, 1, -1)


# For each format: what decodes it, that function, and the largest relative difference that counts as equal.
DECODERS: dict[str, tuple[str, Callable[[Parts, Mapping[str, Any]], Tensor], float]] = {
    "bitsandbytes": ("bitsandbytes", _bitsandbytes, LOSS),
    "compressed-tensors": ("compressed-tensors", _compressed_tensors, BF16_ROUNDING),
    "fp8": ("the format's formula", _by_formula, LOSS),
    "modelopt": ("the format's formula", _by_formula, LOSS),
    "mxfp4": ("transformers", _mxfp4, LOSS),
}
