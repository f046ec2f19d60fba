"""AdamW. It is elementwise, so each rank updates its own shards without communication."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw


def decays(name: str, ndim: int) -> bool:
    """Return whether a parameter gets weight decay.

    Biases and norm weights do not, even where a stack of experts or of heads gives them two dimensions.
    """
    *parents, leaf = name.lower().split(".")
    in_norm = bool(parents) and "norm" in parents[-1]
    return ndim > 1 and not leaf.endswith("bias") and not in_norm


def adamw_step(
    weights: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    step_counts: list[Tensor],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """Apply one AdamW update in place, and increment `step_counts`. All tensors are on one device."""
    adamw(
        weights,
        grads,
        exp_avgs,
        exp_avg_sqs,
        [],
        step_counts,
        fused=is_fused(weights[0]) or None,
        amsgrad=False,
        beta1=betas[0],
        beta2=betas[1],
        lr=lr,
        weight_decay=weight_decay,
        eps=eps,
        maximize=False,
    )


def new_step_counts(weight: Tensor, count: float, number: int) -> list[Tensor]:
    """Return `number` step counters for `adamw_step`: on the device for the fused kernel, and otherwise on the host."""
    device = weight.device if is_fused(weight) else "cpu"
    return list(torch.full((number,), float(count), dtype=torch.float32, device=device))


def is_fused(weight: Tensor) -> bool:
    """Return whether torch has a fused AdamW kernel for this weight's device."""
    return weight.device.type in ("cpu", "cuda", "mps")
