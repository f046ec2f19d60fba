"""What a batch of scored groups shows. The names are TRL's where it has one."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.rl.advantages import Array, mean, std, totals
from treadle.rl.producer import Group, Producer
from treadle.rl.rewards import Rewards


def describe(groups: Sequence[Group], producer: Producer) -> dict[str, float]:
    rewards, tools = producer.rewards, producer.player.dialect is not None
    values = np.stack([group.scored.rewards for group in groups])
    scores, episodes = totals(values, rewards.weights), [episode for group in groups for episode in group.episodes]
    lengths = [sum(episode.sampled) for episode in episodes]
    found = (
        {
            "reward": mean(scores).item(),
            "reward_std": std(scores).item(),
            "pipeline/unscored": int(np.isnan(scores).sum()),
        }
        if rewards.names
        else {}
    )
    for name, column in zip(rewards.names, np.moveaxis(values, -1, 0), strict=True):
        found |= {f"rewards/{name}/mean": mean(column).item(), f"rewards/{name}/std": std(column).item()}
    logged = defaultdict(list)
    for name, value in (pair for group in groups for pair in group.scored.metrics):
        logged[name].append(value)
    calls, failed = sum(episode.calls for episode in episodes), sum(episode.failed_calls for episode in episodes)
    return {
        **found,
        "completions/mean_length": sum(lengths) / len(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": sum(episode.truncated for episode in episodes) / len(episodes),
        **(
            {"tools/call_frequency": calls / len(episodes), "tools/failure_frequency": failed / max(1, calls)}
            if tools
            else {}
        ),
        "pipeline/nan_logprobs": sum(math.isnan(value) for episode in episodes for value in episode.log_probs),
        **{f"logged/{name}": sum(given) / len(given) for name, given in logged.items()},
    }


def records(groups: Sequence[Group], advantages: Array, rewards: Rewards) -> list[dict[str, Any]]:
    """Lines for `completions.jsonl`."""
    return [
        {
            "ticket": group.ticket.name,
            "prompt": episode.prompt.shown,
            "completion": episode.completion,
            "reward": totals(values, rewards.weights).item(),
            "rewards": dict(zip(rewards.names, values.tolist(), strict=True)),
            "advantage": advantage,
            "truncated": episode.truncated,
            **({"extra": extra} if extra else {}),
        }
        for group, row in zip(groups, advantages.tolist(), strict=False)
        for episode, values, extra, advantage in zip(
            group.episodes, group.scored.rewards, group.scored.extras, row, strict=True
        )
    ]
