"""Other ranks, as the layers below `parallel` see them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Peers:
    """The ranks that share a piece of work."""

    rank: int
    count: int
    gather: Callable[[Any], list[Any]]  # a collective, which returns each rank's value


ALONE = Peers(0, 1, lambda value: [value])
