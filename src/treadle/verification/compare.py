"""One step on the CPU and on an accelerator, weight by weight."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from treadle.parallel import devices
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError
from treadle.training.build import lone_policy
from treadle.training.inputs.run_data import RunData
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.trainer import Trainer
from treadle.verification.differences import (
    BF16_GRADIENT,
    BF16_LOSS,
    GRADIENT,
    LOSS,
    Check,
    check_limits,
    differences_of,
)
from treadle.verification.miniature import Miniature

LIMITS = {"fp32": (LOSS, GRADIENT), "bf16": (BF16_LOSS, BF16_GRADIENT)}  # of the loss, and of each weight's gradient
PLAIN = dict.fromkeys(["linear", "rms_norm", "swiglu", "rope", "head", "experts"], "reference")


def compare_devices(recipe: Recipe, kind: str, precision: str) -> Iterator[Check]:
    """Compare a step on a `kind` of device with the same step on the CPU, in fp32 with the reference kernels."""
    if precision not in LIMITS:
        raise InputError(f"The precision {precision} is not one of {', '.join(LIMITS)}")
    device = devices.kind_of(kind, "--device")
    if device == "cpu" and kind == "auto":
        raise InputError("torch finds no accelerator on this machine; --device cpu compares the CPU's own kernels")
    with tempfile.TemporaryDirectory(prefix="treadle-compare-") as name:
        alone = recipe.model_copy(update={"parallel": type(recipe.parallel)(processes=1)})
        small = Miniature.of(alone, RunData.read(recipe), Path(name))
        expected_loss, expected = _step(small.recipe, "cpu", "fp32", "fp32", PLAIN)
        weights = recipe.train.weights if precision == "bf16" else "fp32"
        loss, grads = _step(small.recipe, device, precision, weights, recipe.kernels.model_dump())

    with_weights = " with bf16 weights" if weights == "bf16" else ""
    what = "; ".join([*small.notes, f"{device} in {precision}{with_weights} against the CPU"])
    loss_limit, gradient_limit = LIMITS[precision]
    yield check_limits(
        "loss", what, {"difference": (abs(loss - expected_loss) / (abs(expected_loss) or 1), loss_limit)}
    )
    missing = {}  # the weights without a gradient, each with the side on which it has none
    for name, grad in expected.items():
        if grad is None:
            missing[name] = "the CPU"
        elif grads[name] is None:
            missing[name] = device
    for name, where in missing.items():
        yield Check("gradient", "fail", f"{name} has none on {where}: it is frozen, or cut off from the loss")
    found = {name: grad for name, grad in grads.items() if grad is not None and name not in missing}
    wanted = {name: grad for name, grad in expected.items() if grad is not None and name not in missing}
    differences = differences_of(found, wanted) if wanted else {}
    for name, difference in sorted(differences.items(), key=lambda pair: -pair[1]):
        if difference > gradient_limit:
            yield check_limits("gradient", name, {"difference": (difference, gradient_limit)})
    worst = max(differences.values(), default=0)
    if not missing and worst <= gradient_limit:
        yield check_limits(
            "gradient", f"all {len(differences)} weights", {"largest difference": (worst, gradient_limit)}
        )


def _step(
    recipe: Recipe, kind: str, precision: str, weights: str, kernels: dict[str, str]
) -> tuple[float, dict[str, Tensor | None]]:
    """Return the loss of the first step, and each trained weight's gradient."""
    settings = recipe.model_dump()
    settings["train"] |= {"device": kind, "precision": precision, "weights": weights}
    settings["kernels"] = kernels
    settings["optimizer"] = {}
    recipe = Recipe.model_validate(settings)
    inputs = RunInputs.read(recipe)
    policy = lone_policy(recipe, inputs)
    trained = [shard for shard in policy.model.shards if shard.tensor.requires_grad]
    for shard in trained:
        if not shard.local.any():  # half of an adapter, which would leave the other half without a gradient
            noise = torch.randn(shard.global_shape, generator=torch.Generator().manual_seed(0))
            shard.local.detach().copy_(0.01 * noise)
    trainer = Trainer.of(policy)
    step = next(inputs.data.source(recipe).steps(None))
    loss = trainer.forward_backward(trainer.pack(step))["loss"]
    return loss, {s.name: None if s.grad is None else s.grad.float().cpu() for s in trained}
