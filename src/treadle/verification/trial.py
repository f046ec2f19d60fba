"""Runs of a miniature, and how they are compared."""

import contextlib
import io
import math
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from treadle.models.weights.storage import read_whole
from treadle.recipe.settings import Recipe
from treadle.runs.checkpoint.format import Checkpoint
from treadle.runs.folder import RunFolder
from treadle.runtime.errors import InputError, TreadleError
from treadle.training.start import start
from treadle.verification.differences import (
    BF16_GRADIENT,
    GRADIENT,
    Check,
    check_limits,
    compared,
    rounding_of,
    worst_of,
)
from treadle.verification.miniature import Miniature
from treadle.verification.oracle import StepResult


@dataclass(frozen=True)
class Trial:
    """Trains a miniature in several ways, each in its own folder under `folder`."""

    small: Miniature
    folder: Path
    compares_loss: bool = True

    def train(self, name: str, **changes: dict[str, Any]) -> RunFolder:
        """Train the miniature with these changes to its sections."""
        settings = self.small.recipe.model_dump()
        for section, values in {**changes, "output": {"dir": str(self.folder / name)}}.items():
            settings[section] |= values
        with _silence():
            start(Recipe.model_validate(settings))
        return RunFolder(self.folder / name)

    def same_run(self, name: str, what: str, base: RunFolder, **changes: dict[str, Any]) -> Check:
        """Check that a run with these changes has the loss, the gradient and the update of `base`."""
        try:
            run = self.train(name, **changes)
        except TreadleError as error:
            if isinstance(error, InputError) and not name.endswith("resume"):
                raise
            return Check(name, "fail", f"{what}: {error}")
        differences = compared(self.second_step(run), self.second_step(base))
        if not self.compares_loss:
            del differences["loss"]
        before = tensors_in(base.open(1), "model/")
        found = {key: weight - before[key] for key, weight in tensors_in(run.open(2), "model/").items()}
        expected = {key: weight - before[key] for key, weight in tensors_in(base.open(2), "model/").items()}
        rounding = {name: rounding_of(weight) for name, weight in before.items()}
        differences["update"] = worst_of(found, expected, rounding)[0], GRADIENT
        return check_limits(name, what, differences)

    def resumed(self, name: str, how: str, saved: RunFolder, base: RunFolder) -> Check:
        """Check that a copy of `saved`, resumed from step 1, ends as `base` does."""
        self._copy_first_step(saved, name)
        return self.same_run(name, f"{how}, against the unbroken run", base)

    def with_bf16_weights(self, base: RunFolder, bits: int, layout: dict[str, Any]) -> Check:
        """Check that with bf16 weights, on this layout, the first step is near `base`'s and a resume is exact."""
        changes = {**layout, "optimizer": {"bits": bits}}
        changes["train"] = {**layout.get("train", {}), "precision": "bf16", "weights": "bf16", "deterministic": True}
        run = self.train("bf16", **changes)
        self._copy_first_step(run, "bf16-resume")
        resumed = tensors_in(self.train("bf16-resume", **changes).open(2), "")
        unequal = sum(not tensor.equal(resumed[name]) for name, tensor in tensors_in(run.open(2), "").items())
        first = run.metrics()[0]
        expected = base.metrics()[0]
        differences = {
            "gradient norm": (abs((first["grad_norm"] or math.nan) / expected["grad_norm"] - 1), BF16_GRADIENT),
            "tensors that a resume changes": (unequal, 0),
        }
        return check_limits("weights", "bf16 weights against the fp32 ones of the other checks", differences)

    def _copy_first_step(self, saved: RunFolder, name: str) -> None:
        shutil.copytree(saved.path, self.folder / name, ignore=shutil.ignore_patterns("step-2", "model", "exports"))

    def clipping_some_heads(self) -> "Trial":
        """Return the same trial with QK-clip's threshold at the mean of the heads' maxima, so that some are clipped."""
        recipe = self.small.recipe
        mean = self.train("pilot", train={"steps": 1}).metrics()[0]["qk/mean_max_logit"]
        optimizer = recipe.optimizer.model_copy(update={"qk_clip": max(mean or 0, 1e-3)})
        return replace(self, small=replace(self.small, recipe=recipe.model_copy(update={"optimizer": optimizer})))

    def second_step(self, run: RunFolder) -> StepResult:
        """Return a run's step 2. Its gradient is what it added to the momentum, with the clipping undone."""
        settings = self.small.recipe.optimizer
        row = run.metrics()[1]
        norm = row["grad_norm"] or float("nan")
        grads: dict[str, Tensor] = {}
        unclip = max(1, (norm + 1e-6) / settings.clip) if settings.clip else 1
        # Each momentum is `kept * previous + added * gradient`.
        momenta = [("exp_avg/", settings.betas[0], 1 - settings.betas[0])]
        if settings.muon:
            momenta.append(("momentum_buffer/", settings.muon.momentum, 1))
        for prefix, kept, added in momenta:
            before = tensors_in(run.open(1), prefix)
            for name, momentum in tensors_in(run.open(2), prefix).items():
                grads[name] = momentum.sub_(before[name], alpha=kept).mul_(unclip / added)
        return StepResult(float("nan") if row["loss"] is None else row["loss"], norm, grads)


def tensors_in(checkpoint: Checkpoint | None, prefix: str) -> dict[str, Tensor]:
    """Read a checkpoint's tensors whose names have this prefix, and return them without it."""
    assert checkpoint is not None
    tensors = checkpoint.tensors.items()
    return {name.removeprefix(prefix): read_whole(pieces) for name, pieces in tensors if name.startswith(prefix)}


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """Hide the trial runs' progress, from this process and from the ranks that it starts."""
    sys.stdout.flush()
    kept = os.dup(1)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
        os.close(nowhere)
