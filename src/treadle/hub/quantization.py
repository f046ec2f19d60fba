"""How a model's weights are quantised, from its small files. A format that treadle cannot read is refused here."""

import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.runtime.errors import InputError
from treadle.runtime.json_files import read_object

CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' older one
MODELOPT_FILE = "hf_quant_config.json"
ADVICE = (
    "Name the unquantised model that it was made from, which its card gives as base_model. "
    "To hold that in 4 bits under LoRA, set lora.quantize: nf4"
)

# From a config's `quant_method` to the format that reads it.
FORMATS = {
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed-tensors",
    "fbgemm_fp8": "fp8",
    "fp8": "fp8",
    "mxfp8": "fp8",
    "modelopt": "modelopt",
    "modelopt_fp4": "modelopt",
    "mxfp4": "mxfp4",
}
# ModelOpt's other algorithms also rescale or correct a layer's inputs, as AWQ does.
MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"),
    *("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"),
    *("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
)
COMPRESSED_LAYOUTS = (
    *("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
TYPES: dict[str, type] = {
    **dict.fromkeys(["num_bits", "group_size"], int),
    **dict.fromkeys(["symmetric", "load_in_4bit", "bnb_4bit_use_double_quant"], bool),
    **dict.fromkeys(["targets", "ignore", "exclude_modules", "modules_to_not_convert", "llm_int8_skip_modules"], list),
}


@dataclass(frozen=True)
class Quantization:
    """A model's stored format, with the settings that its config gives."""

    format: str  # one of the values of `FORMATS`
    settings: Mapping[str, Any]


def read_quantization(folder: Path) -> Quantization | None:
    """Return how the model in `folder` is quantised, or None if it is not. No weights need be there."""
    settings = _settings(folder)
    if not settings:
        return None
    try:
        method = str(settings.get("quant_method") or _implied_method(settings)).lower()
        if method in FORMATS:
            _check_types(settings, folder)
        unreadable = next(_unreadable(method, settings), None)
    except (AttributeError, LookupError, TypeError):
        raise InputError(f"model.name: the quantisation settings in {folder} are malformed. {ADVICE}") from None
    if unreadable:
        raise InputError(f"model.name: its weights are quantised as {unreadable}, which treadle cannot read. {ADVICE}")
    return Quantization(FORMATS[method], settings)


def without_quantization(config: Any) -> Any:
    """Return a copy of a transformers config that describes the model with its weights decoded."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        for key in CONFIG_KEYS:
            vars(part).pop(key, None)
    return config


def drop_quantization(config: dict[str, Any]) -> None:
    """Remove the quantisation settings from a config's JSON and from its sub-configs."""
    for key in CONFIG_KEYS:
        config.pop(key, None)
    for value in config.values():
        if isinstance(value, dict):
            drop_quantization(value)


def _settings(folder: Path) -> Any:
    """Return the quantisation settings as the folder's JSON has them."""
    config = read_object(folder / "config.json")
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    for part in parts:
        for key in CONFIG_KEYS:
            if part.get(key):
                return part[key]
    if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
        return mlx
    modelopt = read_object(folder / MODELOPT_FILE).get("quantization")
    return {**modelopt, "quant_method": "modelopt"} if isinstance(modelopt, dict) else modelopt


def _check_types(settings: Any, folder: Path) -> None:
    """Refuse a setting, at any depth, whose value is neither null nor of its type in `TYPES`."""
    for key, value in settings.items() if isinstance(settings, dict) else ():
        if key in TYPES and not isinstance(value, TYPES[key] | None):
            raise InputError(
                f"model.name: the quantisation settings in {folder} have {key}: {json.dumps(value)}, which is no "
                f"{TYPES[key].__name__}. Correct them, or download the model again"
            )
        _check_types(value, folder)


def _implied_method(settings: Mapping[str, Any]) -> str:
    """Return the method of settings that do not name it."""
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "quant_algo" in settings:
        return "modelopt"
    return "mlx" if {"bits", "group_size"} <= settings.keys() else "an unnamed method"


def _unreadable(method: str, settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the name of each thing in the settings that treadle cannot read."""
    if method not in FORMATS:
        yield method if " " in method else method.upper()
    elif FORMATS[method] == "modelopt":
        layers = (settings.get("quantized_layers") or {}).values()
        for algorithm in (part.get("quant_algo") for part in (settings, *layers)):
            if algorithm and algorithm.upper() not in (*MODELOPT_ALGORITHMS, "MIXED_PRECISION"):
                yield f"ModelOpt's {algorithm}"
    elif method == "compressed-tensors":
        yield from (f"compressed-tensors' {name}" for name in _unreadable_compression(settings))


def _unreadable_compression(settings: Mapping[str, Any]) -> Iterator[str]:
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield sparsity
    for group in (settings.get("config_groups") or {}).values():
        if not group.get("weights"):
            continue
        layout = group.get("format") or settings.get("format")
        bits = group["weights"].get("num_bits", 8)
        if layout not in COMPRESSED_LAYOUTS:
            yield f"{layout} format"
        elif layout == "pack-quantized" and bits not in (2, 4, 8):
            yield f"{bits}-bit integers"
    for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        if any(not place["location"].startswith("weight_") for place in transform["apply"]):
            yield f"{transform.get('type', 'rotated')} transform of activations"
