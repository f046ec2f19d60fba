"""The rewards that come with treadle. Each reads the last thing that the assistant said."""

import functools
import re
from collections.abc import Callable
from typing import Any

Rewards = list[float | None]


def _said(completion: Any) -> str:
    return str(completion if isinstance(completion, str) else completion[-1]["content"])


def _answer(completion: Any) -> str:
    """Without the reasoning before it."""
    return _said(completion).rpartition("</think>")[2]


def math(completions: list[Any], answers: list[Any]) -> Rewards:
    """1 if the final answer equals the column's, as math-verify judges. None where the column's cannot be read."""
    from math_verify import parse, verify

    @functools.cache
    def gold(text: str) -> list[Any]:
        text = text.rpartition("####")[2].strip()  # GSM8K has the working first
        return list(parse(text if "$" in text or r"\boxed" in text else f"${text}$"))

    golds = [[] if value is None else gold(str(value)) for value in answers]
    return [float(verify(g, parse(_answer(c)))) if g else None for g, c in zip(golds, completions, strict=True)]


def exact_match(completions: list[Any], answers: list[Any], ignore_case: bool = False) -> Rewards:
    """1 if the answer is the column's text, or one of its list, apart from space around it."""

    def plain(text: Any) -> str:
        return str(text).strip().casefold() if ignore_case else str(text).strip()

    return [
        None if gold is None else float(plain(_answer(c)) in map(plain, gold if isinstance(gold, list) else [gold]))
        for gold, c in zip(answers, completions, strict=True)
    ]


def format(completions: list[Any], pattern: str = r"\s*<think>.*?</think>\s*\S.*") -> Rewards:
    """1 if the whole text matches the regular expression, whose dots match line breaks too."""
    return [float(bool(re.fullmatch(pattern, _said(completion), re.DOTALL))) for completion in completions]


def length(completion_ids: list[list[int]], limit: int, margin: int | None = None) -> Rewards:
    """DAPO's penalty: 0 up to `limit - margin` tokens, falling to -1 at `limit`. The margin is by default all of it."""
    return [-min(1.0, max(0.0, 1 + (len(ids) - limit) / (margin or limit))) for ids in completion_ids]


SHIPPED: dict[str, Callable[..., Rewards]] = {f.__name__: f for f in (math, exact_match, format, length)}
