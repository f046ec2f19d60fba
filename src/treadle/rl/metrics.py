"""What a batch of scored groups shows. The names are TRL's where it has one."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.rl.advantages import Array, mean, std, totals
from treadle.rl.producer import Group, Producer
from treadle.rl.rewards.scoring import Rewards


def describe(groups: Sequence[Group], producer: Producer) -> dict[str, float]:
    rewards = producer.rewards
    tools = producer.runner.dialect is not None
    values = np.stack([group.scored.rewards for group in groups])
    scores = totals(values, rewards.weights)
    episodes = [episode for group in groups for episode in group.episodes]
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
        found[f"rewards/{name}/unscored"] = int(np.isnan(column).sum())
    logged = defaultdict(list)
    for name, value in (pair for group in groups for pair in group.scored.metrics):
        logged[name].append(value)
    calls = sum(episode.calls for episode in episodes)
    failed = sum(episode.failed_calls for episode in episodes)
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


def describe_held_out(groups: Sequence[Group], producer: Producer) -> dict[str, float]:
    """Return `describe`'s metrics under `eval/`, with what `coverage` reads."""
    rewards = producer.rewards
    found = describe(groups, producer)
    if rewards.names:
        values = np.concatenate([group.scored.rewards for group in groups])
        found["completions/count"] = len(values)
        found["reward_min"] = _lowest(totals(values, rewards.weights))
        for name, column in zip(rewards.names, values.T, strict=True):
            found[f"rewards/{name}/min"] = _lowest(column)
    return {f"eval/{name}": value for name, value in found.items()}


def describe_scores(names: Sequence[str], values: Array) -> dict[str, float]:
    """Return the metrics of `eval.scorers`. `values` is [answers, scorers], and NaN where there is no score."""
    found: dict[str, float] = {"eval/completions/count": len(values)}
    for name, column in zip(names, values.T, strict=True):
        found[f"eval/scores/{name}"] = mean(column).item()
        found[f"eval/scores/{name}/unscored"] = int(np.isnan(column).sum())
        found[f"eval/scores/{name}/min"] = _lowest(column)
    return found


def coverage(row: Mapping[str, Any], name: str) -> tuple[float, float] | None:
    """Return the share of completions that the held-out mean `name` leaves out, and the lowest score in it.

    The lowest score is NaN if there is no score. The result is None if `name` is not a mean of scores, or if the row
    does not have these numbers.
    """
    if name == "eval/reward":
        unscored = "eval/pipeline/unscored"
        lowest = "eval/reward_min"
    else:
        stem = name.removesuffix("/mean")
        unscored = f"{stem}/unscored"
        lowest = f"{stem}/min"
    if not row.get("eval/completions/count") or unscored not in row or lowest not in row:
        return None
    return row[unscored] / row["eval/completions/count"], math.nan if row[lowest] is None else row[lowest]


def _lowest(values: Array) -> float:
    return float(np.fmin.reduce(values))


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
