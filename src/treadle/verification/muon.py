"""Muon's update and QK-clip's maxima, found another way than in training."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from treadle.optim.muon.blocks import MatrixBlocks
from treadle.verification.oracle import Rows

WATCHED = "treadle_verify"


def update(direction: Tensor, blocks: MatrixBlocks, rounds: Sequence[Sequence[float]]) -> Tensor:
    """Return Muon's step for a learning rate of 1, in float64. A block U S V^T of the direction becomes

        0.2 * sqrt(max(rows, columns)) * U f(S / |S|) V^T

    where f applies `a s + b s^3 + c s^5` to each singular value s, once for each round (a, b, c).
    """
    result = direction.double()
    for view, (rows, columns) in zip(blocks.views(result), blocks.shapes(result.shape), strict=True):
        left, values, right = torch.linalg.svd(view.reshape(-1, rows, columns), full_matrices=False)
        values = values / (values.norm(dim=1, keepdim=True) + 1e-7)
        for a, b, c in rounds:
            values = a * values + b * values**3 + c * values**5
        view.copy_((0.2 * max(rows, columns) ** 0.5 * (left * values[:, None]) @ right).view(view.shape))
    return result


@torch.no_grad()
def max_logits(model: Any, rows: Rows) -> Tensor:
    """Return each head's largest attention logit over the rows, under transformers' own masks."""
    peaks: dict[nn.Module, Tensor] = {}

    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **options: Any) -> tuple[Tensor, None]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        logits = q @ k.mT * (options.get("scaling") or q.shape[-1] ** -0.5)
        found = (logits + mask).amax((0, 2, 3))
        peaks[module] = torch.maximum(found, peaks.get(module, found))
        if cap := options.get("softcap"):
            logits = cap * torch.tanh(logits / cap)
        total = (logits + mask).logsumexp(-1, keepdim=True)
        if (sinks := options.get("s_aux")) is not None:
            total = torch.logaddexp(total, sinks.view(-1, 1, 1))
        return ((logits + mask - total).exp() @ v).transpose(1, 2).contiguous(), None

    AttentionInterface.register(WATCHED, attend)
    AttentionMaskInterface.register(WATCHED, eager_mask)
    model.set_attn_implementation({"text_config": WATCHED} if hasattr(model.config, "vision_config") else WATCHED)
    for row in rows:
        model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False)
    model.set_attn_implementation("eager")
    return torch.cat(list(peaks.values()))
