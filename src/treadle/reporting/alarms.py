"""Signs in the metrics that a run is going wrong, in plain words. They follow from the metrics alone."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

QUIET = 200  # steps before a warning is given again
TREND = 100  # steps whose rewards are compared with as many before them
GAP = "sampling/sampling_logp_difference/mean"
WATCHED = ("loss", "reward", "frac_reward_zero_std", "completions/clipped_ratio", GAP)


class Alarms:
    def __init__(self) -> None:
        self._seen = {name: deque[float](maxlen=2 * TREND) for name in WATCHED}
        self._raised: dict[str, int] = {}

    def see(self, row: Mapping[str, Any]) -> list[str]:
        """The warnings that this step gives."""
        fresh = {name for name in WATCHED if isinstance(row.get(name), int | float) and math.isfinite(row[name])}
        for name in fresh:
            self._seen[name].append(row[name])
        step = row["step"]
        found = []
        for kind, text in self._signs(row, fresh):
            if step >= self._raised.get(kind, -QUIET) + QUIET:
                self._raised[kind] = step
                found.append(f"step {step}: {text}")
        return found

    def _last(self, name: str, count: int) -> list[float]:
        """Nothing, until there are as many."""
        seen = self._seen[name]
        return [seen[index] for index in range(-count, 0)] if len(seen) >= count else []

    def _signs(self, row: Mapping[str, Any], fresh: set[str]) -> Iterator[tuple[str, str]]:
        # A policy loss hovers around zero, and says nothing.
        if "loss" in fresh and not self._seen["reward"] and len(self._seen["loss"]) > 10:
            *before, loss = self._last("loss", min(51, len(self._seen["loss"])))
            usual = statistics.median(before)
            if loss - usual > max(3 * (max(before) - usual), usual / 4, 0.1):
                advice = "If it does not come back, lower optimizer.lr or look for bad rows."
                yield "spike", f"the loss jumped to {loss:.3g}, from about {usual:.3g}. {advice}"

        if min(self._last("frac_reward_zero_std", 10), default=0) == 1:
            sign = "the reward is flat: for 10 steps all completions of each prompt got the same, which teaches nothing"
            yield "flat", f"{sign}. The task may be too hard or too easy, or the reward broken: see completions.jsonl."
        elif "reward" in fresh and row["step"] % 10 == 0 and (rewards := self._last("reward", 2 * TREND)):
            old = statistics.fmean(rewards[:TREND])
            new = statistics.fmean(rewards[TREND:])
            if new <= old + math.sqrt(2 * statistics.pvariance(rewards) / TREND):  # a standard error
                sign = f"the reward is flat or falling: {new:.3g} over {TREND} steps, after {old:.3g} in those before"
                yield "flat", f"{sign}. Unless the task is learned, try another optimizer.lr or other prompts."

        if (cut := statistics.fmean(self._last("completions/clipped_ratio", 5) or [0])) > 0.3:
            sign = f"{cut:.0%} of the last 5 batches' completions were cut off before their end"
            yield "cut", f"{sign}, so the reward judges unfinished answers. Raise objective.max_completion_length."

        # With older weights some gap is normal, but one that stays wide means that they no longer arrive.
        lost = min(self._last(GAP, 5), default=0) > 0.2
        if GAP in fresh and (lost or (row.get("pipeline/lag_max") == 0 and row[GAP] > 0.1)):
            sign = f"the sampler's log-probabilities differ from the trainer's by {row[GAP]:.2f} on average"
            yield "gap", f"{sign}. Does it serve this model, in the same precision, and take the new weights?"


def of_rows(read: int, cut: int) -> str | None:
    """Return a warning if over a tenth of the rows were cut or dropped for their length."""
    if cut <= 0.1 * read:
        return None
    return f"{cut / read:.0%} of the rows are too long, so they lose tokens or are dropped. Raise data.max_length."
