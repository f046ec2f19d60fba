"""The values that a rollout's sample carries for the objective, and the metric of the sampler's agreement."""

from torch import Tensor

from treadle.objectives.metrics import Measure

# A sample is one branch of an episode. In a step, an episode's samples follow each other. Each has one of these three:
ADVANTAGE = "advantage"  # its episode's
BRANCH = "branch"  # its index in its episode
EPISODE_TOKENS = "episode_tokens"  # the targets in all of its episode's samples
SAMPLED = "sampled"  # each target's log-probability as the sampler recorded it, or NaN if it did not


def sampler_gap(trainer: Tensor, sampled: Tensor) -> dict[str, Measure]:
    """Return the mean and the largest difference between the trainer's and the sampler's log-probabilities."""
    gap = (trainer - sampled).abs()
    known = ~sampled.isnan()
    return {
        "sampling/sampling_logp_difference/mean": Measure(gap, "mean", known),
        "sampling/sampling_logp_difference/max": Measure(gap, "max", known),
    }
