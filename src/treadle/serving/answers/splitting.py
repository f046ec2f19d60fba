"""Splitting an answer's text as it arrives: at a stop string, and into reasoning, content and tool calls.

Text that may still turn out to be a mark is held back. Each token costs a constant time, and the result does not
depend on when it is taken, so a streamed answer equals a whole one.
"""

import re
from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from treadle.data.chat.reasoning import ReasoningMarks

LEADING_TOKEN = re.compile(r"<[^<>]+>")


class Piece(NamedTuple):
    """The text that one token adds."""

    text: str
    special: str = ""  # the token's own text, if it is a special one

    @property
    def visible(self) -> str:
        return self.text.replace(self.special, "") if self.special else self.text


def first_mark(text: str, marks: Sequence[str]) -> tuple[int, str] | None:
    """Return the place of the first of the marks in the text, with that mark."""
    return min(((text.index(mark), mark) for mark in marks if mark in text), default=None)


def settled_length(text: str, marks: Sequence[str]) -> int:
    """Return the length of the text without an ending that may be the beginning of a mark."""
    length = len(text)
    for mark in marks:
        start = text.find(mark[0], max(len(text) - len(mark), 0))
        while start >= 0 and not mark.startswith(text[start:]):
            start = text.find(mark[0], start + 1)
        if start >= 0:
            length = min(length, start)
    return length


class StopCutter:
    """Cuts an answer before its first stop string. It passes on whole pieces, but for the one that it cuts."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._held: deque[Piece] = deque()
        self._text = ""  # of the held pieces
        self._stopped = False

    def add(self, piece: Piece) -> list[Piece]:
        """Add a piece, and return those that can no longer be part of a stop string."""
        if self._stopped:
            return []
        self._held.append(piece)
        self._text += piece.text
        found = first_mark(self._text, self._strings)
        if not found:
            return self._release(settled_length(self._text, self._strings))
        self._stopped = True
        self._text = self._text[: found[0]]
        pieces = self._release(len(self._text))
        cut = Piece("" if self._held[0].special else self._text)
        self._held.clear()
        return [*pieces, cut]

    def rest(self) -> list[Piece]:
        """Return what is held back, once the answer has ended."""
        return self._release(len(self._text))

    def _release(self, length: int) -> list[Piece]:
        pieces = []
        released = 0
        while self._held and released + len(self._held[0].text) <= length:
            pieces.append(self._held.popleft())
            released += len(pieces[-1].text)
        self._text = self._text[released:]
        return pieces


class Section:
    """An answer's reasoning or its content. Whitespace at its end is held back, since it may part it from a mark."""

    def __init__(self, strip_start: bool) -> None:
        self.strip_start = strip_start
        self.pieces: list[str] = []
        self._spaces: list[str] = []
        self._taken = 0

    def add(self, text: str) -> None:
        if self.strip_start and not self.pieces:
            text = text.lstrip()
        if words := text.rstrip():
            self.keep_spaces()
            self.pieces.append(words)
        self._spaces.append(text[len(words) :])

    def keep_spaces(self) -> None:
        if spaces := "".join(self._spaces):
            self.pieces.append(spaces)
        self._spaces.clear()

    def take(self) -> str:
        """Return the text that is new since the last call."""
        text = "".join(self.pieces[self._taken :])
        self._taken = len(self.pieces)
        return text


class TurnSplitter:
    """Splits an assistant's turn into its reasoning, its content, and the text from its first tool call on."""

    def __init__(self, marks: ReasoningMarks, opened: bool, call_opening: str | None) -> None:
        """`opened` says that the prompt has opened the reasoning. Without a `call_opening`, no calls are looked for."""
        self.reasoning = Section(strip_start=True)
        self.content = Section(strip_start=opened)
        self._state: Literal["header", "reasoning", "content", "calls"] = "reasoning" if opened else "header"
        self._opening = marks.opening.strip()
        # With channels, as gpt-oss has, one token ends the reasoning, and a header then says what follows.
        self._has_channels = bool(marks.plain.strip()) and marks.plain.strip() in marks.closing
        first_token = LEADING_TOKEN.match(marks.closing) if self._has_channels else None
        self._closing = first_token[0] if first_token else marks.closing
        headers = (marks.plain.strip(), marks.closing.removeprefix(self._closing)) if self._has_channels else ()
        self._content_headers = [header for header in headers if header]
        self._call_marks = [call_opening] if call_opening else []
        self._markup = self._opening + marks.closing + (call_opening or "")
        self._held = ""
        self._calls: list[Piece] = []
        self._specials: set[str] = set()  # the special tokens that have been in `_held`

    @property
    def call_text(self) -> str:
        """All from the first mark of a tool call on, with its special tokens."""
        return "".join(piece.text for piece in self._calls)

    def add(self, piece: Piece) -> None:
        if self._state == "calls":
            self._calls.append(piece)
            return
        if piece.special and (piece.special in self._markup or (self._state == "header" and self._has_channels)):
            self._specials.add(piece.special)
            self._held += piece.text
        else:
            self._held += piece.visible
        while self._advance():
            pass

    def end(self, has_calls: bool) -> None:
        """Release what is held back. If the call text holds no valid call, it counts as content."""
        if has_calls:
            return
        section = self.reasoning if self._state == "reasoning" else self.content
        section.add(self._visible(self._held + "".join(piece.visible for piece in self._calls)))
        self.content.keep_spaces()

    def _advance(self) -> bool:
        """Pass on what is settled of the held text. Return whether the state has changed, and more may follow."""
        if self._state == "header":
            return self._read_header()
        is_reasoning = self._state == "reasoning"
        section = self.reasoning if is_reasoning else self.content
        marks = [self._closing] if is_reasoning else self._call_marks
        found = first_mark(self._held, marks)
        length = found[0] if found else settled_length(self._held, marks)
        section.add(self._visible(self._held[:length]))
        self._held = self._held[length:]
        if found and is_reasoning:
            self._held = self._held[len(self._closing) :]
            self.content = Section(strip_start=True)
            self._state = "header" if self._has_channels else "content"
            return True
        if found:
            self._begin_calls()
        return False

    def _read_header(self) -> bool:
        """Decide what the text begins with, as soon as it shows."""
        words = self._held.lstrip()
        self.content.add(self._held[: len(self._held) - len(words)])
        self._held = words
        headers = [self._opening, *self._content_headers]
        if header := next((header for header in headers if words.startswith(header)), None):
            self._held = words[len(header) :]
            self._state = "reasoning" if header == self._opening else "content"
            return True
        if any(header.startswith(words) for header in headers):
            return False
        if self._has_channels and self._call_marks:  # any other header is that of a call
            self._begin_calls()
            return False
        self._state = "content"
        return True

    def _begin_calls(self) -> None:
        self._calls.append(Piece(self._held))
        self._held = ""
        self._state = "calls"

    def _visible(self, text: str) -> str:
        for special in self._specials:
            text = text.replace(special, "")
        return text
