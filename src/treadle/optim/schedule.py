"""The learning rate as a function of the step. The curves are those of transformers' schedulers."""

import math

from treadle.recipe.sections.optimizer import OptimizerSettings


def learning_rate(settings: OptimizerSettings, step: int, total: int) -> float:
    """Return the learning rate of `step`, which counts from 1, in a run of `total` steps.

    As in transformers, the warm-up starts at 0, and the decay reaches `min_lr` one step after the run ends.
    """
    done = step - 1
    warmup = _steps(settings.warmup, total)
    if total == 1 and settings.warmup < 1:  # a fraction would round up to the only step, whose rate would then be 0
        warmup = 0
    if done < warmup:
        return settings.lr * done / warmup
    start = warmup  # of the decay
    if settings.schedule == "wsd":
        start = max(warmup, total - _steps(settings.decay or 0.1, total))
    if settings.schedule == "constant" or done <= start:
        return settings.lr
    progress = min(1.0, (done - start) / max(1, total - start))
    remaining = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
    return settings.min_lr + (settings.lr - settings.min_lr) * remaining


def _steps(length: float, total: int) -> int:
    """Return a length in steps. A length below 1 is a fraction of the run."""
    return int(length) if length >= 1 else math.ceil(round(length * total, 6))
