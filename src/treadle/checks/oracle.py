"""A step as stock transformers and PEFT compute it: eager attention, full logits, and each sample by itself."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM

Rows = list[dict[str, list[int]]]


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float
    grads: dict[str, Tensor]


def load(folder: Path, base: Path, trust_remote_code: bool) -> Any:
    adapter = (folder / "adapter_config.json").exists()
    model = AutoModelForCausalLM.from_pretrained(
        base if adapter else folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        trust_remote_code=trust_remote_code,
    )
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, str(folder), is_trainable=True).get_base_model()
    return model.eval()


def trained_weights(model: Any) -> dict[str, Tensor]:
    return {name.replace(".default.", "."): weight for name, weight in model.named_parameters() if weight.requires_grad}


@torch.no_grad()
def logits(model: Any, row: dict[str, list[int]]) -> Tensor:
    return model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0]


@torch.no_grad()
def expert_shares(model: Any, rows: Rows) -> Tensor:
    """How often each expert is picked, for a token in a layer."""
    outputs = [model(input_ids=torch.tensor([row["input_ids"]]), output_router_logits=True) for row in rows]
    scores = torch.cat([layer.flatten(0, -2) for output in outputs for layer in output.router_logits])
    picked = scores.topk(model.config.get_text_config().num_experts_per_tok).indices
    return torch.bincount(picked.flatten(), minlength=scores.shape[1]) / len(scores)


def step(model: Any, rows: Rows, balance: float, shares: Tensor | None) -> Outcome:
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    tokens, total = sum(len(row["input_ids"]) for row in rows), 0.0
    for row in rows:
        more = {} if shares is None else {"output_router_logits": True}
        output = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False, **more)
        loss = F.cross_entropy(output.logits[0, :-1], torch.tensor(row["labels"][1:]), reduction="sum") / targets
        if shares is not None:
            probabilities = torch.stack(output.router_logits).softmax(-1)
            loss = loss + balance * len(shares) * (probabilities * shares).sum() / (tokens * len(probabilities))
        loss.backward()
        total += loss.item()
    grads = {name: weight.grad for name, weight in trained_weights(model).items() if weight.grad is not None}
    return Outcome(total, sum(grad.double().square().sum().item() for grad in grads.values()) ** 0.5, grads)
