"""A held-out score as it is printed: a mean of rewards comes with the count of the completions that it leaves out."""

from collections.abc import Mapping
from typing import Any

UNSCORED_COUNTS = {"eval/reward": "eval/pipeline/unscored", "eval/initial_reward": "eval/initial_unscored"}


def is_unscored_count(name: str) -> bool:
    """Return whether a metric counts the completions that a mean leaves out."""
    return name.endswith(("/unscored", "_unscored"))


def score_text(row: Mapping[str, Any], name: str, spec: str) -> str:
    """Return the row's metric `name` in the format `spec`, such as "0.81 (3 unscored)"."""
    value = row.get(name)
    text = format(value, spec) if isinstance(value, int | float) else "none"  # NaN is logged as null
    unscored = row.get(UNSCORED_COUNTS.get(name) or f"{name.removesuffix('/mean')}/unscored")
    return f"{text} ({unscored} unscored)" if unscored else text
