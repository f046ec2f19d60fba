"""Prompt-only rows, whose answers will be sampled. Their other columns are passed to the reward functions."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.data.formats import advice
from treadle.data.formats.answer_rows import alpaca_prompt, check_raw_text, check_unweighted, conversation_of
from treadle.data.formats.columns import ColumnSelection, columns_of
from treadle.data.formats.row_format import RowFormat
from treadle.data.messages.conversation import Conversation, Message, read_messages
from treadle.data.messages.parts import KINDS, MEDIA, MEDIA_MARKER, MediaReference
from treadle.data.messages.vendors.turns import CHATS
from treadle.data.rows import BadRow, Row, replace_surrogates
from treadle.data.sample import Media
from treadle.recipe.sections.values import Rows

# The columns that make up a prompt. Rewards get every other column under the name that the file gives it.
ASKED = frozenset({"prompt", *CHATS, "instruction", "system", "tools", *MEDIA})
TASK_CHARACTERS = 300  # of a task's row that are kept as its text


@dataclass(frozen=True)
class RowSpec:
    """What an objective needs from the rows."""

    rows: Rows = "answers"  # which kind of row it reads
    room: int = 0  # the tokens that a prompt must leave free for its completion
    tools: tuple[dict[str, Any], ...] = ()  # tool definitions, to add to each prompt
    row_format: RowFormat | None = None  # the objective's own row format, if it has one
    tasks: bool = False  # the rows go to an agent, which writes its own prompts

    @property
    def cache_key(self) -> dict[str, Any]:
        """Everything in it that the samples depend on, as JSON."""
        return vars(self) | {"row_format": self.row_format.digest if self.row_format else None}


@dataclass(frozen=True, slots=True)
class Prompt:
    """One prompt, with the row that it came from."""

    content: str | Conversation  # raw text, or a conversation for the chat template
    for_rewards: Any  # the prompt as reward functions get it: text, or a list of messages
    row: Row
    media: tuple[Media, ...] = ()  # at their indices among its tokens

    @property
    def is_raw(self) -> bool:
        """Whether it is plain text, which the model continues."""
        return isinstance(self.content, str)

    @classmethod
    def before(cls, record: object, row: Row) -> "Prompt":
        """Return the prompt of a row that has an answer: everything before its last supervised message."""
        if not isinstance(record, Conversation):
            text = getattr(record, "prompt", "")
            return cls(text, text, row)
        last_answer = max(index for index, message in enumerate(record.messages) if message.supervised)
        messages = record.messages[:last_answer]
        return cls(replace(record, messages=messages), plain_messages(messages), row)

    def with_files(self, media: tuple[Media, ...]) -> "Prompt":
        """Return the prompt with its media replaced by their files' paths, in its conversation and its columns."""
        if isinstance(self.content, str) or not self.content.media:
            return self
        files = {
            kind: [list(m.files) if len(m.files) > 1 else m.files[0] for m in media if m.kind == kind] for kind in KINDS
        }
        remaining = {kind: iter(paths) for kind, paths in files.items()}
        messages = tuple(
            replace(
                message,
                media=tuple(MediaReference(given.kind, next(remaining[given.kind], None)) for given in message.media),
            )
            for message in self.content.messages
        )
        row = {key: value for key, value in self.row.items() if key not in MEDIA}
        row |= {f"{kind}s": paths for kind, paths in files.items() if paths}
        return Prompt(replace(self.content, messages=messages), self.for_rewards, row, media[: len(self.content.media)])

    def extended(self, text: str) -> "Prompt":
        """Return the prompt with more text at its end."""
        if isinstance(self.content, str):
            return Prompt(self.content + text, self.content + text, self.row)
        *earlier, last = self.content.messages
        content = replace(self.content, messages=(*earlier, replace(last, content=last.content + text)))
        return replace(
            self,
            content=content,
            for_rewards=[*self.for_rewards[:-1], self.for_rewards[-1] | plain_messages(content.messages[-1:])[0]],
        )


