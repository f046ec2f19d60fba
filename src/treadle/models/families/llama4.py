"""Llama 4's experts as an ordinary stack, so that each token runs through only the experts that it picks.

The stock block runs every expert on every token, with the input scaled by zero where the expert is not picked. Its
router's score scales an expert's input, where other families scale the output.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

MOE_BLOCK = "Llama4TextMoe"


class StackedExperts(nn.Module):
    """The weights of a stock block's experts, under their own names, behind transformers' interface for experts."""

    has_gate = True
    has_bias = False
    is_transposed = True  # each matrix is [experts, inputs, outputs]
    peft_ignores_transpose = True  # the stock class does not declare it, so PEFT's A and B are the other way round

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.num_experts: int = stock.num_experts
        self.gate_up_proj: nn.Parameter = stock.gate_up_proj
        self.down_proj: nn.Parameter = stock.down_proj
        self.act_fn = stock.act_fn

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return up * self.act_fn(gate)

    def forward(self, hidden: Tensor, picked: Tensor, weights: Tensor) -> Tensor:
        """Return the weighted sum of each token's experts. `picked` and `weights` are [tokens, picks]."""
        total = torch.zeros_like(hidden)
        for expert, (gate_up, down) in enumerate(zip(self.gate_up_proj, self.down_proj, strict=True)):
            tokens, picks = torch.where(picked == expert)
            output = self._apply_gate(hidden[tokens] @ gate_up) @ down
            total.index_add_(0, tokens, (output * weights[tokens, picks, None]).to(total.dtype))
        return total


def stack_experts(model: nn.Module) -> None:
    """Give each of Llama 4's MoE blocks a `StackedExperts`. Other models are left as they are."""
    for block in [module for module in model.modules() if type(module).__name__ == MOE_BLOCK]:
        if not isinstance(block.experts, StackedExperts):
            block.experts = StackedExperts(block.experts).train(block.training)
            vars(block)["forward"] = MethodType(_routed_forward, block)


def _routed_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    hidden = hidden_states.flatten(0, -2)
    scores, logits = block.router(hidden)
    output = block.shared_expert(hidden)
    for picked in scores.topk(block.top_k).indices.split(1, dim=1):  # the others are 0. The released models pick one
        score = scores.gather(1, picked)
        output = output + block.experts(hidden * score, picked, torch.ones_like(score))
    return output, logits
