"""What is measured on the held-out rows, and which step was the best."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from treadle.errors import InputError
from treadle.recipe.settings import EvalSettings
from treadle.rl.source import RlSource
from treadle.training.data import Data
from treadle.training.folder import Metrics
from treadle.training.learner import Learner
from treadle.training.predictions import Predictor


@dataclass(frozen=True)
class Evaluation:
    data: Data
    learner: Learner
    sampled: RlSource | None
    predictor: Predictor | None

    def __call__(self, done: int) -> Metrics:
        """After `done` steps. All ranks call it, and get the same."""
        if self.sampled:
            metrics, samples = self.sampled.evaluate(done)
            return metrics if "eval/reward" in metrics else self.learner.evaluate({"": samples}) | metrics
        return self.learner.evaluate(self.data.held_out_sets()) | (self.predictor(done) if self.predictor else {})


class Best:
    """It follows from the metrics alone, so a checkpoint holds nothing of it."""

    def __init__(self, settings: EvalSettings, history: Iterable[Metrics]) -> None:
        self.settings, self.step, self._since, self._value = settings, None, 0, -math.inf
        self._names: list[str] = []  # of an evaluation that lacks the metric
        for row in history:
            self.see(row)
        self._names = []

    def see(self, row: Metrics) -> bool:
        """Whether this step must be saved."""
        names = [
            name.removeprefix("eval/") for name in row if name.startswith("eval/") and name != "eval/initial_reward"
        ]
        if not (name := self.settings.best) or not names:
            return False
        if name not in names:
            self._names = names
            return True
        value = -math.inf if row[f"eval/{name}"] is None else row[f"eval/{name}"] * (-1 if name.endswith("loss") else 1)
        self._since += 1
        if value > self._value:
            self.step, self._since, self._value = row["step"], 0, value
        return self._since in (0, self.settings.patience)

    @property
    def ended(self) -> bool:
        return bool(self._names) or self.exhausted

    @property
    def exhausted(self) -> bool:
        """A metric that is not there is an error, which is raised only here: after the step has been saved."""
        if self._names:
            raise InputError(f"eval.best: there is no {self.settings.best}; there are {', '.join(self._names)}")
        return self.settings.patience is not None and self._since >= self.settings.patience
