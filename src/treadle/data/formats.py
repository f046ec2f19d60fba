"""Which format a file's rows have, and what each row then means. A new format is a reader and a line in `FORMATS`."""

import json
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from typing import Any

from treadle.data import pretokenised
from treadle.data.conversation import Conversation, Message, answer, read_messages, read_tools, text_of
from treadle.data.pretokenised import Tokens
from treadle.data.rows import BadRow, Row, brief, printable
from treadle.errors import InputError
from treadle.recipe.settings import Columns


@dataclass(frozen=True, slots=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True, slots=True)
class Document:
    text: str


Record = Conversation | Completion | Document | Tokens

MEDIA = ("images", "image", "videos", "video", "audios", "audio")
QUESTIONS = ("instruction", "question", "query", "problem", "prompt", "input", "user")
ANSWERS = ("output", "answer", "response", "solution", "completion", "assistant", "target", "chosen")
CHATS = ("messages", "conversations", "conversation", "chosen", "chosen_messages")


def conversation_of(row: Row, messages: list[Message]) -> Conversation:
    if media := next((key for key in MEDIA if row.get(key)), None):
        raise BadRow(f"has media in the column {media}, and only text is supported")
    if text_of(row.get("system", ""), "system") and messages[0].role not in ("system", "developer"):
        messages = [Message("system", row["system"]), *messages]
    return Conversation(tuple(messages), read_tools(row.get("tools")))


def _messages(row: Row) -> Record:
    return conversation_of(row, read_messages(row["messages"], "messages"))


def _exchange(row: Row) -> Record:
    # A whole number has only one spelling, which is not so for 1.50 or true.
    user, reply = (str(row[k]) if type(row[k]) is int else text_of(row[k], k) for k in ("user", "assistant"))
    content, reasoning = answer(reply)
    return conversation_of(row, [Message("user", user), Message("assistant", content, 1, reasoning)])


def _completion_messages(row: Row) -> Record:
    prompt = [replace(message, weight=0) for message in read_messages(row["prompt"], "prompt")]
    if not isinstance(row["completion"], list):
        raise BadRow("prompt is a list of messages, so completion should be one too")
    return conversation_of(row, prompt + read_messages(row["completion"], "completion"))


def _completion_text(row: Row) -> Record:
    return Completion(text_of(row["prompt"], "prompt"), text_of(row["completion"], "completion"))


@dataclass(frozen=True)
class Format:
    needs: tuple[str, ...]
    also: tuple[str, ...]
    read: Callable[[Row], Record]


FORMATS = {
    "pre-tokenised": Format(("input_ids",), pretokenised.COLUMNS, pretokenised.read_tokens),
    "messages": Format(("messages",), ("system", "tools"), _messages),
    "user/assistant": Format(("user", "assistant"), ("system", "tools"), _exchange),
    "prompt/completion messages": Format(("prompt", "completion"), ("system", "tools"), _completion_messages),
    "prompt/completion text": Format(("prompt", "completion"), (), _completion_text),
    "text": Format(("text",), (), lambda row: Document(text_of(row["text"], "text"))),
}

# Shapes that we know and do not read. They are named, so that a stray `text` or `prompt` beside them is not trained on.
REFUSED = {
    "preference": "preference pairs, which are for objective.name: dpo; supervised tuning takes one answer",
    "KTO": "answers labelled good or bad, and supervised tuning would learn the bad ones too; keep only the good "
    "rows and remove the label, or use objective.name: kto",
    "two chats": "more than one conversation each",
    "ShareGPT": "ShareGPT's layout, which is read only through a mapping",
    "Alpaca": "Alpaca's layout, which is read only through a mapping (that leaves out input and history, so join "
    "them to the instruction first)",
    "segments": "segments, which are not supported",
}


def shape(row: Row) -> str | None:
    """The first format that a row's columns fit."""
    names = {key.strip().lower() for key in row}
    fits = {
        "pre-tokenised": "input_ids" in row,
        "preference": bool(names & {"rejected", "rejected_messages"}) and not _is_answered(row.get("messages")),
        "KTO": "kto_tag" in names
        or {"label", "completion"} <= names
        or ("messages" in row and isinstance(row.get("label"), bool)),
        "two chats": len(names & set(CHATS[:3])) > 1,
        "messages": "messages" in row,
        "ShareGPT": bool(names & set(CHATS[1:3])),
        "Alpaca": {"instruction", "output"} <= names,
        "prompt/completion messages": "completion" in row and isinstance(row.get("prompt"), list),
        "prompt/completion text": "completion" in row and "prompt" in row,
        "segments": "segments" in names,
        "text": "text" in row,
    }
    return next((name for name, fit in fits.items() if fit), None)


