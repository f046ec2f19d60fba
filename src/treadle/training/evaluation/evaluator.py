"""What is measured on the held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.rl.source import RlSource
from treadle.runs.folder import Metrics
from treadle.training.evaluation.predictions import Predictor
from treadle.training.inputs.run_data import Data
from treadle.training.trainer import Learner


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

    @property
    def answers(self) -> Sequence[dict[str, Any]]:
        """The prompts, answers and labels of the latest call, on rank 0, with `eval.generate`."""
        return self.predictor.latest if self.predictor else ()
