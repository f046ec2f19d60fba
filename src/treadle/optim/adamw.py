"""AdamW. It works element by element, so each rank updates its own pieces and needs no other."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw


def decays(name: str, ndim: int) -> bool:
    """Biases and norm weights do not, also where a stack of experts or of heads gives them two dimensions."""
    *parents, leaf = name.lower().split(".")
    return ndim > 1 and not leaf.endswith("bias") and "norm" not in "".join(parents[-1:])


def adamw_step(
    weights: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    counts: list[Tensor],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """All on one device. It advances the `counts` of steps."""
    adamw(
        weights,
        grads,
        exp_avgs,
        exp_avg_sqs,
        [],
        counts,
        fused=is_fused(weights[0]) or None,
        amsgrad=False,
        beta1=betas[0],
        beta2=betas[1],
        lr=lr,
        weight_decay=weight_decay,
        eps=eps,
        maximize=False,
    )


def new_counts(weight: Tensor, count: float, number: int) -> list[Tensor]:
    """Where `adamw_step` wants them: the fused kernel reads them on the device, and the others on the host."""
    device = weight.device if is_fused(weight) else "cpu"
    return list(torch.full((number,), float(count), dtype=torch.float32, device=device))


def is_fused(weight: Tensor) -> bool:
    return weight.device.type in ("cpu", "cuda", "mps")
