"""From rewards to advantages. Rewards are [groups, completions, functions], and NaN where a function gave none."""

import numpy as np
from numpy.typing import NDArray

from treadle.recipe.sections.rl import RolloutSettings

Array = NDArray[np.float64]

EPS = 1e-4


def totals(rewards: Array, weights: Array) -> Array:
    """Return each completion's weighted sum of rewards, or NaN for one that no function scored."""
    return np.where(np.isnan(rewards).all(-1), np.nan, np.nansum(rewards * weights, -1))


def mean(values: Array, axis: int | None = None) -> Array:
    """Return the mean of the values that are not NaN, or NaN if there is none."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis, keepdims=True) / (~np.isnan(values)).sum(axis, keepdims=True)


def std(values: Array, axis: int | None = None) -> Array:
    """Return the sample standard deviation of the values that are not NaN, or 0 for fewer than two."""
    count = (~np.isnan(values)).sum(axis, keepdims=True)
    return np.sqrt(np.nansum((values - mean(values, axis)) ** 2, axis, keepdims=True) / np.maximum(1, count - 1))


def advantages(rewards: Array, weights: Array, settings: RolloutSettings) -> Array:
    """Return each completion's advantage, [groups, completions]. By default it is

        A = (r - mean(r)) / (std(r) + EPS)

    where r is the weighted sum of a completion's rewards, and the mean and deviation are its group's. It is exactly 0
    for an unscored completion, and in a group whose sums are all equal.
    """
    if settings.multi_objective_aggregation == "normalize_then_sum":
        scores = totals((rewards - mean(rewards, 1)) / (std(rewards, 1) + EPS), weights)
        result = (scores - mean(scores)) / (std(scores) + EPS)
    else:
        scores = totals(rewards, weights)
        result = scores - mean(scores, 1)
        if settings.scale_rewards != "none":
            axis = 1 if settings.scale_rewards == "group" else None
            result /= std(scores, axis) + EPS
    varied = np.fmax.reduce(scores, 1, keepdims=True) > np.fmin.reduce(scores, 1, keepdims=True)
    return np.where(varied & ~np.isnan(result), result, 0)
