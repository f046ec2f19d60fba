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
from treadle.verification.differences import GRADIENT, LOSS, Check, differences_of, judged
from treadle.verification.miniature import Miniature

LIMITS = {"fp32": (LOSS, GRADIENT), "bf16": (0.01, 0.1)}  # of the loss, and of each weight's gradient
PLAIN = dict.fromkeys(["linear", "rms_norm", "swiglu", "rope", "head", "experts"], "reference")


def compare_devices(recipe: Recipe, kind: str, precision: str) -> Iterator[Check]:
    """The CPU computes in fp32, with the plainest kernels."""
    if precision not in LIMITS:
        raise InputError(f"The precision {precision} is not one of {', '.join(LIMITS)}")
    if (found := devices.kind_of(kind)) == "cpu" and kind == "auto":
        raise InputError("torch finds no accelerator on this machine; --device cpu compares the CPU's own kernels")
    with tempfile.TemporaryDirectory(prefix="treadle-compare-") as name:
        alone = recipe.model_copy(update={"parallel": type(recipe.parallel)(processes=1)})
        small = Miniature.of(alone, RunData.read(recipe), Path(name))
        expected_loss, expected = _step(small.recipe, "cpu", "fp32", PLAIN)
        loss, grads = _step(small.recipe, found, precision, recipe.kernels.model_dump())

    what = "; ".join([*small.notes, f"{found} in {precision} against the CPU"])
    of_loss, of_gradient = LIMITS[precision]
    yield judged("loss", what, {"difference": (abs(loss - expected_loss) / (abs(expected_loss) or 1), of_loss)})
    missing = {
        name: "the CPU" if grad is None else found
        for name, grad in expected.items()
        if grad is None or grads[name] is None
    }
    for name, where in missing.items():
        yield Check("gradient", "fail", f"{name} has none on {where}: it is frozen, or cut off from the loss")
    pairs = [
        {name: grad for name, grad in side.items() if grad is not None and name not in missing}
        for side in (grads, expected)
    ]
    differences = differences_of(pairs[0], pairs[1]) if pairs[1] else {}
    for name, difference in sorted(differences.items(), key=lambda pair: -pair[1]):
        if difference > of_gradient:
            yield judged("gradient", name, {"difference": (difference, of_gradient)})
    if not missing and (worst := max(differences.values())) <= of_gradient:
        yield judged("gradient", f"all {len(differences)} weights", {"largest difference": (worst, of_gradient)})


def _step(recipe: Recipe, kind: str, precision: str, kernels: dict[str, str]) -> tuple[float, dict[str, Tensor | None]]:
    settings = recipe.model_dump()
    settings["train"] |= {"device": kind, "precision": precision}
    settings["kernels"] = kernels
    settings["optimizer"] = {}
    inputs = RunInputs.read(recipe := Recipe.model_validate(settings))
    policy = lone_policy(recipe, inputs)
    trained = [shard for shard in policy.model.shards if shard.tensor.requires_grad]
    for shard in trained:
        if not shard.local.any():  # half of an adapter, which would leave the other half without a gradient
            noise = torch.randn(shard.whole, generator=torch.Generator().manual_seed(0))
            shard.local.detach().copy_(0.01 * noise)
    trainer = Trainer.of(policy)
    step = next(inputs.data.source(recipe).steps(None))
    loss = trainer.forward_backward(trainer.pack(step))["loss"]
    return loss, {s.name: None if s.grad is None else s.grad.float().cpu() for s in trained}
