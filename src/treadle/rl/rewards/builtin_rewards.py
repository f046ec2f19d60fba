"""The built-in rewards. Each reads the assistant's last message, and returns a value for each completion."""

import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any

from treadle.rl.rewards import math_answers
from treadle.rl.rewards.gold_answers import alternatives

RewardValues = list[float | None]


def last_text(completion: Any) -> str:
    if isinstance(completion, str):
        return completion
    return str(completion[-1]["content"]) if completion else ""  # an agent may have made no call


def _answer(completion: Any) -> str:
    """Return the text after the reasoning. It is empty if the reasoning never ends."""
    answer = last_text(completion).rpartition("</think>")[2]
    return "" if answer.lstrip().startswith("<think>") else answer


def math(completions: list[Any], answers: list[Any]) -> RewardValues:
    """Return 1 if the final answer equals the gold, or one of a list of golds. None where no gold can be read."""
    rewards: RewardValues = []
    for completion, value in zip(completions, answers, strict=True):
        golds = [str(gold) for gold in alternatives(value) if math_answers.is_readable(str(gold))]
        answer = _answer(completion)
        rewards.append(float(any(math_answers.matches(gold, answer) for gold in golds)) if golds else None)
    return rewards


def exact_match(completions: list[Any], answers: list[Any], ignore_case: bool = False) -> RewardValues:
    """Return 1 if the stripped answer is the gold, or one of a list of golds. None where the row has no gold."""

    def equals(gold: Any, answer: str) -> bool:
        if isinstance(gold, float):  # it has lost its spelling: the file may have said 0.00001, or 4 beside a gap
            try:
                return Decimal(answer) == Decimal(repr(gold))
            except InvalidOperation:
                return False
        text = str(gold).strip()
        if ignore_case or isinstance(gold, bool):
            return text.casefold() == answer.casefold()
        return text == answer

    rewards: RewardValues = []
    for completion, value in zip(completions, answers, strict=True):
        golds = alternatives(value)
        answer = _answer(completion).strip()
        rewards.append(float(any(equals(gold, answer) for gold in golds)) if golds else None)
    return rewards


def format(completions: list[Any], pattern: str = r"\s*<think>.*?</think>\s*\S.*") -> RewardValues:
    """Return 1 if the whole text matches the regular expression, whose dots match line breaks too."""
    return [float(bool(re.fullmatch(pattern, last_text(completion), re.DOTALL))) for completion in completions]


def length(completion_ids: list[list[int]], limit: int, margin: int | None = None) -> RewardValues:
    """Return DAPO's overlong penalty, for a completion of n tokens. `margin` is by default the whole `limit`.

    penalty = -clip(1 + (n - limit) / margin, 0, 1)
    """
    return [-min(1.0, max(0.0, 1 + (len(ids) - limit) / (margin or limit))) for ids in completion_ids]


BUILTIN_REWARDS: dict[str, Callable[..., RewardValues]] = {f.__name__: f for f in (math, exact_match, format, length)}

# The rewards that need a gold answer, each with its test of whether a gold is of the kind that it compares.
GOLD_TESTS: dict[str, Callable[[str], bool]] = {"math": math_answers.is_mathematical, "exact_match": bool}
