"""A step as stock transformers and PEFT compute it: eager attention, full logits, and each sample by itself."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer

from treadle.data.noise import Draw
from treadle.hub import DIFFUSION, auto_class, read_config
from treadle.recipe.objectives.diffusion import DiffusionSettings
from treadle.runtime.extras import import_bitsandbytes

Rows = list[dict[str, list[int]]]


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    grads: dict[str, Tensor]


def load(folder: Path, base: Path, trust_remote_code: bool) -> Any:
    adapter = (folder / "adapter_config.json").exists()
    config = read_config(home := base if adapter else folder, trust_remote_code)
    model = auto_class(config).from_pretrained(
        home,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        trust_remote_code=trust_remote_code,
    )
    if adapter:
        import_bitsandbytes()
        from peft import PeftModel

        known = len(model.get_input_embeddings().weight)
        if (rows := len(AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code))) > known:
            model.resize_token_embeddings(rows, mean_resizing=False)
            if (bias := model.get_output_embeddings().bias) is not None:
                bias.data[known:] = bias.data[:known].mean()
        model = PeftModel.from_pretrained(model, str(folder), is_trainable=True).get_base_model()
    return model.eval()


def trained_weights(model: Any) -> dict[str, Tensor]:
    named = {name.replace(".default", "").replace(".modules_to_save", ""): w for name, w in model.named_parameters()}
    return {name: weight for name, weight in named.items() if weight.requires_grad}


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


def step(model: Any, rows: Rows, balance: float, shares: Tensor | None) -> StepResult:
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    tokens = sum(len(row["input_ids"]) for row in rows)
    total = 0.0
    for row in rows:
        more = {} if shares is None else {"output_router_logits": True}
        output = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False, **more)
        loss = F.cross_entropy(output.logits[0, :-1], torch.tensor(row["labels"][1:]), reduction="sum") / targets
        if shares is not None:
            probabilities = torch.stack(output.router_logits).softmax(-1)
            loss = loss + balance * len(shares) * (probabilities * shares).sum() / (tokens * len(probabilities))
        loss.backward()
        total += loss.item()
    return _outcome(model, total)


def diffusion_step(model: Any, draws: list[Draw], settings: DiffusionSettings, export: Path) -> StepResult:
    """Each sample as a whole noisy copy and a whole clean one, under a dense mask."""
    counts = {
        "sample": sum(bool(draw.masked.any()) for draw in draws),
        "token": sum(int(draw.masked.sum()) for draw in draws),
        "elbo": sum(len(draw.tokens) - draw.start for draw in draws),
    }
    total = 0.0
    for draw in (draw for draw in draws if draw.masked.any()):
        clean = torch.tensor(draw.tokens).long()
        masked = torch.tensor(draw.masked)
        length = len(draw.tokens)
        size = settings.block_size or length
        positions = torch.arange(length).repeat(2)
        block = positions // size
        is_clean = torch.arange(2 * length) >= length
        seen = (is_clean & (block < block[:, None])) | ((is_clean == is_clean[:, None]) & (block == block[:, None]))
        logits = model(
            input_ids=torch.cat([clean.masked_fill(masked, _mask_token(export)), clean])[None],
            position_ids=positions[None],
            attention_mask=torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)[None, None],
            use_cache=False,
        ).logits[0]
        places = masked.nonzero().squeeze(1)
        logits = logits[places - 1 + length * (places % size == 0) if settings.shift else places]
        share = {"sample": len(places), "token": 1, "elbo": draw.rate}[settings.normalisation]
        loss = F.cross_entropy(logits, clean[masked], reduction="sum") / share / counts[settings.normalisation]
        if settings.confidence_loss and len(right := logits[logits.argmax(-1) == clean[masked]]):
            entropy = torch.distributions.Categorical(logits=right / settings.confidence_temperature).entropy()
            loss = loss + settings.confidence_loss * entropy.mean() / counts["sample"]
        loss.backward()
        total += loss.item()
    return _outcome(model, total)


def _mask_token(export: Path) -> int:
    return int(json.loads((export / DIFFUSION).read_bytes())["mask_token_id"])


def _outcome(model: Any, total: float) -> StepResult:
    grads = {name: weight.grad for name, weight in trained_weights(model).items() if weight.grad is not None}
    return StepResult(total, sum(grad.double().square().sum().item() for grad in grads.values()) ** 0.5, grads)
