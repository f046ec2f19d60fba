"""Tool calls in a model's own words: finding them in a sampled turn, and the tokens that give it their results."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from treadle.data.chat.encoder import Encoder
from treadle.data.chat.template import CALL, QUESTION, RESULT, ChatTemplate
from treadle.data.messages.conversation import Conversation, Message, ToolCall
from treadle.data.rows import BadRow, replace_surrogates
from treadle.runtime.errors import InputError

FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


@dataclass(frozen=True)
class ToolCallParser:
    """Reads the tool calls in a sampled turn, and writes their results, both in the chat template's own format."""

    encoder: Encoder
    template: ChatTemplate
    tools: tuple[dict[str, Any], ...]
    opening: str = ""  # what the template writes before a call, such as <tool_call>

    @classmethod
    def of(cls, encoder: Encoder, tools: tuple[dict[str, Any], ...]) -> Self:
        """Build the parser. Refuse a template whose calls it cannot read, or that rewrites a turn before results."""
        if isinstance(encoder.template, str):
            raise InputError(f"objective.tools: {encoder.template}")
        try:
            turn = _example_turn(encoder.template, tools)
            words_before_call = re.split(r"\[?\s*\{|<function=", turn.rpartition("</think>")[2])[0].split()
            parser = cls(encoder, encoder.template, tools, words_before_call[-1] if words_before_call else "")
            _, calls = parser.parse(encoder.tokenizer.encode(turn, add_special_tokens=False), [])
            if [(call.name, call.arguments) for call in calls] != [(call.name, call.arguments) for call in CALL.calls]:
                raise BadRow("the chat template does not print tool calls, or not in a form that treadle can read")
            if RESULT.content not in encoder.tokenizer.decode(parser.encode_results(CALL.calls, [RESULT.content])):
                raise BadRow("the chat template does not print the tools' results")
        except BadRow as problem:
            raise InputError(f"objective.tools: {problem}; give another in data.chat_template") from None
        return parser

    def parse(self, turn: Sequence[int], context: Sequence[int]) -> tuple[str, tuple[ToolCall, ...]]:
        """Return a turn's text and its calls. A malformed call counts as text."""
        tokenizer = self.encoder.tokenizer
        text = tokenizer.decode(turn)
        answer = text.rpartition("</think>")[2]
        calls = list(self._find_calls(answer.partition(self.opening)[2] if self.opening else answer))
        if not calls and getattr(tokenizer, "response_template", None):
            with contextlib.suppress(Exception):  # the model's text may be anything
                parsed = tokenizer.parse_response(list(turn), prefix=list(context), tools=list(self.tools))
                functions = [call["function"] for call in parsed["tool_calls"]]
                calls = [(function["name"], dict(function["arguments"])) for function in functions]
        if not calls:
            return self.encoder.reasoning.decode(turn), ()
        content = self.encoder.special.sub("", text.partition(self.opening or "{")[0]).strip()
        numbered = enumerate(calls)
        return content, tuple(
            ToolCall(f"call{i:05}", replace_surrogates(name), arguments) for i, (name, arguments) in numbered
        )

    def encode_results(self, calls: Sequence[ToolCall], results: Sequence[str]) -> list[int]:
        """Return the tokens from after a turn's stop token up to the next answer, which hold the calls' results.

        They come from a short example conversation, so the episode itself is never rendered again.
        """
        example_calls = tuple(replace(CALL.calls[0], id=call.id, name=call.name) for call in calls)
        before = (QUESTION, replace(CALL, calls=example_calls))
        replies = (
            Message("tool", result, name=call.name, call_id=call.id)
            for call, result in zip(calls, results, strict=True)
        )
        conversation = self.template.adapt(Conversation((*before, *replies), self.tools))
        tokenise = self.template.text_tokenizer.ids
        short = tokenise(self.template.render(replace(conversation, messages=conversation.messages[: len(before)])))
        long = tokenise(self.template.render(conversation, len(conversation.messages)))
        end = max((place + 1 for place, token in enumerate(short) if token in self.encoder.stop_ids), default=0)
        if not end or long[:end] != short[:end]:
            raise BadRow("the chat template rewrites a turn once results follow it, so an episode could not just grow")
        return long[end:]

    def _find_calls(self, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the name and arguments of each call, written with <function=...> tags or else as JSON objects."""
        if tagged := FUNCTION.findall(text):
            for name, body in tagged:
                yield name, {key: self._typed(name, key, value) for key, value in PARAMETER.findall(body)}
            return
        place = 0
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
        """Return a tagged argument as the type that the tool's schema gives it."""
        schemas = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in self.tools}
        if schemas.get(name, {}).get(key, {}).get("type", "string") != "string":
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(value)
        return value


def _example_turn(template: ChatTemplate, tools: tuple[dict[str, Any], ...]) -> str:
    """Return what the template writes for an answer that makes one call."""
    conversation = Conversation((QUESTION, CALL), tools)
    text = template.render(conversation)
    prompt = template.render(conversation, upto=1)
    return text.removeprefix(prompt) if text.startswith(prompt) else text.partition(QUESTION.content)[2]
