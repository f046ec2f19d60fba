"""Rows that are only asked, and whose answers will be sampled. Their other columns are for the rewards."""

from dataclasses import dataclass, replace
from typing import Any

from treadle.data.conversation import Conversation, Message, read_messages, text_of
from treadle.data.formats import MEDIA, QUESTIONS, check_columns, conversation_of, listed, renamed, spell
from treadle.data.rows import BadRow, Row, brief
from treadle.errors import InputError
from treadle.recipe.settings import Columns
from treadle.recipe.values import Rows


@dataclass(frozen=True)
class Asking:
    """What is wanted of the rows."""

    rows: Rows = "answers"
    room: int = 0  # tokens after a prompt, for its completion
    tools: tuple[dict[str, Any], ...] = ()
    keep: bool = False  # the prompts and columns of rows that have answers too


@dataclass(frozen=True, slots=True)
class Prompt:
    asked: str | Conversation
    shown: Any  # the same as rewards get it: text, or a list of messages
    row: Row

    @classmethod
    def before(cls, record: object, row: Row) -> "Prompt":
        """What comes before a row's last answer."""
        if not isinstance(record, Conversation):
            return cls(text := getattr(record, "prompt", ""), text, row)
        asked = record.messages[: max(index for index, message in enumerate(record.messages) if message.weight)]
        return cls(replace(record, messages=asked), [{"role": m.role, "content": m.content} for m in asked], row)

    def extended(self, text: str) -> "Prompt":
        """With more text at its end."""
        if isinstance(self.asked, str):
            return Prompt(self.asked + text, self.asked + text, self.row)
        *earlier, last = self.asked.messages
        asked = replace(self.asked, messages=(*earlier, replace(last, content=last.content + text)))
        return Prompt(asked, [*self.shown[:-1], {**self.shown[-1], "content": last.content + text}], self.row)


@dataclass(frozen=True)
class PromptLayout:
    name: str  # prompt, user or messages
    mapping: dict[str, str]
    tools: tuple[dict[str, Any], ...]

    @classmethod
    def detect(cls, rows: list[Row], columns: Columns | None, where: str, asking: Asking) -> "PromptLayout":
        present, mapping = check_columns(rows, columns, where)
        if name := next(
            (name for name in ("prompt", "user", "messages") if name in (mapping or set(present) - {"user"})), None
        ):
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
            return Prompt(value, value, row)
        messages = [Message("user", text_of(value, "user"))] if self.name == "user" else read_messages(value, self.name)
        if self.name == "messages" and len(messages) > 1 and messages[-1].role == "assistant":
            messages.pop()
        if messages[-1].role == "assistant":
            raise BadRow("the prompt ends with the assistant's turn")
        plain = self.name == "prompt" and not self.mapping  # beside it, all other columns are for the rewards
        asked = conversation_of({key: ours[key] for key in ours if key in MEDIA or not plain}, messages)
        own = isinstance(value, list) and self.name == "prompt"
        shown = value if own else [{"role": message.role, "content": message.content} for message in asked.messages]
        return Prompt(replace(asked, tools=self.tools or asked.tools), shown, row)

    def __str__(self) -> str:
        return f"prompts from the column {self.mapping.get(self.name, self.name)}"
