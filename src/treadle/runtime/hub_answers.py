"""The hub's answers for the length of a run, so that one rank can ask for all. The hub limits a user's requests."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

Answers = dict[str, Any]  # by question

_open: list[Answers] = []  # not a context variable, since other threads ask too


@contextmanager
def remembering(answers: Answers) -> Iterator[None]:
    """Let `remembered` functions find their results in `answers`, and add new ones to it."""
    _open.append(answers)
    try:
        yield
    finally:
        _open[:] = [other for other in _open if other is not answers]


def remembered(ask: Callable[P, T]) -> Callable[P, T]:
    """Make a function that asks the hub do so only once within `remembering`. A failure is not remembered."""

    @functools.wraps(ask)
    def answer(*args: P.args, **kwargs: P.kwargs) -> T:
        answers = _open[-1] if _open else {}
        question = repr((ask.__module__, ask.__name__, args, kwargs))
        if question not in answers:
            answers[question] = ask(*args, **kwargs)
        return answers[question]

    return answer
