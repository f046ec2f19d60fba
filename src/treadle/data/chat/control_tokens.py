"""Escapes the control tokens that a message's text contains, so that it cannot end its own turn or forge another.

An escaped token has `ESCAPE` after its first character. Neither the template nor the tokenizer then recognises it, and
`TextTokenizer` removes the mark as it tokenises the text.
"""

import functools
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from treadle.data.messages.conversation import Conversation, Message
from treadle.data.messages.passage import any_of

ESCAPE = "zqxliteralxqz"  # plain letters, which pass through a template's JSON and `repr` unchanged


@dataclass(frozen=True)
class ControlTokens:
    """The tokens that a chat template gives a meaning to, and that are therefore escaped in messages.

    All of them are escaped in user and tool messages. System messages and answers may use those that do not frame a
    turn, such as <think> and <tool_call>.
    """

    tokens: tuple[str, ...] = ()
    framing: tuple[str, ...] = ()  # those that open or close a turn
    stops: tuple[str, ...] = ()

    @classmethod
    def find(cls, tokenizer: Any, stops: Sequence[str], plain_turns: str, written: str) -> Self:
        """Find the control tokens among the tokenizer's added tokens.

        `plain_turns` is a rendered conversation of text only. `written` has everything else that the template may
        write. Other added tokens, such as those for bounding boxes, are vocabulary that any message may use.
        """
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if _is_markup(token)]
        named = {str(token) for token in tokenizer.special_tokens_map.values()}
        framing = [
            token
            for token in added
            if token in stops or token in named or (token in plain_turns and "think" not in token.lower())
        ]
        tokens = [token for token in added if token in framing or token in written]
        return cls(tuple(tokens), tuple(framing), tuple(stops))

    @functools.cached_property
    def _patterns(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        return any_of(self.tokens), any_of(self.framing)

    def escape(self, conversation: Conversation) -> Conversation:
        """Return the conversation with its control tokens escaped."""
        messages = tuple(map(self._escape_message, conversation.messages))
        tools = tuple(_escape_value(tool, self._patterns[0]) for tool in conversation.tools)
        variables = _escape_value(conversation.variables, self._patterns[1])
        return Conversation(messages, tools, variables)

    def _escape_message(self, message: Message) -> Message:
        all_tokens, framing = self._patterns
        pattern = all_tokens if message.role in ("user", "tool") else framing
        end = len(message.content)
        if message.role == "assistant":
            text = message.content.rstrip()
            if text.endswith(self.stops):
                # Data sets often end their answers with the stop token on purpose, so that one is not escaped.
                end = len(text) - max(len(stop) for stop in self.stops if text.endswith(stop))
        message = escape_content(message, _find_starts(pattern, message.content, end))
        if not (message.reasoning or message.calls or message.name or message.call_id):
            return message
        calls = tuple(
            replace(
                call,
                id=_escape_value(call.id, all_tokens),
                name=_escape_value(call.name, all_tokens),
                arguments=_escape_value(call.arguments, framing),
            )
            for call in message.calls
        )
        return replace(
            message,
            reasoning=_escape_value(message.reasoning, framing),
            calls=calls,
            name=_escape_value(message.name, all_tokens),
            call_id=_escape_value(message.call_id, all_tokens),
        )


# Escapes the mark itself where a message contains it. This must be applied before any other escaping.
LITERAL_MARK = ControlTokens(tokens=(ESCAPE,), framing=(ESCAPE,))


def escape_content(message: Message, starts: Sequence[int]) -> Message:
    """Escape the tokens that start at these character offsets. The message's weighted parts move with their text."""
    if not starts:
        return message

    def moved(offset: int) -> int:
        return offset + len(ESCAPE) * bisect_right(starts, offset - 1)

    ranges = tuple((moved(start), moved(end), weight) for start, end, weight in message.ranges)
    return replace(message, content=_insert_escapes(message.content, starts), ranges=ranges)


def _is_markup(token: Any) -> bool:
    """Return whether an added token looks like markup, and not like a word or a run of whitespace.

    The `special` flag is not enough: DeepSeek's role headers do not have it.
    """
    text = token.content.strip()
    return len(text) > 1 and (token.special or not (text[0].isalnum() or text[-1].isalnum()))


def _find_starts(pattern: re.Pattern[str], text: str, end: int) -> list[int]:
    """Return where the pattern's tokens start in `text[:end]`, also where they overlap."""
    starts: list[int] = []
    while match := pattern.search(text, starts[-1] + 1 if starts else 0, end):
        starts.append(match.start())
    return starts


def _insert_escapes(text: str, starts: Iterable[int]) -> str:
    """Insert `ESCAPE` after the first character of each token that starts at one of these offsets."""
    cuts = [start + 1 for start in starts]
    return ESCAPE.join(text[low:high] for low, high in zip([0, *cuts], [*cuts, len(text)], strict=True))


def _escape_value(value: Any, pattern: re.Pattern[str]) -> Any:
    """Escape each string in a JSON value."""
    if isinstance(value, str):
        return _insert_escapes(value, _find_starts(pattern, value, len(value))) if pattern.search(value) else value
    if isinstance(value, dict):
        return {_escape_value(key, pattern): _escape_value(item, pattern) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_value(item, pattern) for item in value]
    return value
