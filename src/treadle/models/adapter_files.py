"""An adapter as PEFT stores it."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from treadle.errors import InputError, first_line
from treadle.models import experts
from treadle.models.lora import (
    MAGNITUDE,
)
from treadle.models.moe import experts_of
from treadle.models.stock import Model, stored_names
from treadle.models.storage import Shape, read_header
from treadle.recipe.model import LoraSettings

PEFT = "base_model.model."  # before each name in an adapter's file


def key_of(name: str) -> str:
    """A tensor's name in an adapter's file."""
    return PEFT + (name.removesuffix(".weight") if name.endswith(MAGNITUDE) else name)


def peft_names(model: Model, names: Mapping[str, str]) -> dict[str, str]:
    """From paths in the model to keys in an adapter's file, each with the name under which it is stored."""
    stacked = {
        ours: theirs for path, stack in experts_of(model).items() for ours, theirs in experts.peft_keys(path, stack)
    }
    return {key_of(stacked.get(path, path)): name for path, name in names.items()}


def to_peft(name: str, tensor: Tensor) -> Tensor:
    return experts.to_peft(name, tensor) if name.endswith((experts.A, experts.B)) else tensor


def read_adapter(settings: LoraSettings, shapes: Mapping[str, Shape], model: Model) -> dict[str, Tensor]:
    """The tensors of `lora.init`, by their names in the model. `shapes` are those of all the trained ones."""
    folder = Path(settings.init or "")
    try:
        config = {**json.loads((folder / "adapter_config.json").read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"lora.init: {folder} has no readable adapter_config.json ({first_line(error)})") from None
    if config.get("peft_type") != "LORA" or config.get("rank_pattern") or config.get("alpha_pattern"):
        raise InputError(f"lora.init: {folder} is not a LoRA adapter with one rank and one alpha")
    for ours, theirs in {"rank": "r", "alpha": "lora_alpha", "rslora": "use_rslora", "dora": "use_dora"}.items():
        if getattr(settings, ours) != (value := config.get(theirs, False)):
            raise InputError(f"lora.init: {folder} needs lora.{ours}: {json.dumps(value)}")
    ties = {path: name for path, name in stored_names(model).items() if name in shapes}
    names = peft_names(model, {name: name for name in shapes} | ties)
    found = {}
    for entry in read_header(folder / "adapter_model.safetensors")[0]:
        name = names.get(entry.key, "")
        if not name or entry.shape != to_peft(name, torch.empty(shapes[name], device="meta")).shape:
            raise InputError(
                f"lora.init: {entry.key} has no place here; match lora.targets and lora.modules_to_save to it"
            )
        found[name] = (
            entry.read() if entry.shape == shapes[name] else experts.from_peft(name, entry.read(), shapes[name][0])
        )
    if missing := [name for name in shapes if "lora_" in name and name not in found]:
        raise InputError(f"lora.init: {folder} has no {missing[0]}; match lora.targets to it")
    return found
