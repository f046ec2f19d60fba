"""An adapter as PEFT stores it."""

from collections.abc import Mapping

from torch import Tensor

from treadle.models.lora.adapters import MAGNITUDE
from treadle.models.moe import experts_of
from treadle.models.replacements import experts
from treadle.models.stock import Model

PEFT = "base_model.model."  # before each name in an adapter's file


def key_of(name: str) -> str:
    """Return a tensor's name in an adapter's file."""
    return PEFT + (name.removesuffix(".weight") if name.endswith(MAGNITUDE) else name)


def base_key(module: str, adapted: bool) -> str:
    """Return the name under which an adapter's file may hold the frozen weight of the embedding or the head."""
    return f"{PEFT}{module}{'.base_layer' * adapted}.weight"


def peft_names(model: Model, names: Mapping[str, str]) -> dict[str, str]:
    """Given stored names by their paths in the model, return them by their keys in an adapter's file."""
    stacked = {
        ours: theirs for path, stack in experts_of(model).items() for ours, theirs in experts.peft_keys(path, stack)
    }
    return {key_of(stacked.get(path, path)): name for path, name in names.items()}


def to_peft(name: str, tensor: Tensor) -> Tensor:
    """Return a tensor in the shape that PEFT stores."""
    return experts.to_peft(name, tensor) if name.endswith((experts.A, experts.B)) else tensor
