"""A `Request` as the body of vLLM's completions route, and the events of its answer as `Completion`s."""

import json
import math
from collections.abc import Iterable
from typing import Any

from treadle.runtime.errors import first_line
from treadle.runtime.terminal import printable
from treadle.sampling.sampler import FILTERS, Completion, Request, RequestFailed


def request_body(request: Request, model: str) -> dict[str, Any]:
    return {
        "model": model,
        "prompt": list(request.prompt),
        "n": request.count,
        "max_tokens": request.max_tokens,
        "seed": request.seed,
        "stop_token_ids": list(request.stop_ids),
        "logprobs": 0,
        "return_token_ids": True,
        # Defaults too, or the server would take its own from the model's generation_config.json.
        **{name: getattr(request.params, name) for name in ("temperature", *FILTERS)},
        "stream": True,  # otherwise one NaN fails the whole request, and a long one looks like silence
    }


def read_completions(events: Iterable[str], request: Request, vocabulary: int) -> list[Completion]:
    """Collect a request's completions from server-sent events. Raises RequestFailed if they are not usable."""
    completions = [Completion() for _ in range(request.count)]
    reasons: dict[int, Any] = {}
    for event in events:
        if not event.startswith("{"):  # such as [DONE]
            continue
        for index in _read_event(event, completions, reasons):
            if request.on_tokens:
                request.on_tokens(index, completions[index])
    for index, completion in enumerate(completions):
        reason = reasons.get(index)
        if reason not in ("stop", "length"):
            raise RequestFailed(f"a completion ended with the reason {reason!r}")
        completion.truncated = reason == "length"
        in_vocabulary = all(type(token) is int and 0 <= token < vocabulary for token in completion.tokens)
        if not in_vocabulary or not 0 < len(completion.tokens) <= request.max_tokens:
            raise RequestFailed("a completion has too few or too many tokens, or ids that this model lacks")
    return completions


def _read_event(text: str, completions: list[Completion], reasons: dict[int, Any]) -> list[int]:
    """Add an event's tokens and finish reasons, and return the indices of the completions that it extends."""
    try:
        event = json.loads(text)
        if "error" in event:
            raise RequestFailed(f"the server says: {printable(str(event['error'])[:300])}")
        for choice in event["choices"]:
            index = choice["index"]
            tokens = choice["token_ids"] or []
            log_probs = (choice.get("logprobs") or {}).get("token_logprobs") or []
            if len(log_probs) != len(tokens):
                log_probs = [None] * len(tokens)
            completions[index].tokens += tokens
            completions[index].log_probs += map(_log_prob, log_probs)
            reasons[index] = choice.get("finish_reason") or reasons.get(index)
        return [choice["index"] for choice in event["choices"] if choice["token_ids"]]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise RequestFailed(f"its answer cannot be read ({type(error).__name__}: {first_line(error)})") from None


def _log_prob(value: Any) -> float:
    """Return NaN for a value that is not usable. vLLM writes NaN as null, and minus infinity as -9999."""
    return float(value) if isinstance(value, int | float) and -9999 < value < math.inf else math.nan
