"""An objective's own head: a trained module on the hidden states at the targets, beside the model's own head."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from treadle.kernels.head import Head, Scores, TokenLoss
from treadle.models.stock import replace_parameters
from treadle.runtime.errors import RankError

HEAD_PREFIX = "objective_head."  # of its tensors' names in a checkpoint


def on_meta_device(module: nn.Module, trained_dtype: torch.dtype) -> nn.Module:
    """Return a copy whose weights have no memory yet, as the model's have none before they are sharded."""
    module = copy.deepcopy(module)
    dtypes = {weight: trained_dtype if weight.requires_grad else weight.dtype for weight in module.parameters()}
    replace_parameters(module, {weight: weight.to("meta", dtype) for weight, dtype in dtypes.items()})
    return module


def with_outputs(head: Head, module: nn.Module, hidden: Tensor) -> "HeadWithOutputs":
    """Run the objective's head on the hidden states at the targets, [targets, hidden size]."""
    outputs = module(hidden)
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != hidden.shape[:1]:
        found = f"shape {list(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        raise RankError(f"The objective's head must give one row for each target, {len(hidden)}, but it gave {found}.")
    return HeadWithOutputs(head, outputs.float())


@dataclass(frozen=True)
class HeadWithOutputs:
    """The model's head, with what the objective's own head gave for the same targets."""

    head: Head
    outputs: Tensor  # [targets, ...], in fp32

    def scores(self, temperature: float = 1.0) -> Scores:
        return self.head.scores(temperature)

    def cross_entropy(self, weights: Tensor) -> Tensor:
        return self.head.cross_entropy(weights)

    def sums(self, loss: TokenLoss, weights: Tensor, frozen: Head | None = None) -> dict[str, Tensor]:
        return self.head.sums(loss, weights, frozen)

    def logits(self, rows: slice) -> Tensor:
        return self.head.logits(rows)

    def recording(self, log_probs: Tensor) -> Head:
        return replace(self, head=self.head.recording(log_probs))

    def detached(self, like: Head | None) -> Head:
        """Keep only the model's head: a reference has no outputs of the objective's own."""
        return self.head.detached(like)
