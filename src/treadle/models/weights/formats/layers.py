"""The weights of a model that a quantiser may have converted, and the matching of a config's lists against them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from treadle.models.stock import Model

STACKS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
# Versions of transformers nest a model's parts differently, and a config lists them by the names of its time.
WRAPPERS = re.compile(r"^((model|language_model|thinker)\\?\.)+")


@dataclass(frozen=True)
class Layer:
    """A linear layer's weight, or one projection of a stack of experts."""

    weight: str  # its name in the model
    path: str  # as a config would list it; for a stack, that of its first expert's linear layer
    input_dim: int  # -1 or -2
    inputs: int
    is_stack: bool
    is_head: bool

    def is_listed(self, patterns: Iterable[str] | None) -> bool:
        """Return whether a list of module names, their parts or their globs has this layer or a module around it."""
        path = f".{WRAPPERS.sub('', self.path)}."
        for pattern in patterns or ():
            parts = WRAPPERS.sub("", str(pattern)).strip(".").split("*")
            if re.search(r"\." + ".*".join(map(re.escape, parts)) + r"\.", path):
                return True
        return False


def layers_in(model: Model) -> Iterator[Layer]:
    """Yield the model's linear layers and stacks of experts."""
    head = model.get_output_embeddings()
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D):
            dim = -2 if isinstance(module, Conv1D) else -1
            yield Layer(f"{path}.weight", path, dim, module.weight.shape[dim], False, module is head)
            continue
        for name, weight in module.named_parameters(recurse=False):
            if name in STACKS and weight.ndim == 3:
                dim = -2 if _is_transposed(module) else -1
                first_expert = f"{path}.0.{name.replace('gate_up', 'up')}"
                yield Layer(f"{path}.{name}", first_expert, dim, weight.shape[dim], True, False)


def _is_transposed(stack: Any) -> bool:
    return bool(getattr(stack, "is_transposed", type(stack).__name__ == "Llama4TextExperts"))