@dataclass(frozen=True)
class Layout:
    """How one file is read."""

    format: str
    mapping: dict[str, str]  # our name for a column -> the file's; empty where the format was detected
    unused: tuple[str, ...]

    def read(self, row: Row) -> Record:
        row = renamed(row, self.mapping)
        if not self.mapping and (found := shape(row)) not in (self.format, None):
            raise BadRow(f"has the format {found}, but the file's is {self.format}; give each format its own file")
        for name in FORMATS[self.format].needs:
            if name not in row:
                raise BadRow(f"the column {brief(self.mapping.get(name, name))} is missing or null")
        return FORMATS[self.format].read(row)

    def __str__(self) -> str:
        mapping = f" from columns {spell(self.mapping)}" if self.mapping else ""
        return self.format + mapping + (f" (not used: {listed(self.unused)})" if self.unused else "")


def detect(rows: list[Row], columns: Columns | None, where: str) -> Layout:
    """The layout that most of a file's first rows have. `where` names the file and the first of them."""
    present, mapping = check_columns(rows, columns, where)
    rows, have = [renamed(row, {}) for row in rows], f"Its columns are: {listed(present) or 'none'}."
    shapes = Counter(filter(None, (shape(renamed(row, mapping)) for row in rows)))
    name = "user/assistant" if "user" in mapping else next((name for name, _ in shapes.most_common(1)), "")
    if name not in FORMATS:
        problem = f"the rows hold {REFUSED[name]}" if name else "the rows' format is not known"
        raise InputError(f"{where}: {problem}. {have} {'' if name in ('KTO', 'segments') else _advice(rows)}".strip())
    known = {*FORMATS[name].needs, *FORMATS[name].also}
    used = {*mapping.values(), *known & {"tools"}} if mapping else known
    unused = tuple(key for key in present if key not in used and any(key in row for row in rows))
    refuse_lookalikes(unused, used, where)
    return Layout(name, mapping, unused)


def refuse_lookalikes(unused: Iterable[str], known: Container[str], where: str) -> None:
    if alike := next((key for key in unused if key.strip().lower() in known), None):
        raise InputError(f"{where}: the column {brief(alike)} would not be read; name it {alike.strip().lower()}")


def check_columns(rows: list[Row], columns: Columns | None, where: str) -> tuple[list[str], dict[str, str]]:
    """The columns that the rows have, and the recipe's mapping of our names to them."""
    present = list(dict.fromkeys(key for row in rows for key in row))
    mapping = columns.model_dump(exclude_none=True) if columns else {}
    if missing := [column for column in mapping.values() if column not in present]:
        raise InputError(
            f"{where}: data.columns names {listed(missing)}, which the file lacks. "
            f"Its columns are: {listed(present) or 'none'}."
        )
    return present, mapping


def renamed(row: Row, mapping: dict[str, str]) -> Row:
    """The columns that count, under our names. Null is the same as absent."""
    if mapping:
        beside = ("tools", *MEDIA) if "messages" in mapping else ("tools",)
        carried = {key: row.get(key) for key in beside if key not in mapping.values()}
        row = carried | {name: row.get(column) for name, column in mapping.items()}
    return {key: value for key, value in row.items() if value is not None}


def _is_answered(value: Any) -> bool:
    try:
        return read_messages(value, "")[-1].role == "assistant"
    except BadRow:
        return False


def _advice(rows: list[Row]) -> str:
    """The mapping that would work, where the names or values give one away."""
    values = {key: value for row in reversed(rows) for key, value in row.items()}
    names = {key.strip().lower(): key for key in values}

    def find(candidates: tuple[str, ...], kind: type | tuple[type, ...]) -> str | None:
        return next((names[c] for c in candidates if c in names and isinstance(values[names[c]], kind)), None)

    system = {"system": column} if (column := find(("system", "system_prompt"), str)) else {}
    chats = [key for key in (*map(names.get, CHATS), *values) if key and _is_answered(values[key])]
    whole = [key for key in chats if len(read_messages(values[key], "")) > 1]
    options: list[dict[str, Any]] = [
        {**system, "messages": next(iter(whole), None)},
        {"prompt": find((*QUESTIONS, *CHATS[:3]), list), "completion": find(ANSWERS, list)},
        {**system, "user": find(QUESTIONS, str), "assistant": find(ANSWERS, (str, int))},
        {"text": find(("text", "content", "content_split", "document"), str)},
    ]
    if mapping := next((option for option in options if all(option.values())), None):
        return f"To train on them, set data.columns: {spell(mapping)}"
    return "Give messages, prompt and completion, text or input_ids, or set data.columns: {user: A, assistant: B}"


def spell(mapping: dict[str, str]) -> str:
    pairs = (f"{name}: {column if column.isidentifier() else json.dumps(column)}" for name, column in mapping.items())
    return "{" + ", ".join(pairs) + "}"


def listed(columns: list[str] | tuple[str, ...]) -> str:
    names = [printable(name) if name.isidentifier() and len(name) < 60 else brief(name) for name in columns[:20]]
    return ", ".join(names) + (", ..." if len(columns) > 20 else "")
