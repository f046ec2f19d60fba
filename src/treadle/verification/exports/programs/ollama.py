"""Ollama, through its own routes."""

import functools
import json
import re
from typing import Any

from treadle.data.chat.encoder import Encoder
from treadle.data.chat.template_messages import MessageFormat
from treadle.data.messages.conversation import Conversation
from treadle.verification.exports.programs.answer_text import AnswerReader
from treadle.verification.exports.programs.connection import Connection, Refused
from treadle.verification.exports.programs.llama_cpp import GGML_ROUNDING
from treadle.verification.exports.programs.program import TOP_TOKENS, Answer, Case, SeenPrompt, chat_body
from treadle.verification.exports.programs.rebuilt_tools import ollama_tool

MESSAGE_FORMAT = MessageFormat(reasoning_key="thinking")
STOP_PARAMETER = re.compile(r'^stop +(".*")$', re.MULTILINE)
NO_TOOLS = re.compile(r"does not (support|take) tools")  # Ollama's words, and those of treadle's Go template
# Keys of `tokenizer.ggml`. Its own engine reads the list, and llama.cpp's has the same tokens as eot and eom.
STOP_KEYS = ("eos_token_id", "eos_token_ids")


class Ollama:
    name = "Ollama"
    rounding = GGML_ROUNDING
    stop_advice = "it stops on the GGUF's eos token, and on each PARAMETER stop of the Modelfile"
    stop_evidence = "by the settings that it reports"  # it has no logit bias

    def __init__(self, server: Connection, model: str, encoder: Encoder, **options: int) -> None:
        """`options` go with each request. On a user's own server they would make it load the model again."""
        self._server = server
        self._model = model
        self._tokenizer = encoder.tokenizer
        self._reader = AnswerReader(encoder)
        self._options = {"temperature": 0, "repeat_penalty": 1} | options
        self._call("/api/generate", {})  # loads the model, so that a failure to load is not blamed on a prompt

    def read(self, case: Case) -> SeenPrompt:
        text = case.sent if isinstance(case.sent, str) else self._render(case.sent)
        # It has no route that tokenises. `context` has the tokens of the prompt and the answer, which the empty stop
        # string keeps empty. It lacks a BOS that the runner adds, which the count includes.
        body = {"prompt": text, "template": "{{ .Prompt }}"}
        reply = self._call("/api/generate", body, num_predict=2, stop=[""])  # at 1, the limit comes before the stop
        count = reply.get("prompt_eval_count", 0)
        ids = reply.get("context", [])
        if count == len(ids) + 1 and not self._setting("add_eos_token"):
            ids = [self._setting("bos_token_id"), *ids]
        return SeenPrompt(count, ids if len(ids) == count else None, text, tuple(map(ollama_tool, case.tools)))

    def answer(self, case: Case, seen: SeenPrompt) -> Answer:
        body = {"prompt": seen.text, "raw": True, "think": False, "logprobs": True, "top_logprobs": TOP_TOKENS}
        length = case.answer_tokens
        while length:
            reply = self._call("/api/generate", body, num_predict=length)
            entries = reply.get("logprobs") or []
            stopped = reply.get("done_reason") == "stop"
            if len(entries) + stopped == reply.get("eval_count"):
                return self._reader.from_log_probs(entries, reply["response"], stopped)
            length //= 2  # it drops a token that is not valid text without saying which, so ask for less
        return Answer([], stopped=False)

    def stops_on(self, token: int) -> bool:
        for key in STOP_KEYS:
            named = self._setting(key)
            if token in (named if isinstance(named, list) else [named]):
                return True
        return any(stop in self._tokenizer.decode([token]) for stop in self.stop_strings())

    def stop_strings(self) -> list[str]:
        return [_unquoted(stop) for stop in STOP_PARAMETER.findall(self._shown.get("parameters", ""))]

    def lacks_tools(self, refusal: Refused) -> bool:
        return bool(NO_TOOLS.search(str(refusal)))

    def _render(self, conversation: Conversation) -> str:
        body: dict[str, Any] = chat_body(conversation, MESSAGE_FORMAT) | {"_debug_render_only": True}
        for message in body["messages"]:
            if message["role"] == "tool" and "name" in message:
                message["tool_name"] = message.pop("name")
        return str(self._call("/api/chat", body)["_debug_info"]["rendered_template"])

    @functools.cached_property
    def _shown(self) -> Any:
        return self._server.call("/api/show", {"model": self._model, "verbose": True})  # or lists are left out

    def _setting(self, key: str) -> Any:
        return self._shown["model_info"].get(f"tokenizer.ggml.{key}")

    def _call(self, route: str, body: dict[str, Any], **options: Any) -> Any:
        request = {"model": self._model, "stream": False, "options": self._options | options}
        return self._server.call(route, request | body)


def _unquoted(quoted: str) -> str:
    """Return the text of a string as Go quotes it, which is JSON but for the escapes of rare characters."""
    try:
        return str(json.loads(quoted))
    except ValueError:
        return quoted[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
