"""An adapter as PEFT stores it."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import get_args

from torch import Tensor

from treadle import hub
from treadle.models.lora.adapters import MAGNITUDE
from treadle.models.moe import experts_of
from treadle.models.replacements import experts
from treadle.models.stock import Model
from treadle.models.weights.adaptation import Adaptation, Nf4Scales
from treadle.models.weights.token_rows import ROWS, embedding_and_head_of
from treadle.runtime.errors import InputError

PEFT = "base_model.model."  # before each name in an adapter's file
# After a resize, PEFT saves each of `modules_to_save` twice more: as it was trained, and as it was before.
SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.(weight|bias)$")


def key_of(name: str) -> str:
    """Return a tensor's name in an adapter's file."""
    return PEFT + (name.removesuffix(".weight") if name.endswith(MAGNITUDE) else name)


def base_key(module: str, adapted: bool) -> str:
    """Return the name under which an adapter's file may hold the frozen weight of the embedding or the head."""
    return f"{PEFT}{module}{'.base_layer' * adapted}.weight"


def spare_keys(model: Model, keys: Collection[str]) -> set[str]:
    """Return the keys of the copies that PEFT saves after a resize, and does not load again."""
    spare = {key for key in keys if SPARE_COPY.search(key)}
    (embedding_path, embedding), (head_path, head) = embedding_and_head_of(model).items()
    if embedding.weight is head.weight and PEFT + embedding_path + ROWS in keys:
        spare.add(PEFT + head_path + ROWS)
    return spare


def peft_names(model: Model, names: Mapping[str, str]) -> dict[str, str]:
    """Given stored names by their paths in the model, return them by their keys in an adapter's file."""
    stacked = {
        ours: theirs for path, stack in experts_of(model).items() for ours, theirs in experts.peft_keys(path, stack)
    }
    return {key_of(stacked.get(path, path)): name for path, name in names.items()}


def to_peft(name: str, tensor: Tensor) -> Tensor:
    """Return a tensor in the shape that PEFT stores."""
    return experts.to_peft(name, tensor) if name.endswith((experts.A, experts.B)) else tensor


def nf4_scales_of(folder: Path) -> Nf4Scales:
    """Return the kind of scales that `lora.quantize` had in an adapter's training, or has now if it was not set."""
    if not (folder / hub.QUANTISED).is_file():
        return Adaptation().nf4_scales
    scales = hub.read_object(folder / hub.QUANTISED).get("scales", "fp32")
    if scales not in get_args(Nf4Scales):
        raise InputError(f"{folder / hub.QUANTISED} has scales of {scales}, which is unknown; upgrade treadle")
    return scales
