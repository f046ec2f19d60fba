"""Rows that are only asked, and whose answers will be sampled. Their other columns are for the rewards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.data.conversation import Conversation, Message, read_messages
from treadle.data.formats import (
    CHATS,
    QUESTIONS,
    asked_in,
    check_columns,
    conversation_of,
    decides,
    listed,
    refuse_media,
    renamed,
    spell,
)
from treadle.data.parts import KINDS, MEDIA, SPOT, Given
from treadle.data.rows import BadRow, Row, brief
from treadle.data.sample import Media
from treadle.errors import InputError
from treadle.recipe.data import Columns
from treadle.recipe.values import Rows

ASKED = frozenset({"prompt", *CHATS[:3], "instruction", "system", "tools", *MEDIA})  # no other column is renamed


@dataclass(frozen=True)
class Asking:
    """What is wanted of the rows."""

    rows: Rows = "answers"
    room: int = 0  # tokens after a prompt, for its completion
    tools: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True, slots=True)
class Prompt:
    asked: str | Conversation
    shown: Any  # the same as rewards get it: text, or a list of messages
    row: Row
    media: tuple[Media, ...] = ()  # at their places among its tokens

    @classmethod
    def before(cls, record: object, row: Row) -> "Prompt":
        """What comes before a row's last answer."""
        if not isinstance(record, Conversation):
            return cls(text := getattr(record, "prompt", ""), text, row)
        asked = record.messages[: max(index for index, message in enumerate(record.messages) if message.supervised)]
        return cls(replace(record, messages=asked), _shown(asked), row)

    def with_files(self, media: tuple[Media, ...]) -> "Prompt":
        """Its media as the paths of their files, in its conversation and in its columns."""
        if isinstance(self.asked, str) or not self.asked.media:
            return self
        files = {
            kind: [list(m.files) if m.files[1:] else m.files[0] for m in media if m.kind == kind] for kind in KINDS
        }
        left = {kind: iter(paths) for kind, paths in files.items()}
        messages = tuple(
            replace(message, media=tuple(Given(given.kind, next(left[given.kind], None)) for given in message.media))
            for message in self.asked.messages
        )
        row = {key: value for key, value in self.row.items() if key not in MEDIA}
        row |= {f"{kind}s": paths for kind, paths in files.items() if paths}
        return Prompt(replace(self.asked, messages=messages), self.shown, row, media[: len(self.asked.media)])

    def extended(self, text: str) -> "Prompt":
        """With more text at its end."""
        if isinstance(self.asked, str):
            return Prompt(self.asked + text, self.asked + text, self.row)
        *earlier, last = self.asked.messages
        asked = replace(self.asked, messages=(*earlier, replace(last, content=last.content + text)))
        return replace(self, asked=asked, shown=[*self.shown[:-1], self.shown[-1] | _shown(asked.messages[-1:])[0]])


def _shown(messages: Sequence[Message]) -> list[dict[str, str]]:
    def tagged(message: Message) -> str:
        texts = message.content.split(SPOT, len(message.media))
        return texts[0] + "".join(f"<{given.kind}>{text}" for given, text in zip(message.media, texts[1:], strict=True))

    return [{"role": message.role, "content": tagged(message)} for message in messages]


@dataclass(frozen=True)
class PromptLayout:
    name: str  # of the column that holds the prompt
    mapping: dict[str, str]
    tools: tuple[dict[str, Any], ...]

    @classmethod
    def detect(cls, rows: list[Row], columns: Columns | None, where: str, asking: Asking) -> "PromptLayout":
        present, mapping = check_columns(rows, columns, where)
        columns_read = mapping if decides(mapping) else set(present) - {"user"}
        if name := next((name for name in ("prompt", "user", *CHATS[:3], "instruction") if name in columns_read), None):
            return cls(name, mapping, asking.tools)
        likely = next((key for key in present if key.strip().lower() in QUESTIONS), "COLUMN")
        raise InputError(
            f"{where}: the rows have no column named prompt. Its columns are: {listed(present) or 'none'}. "
            f"To ask one as the user's turn, set data.columns: {spell({'user': likely})}"
        )

    def read(self, row: Row) -> Prompt:
        ours = renamed(row, self.mapping)
        if (value := ours.get(self.name)) is None:
            raise BadRow(f"the column {brief(self.mapping.get(self.name, self.name))} is missing or null")
        if self.name == "prompt" and isinstance(value, str):
            if self.tools:
                raise BadRow("with tools a prompt must be a list of messages; or set data.columns: {user: prompt}")
            refuse_media(ours)
            return Prompt(value, value, row)
        messages = (
            asked_in(ours, self.name) if self.name in ("user", "instruction") else read_messages(value, self.name)
        )
        if self.name in CHATS and len(messages) > 1 and messages[-1].role == "assistant":
            messages.pop()
        if messages[-1].role == "assistant":
            raise BadRow("the prompt ends with the assistant's turn")
        plain = self.name == "prompt" and not self.mapping  # beside it, all other columns are for the rewards
        asked = conversation_of({key: ours[key] for key in ours if key in MEDIA or not plain}, messages)
        own = isinstance(value, list) and self.name == "prompt" and not asked.media
        shown = value if own else _shown(asked.messages)
        return Prompt(replace(asked, tools=self.tools or asked.tools), shown, row)

    def __str__(self) -> str:
        return f"prompts from the column {self.mapping.get(self.name, self.name)}"
