"""Which step is a run's result. Every command asks here, so all of them use the same step."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from treadle.rl.metrics import coverage
from treadle.runs.checkpoint.files import saved_steps
from treadle.runs.checkpoint.retention import last_sound
from treadle.runs.folder import Metrics, RunFolder
from treadle.runs.held_out import HeldOutSet, SetHistory
from treadle.runtime.errors import InputError


class Best:
    """The best evaluated step under `eval.best`. It follows from the metrics, so a checkpoint holds nothing of it."""

    def __init__(self, metric: str | None, patience: int | None, sets: SetHistory) -> None:
        self.metric = metric
        self.patience = patience
        self.sets = sets
        self._best: Metrics | None = None
        self._held_out: HeldOutSet | None = None  # the set of the latest evaluation
        self._evaluations_since_best = 0
        self._unscored_value = 0.0  # what an unscored completion counts as: the lowest score seen, at most 0
        self._available_metrics: list[str] = []  # set by an evaluation that lacks the metric

    def recall(self, history: Iterable[Metrics], saved: Collection[int]) -> "Best":
        """Replay a run's metrics so far. A step whose checkpoint is gone cannot be the result."""
        for row in history:
            self.see(row, eligible=row["step"] in saved)
        self._available_metrics = []
        return self

    @property
    def step(self) -> int | None:
        """The best step so far, if there is one."""
        return self._best["step"] if self._best else None

    def see(self, row: Metrics, eligible: bool = True) -> bool:
        """Record a step's metrics. Returns whether the step must be saved."""
        names = [name.removeprefix("eval/") for name in row if name.startswith("eval/")]
        names = [name for name in names if not name.startswith("initial_")]
        if not self.metric or not names:
            return False
        if self.metric not in names:
            self._available_metrics = names
            return True

        held_out = self.sets.at(row["step"])
        if held_out and self._held_out and not held_out.same_for(self._held_out, self.metric):
            self._best = None
            self._evaluations_since_best = 0
            self._unscored_value = 0.0
        self._held_out = held_out
        if covered := coverage(row, f"eval/{self.metric}"):
            _, lowest = covered
            if not math.isnan(lowest):
                self._unscored_value = min(self._unscored_value, lowest)
        self._evaluations_since_best += 1
        if eligible and self._score(row) > self._score(self._best):
            self._best = row
            self._evaluations_since_best = 0
        return self._evaluations_since_best in (0, self.patience)

    def _score(self, row: Metrics | None) -> float:
        """Return a step's score, signed so that higher is better."""
        name = f"eval/{self.metric}"
        if row is None or row[name] is None or not math.isfinite(row[name]):
            return -math.inf
        if covered := coverage(row, name):
            unscored_share, _ = covered
            return (1 - unscored_share) * row[name] + unscored_share * self._unscored_value
        return -row[name] if name.endswith("loss") else row[name]

    @property
    def ended(self) -> bool:
        """Whether the run must stop: its patience has run out, or an evaluation lacks the metric."""
        return bool(self._available_metrics) or self.exhausted

    @property
    def exhausted(self) -> bool:
        """Whether `eval.patience` has run out. A missing metric is raised only here, after the step has been saved."""
        if self._available_metrics:
            raise InputError(f"eval.best: there is no {self.metric}; there are {', '.join(self._available_metrics)}")
        return self.patience is not None and self._evaluations_since_best >= self.patience


def last_finite(history: Sequence[Metrics]) -> int:
    """Return the last step that was not skipped, or 0."""
    return next((row["step"] for row in reversed(history) if not row.get("skipped")), 0)


@dataclass(frozen=True)
class ResultStep:
    """The step that is a run's result, and why, in words."""

    step: int
    reason: str

    def __str__(self) -> str:
        return f"step {self.step}, {self.reason}"


def result_of(folder: RunFolder, latest: int | None = None) -> ResultStep | None:
    """Return the step that is a run's result, or None before its first save. Steps after `latest` are damaged."""
    saved = [step for step in saved_steps(folder.checkpoints) if latest is None or step <= latest]
    if not saved:
        return None
    history = folder.metrics()
    metric = folder.best_metric()
    checkpointed = [row for row in history if row["step"] <= saved[-1]]
    best = Best(metric, None, SetHistory.read(folder)).recall(checkpointed, saved)
    if best.step:
        return ResultStep(best.step, f"the best by held-out {metric}")
    if history and history[-1].get("skipped"):
        if sound := last_sound(saved, last_finite(history)):
            return ResultStep(sound, "the last that a finite step followed")
        return ResultStep(saved[-1], "the latest, whose weights may have diverged: no finite step followed it")
    return ResultStep(saved[-1], "the latest")
