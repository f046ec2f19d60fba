"""The learning rate as a function of the step. The curves are those of transformers' schedulers."""

import math

from treadle.recipe.settings import OptimizerSettings


def learning_rate(settings: OptimizerSettings, step: int, total: int) -> float:
    """`step` counts from 1. As in transformers, a warm-up starts at 0, and a decay ends one step after the run."""
    done = step - 1
    warmup = _steps(settings.warmup, total)
    if total == 1 and settings.warmup < 1:  # a share would round up to the only step, which would then learn nothing
        warmup = 0
    if done < warmup:
        return settings.lr * done / warmup
    start = max(warmup, total - _steps(settings.decay or 0.1, total)) if settings.schedule == "wsd" else warmup
    if settings.schedule == "constant" or done <= start:
        return settings.lr
    progress = min(1.0, (done - start) / max(1, total - start))
    left = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
    return settings.min_lr + (settings.lr - settings.min_lr) * left


def _steps(length: float, total: int) -> int:
    return int(length) if length >= 1 else math.ceil(round(length * total, 6))
