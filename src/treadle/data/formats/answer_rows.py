"""Rows for supervised fine-tuning: detects a file's format, and reads each row into a record.

To add a format, write its reader, list it in `FORMATS`, and teach `detect_format` its columns.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from treadle.data.formats import advice, pretokenised
from treadle.data.formats.columns import ROW_WEIGHTS, SWITCHES, ColumnSelection, history_of, needs_conversation, scalar
from treadle.data.formats.pretokenised import Pretokenised
from treadle.data.messages.conversation import Conversation, Message, read_answer, read_messages, read_tools
from treadle.data.messages.literals import structured
from treadle.data.messages.parts import MEDIA, MediaQueue, check_weight, first, media_in, text_of
from treadle.data.messages.saved_messages import holds_messages
from treadle.data.messages.vendors.turns import CHATS, role_of
from treadle.data.rows import BadRow, Row, brief
from treadle.recipe.sections.data import JUDGEMENTS, PromptFormat


@dataclass(frozen=True, slots=True)
class PromptCompletion:
    """Raw text, without a chat template. By default only the completion is supervised."""

    prompt: str
    completion: str


@dataclass(frozen=True, slots=True)
class Document:
    """Raw text in which every token is supervised, as in pre-training."""

    text: str


@dataclass(frozen=True, slots=True)
class Segments:
    """Raw text in pieces, each tokenised separately."""

    pieces: tuple[tuple[str, bool], ...]  # (text, whether it is supervised)


Record = Conversation | PromptCompletion | Document | Segments | Pretokenised

_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request"
ALPACA = PromptFormat(
    text=f"{_TASK}, paired with an input that provides further context. {_REQUEST}.\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
    without_input=f"{_TASK}. {_REQUEST}.\n\n### Instruction:\n{{instruction}}\n\n### Response:\n",
    system="{system}\n\n",
)


def conversation_of(row: Row, messages: list[Message]) -> Conversation:
    """Build a conversation from messages and the row's system text, media and tools."""
    if row.get("system") and messages[0].role not in ("system", "developer"):
        messages = [*_system(row["system"]), *messages]
    if not MEDIA.keys().isdisjoint(row) or any(message.media for message in messages):
        messages = _with_media(row, messages)
    return Conversation(tuple(messages), read_tools(row.get("tools")))


def _system(value: Any) -> list[Message]:
    if not isinstance(value, str | list):
        raise BadRow(f"system should be text, not {brief(value)}; if it is no message, set data.columns.system: false")
    messages = read_messages([{"role": "system", "content": value}], "system")
    return [message for message in messages if message.content]


def _with_media(row: Row, messages: list[Message]) -> list[Message]:
    """Give each placeholder its image, video or audio. Media with no placeholder go before the user's first words."""
    supply = MediaQueue(row)
    placed = {given.kind for message in messages for given in message.media if given.value is None}
    in_front = "".join(
        f"<{kind}>" * count
        for kind, count in supply.counts.items()
        if kind not in placed and not any(f"<{kind}>" in message.content for message in messages)
    )
    filled = []
    for message in messages:
        text = message.content
        if message.role == "user":
            text = in_front + text
            in_front = ""
        text, media = supply.fill(text, message.media)
        if media and message.role == "assistant":
            raise BadRow("an answer holds media, which no model could write; move them to the user's turn")
        if message.ranges and text != message.content:
            raise BadRow("a message has both placeholders and weighted parts; give its media as parts too")
        filled.append(replace(message, content=text, media=media))
    supply.check()
    return filled


def check_raw_text(row: Row) -> None:
    """Raise BadRow if a row that is read without a chat template has a column that needs one."""
    column = needs_conversation(row) or next((key for key in MEDIA if media_in(row, key)), None)
    if column:
        key = f"{MEDIA[column]}s" if column in MEDIA else column
        raise BadRow(
            f"has the column {column}, which needs a conversation; name the user's turn in data.columns.user, "
            f"or set data.columns.{key}: false"
        )


def row_weight(row: Row) -> float:
    """Return the factor that a row's own `loss`, `loss_scale` or similar column puts on its loss."""
    weight = 1.0
    for key in ROW_WEIGHTS:
        value = row.get(key)
        if value is None or value == "default" or (key == "loss_mask" and "input_ids" in row):
            continue
        value = scalar(value)
        if key in SWITCHES and value not in (True, False):
            continue  # any other value is a measurement or a name, not a switch
        if key == "weight" and value not in (True, False):
            raise BadRow(
                f"the column weight is {brief(value)}, which may be a weight in the loss or a measurement; in a "
                "data.transform, rename it to loss_weight if it is the first, and remove or rename it if not"
            )
        if not isinstance(value, int | float):
            raise BadRow(
                f"the column {key} is {brief(value)}, and only a number, true or false can weigh a whole row; "
                "remove it in a data.transform, and give each message its weight there"
            )
        check_weight(key, value)
        weight *= value
    check_weight("the row's weight", weight)
    return weight


