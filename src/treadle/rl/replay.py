"""Rollouts as samples, and a replay buffer whose groups stand in for those whose advantages are all 0."""

import base64
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.data.sample import Media, Sample
from treadle.objectives.rollout_values import ADVANTAGE, BRANCH, EPISODE_TOKENS, SAMPLED
from treadle.recipe.sections.rl import RolloutSettings
from treadle.rl.advantages import Array, std
from treadle.rl.episodes.episode import Episode, seed_of

# One branch of an episode as the loss needs it, and as a checkpoint stores it: plain JSON. An episode's branches follow
# each other. One without the keys `branch` and `episode_tokens` is a whole episode.
Rollout = dict[str, Any]


def rollouts_of(episode: Episode, advantage: float, settings: RolloutSettings) -> list[Rollout]:
    """Return what the loss needs of an episode. One without a turn trains nothing, but still counts as an episode."""
    if not episode.turns:
        return [{"context": [1], "tokens": [], "trained": [], "log_probs": [], "advantage": advantage}]
    masked = episode.truncated and settings.mask_truncated_completions
    episode_tokens = 0 if masked else episode.sampled
    return [
        {
            "context": branch.context,
            "tokens": branch.tokens,
            "trained": [int(sampled and not masked) for sampled in branch.sampled],
            "log_probs": [value if math.isfinite(value) else None for value in branch.log_probs],
            "advantage": advantage,
            "media": list(map(dataclasses.astuple, branch.media)),
            "branch": index,
            "episode_tokens": episode_tokens,
            "routes": _encoded(branch.routes),
        }
        for index, branch in enumerate(episode.branches)
    ]


def sample_of(rollout: Rollout) -> Sample:
    """Return a rollout as a sample, with its advantage and the sampler's log-probabilities."""
    context = rollout["context"]
    sample = Sample.from_labels([*context, *rollout["tokens"]], [0] * len(context) + rollout["trained"])
    values = {
        ADVANTAGE: np.array([rollout["advantage"]], np.float32),
        BRANCH: np.array([rollout.get("branch", 0)], np.float32),
        EPISODE_TOKENS: np.array([rollout.get("episode_tokens", sample.trained)], np.float32),
        SAMPLED: np.array(rollout["log_probs"][: sample.trained], np.float32),
    }
    media = tuple(Media.of(*fields) for fields in rollout.get("media", ()))
    return Sample(
        sample.tokens, sample.targets, sample.weights, values, media=media, routes=_decoded(rollout.get("routes"))
    )


def _encoded(routes: NDArray[np.integer] | None) -> dict[str, Any] | None:
    """Return routes as JSON. A list of numbers would take several times the memory."""
    if routes is None:
        return None
    text = base64.b64encode(routes.tobytes()).decode()
    return {"dtype": routes.dtype.str, "shape": list(routes.shape), "base64": text}


def _decoded(routes: dict[str, Any] | None) -> NDArray[np.integer] | None:
    if routes is None:
        return None
    return np.frombuffer(base64.b64decode(routes["base64"]), routes["dtype"]).reshape(routes["shape"])


def score_of(advantages: Sequence[float], rewards: Array) -> float:
    """Return a group's priority in the buffer. `rewards` is [completions, functions].

        score = sum_i |A_i| * sum_f std(r_f)

    A_i is completion i's advantage, and r_f has the group's rewards from function f.
    """
    return float(np.abs(advantages).sum() * std(rewards, 0).sum())


class Replay:
    """The replay buffer. Its draws follow from the seed and the batch's version, so it has no random state."""

    def __init__(self, settings: RolloutSettings, seed: int, entries: Sequence[dict[str, Any]] = ()) -> None:
        self.settings = settings
        self.seed = seed
        self.entries = list(entries)

    def mix(self, groups: list[list[Rollout]], rewards: Array, version: int) -> list[list[Rollout]]:
        """Keep the groups that have an advantage, and return the batch with each other one replaced by a kept group."""
        self.entries = [entry for entry in self.entries if version - entry["version"] <= self.settings.replay_max_age]
        advantages = [[rollout["advantage"] for rollout in group if not rollout.get("branch")] for group in groups]
        for group, group_advantages, group_rewards in zip(groups, advantages, rewards, strict=True):
            if any(group_advantages) and self.settings.replay_buffer_size:
                self._add({"score": score_of(group_advantages, group_rewards), "version": version, "rollouts": group})
        if not self.entries:
            return groups
        scores = np.array([max(entry["score"], 1e-8) for entry in self.entries])
        rng = np.random.default_rng(seed_of(self.seed, "replay", version))
        drawn = rng.choice(len(scores), len(groups), p=scores / scores.sum())
        return [
            group if any(group_advantages) else self.entries[index]["rollouts"]
            for group, group_advantages, index in zip(groups, advantages, drawn, strict=True)
        ]

    def _add(self, entry: dict[str, Any]) -> None:
        """Add a group. If the buffer is full, the lowest score goes, and of equal ones the newest."""
        self.entries.append(entry)
        if len(self.entries) > self.settings.replay_buffer_size:
            newest_first = reversed(range(len(self.entries)))
            del self.entries[min(newest_first, key=lambda index: self.entries[index]["score"])]
