"""The queue between the threads that submit or cancel requests and the one thread that decodes."""

import functools
import queue
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from treadle.models.stock import Model
from treadle.runtime.errors import InputError
from treadle.sampling.detokenizer import StopStrings
from treadle.sampling.sampler import Completion, Request, resolve

T = TypeVar("T")


@dataclass(eq=False)
class PendingRequest:
    """A request that has been submitted and has not ended."""

    request: Request
    future: Future[list[Completion]]
    completions: list[Completion]
    unfinished: int
    stop_strings: list[StopStrings]  # for each completion, if the request has any
    ended: bool = False  # early: it has failed, or was cancelled

    @functools.cached_property
    def prompt_tokens(self) -> NDArray[np.int64]:
        """The prompt's distinct tokens, which the repetition penalty reads at every step."""
        return np.unique(np.asarray(self.request.prompt, np.int64))

    def append(self, index: int, token: int, log_prob: float) -> bool:
        """Add a token to a completion, and return whether the completion continues."""
        completion = self.completions[index]
        completion.tokens.append(token)
        completion.log_probs.append(log_prob)
        if token in self.request.stop_ids:
            return False
        if self.stop_strings:
            completion.stop_string = self.stop_strings[index].add(token)
        if completion.stop_string:
            return False
        completion.truncated = len(completion.tokens) == self.request.max_tokens
        return not completion.truncated

    def finish_one(self) -> None:
        """Count one completion as ended. The last one resolves the future."""
        self.unfinished -= 1
        if not self.unfinished:
            resolve(self.future, self.completions)

    def fail(self, error: Exception) -> None:
        """End the request with an error, unless it has ended."""
        if not self.ended:
            self.ended = True
            if self.future.set_running_or_notify_cancel():
                self.future.set_exception(error)


class RequestQueue:
    """Collects submissions and cancellations, which the decoding thread takes between two steps."""

    def __init__(self, tokenizer: Any = None) -> None:
        """The tokenizer is needed only for stop strings."""
        self._tokenizer = tokenizer
        self._submitted: queue.SimpleQueue[PendingRequest] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[Future[list[Completion]]] = queue.SimpleQueue()
        self._active: dict[Future[list[Completion]], PendingRequest] = {}

    def submit(self, request: Request) -> Future[list[Completion]]:
        future: Future[list[Completion]] = Future()
        completions = [Completion() for _ in range(request.count)]
        watched = completions if request.stop_strings else ()
        stop_strings = [StopStrings(request.stop_strings, self._tokenizer, request.prompt) for _ in watched]
        self._submitted.put(PendingRequest(request, future, completions, request.count, stop_strings))
        return future

    def take_submitted(self) -> list[PendingRequest]:
        """Return the new requests, oldest first."""
        submitted = list(_drain(self._submitted))
        for pending in submitted:
            self._active[pending.future] = pending
            pending.future.add_done_callback(self._ended.put)
        return submitted

    def take_cancelled(self) -> set[PendingRequest]:
        """Return the requests that were taken and have been cancelled since, and wake those who wait for them."""
        ended = [self._active.pop(future) for future in _drain(self._ended)]
        cancelled = {pending for pending in ended if pending.unfinished and not pending.ended}
        for pending in cancelled:
            pending.ended = True
            pending.future.set_running_or_notify_cancel()
        return cancelled


def check_request(request: Request, max_length: int | None, model: Model) -> None:
    """Refuse a request that cannot run. On a GPU, a token outside the vocabulary would break all later ones too."""
    prompt = request.prompt
    if not len(prompt):
        raise InputError("The prompt is empty")
    if request.count < 1 or request.max_tokens < 0:
        raise InputError("A request needs at least one completion, and max_tokens must not be negative")
    if max_length and len(prompt) + request.max_tokens > max_length:
        raise InputError(
            f"A prompt of {len(prompt):,} tokens with max_tokens {request.max_tokens:,} does not fit in the sampler, "
            f"which has room for {max_length:,} tokens; shorten the prompt or lower max_tokens"
        )
    vocabulary = len(model.get_input_embeddings().weight)
    if min(prompt) < 0 or max(prompt) >= vocabulary:  # a model may replace the tokens of its media
        in_media = {place for item in request.media for place in range(item.start, item.end)}
        _check_tokens("The prompt", (token for place, token in enumerate(prompt) if place not in in_media), vocabulary)
    outputs = getattr(model.get_output_embeddings(), "out_features", vocabulary)
    _check_tokens("logit_bias", (token for token, _ in request.params.logit_bias), outputs)


def _check_tokens(name: str, tokens: Iterable[int], vocabulary: int) -> None:
    for token in tokens:
        if not 0 <= token < vocabulary:
            raise InputError(f"{name} has the token {token}, and the model's tokens are 0 to {vocabulary - 1}")


def _drain(items: queue.SimpleQueue[T]) -> Iterator[T]:
    while not items.empty():
        yield items.get()
