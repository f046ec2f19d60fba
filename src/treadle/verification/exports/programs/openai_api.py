"""Any server with OpenAI's protocol. It is compared as closely as the routes and fields that it has allow."""

import functools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from treadle.data.chat.encoder import Encoder
from treadle.verification.exports.programs.answer_text import AnswerReader
from treadle.verification.exports.programs.connection import Connection, Refused
from treadle.verification.exports.programs.program import TOP_TOKENS, Answer, Case, SeenPrompt, chat_body

CONTROL_TEXT = "z"  # forcing it shows whether the server obeys `logit_bias`


class OpenAiServer:
    rounding = 4e-3  # it may compute in bf16
    stop_advice = "most servers take their stop tokens from the model's generation_config.json"
    stop_evidence = "forced to write it"

    def __init__(self, server: Connection, model: str, encoder: Encoder, variables: Mapping[str, Any]) -> None:
        """`variables` are those of the chat template, which a user would have to send with each request."""
        self.name = server.name
        self._server = server
        self._model = model
        self._variables = {"chat_template_kwargs": dict(variables)} if variables else {}
        self._tokenizer = encoder.tokenizer
        self._is_chat = not isinstance(encoder.template, str)
        self._reader = AnswerReader(encoder)

    def read(self, case: Case) -> SeenPrompt:
        count = self._complete(self._prompt(case), max_tokens=1)["usage"]["prompt_tokens"]
        with suppress(Refused, LookupError, TypeError):
            ids = self._server.call("/tokenize", {"model": self._model} | self._prompt(case))["tokens"]  # vLLM's
            if len(ids) == count:
                return SeenPrompt(count, ids)
        return SeenPrompt(count)

    def answer(self, case: Case, seen: SeenPrompt) -> Answer:
        log_probs = {"logprobs": True, "top_logprobs": TOP_TOKENS} if not isinstance(case.sent, str) else {}
        # A server may take a penalty from the model's generation config. Each has its own name for it.
        no_penalty = {"repetition_penalty": 1, "repeat_penalty": 1}
        optional = [log_probs | no_penalty, log_probs | {"repetition_penalty": 1}, log_probs]
        reply = self._first_accepted(self._prompt(case), optional, case.answer_tokens)

        choice = reply["choices"][0]
        stopped = choice["finish_reason"] != "length"
        entries = (choice.get("logprobs") or {}).get("content") or []
        unlisted = reply["usage"]["completion_tokens"] - len(entries)
        if entries and unlisted in (0, int(stopped)):
            return self._reader.from_log_probs(entries, _text_of(choice), stopped)
        if any(choice.get("message", {}).get(key) for key in ("tool_calls", "reasoning_content", "reasoning")):
            return Answer([], stopped=False)  # the server has parsed it, so its text is not what the model wrote
        return self._reader.from_text(_text_of(choice), stopped)

    def stops_on(self, token: int) -> bool | None:
        if not self._obeys_logit_bias:
            return None
        return bool(self._forced(token)["finish_reason"] == "stop")

    def stop_strings(self) -> list[str]:
        return []

    def lacks_tools(self, refusal: Refused) -> bool:
        return True  # many take them only if they were started with a parser

    @functools.cached_property
    def _obeys_logit_bias(self) -> bool:
        token = self._tokenizer.encode(CONTROL_TEXT, add_special_tokens=False)[-1]
        try:
            return _text_of(self._forced(token)).replace(" ", "") == 2 * CONTROL_TEXT
        except Refused:
            return False

    def _forced(self, token: int) -> Any:
        prompt = {"messages": [{"role": "user", "content": "Hello"}]} if self._is_chat else {"prompt": "Hello"}
        return self._complete(prompt | {"logit_bias": {str(token): 100}}, max_tokens=2)["choices"][0]

    def _first_accepted(self, prompt: dict[str, Any], optional: list[dict[str, Any]], max_tokens: int) -> Any:
        """Return the reply with the first set of optional fields that the server takes, or with none."""
        for fields in optional:
            with suppress(Refused):
                return self._complete(prompt | fields, max_tokens)
        return self._complete(prompt, max_tokens)

    def _prompt(self, case: Case) -> dict[str, Any]:
        return {"prompt": case.sent} if isinstance(case.sent, str) else chat_body(case.sent) | self._variables

    def _complete(self, body: dict[str, Any], max_tokens: int) -> Any:
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return self._server.call(route, {"model": self._model, "temperature": 0, "max_tokens": max_tokens} | body)


def _text_of(choice: dict[str, Any]) -> str:
    return (choice["message"].get("content") if "message" in choice else choice["text"]) or ""
