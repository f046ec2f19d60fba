"""What is measured on the held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.rl.source import RlSource
from treadle.runs.folder import Metrics
from treadle.training.evaluation.held_out_loss import held_out_loss
from treadle.training.evaluation.predictions import Predictor
from treadle.training.policy import Policy


@dataclass(frozen=True)
class Evaluator:
    """Measures the policy on the held-out rows: by rollouts in RL, and otherwise by the loss and `eval.generate`."""

    policy: Policy
    rollouts: RlSource | None
    predictor: Predictor | None

    def __call__(self, step: int) -> Metrics:
        """Return the metrics after `step` optimizer steps. All ranks call it, and get the same."""
        if self.rollouts:
            metrics, samples = self.rollouts.evaluate(step)
            if "eval/reward" in metrics:
                return metrics
            return held_out_loss(self.policy, {"": samples}) | metrics
        metrics = held_out_loss(self.policy, self.policy.inputs.data.held_out_sets())
        if self.predictor:
            metrics |= self.predictor(step)
        return metrics

    @property
    def answers(self) -> Sequence[dict[str, Any]]:
        """The prompts, answers and labels of the latest call, on rank 0, with `eval.generate`."""
        return self.predictor.latest if self.predictor else ()
