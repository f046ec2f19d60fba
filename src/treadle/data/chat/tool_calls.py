"""Tool calls in a model's own words: finding them in a sampled turn."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from treadle.data.chat import call_formats
from treadle.data.chat.call_formats import FoundCall, Reader, Untyped
from treadle.data.chat.encoder import Encoder
from treadle.data.chat.reasoning import CLOSE
from treadle.data.chat.template import ANSWER, CALL, QUESTION, RESULT, TOOL, ChatTemplate
from treadle.data.messages.conversation import Conversation, ToolCall
from treadle.data.rows import BadRow, replace_surrogates
from treadle.runtime.errors import InputError

(EXAMPLE,) = CALL.calls
TAG = r"<[^<>]+>|\[[A-Z_]+\]"
UNREADABLE = "the chat template does not print tool calls, or not in a form that treadle can read"


@dataclass(frozen=True)
class ToolCallParser:
    """Reads the tool calls in a sampled turn, in the chat template's own format."""

    encoder: Encoder
    template: ChatTemplate
    example: str  # what the template writes for `EXAMPLE`
    read: Reader
    tools: tuple[dict[str, Any], ...] = ()  # their schemas give the types of arguments that are written without quotes

    @classmethod
    def for_template(cls, encoder: Encoder) -> Self:
        """Build the parser with the reader that understands the template's own calls. Raise BadRow if none does."""
        if isinstance(encoder.template, str):
            raise BadRow(encoder.template)
        example = _example_call(encoder.template)
        if EXAMPLE.name not in example:
            raise BadRow(UNREADABLE)
        turn: list[int] = encoder.tokenizer.encode(example, add_special_tokens=False)
        parsers = [cls(encoder, encoder.template, example, read) for read in _readers(example)]
        # Without tokens the tokenizer's own parser is not asked, so it comes into play only if no reader fits.
        for tokens in ((), turn):
            for parser in parsers:
                if parser.find_calls(example, tokens, []) == [(EXAMPLE.name, EXAMPLE.arguments)]:
                    return parser
        raise BadRow(UNREADABLE)

    @classmethod
    def of(cls, encoder: Encoder, tools: tuple[dict[str, Any], ...]) -> Self:
        """Build the parser for `objective.tools`. Refuse a template that cannot show calls and their results."""
        if isinstance(encoder.template, str):
            raise InputError(f"objective.tools: {encoder.template}")
        try:
            parser = replace(cls.for_template(encoder), tools=tools)
            if RESULT.content not in encoder.template.try_render(QUESTION, CALL, RESULT, upto=3):
                raise BadRow("the chat template does not print the tools' results")
        except BadRow as problem:
            raise InputError(f"objective.tools: {problem}; give another in data.chat_template") from None
        return parser

    @property
    def opening(self) -> str:
        """What a turn's calls begin with: a tag such as <tool_call>, or else the brace of a bare object."""
        before_name = self.example.partition(EXAMPLE.name)[0].strip()
        found = re.match(rf"{TAG}|[^\s{{[]+", before_name)
        return found[0] if found else before_name[:1] or "{"

    def call_start(self, name: str | None) -> str:
        """Return the text that commits the model to a call: up to the tool's name or, given one, its arguments."""
        before, _, after = self.example.partition(EXAMPLE.name)
        return before if name is None else (before + name + re.split(r"[{<(]", after)[0]).rstrip(" ")

    def parse(self, turn: Sequence[int], context: Sequence[int]) -> tuple[str, tuple[ToolCall, ...]]:
        """Return a turn's text and its calls. A malformed call counts as text."""
        thought, closing, answer = self.encoder.tokenizer.decode(turn).rpartition(CLOSE)
        words, opening, rest = answer.partition(self.opening)
        calls = self.find_calls(opening + rest, turn, context)
        if not calls:
            return self.encoder.reasoning.decode(turn), ()
        content = self.encoder.special.sub("", thought + closing + words).strip()
        return content, tuple(ToolCall(f"call{number:05}", *call) for number, call in enumerate(calls))

    def find_calls(self, text: str, turn: Sequence[int], context: Sequence[int]) -> list[FoundCall]:
        """Return the calls in a turn, whose `text` from the `opening` on has its special tokens."""
        calls = list(self.read(text)) or self._parse_response(turn, context)
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in self.tools}
        return [(replace_surrogates(name), _typed(arguments, schemas.get(name))) for name, arguments in calls]

    def _parse_response(self, turn: Sequence[int], context: Sequence[int]) -> list[FoundCall]:
        """Return the calls that the tokenizer's own parser finds, if it has one."""
        tokenizer = self.encoder.tokenizer
        if turn and getattr(tokenizer, "response_template", None):
            with contextlib.suppress(Exception):  # the model's text may be anything
                parsed = tokenizer.parse_response(list(turn), prefix=list(context), tools=list(self.tools))
                functions = [call["function"] for call in parsed["tool_calls"]]
                return [(str(function["name"]), dict(function["arguments"])) for function in functions]
        return []


def _readers(example: str) -> Iterator[Reader]:
    yield from (call_formats.function_tags, call_formats.json_calls, call_formats.argument_tags)
    yield from (call_formats.python_calls, call_formats.gemma_calls)
    if mark := re.search(rf"({TAG}|[^\s>]+)\s?$", example.partition(EXAMPLE.name)[0]):
        yield call_formats.NamedJsonCalls(mark[1])


def _example_call(template: ChatTemplate) -> str:
    """Return what the template writes for one call, without what it would also write before an answer in words."""
    conversation = Conversation((QUESTION, CALL), (TOOL,))
    text = template.render(conversation)
    plain = template.try_render(QUESTION, ANSWER, tools=True).partition(ANSWER.content)[0].rstrip()
    prompt = template.render(conversation, upto=1)
    start = next((start for start in (plain, prompt) if start and text.startswith(start)), None)
    turn = text.removeprefix(start) if start else text.partition(QUESTION.content)[2]
    return turn.rpartition(CLOSE)[2].lstrip("\n")


def _typed(arguments: dict[str, Any], schema: Any) -> dict[str, Any]:
    """Give each argument that was written without quotes its type. The schema is a client's, and may be anything."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        properties = {}
    return {
        key: _typed_value(str(value), _types(properties.get(key))) if isinstance(value, Untyped) else value
        for key, value in arguments.items()
    }


def _types(schema: Any) -> set[str]:
    """Return the JSON types that a schema allows. A reference is taken to be to an object."""
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type", "object" if "$ref" in schema else [])
    types = {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(schema.get(key), list):
            types = types.union(*map(_types, schema[key]))
    return types


def _typed_value(text: str, types: set[str]) -> Any:
    """Return the value that a text stands for. Templates print one as JSON or, with Jinja's `string`, as Python."""
    if text.strip() in ("null", "None") and "null" in types:
        return None
    if types and "string" not in types:
        for read in (call_formats.DECODER.decode, call_formats.python_value):
            with contextlib.suppress(*call_formats.MALFORMED):
                return read(text.strip())
    return text
