"""A shorter way to the spans of plain conversations: one rendering of each, where `spans.py` needs several.

A template puts the same text around the messages of most conversations with the same roles. That frame is learnt from
stand-in messages. It serves a conversation only if the template's own text for that is the frame, filled in.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import jinja2

from treadle.data.chat.reasoning import CLOSE, OPEN
from treadle.data.chat.spans import FEW, find_passages
from treadle.data.chat.template import Template
from treadle.data.messages.conversation import Conversation, Message
from treadle.data.messages.passage import Passage, Span, any_of
from treadle.data.rows import BadRow

MOST = 1024  # frames that are kept
STAND_IN = re.compile(r"Kv9Text(\d+)e")


@dataclass(frozen=True)
class _Frame:
    around: list[str]  # one more than the messages
    appended: str  # a stop that the template does not write
    spans: list[tuple[int, int, int, float]]  # a message, its span's lead before and tail after its text, its weight


class Frames:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._known = dict[tuple[tuple[str, float], ...], _Frame | None]()
        # A message with one of the template's own strings, such as /no_think, might change the prompt for an answer.
        strings = {text.strip() for text in _strings(str(template.tokenizer.get_chat_template(None, None)))}
        self._words = {text for text in strings if text.isidentifier()}
        think = [OPEN, CLOSE] if template.inline_reasoning else []
        self._signs = any_of([*template.stops, *think, *(text for text in strings - self._words if len(text) > 3)])

    def passages(self, conversation: Conversation, limit: int | None = None) -> list[Passage]:
        """Return what `find_passages` would."""
        messages = conversation.messages
        simple = not conversation.tools and len(messages) <= FEW and all(map(self._plain, messages))
        if simple and (frame := self._frame(messages)):
            pieces = [*chain(*zip(frame.around, (m.content for m in messages), strict=False)), frame.around[-1]]
            if (text := "".join(pieces)) == self.template.render(conversation):
                ends = list(accumulate(map(len, pieces)))
                spans = {i: Span(ends[2 * i] - lead, ends[2 * i + 1] + tail, w) for i, lead, tail, w in frame.spans}
                turns = tuple((index, span.end) for index, span in spans.items())
                return [Passage(text + frame.appended, tuple(spans.values()), turns=turns)]
        return find_passages(conversation, self.template, limit)

    def _plain(self, message: Message) -> bool:
        text = message.content
        return (
            message == Message(message.role, text.strip() or "?", message.weight)
            and text not in self._words
            and not self._signs.search(text)
        )

    def _frame(self, messages: tuple[Message, ...]) -> _Frame | None:
        shape = tuple((message.role, message.weight) for message in messages)
        if shape not in self._known and len(self._known) < MOST:
            self._known[shape] = None
            with suppress(BadRow):
                self._known[shape] = self._learn(messages)
        return self._known.get(shape)

    def _learn(self, messages: tuple[Message, ...]) -> _Frame | None:
        probe = Conversation(tuple(replace(m, content=f"Kv9Text{index}e") for index, m in enumerate(messages)))
        text = self.template.render(probe)
        passages = find_passages(probe, self.template)
        places = list(STAND_IN.finditer(text))
        turns = [index for index, m in enumerate(messages) if m.weight]
        if len(passages) != 1 or [int(place[1]) for place in places] != list(range(len(messages))):
            return None
        if len(turns) != len(spans := passages[0].spans) or not passages[0].text.startswith(text):
            return None
        edges = [
            (index, places[index].start() - span.start, span.end - places[index].end(), span.weight)
            for index, span in zip(turns, spans, strict=True)
        ]
        return _Frame(STAND_IN.split(text)[::2], passages[0].text[len(text) :], edges)


def _strings(source: str) -> list[str]:
    quoted = (text[1:-1] for _, kind, text in jinja2.Environment().lex(source) if kind == "string")
    return [text.encode("ascii", "backslashreplace").decode("unicode-escape") for text in quoted]
