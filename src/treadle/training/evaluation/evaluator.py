"""What is measured on the held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.rl.source import RlSource
from treadle.runs.folder import Metrics
from treadle.training.evaluation.held_out_loss import held_out_loss
from treadle.training.evaluation.predictions import Predictor
from treadle.training.inputs.run_data import RunData
from treadle.training.policy import Policy


@dataclass(frozen=True)
class Evaluator:
    data: RunData
    policy: Policy
    sampled: RlSource | None
    predictor: Predictor | None

    def __call__(self, done: int) -> Metrics:
        """After `done` steps. All ranks call it, and get the same."""
        if self.sampled:
            metrics, samples = self.sampled.evaluate(done)
            return metrics if "eval/reward" in metrics else held_out_loss(self.policy, {"": samples}) | metrics
        return held_out_loss(self.policy, self.data.held_out_sets()) | (self.predictor(done) if self.predictor else {})

    @property
    def answers(self) -> Sequence[dict[str, Any]]:
        """The prompts, answers and labels of the latest call, on rank 0, with `eval.generate`."""
        return self.predictor.latest if self.predictor else ()