@dataclass(frozen=True, slots=True)
class Task(Prompt):
    """A row for an agent. Its `content`, the start of the row as JSON, identifies it and is never a prompt."""

    @property
    def is_raw(self) -> bool:
        return False

    @property
    def plain_row(self) -> Any:
        """The row as JSON can hold it."""
        return json.loads(_as_json(self.row))


class TaskLayout:
    """How rows are read for an agent: whatever their columns, and as they are."""

    def read(self, row: Row) -> Task:
        return Task(replace_surrogates(_as_json(row)[:TASK_CHARACTERS]), row.get("prompt"), row)

    def __str__(self) -> str:
        return "rows for the agent"


def _as_json(row: Row) -> str:
    return json.dumps(row, ensure_ascii=False, skipkeys=True, default=lambda value: f"<{type(value).__name__}>")


def plain_messages(messages: Sequence[Message]) -> list[dict[str, str]]:
    """Return messages as reward functions get them: role and content, with a tag such as <image> for media."""

    def tagged(message: Message) -> str:
        texts = message.content.split(MEDIA_MARKER, len(message.media))
        return texts[0] + "".join(f"<{given.kind}>{text}" for given, text in zip(message.media, texts[1:], strict=True))

    return [{"role": message.role, "content": tagged(message)} for message in messages]


@dataclass(frozen=True)
class PromptLayout:
    """How an objective that samples reads one file."""

    name: str  # of the column that holds the prompt
    selection: ColumnSelection
    tools: tuple[dict[str, Any], ...]

    @classmethod
    def detect(cls, rows: list[Row], selection: ColumnSelection, where: str, row_spec: RowSpec) -> "PromptLayout":
        """Find the prompt's column from a file's first rows. `where` names the file and the first of them."""
        selected = selection.readable(rows)
        # A column that is empty in every row is tried last, so that the error can name it.
        for names in (selection.mapping, columns_of(selected), set(columns_of(rows)) - {"user"}):
            if name := next((name for name in ("prompt", "user", *CHATS, "instruction") if name in names), None):
                return cls(name, selection, row_spec.tools)
        if not selected:
            return cls("prompt", selection, row_spec.tools)  # each row will be refused for its own reason
        problem = "the rows have no column named prompt"
        raise advice.unknown_format_error(where, problem, rows, "prompts", advice.likely_question(rows))

    def read(self, raw_row: Row) -> Prompt:
        """Parse one row into its prompt."""
        row = self.selection.apply(raw_row)
        check_unweighted(row, "an objective that samples")
        if (value := row.get(self.name)) is None:
            raise self.selection.missing(self.name)
        if self.name == "prompt" and isinstance(value, str):
            return self._raw_text_prompt(row, raw_row)
        messages = self._messages(row, value)
        content = conversation_of(row, messages)
        for_rewards = plain_messages(content.messages)
        if self.name == "prompt" and not content.media:  # rewards get the row's own messages, with all their keys
            for_rewards = for_rewards[: len(content.messages) - len(messages)] + value
        return Prompt(replace(content, tools=self.tools or content.tools), for_rewards, raw_row)

    def _raw_text_prompt(self, row: Row, raw_row: Row) -> Prompt:
        if self.tools:
            raise BadRow("with tools a prompt must be a list of messages; or set data.columns: {user: prompt}")
        check_raw_text(row)
        return Prompt(row["prompt"], row["prompt"], raw_row)

    def _messages(self, row: Row, value: Any) -> list[Message]:
        messages = (
            alpaca_prompt(row, self.name) if self.name in ("user", "instruction") else read_messages(value, self.name)
        )
        while self.name in CHATS and messages and messages[-1].role == "assistant":
            messages.pop()
        if not messages:
            raise BadRow("it has only the assistant's turns; put a question before them")
        if messages[-1].role == "assistant":
            raise BadRow(
                "the prompt ends with the assistant's turn; to ask it without its last answer, "
                f"set data.columns: {{messages: {self.selection.column(self.name)}}}"
            )
        return messages

    def __str__(self) -> str:
        return f"prompts from the column {self.selection.mapping.get(self.name, self.name)}"
