"""Which step is a run's result. Every command asks here, so all mean the same step by a run."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from treadle.rl.metrics import coverage
from treadle.runs.checkpoint_files import saved_steps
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
        self._held: HeldOutSet | None = None  # the set of the latest evaluation
        self._since = 0  # evaluations since the best
        self._floor = 0.0  # what an unscored completion counts as: the lowest score seen, and at most 0
        self._names: list[str] = []  # of an evaluation that lacks the metric

    def recall(self, history: Iterable[Metrics], saved: Collection[int]) -> "Best":
        """Go through a run's metrics so far. A step whose checkpoint is gone cannot be the result."""
        for row in history:
            self.see(row, eligible=row["step"] in saved)
        self._names = []
        return self

    @property
    def step(self) -> int | None:
        return self._best["step"] if self._best else None

    def see(self, row: Metrics, eligible: bool = True) -> bool:
        """Take in a step's metrics. Returns whether the step must be saved."""
        names = [name.removeprefix("eval/") for name in row if name.startswith("eval/")]
        names = [name for name in names if not name.startswith("initial_")]
        if not self.metric or not names:
            return False
        if self.metric not in names:
            self._names = names
            return True

        held = self.sets.at(row["step"])
        if held and self._held and not held.same_for(self._held, self.metric):
            self._best = None
            self._since = 0
            self._floor = 0.0
        self._held = held
        if covered := coverage(row, f"eval/{self.metric}"):
            lowest = covered[1]
            self._floor = self._floor if math.isnan(lowest) else min(self._floor, lowest)
        self._since += 1
        if eligible and self._merit(row) > self._merit(self._best):
            self._best = row
            self._since = 0
        return self._since in (0, self.patience)

    def _merit(self, row: Metrics | None) -> float:
        """Return a step's score, signed so that higher is better."""
        name = f"eval/{self.metric}"
        if row is None or row[name] is None or not math.isfinite(row[name]):
            return -math.inf
        if covered := coverage(row, name):
            unscored = covered[0]
            return (1 - unscored) * row[name] + unscored * self._floor
        return -row[name] if name.endswith("loss") else row[name]

    @property
    def ended(self) -> bool:
        return bool(self._names) or self.exhausted

    @property
    def exhausted(self) -> bool:
        """Whether `eval.patience` has run out. A missing metric is raised only here, after the step has been saved."""
        if self._names:
            raise InputError(f"eval.best: there is no {self.metric}; there are {', '.join(self._names)}")
        return self.patience is not None and self._since >= self.patience


def last_finite(history: Sequence[Metrics]) -> int:
    """Return the last step that was not skipped, or 0."""
    return next((row["step"] for row in reversed(history) if not row.get("skipped")), 0)


def last_sound(saved: Iterable[int], finite_step: int) -> int | None:
    """Return the last checkpoint that a finite step followed. Later ones may hold weights that have diverged."""
    return max((step for step in saved if step < finite_step), default=None)


@dataclass(frozen=True)
class ResultStep:
    step: int
    reason: str

    def __str__(self) -> str:
        return f"step {self.step}, {self.reason}"


def result_of(folder: RunFolder, latest: int | None = None) -> ResultStep | None:
    """Return the step that a run stands for, or None before its first save. Steps after `latest` are damaged."""
    saved = [step for step in saved_steps(folder.checkpoints) if latest is None or step <= latest]
    if not saved:
        return None
    history = folder.metrics()
    metric = folder.best_metric()
    checkpointed = [row for row in history if row["step"] <= saved[-1]]
    if best := Best(metric, None, SetHistory.read(folder)).recall(checkpointed, saved).step:
        return ResultStep(best, f"the best by held-out {metric}")
    if history and history[-1].get("skipped"):
        if sound := last_sound(saved, last_finite(history)):
            return ResultStep(sound, "the last that a finite step followed")
        return ResultStep(saved[-1], "the latest, whose weights may have diverged: no finite step followed it")
    return ResultStep(saved[-1], "the latest")