def check_unweighted(row: Row, loss: str) -> None:
    """Raise BadRow if a row has a weight of its own. `loss` names the loss that cannot use it, for the message."""
    if (weight := row_weight(row)) != 1:
        raise BadRow(
            f"the row has a weight of {weight:g}, which {loss} cannot use; in a data.transform, "
            "remove that column or return None for the row"
        )


def _with_row_weight(record: Record, weight: float) -> Record:
    """Multiply all of a record's loss weights by the row's weight."""
    if weight == 1:
        return record
    if not isinstance(record, Conversation):
        raise BadRow(
            f"the row has a weight of {weight:g}, which only conversations can; make it one with data.columns, "
            "or remove the column in a data.transform"
        )
    messages = []
    for message in record.messages:
        ranges = tuple((start, end, part_weight * weight) for start, end, part_weight in message.ranges)
        messages.append(replace(message, weight=message.weight * weight, ranges=ranges))
    return replace(record, messages=tuple(messages))


def _text_in(row: Row, name: str) -> str:
    """Return a column as text. An integer is accepted, because it has only one spelling, unlike 1.50 or true."""
    return str(row[name]) if type(row.get(name)) is int else text_of(row.get(name, ""), name)


def alpaca_prompt(row: Row, name: str) -> list[Message]:
    """Return the prompt of an Alpaca-style row: its history, then the instruction in column `name` with its input."""
    if holds_messages(row.get(name)):
        return [message.as_context() for message in read_messages(row[name], name)]
    question = "\n".join(filter(None, (_text_in(row, name), _text_in(row, "input"))))
    return [*history_of(row), Message("user", question)]


def _read_exchange(row: Row, user: str = "user", assistant: str = "assistant") -> Record:
    """Read a row with one question and one answer, in these columns."""
    value = row[assistant]
    answer = read_answer(value if holds_messages(value) else _text_in(row, assistant), assistant)
    if answer[0].role != "assistant":
        raise BadRow(f"{assistant} holds a whole conversation; name its column alone, in data.columns.messages")
    return conversation_of(row, [*alpaca_prompt(row, user), *answer])


def formatted_prompt(layout: PromptFormat | str, instruction: str, input: str = "", system: str = "") -> str:
    """Write a prompt as raw text in a `prompt_format`, which is a `PromptFormat` or "alpaca"."""
    layout = ALPACA if isinstance(layout, str) else layout
    text = layout.text
    if not input and layout.without_input:
        text = layout.without_input
    if system:
        text = layout.system + text
    fields = {"instruction": instruction, "input": input, "system": system}
    return re.sub(r"\{(\w+)\}", lambda name: fields.get(name[1], name[0]), text)


def _read_messages(row: Row) -> Record:
    column = next((name for name in CHATS if name in row), None)
    if column is None:
        raise BadRow('the column "messages" is missing or null; fill it in')
    return conversation_of(row, read_messages(row[column], column))


def _read_completion_messages(row: Row) -> Record:
    value = row["prompt"]
    prompt = [Message("user", value)] if isinstance(value, str) else read_messages(value, "prompt")
    context = [message.as_context() for message in prompt]
    return conversation_of(row, context + read_answer(row["completion"], "completion"))


def _read_completion_text(row: Row) -> Record:
    check_raw_text(row)
    return PromptCompletion(text_of(row["prompt"], "prompt"), text_of(row["completion"], "completion"))


def _read_document(row: Row) -> Record:
    return Document(text_of(first(row, "text", "content_split"), "text"))


def _read_segments(row: Row) -> Record:
    pieces = structured(row["segments"], "segments")
    if not isinstance(pieces, list) or not all(isinstance(p, dict) and p.get("label") in (0, 1) for p in pieces):
        raise BadRow(f"segments should be a list of {{text, label}}, each label true or false, not {brief(pieces)}")
    return Segments(tuple((text_of(piece.get("text"), "a segment's text"), bool(piece["label"])) for piece in pieces))


@dataclass(frozen=True)
class AnswerFormat:
    """A row format: the columns that a row must have, and the function that reads it."""

    needs: tuple[str, ...]
    read: Callable[[Row], Record]


