"""From rewards to advantages. Rewards are [groups, completions, functions], and NaN where a function gave none."""

import numpy as np
from numpy.typing import NDArray

from treadle.recipe.sections.rl import RolloutSettings

Array = NDArray[np.float64]

EPS = 1e-4


def totals(rewards: Array, weights: Array) -> Array:
    """NaN for a completion that no function scored."""
    return np.where(np.isnan(rewards).all(-1), np.nan, np.nansum(rewards * weights, -1))


def mean(values: Array, axis: int | None = None) -> Array:
    """Of the values that are there, and NaN if none is."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis, keepdims=True) / (~np.isnan(values)).sum(axis, keepdims=True)


def std(values: Array, axis: int | None = None) -> Array:
    """With n - 1, and 0 for fewer than two values."""
    count = (~np.isnan(values)).sum(axis, keepdims=True)
    return np.sqrt(np.nansum((values - mean(values, axis)) ** 2, axis, keepdims=True) / np.maximum(1, count - 1))


def advantages(rewards: Array, weights: Array, settings: RolloutSettings) -> Array:
    """[groups, completions]. Exactly 0 for an unscored completion, and in a group whose totals are all equal."""
    if settings.multi_objective_aggregation == "normalize_then_sum":
        scores = totals((rewards - mean(rewards, 1)) / (std(rewards, 1) + EPS), weights)
        found = (scores - mean(scores)) / (std(scores) + EPS)
    else:
        scores = totals(rewards, weights)
        scale = (
            1.0
            if settings.scale_rewards == "none"
            else std(scores, 1 if settings.scale_rewards == "group" else None) + EPS
        )
        found = (scores - mean(scores, 1)) / scale
    varied = np.fmax.reduce(scores, 1, keepdims=True) > np.fmin.reduce(scores, 1, keepdims=True)
    return np.where(varied & ~np.isnan(found), found, 0)
