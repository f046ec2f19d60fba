"""Warnings, in plain words, that a run is going wrong. They follow from the metrics alone."""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any

COOLDOWN = 200  # steps before a warning is given again
TREND = 100  # steps whose rewards are compared with as many before them
SPIKE_HISTORY = 50  # steps with whose losses the latest is compared
GAP = "sampling/sampling_logp_difference/mean"
WATCHED = ("loss", "reward", "frac_reward_zero_std", "completions/clipped_ratio", GAP)


class Alarms:
    """Watches a run's metrics for loss spikes, flat rewards, truncated completions and a sampler that disagrees."""

    def __init__(self) -> None:
        self._history = {name: deque[float](maxlen=2 * TREND) for name in WATCHED}
        self._last_raised: dict[str, int] = {}

    def see(self, row: Mapping[str, Any]) -> list[str]:
        """Record a step's metrics, and return the warnings that they raise."""
        values = {}
        for name in WATCHED:
            value = row.get(name)
            if isinstance(value, int | float) and math.isfinite(value):
                values[name] = value
                self._history[name].append(value)

        step = row["step"]
        checks = {
            "loss spike": self._loss_spike(values.get("loss")),
            "flat reward": self._equal_rewards() or self._stalled_reward(step, "reward" in values),
            "truncation": self._truncation(),
            "sampler gap": self._sampler_gap(values.get(GAP), row.get("pipeline/lag_max")),
        }
        warnings = []
        for kind, text in checks.items():
            if text and step >= self._last_raised.get(kind, -COOLDOWN) + COOLDOWN:
                self._last_raised[kind] = step
                warnings.append(f"step {step}: {text}")
        return warnings

    def _last(self, name: str, count: int) -> list[float]:
        """Return a metric's last `count` values, or none until there are that many."""
        history = self._history[name]
        return [history[index] for index in range(-count, 0)] if len(history) >= count else []

    def _loss_spike(self, loss: float | None) -> str | None:
        count = len(self._history["loss"])
        is_policy_loss = bool(self._history["reward"])  # which hovers around zero, and says nothing
        if loss is None or is_policy_loss or count <= 10:
            return None
        earlier = self._last("loss", min(SPIKE_HISTORY + 1, count))[:-1]
        median = statistics.median(earlier)
        if loss - median <= max(3 * (max(earlier) - median), median / 4, 0.1):
            return None
        return (
            f"the loss jumped to {loss:.3g}, from about {median:.3g}. "
            "If it does not come back, lower optimizer.lr or look for bad rows."
        )

    def _equal_rewards(self) -> str | None:
        if min(self._last("frac_reward_zero_std", 10), default=0) != 1:
            return None
        return (
            "the reward is flat: for 10 steps all completions of each prompt got the same, which teaches nothing. "
            "The task may be too hard or too easy, or the reward broken: see completions.jsonl."
        )

    def _stalled_reward(self, step: int, has_reward: bool) -> str | None:
        if not has_reward or step % 10:
            return None
        rewards = self._last("reward", 2 * TREND)
        if not rewards:
            return None
        old = statistics.fmean(rewards[:TREND])
        new = statistics.fmean(rewards[TREND:])
        standard_error = math.sqrt(2 * statistics.pvariance(rewards) / TREND)
        if new > old + standard_error:
            return None
        return (
            f"the reward is flat or falling: {new:.3g} over {TREND} steps, after {old:.3g} in those before. "
            "Unless the task is learned, try another optimizer.lr or other prompts."
        )

    def _truncation(self) -> str | None:
        share = statistics.fmean(self._last("completions/clipped_ratio", 5) or [0])
        if share <= 0.3:
            return None
        return (
            f"{share:.0%} of the last 5 batches' completions were cut off before their end, "
            "so the reward judges unfinished answers. Raise objective.max_completion_length."
        )

    def _sampler_gap(self, gap: float | None, staleness: int | None) -> str | None:
        if gap is None:
            return None
        # With stale weights some gap is normal, but one that stays wide means that new weights no longer arrive.
        stays_wide = min(self._last(GAP, 5), default=0) > 0.2
        differs_on_same_weights = staleness == 0 and gap > 0.1
        if not (stays_wide or differs_on_same_weights):
            return None
        return (
            f"the sampler's log-probabilities differ from the trainer's by {gap:.2f} on average. "
            "Does it serve this model, in the same precision, and take the new weights?"
        )


def of_rows(read: int, cut: int) -> str | None:
    """Return a warning if over a tenth of the rows were cut or dropped for their length."""
    if cut <= 0.1 * read:
        return None
    return f"{cut / read:.0%} of the rows are too long, so they lose tokens or are dropped. Raise data.max_length."
