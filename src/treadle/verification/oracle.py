"""A step as stock transformers and PEFT compute it: eager attention, full logits, and each sample by itself."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer

from treadle.hub import auto_class, read_config
from treadle.models.families.eval_mode import avoid_inference_shortcuts
from treadle.runtime.extras import import_bitsandbytes

Rows = list[dict[str, list[int]]]

DECODED = "decoded"  # a folder inside a model's, with the values that it has when held in 4 bits


@dataclass(frozen=True)
class StepResult:
    """The loss of one step, and its gradient before clipping."""

    loss: float
    grad_norm: float
    grads: dict[str, Tensor]


def load(folder: Path, base: Path, trust_remote_code: bool) -> Any:
    """Load a model folder, or an adapter's folder onto `base`, in fp32."""
    adapter = (folder / "adapter_config.json").exists()
    home = base if adapter else folder
    if (home / DECODED).is_dir():
        home /= DECODED
    config = read_config(home, trust_remote_code)
    model = auto_class(config).from_pretrained(
        home,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        use_kernels=False,
        trust_remote_code=trust_remote_code,
    )
    avoid_inference_shortcuts(model)
    if adapter:
        import_bitsandbytes()
        from peft import PeftModel

        known = len(model.get_input_embeddings().weight)
        rows = len(AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code))
        if rows > known:
            model.resize_token_embeddings(rows, mean_resizing=False)
            if (bias := model.get_output_embeddings().bias) is not None:
                bias.data[known:] = bias.data[:known].mean()
        model = PeftModel.from_pretrained(model, str(folder), is_trainable=True).get_base_model()
    return model.eval()


def trained_weights(model: Any) -> dict[str, Tensor]:
    """Return the weights that take a gradient, under their names in a checkpoint."""
    named = {name.replace(".default", "").replace(".modules_to_save", ""): w for name, w in model.named_parameters()}
    return {name: weight for name, weight in named.items() if weight.requires_grad}


@torch.no_grad()
def logits(model: Any, row: dict[str, list[int]]) -> Tensor:
    """Return a row's logits, [length, vocabulary]."""
    return model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0]


@torch.no_grad()
def expert_shares(model: Any, rows: Rows) -> Tensor:
    """Return how often each expert is picked, for a token in a layer."""
    outputs = [model(input_ids=torch.tensor([row["input_ids"]]), output_router_logits=True) for row in rows]
    scores = torch.cat([layer.flatten(0, -2) for output in outputs for layer in _router_logits(model, output)])
    config = model.config.get_text_config()
    picked = scores.topk(getattr(config, "top_k_experts", None) or config.num_experts_per_tok).indices
    return torch.bincount(picked.flatten(), minlength=scores.shape[1]) / len(scores)


def _router_logits(model: Any, output: Any) -> list[Tensor]:
    """Return each layer's router logits. Gemma 4 gives their softmax under that name."""
    is_softmax = model.config.get_text_config().model_type == "gemma4_text"
    return [layer.log() if is_softmax else layer for layer in output.router_logits]


def cross_entropy_step(model: Any, rows: Rows, balance: float, shares: Tensor | None) -> StepResult:
    """Run one step of supervised tuning. With the experts' `shares`, add the MoE balance loss at weight `balance`."""
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    tokens = sum(len(row["input_ids"]) for row in rows)
    total = 0.0
    for row in rows:
        more = {} if shares is None else {"output_router_logits": True}
        output = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False, **more)
        loss = F.cross_entropy(output.logits[0, :-1], torch.tensor(row["labels"][1:]), reduction="sum") / targets
        if shares is not None:
            probabilities = torch.stack(_router_logits(model, output)).softmax(-1)
            loss = loss + balance * len(shares) * (probabilities * shares).sum() / (tokens * len(probabilities))
        loss.backward()
        total += loss.item()
    return step_result(model, total)


def step_result(model: Any, total: float) -> StepResult:
    """Return the loss `total`, with the gradients that the model now holds."""
    grads = {name: weight.grad for name, weight in trained_weights(model).items() if weight.grad is not None}
    squared_norm = sum(grad.double().square().sum().item() for grad in grads.values())
    return StepResult(total, squared_norm**0.5, grads)
