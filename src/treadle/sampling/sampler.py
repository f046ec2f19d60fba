"""The `Sampler` protocol: requests go in and completions come out, both as token ids and never as text."""

import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from typing import Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from treadle.data.sample import Media
from treadle.recipe.sections.rl import SamplingSettings

T = TypeVar("T")

FILTERS = ("top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias")


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are drawn. A temperature of 0 takes the likeliest token."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0  # subtracted from the logit of each token that the completion has
    frequency_penalty: float = 0.0  # the same, once for each time that it has it
    logit_bias: tuple[tuple[int, float], ...] = ()  # tokens, and what is added to their logits
    # Only the block decoder reads these two.
    threshold: float = 0.95  # a pass accepts every token that is likelier than this
    block_passes: int | None = None  # the most forward passes for one block; its size if absent

    @classmethod
    def from_settings(cls, settings: SamplingSettings) -> Self:
        return cls(**settings.model_dump(include=set(SamplingSettings.model_fields)))

    @property
    def filters(self) -> list[str]:
        """The names of the filters in use. They change what is drawn, but not the recorded log-probability."""
        return [one.name for one in fields(self) if one.name in FILTERS and getattr(self, one.name) != one.default]


@dataclass(frozen=True)
class Request:
    """A prompt, with everything that decides its completions.

    `on_tokens` streams them. It gets a completion's index and the completion so far, whenever that has changed. It runs
    on the decoding thread, so it must be quick, and copy what it keeps. The block decoder gives the mask token for
    places that are still open. A sampler process calls it only at the end.
    """

    prompt: Sequence[int]
    max_tokens: int
    seed: int  # completion i is drawn with seed + i
    count: int = 1
    params: SamplingParams = SamplingParams()
    stop_ids: Collection[int] = ()
    stop_strings: tuple[str, ...] = ()  # a completion ends with the token that completes one of these in its text
    media: tuple[Media, ...] = ()  # the images and clips in the prompt
    top_log_probs: int = 0  # how many of the likeliest tokens to report at each place
    score_prompt: bool = False  # also report the prompt's log-probabilities; `max_tokens` may then be 0
    episode: str | None = None  # requests with the same one extend each other, so they go to the same server
    routes_from: int = 0  # the caller has the routes of this many of the prompt's tokens, from earlier completions
    on_tokens: Callable[[int, "Completion"], object] | None = None


@dataclass(frozen=True)
class PromptScores:
    """The model's log-probabilities of a prompt's tokens, from the second on, without a temperature."""

    log_probs: list[float]
    top_log_probs: list[dict[int, float]]  # for each of these places, if the request asks


@dataclass
class Completion:
    """One answer to a request."""

    tokens: list[int] = field(default_factory=list)  # with the stop token
    log_probs: list[float] = field(default_factory=list)  # after the temperature, before any filter; NaN if unknown
    top_log_probs: list[dict[int, float]] = field(default_factory=list)  # for each token, if the request asks
    truncated: bool = False  # it reached `max_tokens` without a stop token or a stop string
    stop_string: str | None = None  # the one that ended it. Its last token is then no stop token.
    prompt_scores: PromptScores | None = None
    cached_tokens: int = 0  # of the prompt, which the engine found in its cache
    passes: int | None = None  # the block decoder's forward passes; other samplers make one for each token
    # From a sampler that records them: the experts of each token, [tokens, layers, picks]. They begin in the prompt, at
    # `routes_from`, and end before the last token, which the model has not read.
    routes: NDArray[np.integer] | None = field(default=None, compare=False)

    @property
    def before_stop(self) -> list[int]:
        """The tokens without the stop token."""
        return self.tokens if self.truncated or self.stop_string else self.tokens[:-1]


# How a coroutine asks a sampler.
Submit = Callable[[Request], Awaitable[list[Completion]]]


class RequestFailed(Exception):
    """One request failed. The sampler is healthy, and the request may be tried again."""


class SamplerLost(Exception):
    """The sampler may have lost its weights, or hold a mix of old and new ones. It needs all of them again."""


class Sampler(Protocol):
    """Anything that generates tokens: the engine, the block decoder, a sampler process or a vLLM server."""

    def submit(self, request: Request) -> Future[list[Completion]]:
        """Queue a request, from any thread. Cancelling the future drops the request and frees its slots."""

    def step(self) -> bool:
        """Run one decoding step on the calling thread. Return False if it is idle, or decodes somewhere else."""


class SyncedSampler(Sampler, Protocol):
    """A sampler with its own copy of the policy, which the trainer updates."""

    def load(self, chunks: Iterable[Mapping[str, Tensor]], version: int) -> None:
        """Replace the weights between two tokens. A sampler that was lost is restarted first."""

    def close(self) -> None: ...


def complete(sampler: Sampler, requests: Iterable[Request]) -> list[list[Completion]]:
    """Submit the requests together, and return the completions of each once all have ended."""
    futures = [sampler.submit(request) for request in requests]
    try:
        while sampler.step():
            pass
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def resolve(future: Future[T], result: T) -> None:
    """Give a request's future its result, unless the request was cancelled."""
    if future.set_running_or_notify_cancel():
        future.set_result(result)


def chunked(items: Iterable[tuple[T, int]], limit: float = math.inf) -> Iterator[list[T]]:
    """Group (item, size) pairs in order, into chunks of at most `limit` in size. A larger item goes alone."""
    chunk: list[T] = []
    total = 0
    for item, size in items:
        if chunk and total + size > limit:
            yield chunk
            chunk = []
            total = 0
        chunk.append(item)
        total += size
    if chunk:
        yield chunk
