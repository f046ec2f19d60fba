"""Answers in OpenAI's shapes, whole and as the chunks of a stream."""

import json
import math
import secrets
import time
from collections.abc import Sequence
from typing import Any

from treadle.data.rows import replace_surrogates
from treadle.serving.answers.choices import Delta, ScoredToken
from treadle.serving.served_model import ServedModel

IMPOSSIBLE = -9999.0  # OpenAI's log-probability for a token that cannot be drawn. JSON has no infinity

Json = dict[str, Any]


def to_json(value: Any) -> bytes:
    """Return JSON in ASCII, so that no client takes a character of the text for the end of a line."""
    return json.dumps(value, separators=(",", ":")).encode()


def event(value: Any) -> bytes:
    """Return a server-sent event."""
    return b"data: " + to_json(value) + b"\n\n"


class Shapes:
    """Writes the answer to one HTTP request."""

    def __init__(self, model: ServedModel, chat: bool) -> None:
        self._token_text = model.token_text
        self._chat = chat
        prefix = "chatcmpl" if chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model.name}

    def whole(self, deltas: Sequence[Delta], usage: Json) -> Json:
        kind = "chat.completion" if self._chat else "text_completion"
        choices = [self._choice(delta, streamed=False) for delta in deltas]
        return self._head | {"object": kind, "choices": choices, "usage": usage}

    def openings(self, choices: int) -> list[Json]:
        """Return the chunks that begin a stream: for a chat, each choice's role.

        The `openai` client's `stream` helper needs them in order, and counts a first chunk's log-probabilities twice.
        """
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": index} | opening]) for index in range(choices)] if self._chat else []

    def chunk(self, delta: Delta) -> Json:
        return self._chunk([self._choice(delta, streamed=True)])

    def usage_chunk(self, usage: Json) -> Json:
        return self._chunk([]) | {"usage": usage}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        choice: Json = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish_reason}
        if delta.scored is not None:
            choice["logprobs"] = self._chat_scores(delta.scored) if self._chat else self._text_scores(delta.scored)
        if not self._chat:
            return choice | {"text": delta.content}
        return choice | {"delta" if streamed else "message": _message(delta, streamed)}

    def _chat_scores(self, scored: Sequence[ScoredToken]) -> Json:
        def entry(token: int, log_prob: float | None) -> Json:
            text = self._token_text
            return {"token": text.name(token), "logprob": _finite(log_prob), "bytes": list(text.bytes(token))}

        content = [
            entry(one.token, one.log_prob) | {"top_logprobs": [entry(*pair) for pair in _likeliest_first(one.top)]}
            for one in scored
        ]
        return {"content": content, "refusal": None}

    def _text_scores(self, scored: Sequence[ScoredToken]) -> Json:
        return {
            "tokens": [self._token_text.name(one.token) for one in scored],
            "token_logprobs": [_finite(one.log_prob) for one in scored],
            "top_logprobs": [self._top_by_name(one) for one in scored],
            "text_offset": [one.offset for one in scored],
        }

    def _top_by_name(self, scored: ScoredToken) -> dict[str, float | None] | None:
        """Return the likeliest tokens and the sampled one. Of two with the same text, the likelier stays."""
        if scored.log_prob is None:
            return None
        named: dict[str, float | None] = {}
        for token, log_prob in _likeliest_first(scored.top | {scored.token: scored.log_prob}):
            named.setdefault(self._token_text.name(token), _finite(log_prob))
        return named


def _message(delta: Delta, streamed: bool) -> Json:
    message: Json = {} if streamed else {"role": "assistant", "content": None if delta.calls else ""}
    if delta.content:
        message["content"] = delta.content
    if delta.reasoning:
        message["reasoning_content"] = delta.reasoning
    if delta.calls:
        message["tool_calls"] = []
    for index, call in enumerate(delta.calls):
        function = {"name": call.name, "arguments": replace_surrogates(json.dumps(call.arguments, ensure_ascii=False))}
        place = {"index": index} if streamed else {}
        message["tool_calls"].append(place | {"id": call.id, "type": "function", "function": function})
    return message


def _likeliest_first(log_probs: dict[int, float]) -> list[tuple[int, float]]:
    return sorted(log_probs.items(), key=lambda pair: -pair[1])


def _finite(log_prob: float | None) -> float | None:
    if log_prob is None or math.isnan(log_prob):
        return None
    return max(log_prob, IMPOSSIBLE)
