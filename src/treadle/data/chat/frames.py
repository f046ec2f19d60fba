"""A fast path for the spans of plain conversations. It renders each once, where `spans.py` renders it several times.

A template puts the same text around the messages of most conversations that have the same roles. That text, the frame,
is learnt from placeholder messages. It is used for a conversation only if filling it in gives exactly what the template
renders.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import jinja2

from treadle.data.chat.reasoning import CLOSE, OPEN
from treadle.data.chat.spans import FEW, find_passages
from treadle.data.chat.template import ChatTemplate
from treadle.data.messages.conversation import Conversation, Message
from treadle.data.messages.passage import Passage, Span, any_of
from treadle.data.rows import BadRow

MAX_FRAMES = 1024  # the most frames that are cached
PLACEHOLDER = re.compile(r"Kv9Text(\d+)e")


@dataclass(frozen=True)
class _Frame:
    """The text that a template puts around the messages of one sequence of roles."""

    around: list[str]  # the text before each message, and after the last
    appended: str  # a stop token to append, if the template does not write one
    # For each supervised message: its index, the supervised characters before and after its text, and its weight.
    spans: list[tuple[int, int, int, float]]


class FrameCache:
    """A cache of one template's frames, by the messages' roles and weights."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._known: dict[tuple[tuple[str, float], ...], _Frame | None] = {}
        # A message that contains one of the template's own string literals, such as /no_think, might change the frame.
        strings = {text.strip() for text in _string_literals(str(template.tokenizer.get_chat_template(None, None)))}
        self._trigger_words = {text for text in strings if text.isidentifier()}
        think = [OPEN, CLOSE] if template.inline_reasoning else []
        self._triggers = any_of(
            [*template.stops, *think, *(text for text in strings - self._trigger_words if len(text) > 3)]
        )

    def passages(self, conversation: Conversation, limit: int | None = None) -> list[Passage]:
        """Return the same as `find_passages`, through a frame where one fits."""
        messages = conversation.messages
        simple = not conversation.tools and len(messages) <= FEW and all(map(self._is_plain, messages))
        frame = self._frame(messages) if simple else None
        if frame:
            pieces = [*chain(*zip(frame.around, (m.content for m in messages), strict=False)), frame.around[-1]]
            text = "".join(pieces)
            if text == self.template.render(conversation):
                ends = list(accumulate(map(len, pieces)))  # message i lies between ends[2 * i] and ends[2 * i + 1]
                spans = {
                    index: Span(ends[2 * index] - lead, ends[2 * index + 1] + tail, weight)
                    for index, lead, tail, weight in frame.spans
                }
                turns = tuple((index, span.end) for index, span in spans.items())
                return [Passage(text + frame.appended, tuple(spans.values()), turns=turns)]
        return find_passages(conversation, self.template, limit)

    def _is_plain(self, message: Message) -> bool:
        """Return whether a message is just trimmed, non-empty text, with nothing that the template might react to."""
        text = message.content
        return (
            message == Message(message.role, text.strip() or "?", message.weight)
            and text not in self._trigger_words
            and not self._triggers.search(text)
        )

    def _frame(self, messages: tuple[Message, ...]) -> _Frame | None:
        shape = tuple((message.role, message.weight) for message in messages)
        if shape not in self._known and len(self._known) < MAX_FRAMES:
            self._known[shape] = None
            with suppress(BadRow):
                self._known[shape] = self._learn(messages)
        return self._known.get(shape)

    def _learn(self, messages: tuple[Message, ...]) -> _Frame | None:
        """Find the frame for these roles by rendering placeholders. Return None if they have no simple frame."""
        probe = Conversation(tuple(replace(m, content=f"Kv9Text{index}e") for index, m in enumerate(messages)))
        text = self.template.render(probe)
        passages = find_passages(probe, self.template)
        matches = list(PLACEHOLDER.finditer(text))
        turns = [index for index, m in enumerate(messages) if m.weight]
        if len(passages) != 1 or [int(match[1]) for match in matches] != list(range(len(messages))):
            return None
        spans = passages[0].spans
        if len(turns) != len(spans) or not passages[0].text.startswith(text):
            return None
        edges = [
            (index, matches[index].start() - span.start, span.end - matches[index].end(), span.weight)
            for index, span in zip(turns, spans, strict=True)
        ]
        return _Frame(PLACEHOLDER.split(text)[::2], passages[0].text[len(text) :], edges)


def _string_literals(source: str) -> list[str]:
    """Return the string literals of a Jinja template."""
    quoted = (text[1:-1] for _, kind, text in jinja2.Environment().lex(source) if kind == "string")
    return [text.encode("ascii", "backslashreplace").decode("unicode-escape") for text in quoted]
