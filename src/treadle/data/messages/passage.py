"""The text of one sequence, with the characters that are supervised."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from treadle.data.messages.parts import MediaReference


@dataclass(frozen=True, slots=True)
class Span:
    """A range of supervised characters, and the weight of their loss."""

    start: int
    end: int
    weight: float = 1


@dataclass(frozen=True, slots=True)
class Passage:
    """A rendered sequence that is ready to tokenise."""

    text: str
    spans: tuple[Span, ...] = ()
    media: tuple[MediaReference, ...] = ()
    turns: tuple[tuple[int, int], ...] = ()  # each supervised message's index, and the character at which it ends


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that finds any of the tokens, the longest first. With no tokens it finds nothing."""
    return re.compile("|".join(map(re.escape, sorted(set(tokens), key=len, reverse=True))) or "(?!)")
