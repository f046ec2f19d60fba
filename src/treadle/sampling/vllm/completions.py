"""A `Request` as the body of vLLM's completions route, and the events of its answer as `Completion`s."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from treadle.runtime.errors import first_line
from treadle.runtime.terminal import printable
from treadle.sampling.sampler import FILTERS, Completion, PromptScores, Request, RequestFailed
from treadle.sampling.vllm.server import COMPLETIONS, ErrorStatus

MINUS_INFINITY = -9999  # as vLLM writes it. It writes NaN as null.


def request_body(request: Request, model: str) -> dict[str, Any]:
    return {
        "model": model,
        "prompt": list(request.prompt),
        "n": request.count,
        "max_tokens": request.max_tokens,
        "seed": request.seed % 2**63,  # vLLM takes -1 for no seed
        "stop_token_ids": list(request.stop_ids),
        "ignore_eos": True,  # the request's stop tokens are the only ones
        # Of two that end together vLLM reports the first in this list, and the built-in engine the longer.
        "stop": sorted(request.stop_strings, key=len, reverse=True),
        # Stop strings are looked for in the whole text.
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": request.top_log_probs,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        # Defaults too, or the server would take its own from the model's generation_config.json.
        **{name: getattr(request.params, name) for name in ("temperature", *FILTERS)},
        "logit_bias": {str(token): bias for token, bias in request.params.logit_bias} or None,
        "stream": True,  # otherwise one NaN fails the whole request, and a long one looks like silence
    }


def scoring_body(request: Request, model: str) -> dict[str, Any]:
    """Return the body of a call for the prompt's log-probabilities, which a stream of token ids does not carry."""
    return {"model": model, "prompt": list(request.prompt), "max_tokens": 1, "prompt_logprobs": request.top_log_probs}


def read_prompt_scores(answer: Any, request: Request) -> PromptScores:
    """Return the scores in the answer to `scoring_body`. Raises RequestFailed if they are not usable."""
    scores = PromptScores([], [])
    with _reading():
        places = answer["choices"][0]["prompt_logprobs"]
        for token, place in zip(request.prompt[1:], places[1:], strict=True):
            log_probs = {key: entry["logprob"] for key, entry in place.items()}
            scores.log_probs.append(_log_prob(log_probs[str(token)]))
            if request.top_log_probs:
                scores.top_log_probs.append(_likeliest(log_probs, request.top_log_probs))
    return scores


def read_completions(events: Iterable[str], request: Request, vocabulary: int, completions: list[Completion]) -> None:
    """Fill in a request's completions from server-sent events. Raises RequestFailed if they are not usable."""
    reasons: dict[int, Any] = {}
    for event in events:
        if not event.startswith("{"):  # such as [DONE]
            continue
        for index in _read_event(event, request, completions, reasons):
            if request.on_tokens:
                request.on_tokens(index, completions[index])
    for index, completion in enumerate(completions):
        reason = reasons.get(index)
        if reason not in ("stop", "length"):
            raise RequestFailed(f"a completion ended with the reason {reason!r}")
        in_vocabulary = all(type(token) is int and 0 <= token < vocabulary for token in completion.tokens)
        if not in_vocabulary or not 0 < len(completion.tokens) <= request.max_tokens:
            raise RequestFailed("a completion has too few or too many tokens, or ids that this model lacks")


def _read_event(text: str, request: Request, completions: list[Completion], reasons: dict[int, Any]) -> list[int]:
    """Add an event's tokens and finish reasons, and return the indices of the completions that it extends."""
    with _reading():
        event = json.loads(text)
        if error := event.get("error"):
            if isinstance(error, dict) and error.get("code") == 400:  # the engine checks a request after the headers
                raise ErrorStatus(COMPLETIONS, 400, str(error.get("message")))
            raise RequestFailed(f"the server says: {printable(str(error)[:300])}")
        for choice in event["choices"]:
            index = choice["index"]
            _extend(completions[index], choice, request)
            reasons[index] = choice.get("finish_reason") or reasons.get(index)
        return [choice["index"] for choice in event["choices"] if choice["token_ids"]]


def _extend(completion: Completion, choice: Mapping[str, Any], request: Request) -> None:
    tokens = choice["token_ids"] or []
    reported = choice.get("logprobs") or {}
    log_probs = reported.get("token_logprobs") or []
    if len(log_probs) != len(tokens):
        log_probs = [None] * len(tokens)
    completion.tokens += tokens
    completion.log_probs += map(_log_prob, log_probs)
    if request.top_log_probs and tokens:
        for _, place in zip(tokens, reported["top_logprobs"], strict=True):
            completion.top_log_probs.append(_likeliest(place, request.top_log_probs))
    if choice.get("finish_reason") == "length":
        completion.truncated = True
    if choice.get("stop_reason") in request.stop_strings:
        completion.stop_string = choice["stop_reason"]


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise RequestFailed(f"its answer cannot be read ({type(error).__name__}: {first_line(error)})") from None


def _log_prob(value: Any) -> float:
    """Return NaN for a value that is not usable."""
    return float(value) if isinstance(value, int | float) and MINUS_INFINITY < value < math.inf else math.nan


def _likeliest(place: Mapping[str, Any], count: int) -> dict[int, float]:
    """Return the `count` likeliest tokens of one place, likeliest first. vLLM adds the chosen token to them."""
    log_probs = {int(key.removeprefix("token_id:")): _log_prob(value) for key, value in place.items()}
    usable = [(token, value) for token, value in log_probs.items() if not math.isnan(value)]
    return dict(sorted(usable, key=lambda pair: -pair[1])[:count])