FORMATS = {
    "pre-tokenised": AnswerFormat(("input_ids",), pretokenised.read_tokens),
    "messages": AnswerFormat((), _read_messages),
    "Alpaca": AnswerFormat(("instruction", "output"), lambda row: _read_exchange(row, "instruction", "output")),
    "user/assistant": AnswerFormat(("user", "assistant"), _read_exchange),
    "prompt/completion messages": AnswerFormat(("prompt", "completion"), _read_completion_messages),
    "prompt/completion text": AnswerFormat(("prompt", "completion"), _read_completion_text),
    "segments": AnswerFormat(("segments",), _read_segments),
    "text": AnswerFormat((), _read_document),
}
# The columns that are recognised by name, whatever their case or spelling in a file.
KNOWN = frozenset(
    {*pretokenised.COLUMNS, *CHATS, "system", "tools", *MEDIA, "instruction", "input", "history", "output"}
    | {"prompt", "completion", "segments", "text", "content_split"}
    | {"chosen", "rejected", "chosen_messages", "rejected_messages", "label", "kto_tag"}
)


def detect_format(row: Row) -> str | None:
    """Return the name of the first format that a row's columns fit.

    It also names formats that supervised fine-tuning does not read, such as preference pairs. Otherwise a stray `text`
    or `prompt` column in such a row would be trained on.
    """
    chats = row.keys() & CHATS
    if "input_ids" in row:
        return "pre-tokenised"
    if ("rejected" in row or "rejected_messages" in row) and not advice.is_answered(row.get("messages")):
        return "preference"
    if "kto_tag" in row or (
        "label" in row and ("completion" in row or (chats and scalar(row["label"]) in (True, False)))
    ):
        return "KTO"
    if chats:
        return "messages" if len(chats) == 1 else "two chats"
    if "instruction" in row and "output" in row:
        return "Alpaca"
    if "prompt" in row and "completion" in row:
        is_chat = isinstance(row["prompt"], list) or isinstance(row["completion"], list) or role_of(row["completion"])
        return "prompt/completion messages" if is_chat else "prompt/completion text"
    if "segments" in row:
        return "segments"
    if role_of(row) and row.keys() & {"text", "content"}:
        return "single messages"
    return "text" if "text" in row or "content_split" in row else None


@dataclass(frozen=True)
class AnswerLayout:
    """How supervised fine-tuning reads one file."""

    format: str
    selection: ColumnSelection
    prompt_format: PromptFormat | str | None = None
    system: str = ""  # the system text in a `prompt_format`, for rows that have none

    @classmethod
    def detect(cls, rows: list[Row], selection: ColumnSelection, where: str) -> "AnswerLayout":
        """Choose the format that most of a file's first rows have. `where` names the file and the first of them."""
        mapping = selection.mapping
        selected = selection.readable(rows)
        formats = Counter(filter(None, map(detect_format, selected)))
        if mapping.keys() & JUDGEMENTS:
            raise advice.preference_mapping_error(mapping, rows, where)
        if "user" in mapping:
            return cls("user/assistant", selection)
        if not selected:
            return cls("messages", selection)  # each row will be refused for its own reason
        if formats:
            name: str | None = formats.most_common(1)[0][0]
        else:  # a column that is empty in every row still shows the format, so that the error can name it
            name = detect_format(dict.fromkeys([*rows[0], *mapping], "") | selected[0])
        if name not in FORMATS:
            raise advice.not_sft_error(name, rows, selected, where)
        return cls(name, selection)

    def read(self, raw_row: Row) -> Record:
        """Parse one row in this file's format, and apply its weight."""
        row = self.selection.apply(raw_row)
        row_format = FORMATS[self.format]
        if not self.selection.exclusive:
            found = detect_format(row)
            if found not in (self.format, None):
                raise BadRow(f"has the format {found}, but the file's is {self.format}; give each format its own file")
        for name in row_format.needs:
            if name not in row:
                raise self.selection.missing(name)
        record = (
            self._formatted(row, self.prompt_format, *row_format.needs) if self.prompt_format else row_format.read(row)
        )
        return _with_row_weight(record, row_weight(row))

    def _formatted(self, row: Row, layout: PromptFormat | str, user: str, assistant: str) -> Record:
        """Read a row as raw text in a `prompt_format`."""
        if history_of(row):
            raise BadRow("has a history, for which prompt_format has no place; remove prompt_format")
        check_raw_text({column: row[column] for column in MEDIA if column in row})
        system = _text_in(row, "system") or self.system
        prompt = formatted_prompt(layout, _text_in(row, user), _text_in(row, "input"), system)
        return PromptCompletion(prompt, _text_in(row, assistant))

    def __str__(self) -> str:
        raw = ", as raw text in its prompt_format" if self.prompt_format else ""
        return f"{self.format}{self.selection}{raw}"
