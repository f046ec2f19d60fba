"""The metrics of a batch of scored groups. The names are TRL's where it has one."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.data.formats.prompt_rows import Task
from treadle.rl.advantages import Array, mean, std, totals
from treadle.rl.producer import Group, Producer
from treadle.rl.rewards.scoring import Rewards


def describe(groups: Sequence[Group], producer: Producer) -> dict[str, float]:
    """Return the metrics of the groups' rewards, lengths and calls, and those that the rewards logged."""
    episodes = [episode for group in groups for episode in group.episodes]
    lengths = [episode.sampled for episode in episodes]
    metrics = _describe_rewards(groups, producer.rewards)
    metrics |= {
        "completions/mean_length": sum(lengths) / len(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": sum(episode.truncated for episode in episodes) / len(episodes),
    }
    metrics |= producer.runner.describe(episodes)
    log_probs = (value for episode in episodes for turn in episode.turns for value in turn.completion.log_probs)
    metrics["pipeline/nan_logprobs"] = sum(map(math.isnan, log_probs))
    logged = defaultdict(list)
    for group in groups:
        for name, value in group.scored.metrics:
            logged[name].append(value)
    return metrics | {f"logged/{name}": sum(values) / len(values) for name, values in logged.items()}


def _describe_rewards(groups: Sequence[Group], rewards: Rewards) -> dict[str, float]:
    if not rewards.names:
        return {}
    values = np.stack([group.scored.rewards for group in groups])
    scores = totals(values, rewards.weights)
    metrics = {
        "reward": mean(scores).item(),
        "reward_std": std(scores).item(),
        "pipeline/unscored": int(np.isnan(scores).sum()),
    }
    for name, column in zip(rewards.names, np.moveaxis(values, -1, 0), strict=True):
        metrics[f"rewards/{name}/mean"] = mean(column).item()
        metrics[f"rewards/{name}/std"] = std(column).item()
        metrics[f"rewards/{name}/unscored"] = int(np.isnan(column).sum())
    return metrics


def describe_held_out(groups: Sequence[Group], producer: Producer) -> dict[str, float]:
    """Return `describe`'s metrics under `eval/`, with what `coverage` reads."""
    rewards = producer.rewards
    metrics = describe(groups, producer)
    if rewards.names:
        values = np.concatenate([group.scored.rewards for group in groups])
        metrics["completions/count"] = len(values)
        metrics["reward_min"] = _lowest(totals(values, rewards.weights))
        for name, column in zip(rewards.names, values.T, strict=True):
            metrics[f"rewards/{name}/min"] = _lowest(column)
    return {f"eval/{name}": value for name, value in metrics.items()}


def describe_scores(names: Sequence[str], values: Array) -> dict[str, float]:
    """Return the metrics of `eval.scorers`. `values` is [answers, scorers], and NaN where there is no score."""
    metrics: dict[str, float] = {"eval/completions/count": len(values)}
    for name, column in zip(names, values.T, strict=True):
        metrics[f"eval/scores/{name}"] = mean(column).item()
        metrics[f"eval/scores/{name}/unscored"] = int(np.isnan(column).sum())
        metrics[f"eval/scores/{name}/min"] = _lowest(column)
    return metrics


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


def completion_records(groups: Sequence[Group], advantages: Array, rewards: Rewards) -> list[dict[str, Any]]:
    """Return a line of `completions.jsonl` for each of the groups' episodes."""
    records = []
    for group, group_advantages in zip(groups, advantages.tolist(), strict=False):
        columns = (group.episodes, group.scored.rewards, group.scored.extras, group_advantages)
        for episode, values, extra, advantage in zip(*columns, strict=True):
            record = {
                "ticket": group.request.id,
                "prompt": episode.prompt.for_rewards,
                "completion": episode.completion,
                "reward": totals(values, rewards.weights).item(),
                "rewards": dict(zip(rewards.names, values.tolist(), strict=True)),
                "advantage": advantage,
                "truncated": episode.truncated,
            }
            if isinstance(episode.prompt, Task):
                record["row"] = episode.prompt.plain_row
            if len(episode.branches) > 1:
                record["branches"] = len(episode.branches)
            if episode.error:
                record["error"] = episode.error
            if extra:
                record["extra"] = extra
            records.append(record)
    return records
