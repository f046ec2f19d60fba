"""What a sampler is asked for, and what it gives: token ids both ways, never text."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from torch import Tensor

from treadle.data.sample import Media

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int
    seed: int  # completion i is drawn with seed + i
    count: int = 1
    # Hints for a turn of an episode.
    goes_on: bool = False  # a later prompt may start with this one and a completion of it
    known: int = 0  # this prompt's first tokens are such a start
    media: tuple[Media, ...] = ()  # in the prompt


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # with the stop token
    log_probs: list[float] = field(default_factory=list)  # after the temperature, before any filter; NaN if unknown
    truncated: bool = False


class RequestFailed(Exception):
    """The sampler is well, and the request may be tried again."""


class SamplerLost(Exception):
    """The sampler may have lost its weights, or hold mixed ones. It needs a whole transfer."""


class Sampler(Protocol):
    def submit(self, request: Request) -> Future[list[Completion]]:
        """From any thread."""

    def work(self) -> bool:
        """Lend it the main thread for a moment. False if it had no use for it."""

    def load(self, chunks: Iterable[Mapping[str, Tensor]], version: int) -> None:
        """Pause between tokens, take these weights, and go on. It is restarted first if it was lost."""

    def close(self) -> None: ...


def chunked(items: Iterable[tuple[T, int]], limit: float = math.inf) -> Iterator[list[T]]:
    """In order, with sizes that add up to at most `limit`. A larger item goes alone."""
    chunk: list[T] = []
    held = 0
    for item, size in items:
        if chunk and held + size > limit:
            yield chunk
            chunk = []
            held = 0
        chunk.append(item)
        held += size
    if chunk:
        yield chunk
