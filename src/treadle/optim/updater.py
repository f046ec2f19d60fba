"""The optimizer slot: updates of bf16 weights or 8-bit state, for which torch has no fused kernel.

Either back end computes in fp32 and rounds once, and neither makes an fp32 copy of a whole tensor.
"""

import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self

import torch
from torch import Tensor

from treadle.kernels.rounding import Rounding, as_rows, row_slices
from treadle.kernels.rounding_noise import RoundingNoise
from treadle.kernels.self_test import disagreement
from treadle.kernels.slots import UnsupportedReason, choose, missing_requirement
from treadle.optim.adamw import adamw_step, new_step_counts
from treadle.optim.eight_bit import QuantisedState
from treadle.parallel.mesh import Mesh
from treadle.parallel.shard import Shard
from treadle.recipe.settings import Recipe
from treadle.runtime.extras import require

Moment = Tensor | QuantisedState  # in fp32, or in 8 bits


@dataclass(frozen=True)
class AdamWStep:
    """The settings of one weight's update."""

    step: int  # 1 for the first update
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


def sliced_adamw(
    weight: Tensor, grad: Tensor, moments: Sequence[Moment], settings: AdamWStep, noise: RoundingNoise
) -> None:
    """Run torch's AdamW on an fp32 copy of one slice of a matrix at a time."""
    for rows in row_slices(weight):
        exact = weight[rows].float()
        exp_avg, exp_avg_sq = (
            moment.dequantise(rows) if isinstance(moment, QuantisedState) else as_rows(moment)[rows]
            for moment in moments
        )
        adamw_step(
            [exact],
            [grad[rows].float()],
            [exp_avg],
            [exp_avg_sq],
            new_step_counts(exact, settings.step - 1, 1),
            lr=settings.lr,
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
        )
        for moment, values in zip(moments, (exp_avg, exp_avg_sq), strict=True):
            if isinstance(moment, QuantisedState):
                moment.quantise(rows, values)
        if weight.dtype == torch.bfloat16:
            noise.round_into(weight, rows, exact)


def triton_adamw(
    weight: Tensor, grad: Tensor, moments: Sequence[Moment], settings: AdamWStep, noise: RoundingNoise
) -> None:
    """Run AdamW in one Triton kernel. An fp32 moment also stands in for its scales and table, which are not read."""
    from treadle.kernels.triton.optimizer import adamw

    exp_avg, exp_avg_sq = (
        (moment.codes, moment.scales, moment.table) if isinstance(moment, QuantisedState) else (moment, moment, moment)
        for moment in moments
    )
    adamw(weight, grad, exp_avg, exp_avg_sq, noise, **asdict(settings))


ADAMW = {"triton": triton_adamw, "reference": sliced_adamw}


@dataclass(frozen=True)
class Updater:
    """A run's back end for the optimizer slot, and the seed of its stochastic rounding."""

    backend: str = "reference"
    seed: int = 0

    @classmethod
    def of(cls, recipe: Recipe, mesh: Mesh) -> Self:
        """Choose the back end. Its self-test runs in the recipe's dtypes, and only if the recipe uses the slot."""
        device = mesh.device
        bits = recipe.optimizer.bits
        if bits == 8:
            require("bitsandbytes", "optimizer.bits: 8")
        dtype = torch.bfloat16 if recipe.train.weights == "bf16" else torch.float32
        reason: UnsupportedReason = missing_requirement("triton", device)
        if recipe.parallel.offload:
            reason = "parallel.offload updates the weights on the host"
        elif not reason and (dtype == torch.bfloat16 or bits == 8):
            reason = functools.partial(self_test, device, dtype, bits)
        backend = choose("optimizer", recipe.kernels.optimizer, {"triton": reason, "reference": None})
        # Replicas stay equal to the bit only if all ranks run the same code.
        agreed = backend if set(mesh.gather(backend)) == {backend} else "reference"
        return cls(agreed, recipe.train.seed)

    def rounding(self, shard: Shard, occasion: str) -> Rounding:
        """Return the rounding of one change to a weight or its gradient. `occasion` seeds the noise."""
        return Rounding(f"{self.seed} {occasion} {shard.name}", shard.global_shape, self.backend)

    def adamw(self, shard: Shard, grad: Tensor, moments: Sequence[Moment], settings: AdamWStep) -> None:
        """Update one shard and its two moments in place."""
        weight = shard.local
        noise = self.rounding(shard, f"update {settings.step}").noise_at(shard.offset, weight.shape)
        ADAMW[self.backend](as_rows(weight), as_rows(grad.contiguous()), moments, settings, noise)


def self_test(device: torch.device, dtype: torch.dtype, bits: int) -> str | None:
    """Compare the changes that the two back ends make to a part of a stack of matrices, whose dtype is `dtype`.

    The changes are smaller than bf16's spacing, so they agree only if the noise does.
    """
    shape = (3, 7, 192 if bits == 8 else 208)
    offset = (1, 5, 64)

    def changes(backend: str, start: Tensor, grad: Tensor, exp_avg: Tensor, factors: Tensor) -> list[Tensor]:
        rounding = Rounding("self-test", (4, 20, 320), backend)
        start = start.to(dtype)
        moments: list[Moment] = [exp_avg, exp_avg.square() + 1]
        if bits == 8:
            moments = [_quantised(exp_avg, signed=True), _quantised(exp_avg.square() + 1, signed=False)]
        weight = start.clone()
        settings = AdamWStep(step=3, lr=1e-3, betas=(0.8, 0.6), eps=0.3, weight_decay=0.5)
        ADAMW[backend](as_rows(weight), as_rows(grad.to(dtype)), moments, settings, rounding.noise_at(offset, shape))
        results = [weight.float() - start.float()]
        results += [each.dequantise(slice(None)) if isinstance(each, QuantisedState) else each for each in moments]
        if dtype == torch.bfloat16:
            weight = start.clone()
            rounding.addcmul(weight, offset, grad.to(dtype), factors, alpha=-1e-3, keep=0.999)
            results.append(weight.float() - start.float())
        return results

    backend = functools.partial(changes, "triton")
    reference = functools.partial(changes, "reference")
    # The back ends' fp32 results differ in the last bit, which now and then decides a rounding.
    return disagreement(backend, reference, [shape, shape, shape, (7, 1)], device, torch.float32, 0.1, backward=False)


def _quantised(values: Tensor, signed: bool) -> QuantisedState:
    state = QuantisedState(values, signed)
    state.quantise(slice(None), as_rows(values))
    return state
