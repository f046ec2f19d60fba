"""Tool calls in a model's own words: finding them in a sampled turn, and the tokens that give it their results."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from treadle.data.chat.encoder import Encoder
from treadle.data.chat.template import CALL, QUESTION, RESULT, Template
from treadle.data.messages.conversation import Conversation, Message, ToolCall
from treadle.data.rows import BadRow, mended
from treadle.runtime.errors import InputError

FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


@dataclass(frozen=True)
class Dialect:
    encoder: Encoder
    template: Template
    tools: tuple[dict[str, Any], ...]
    opening: str = ""  # what the template writes before a call, such as <tool_call>

    @classmethod
    def of(cls, encoder: Encoder, tools: tuple[dict[str, Any], ...]) -> Self:
        """Refuses a template whose calls it cannot read back, or which rewrites a turn once results follow it."""
        if isinstance(encoder.template, str):
            raise InputError(f"objective.tools: {encoder.template}")
        self = cls(encoder, encoder.template, tools)
        try:
            stub = Conversation((QUESTION, CALL), tools)
            whole = self.template.render(stub)
            prompt = self.template.render(stub, upto=1)
            turn = whole[len(prompt) :] if whole.startswith(prompt) else whole.partition(QUESTION.content)[2]
            before = re.split(r"\[?\s*\{|<function=", turn.rpartition("</think>")[2])[0].split()
            self = replace(self, opening=before[-1] if before else "")
            found = self.read(encoder.tokenizer.encode(turn, add_special_tokens=False), [])[1]
            if [(call.name, call.arguments) for call in found] != [(c.name, c.arguments) for c in CALL.calls]:
                raise BadRow("the chat template does not print tool calls, or not in a form that treadle can read")
            if RESULT.content not in encoder.tokenizer.decode(self.results(CALL.calls, [RESULT.content])):
                raise BadRow("the chat template does not print the tools' results")
        except BadRow as problem:
            raise InputError(f"objective.tools: {problem}; give another in data.chat_template") from None
        return self

    def read(self, turn: Sequence[int], context: Sequence[int]) -> tuple[str, tuple[ToolCall, ...]]:
        """What a turn says, and its calls. One that is malformed is no call."""
        tokenizer = self.encoder.tokenizer
        text = tokenizer.decode(turn).rpartition("</think>")[2]
        found = list(self._spelt(text.partition(self.opening)[2] if self.opening else text))
        if not found and getattr(tokenizer, "response_template", None):
            with contextlib.suppress(Exception):  # the model's text may be anything
                parsed = tokenizer.parse_response(list(turn), prefix=list(context), tools=list(self.tools))
                found = [
                    (call["function"]["name"], dict(call["function"]["arguments"])) for call in parsed["tool_calls"]
                ]
        said = self.encoder.reasoning.decode(turn)
        if found:
            said = tokenizer.decode(turn)
            said = self.encoder.special.sub("", said.partition(self.opening or "{")[0]).strip()
        return said, tuple(
            ToolCall(f"call{index:05}", mended(name), given) for index, (name, given) in enumerate(found)
        )

    def results(self, calls: Sequence[ToolCall], results: Sequence[str]) -> list[int]:
        """What follows a turn's stop token, up to the next prompt. Only a stub is rendered, never the episode."""
        stubs = tuple(replace(CALL.calls[0], id=call.id, name=call.name) for call in calls)
        asked = (QUESTION, replace(CALL, calls=stubs))
        answers = (Message("tool", text, name=c.name, call_id=c.id) for c, text in zip(calls, results, strict=True))
        answered = self.template.adapt(Conversation((*asked, *answers), self.tools))
        ids = self.template.text_tokenizer.ids
        short = ids(self.template.render(replace(answered, messages=answered.messages[: len(asked)])))
        long = ids(self.template.render(answered, len(answered.messages)))
        end = max((place + 1 for place, token in enumerate(short) if token in self.encoder.stop_ids), default=0)
        if not end or long[:end] != short[:end]:
            raise BadRow("the chat template rewrites a turn once results follow it, so an episode could not just grow")
        return long[end:]

    def _spelt(self, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, body in FUNCTION.findall(text):
            yield name, {key: self._typed(name, key, value) for key, value in PARAMETER.findall(body)}
        place = 0 if not FUNCTION.search(text) else len(text)
        while (place := text.find("{", place)) >= 0:
            try:
                call, place = json.JSONDecoder().raw_decode(text, place)
            except (ValueError, RecursionError):
                place += 1
                continue
            arguments = call.get("arguments", call.get("parameters"))
            if isinstance(call.get("name"), str) and isinstance(arguments, dict):
                yield call["name"], arguments

    def _typed(self, name: str, key: str, value: str) -> Any:
        known = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in self.tools}
        with contextlib.suppress(ValueError, RecursionError):
            return value if known.get(name, {}).get(key, {}).get("type", "string") == "string" else json.loads(value)
        return value
