"""Groups that had signal, kept to stand in for those that have none."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.data.sample import Media, Sample
from treadle.objectives.rollout_values import ADVANTAGE, SAMPLED
from treadle.recipe.sections.rl import RolloutSettings
from treadle.rl.advantages import Array, std
from treadle.rl.rollouts import Episode, seed_of

Rollout = dict[str, Any]  # an episode as the loss needs it, and as a checkpoint stores it: plain JSON


def rollout_of(episode: Episode, advantage: float, settings: RolloutSettings) -> Rollout:
    masked = episode.truncated and settings.mask_truncated_completions
    return {
        "context": list(episode.context),
        "tokens": episode.tokens,
        "trained": [int(sampled and not masked) for sampled in episode.sampled],
        "log_probs": [value if math.isfinite(value) else None for value in episode.log_probs],
        "advantage": advantage,
        "media": list(map(dataclasses.astuple, episode.prompt.media)),
    }


def sample_of(rollout: Rollout) -> Sample:
    context = rollout["context"]
    sampled = rollout["trained"]
    plain = Sample.from_labels([*context, *rollout["tokens"]], [0] * len(context) + sampled)
    values = {ADVANTAGE: [rollout["advantage"]], SAMPLED: rollout["log_probs"][: plain.trained]}
    return Sample(
        plain.tokens,
        plain.targets,
        plain.weights,
        {n: np.array(v, np.float32) for n, v in values.items()},
        media=tuple(Media.of(*fields) for fields in rollout.get("media", ())),
    )


def score_of(advantages: Sequence[float], rewards: Array) -> float:
    """`rewards` is [completions, functions]."""
    return float(np.abs(advantages).sum() * std(rewards, 0).sum())


class Replay:
    def __init__(self, settings: RolloutSettings, seed: int, entries: Sequence[dict[str, Any]] = ()) -> None:
        self.settings = settings
        self.seed = seed
        self.entries = list(entries)

    def mix(self, groups: list[list[Rollout]], rewards: Array, version: int) -> list[list[Rollout]]:
        """The batch to train on. Its draws follow from the seed and the version, so there is no random state."""
        self.entries = [entry for entry in self.entries if version - entry["version"] <= self.settings.replay_max_age]
        advantages = [[rollout["advantage"] for rollout in group] for group in groups]
        for group, found, given in zip(groups, advantages, rewards, strict=True):
            if any(found) and self.settings.replay_buffer_size:
                self.entries.append({"score": score_of(found, given), "version": version, "rollouts": group})
                if len(self.entries) > self.settings.replay_buffer_size:  # of equals, the newcomer goes
                    del self.entries[min(reversed(range(len(self.entries))), key=lambda i: self.entries[i]["score"])]
        if not self.entries:
            return groups
        odds = np.array([max(entry["score"], 1e-8) for entry in self.entries])
        drawn = np.random.default_rng(seed_of(self.seed, "replay", version)).choice(
            len(odds), len(groups), p=odds / odds.sum()
        )
        return [
            group if any(found) else self.entries[index]["rollouts"]
            for group, found, index in zip(groups, advantages, drawn, strict=True)
        ]
