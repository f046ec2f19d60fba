"""Which format a file's rows have, and what each row then means. A new format is a reader and a line in `FORMATS`."""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from treadle.data import pretokenised
from treadle.data.conversation import Conversation, Message, exchange, read_history, read_messages, read_tools
from treadle.data.parts import MEDIA, Supply, first, text_of
from treadle.data.pretokenised import Tokens
from treadle.data.rows import BadRow, Row, brief, printable
from treadle.errors import InputError
from treadle.recipe.data import Columns, PromptFormat


@dataclass(frozen=True, slots=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True, slots=True)
class Document:
    text: str


@dataclass(frozen=True, slots=True)
class Segments:
    pieces: tuple[tuple[str, bool], ...]  # each is tokenised alone, and supervised or not


Record = Conversation | Completion | Document | Segments | Tokens

QUESTIONS = ("instruction", "question", "query", "problem", "prompt", "input", "user")
ANSWERS = ("output", "answer", "response", "solution", "completion", "assistant", "target", "chosen")
CHATS = ("messages", "conversations", "conversation", "chosen", "chosen_messages")
BESIDE = ("system", "tools", *MEDIA)
IN_FRONT = "in front"  # a key in a row: the kinds of media whose columns the recipe has named
_TASK = "Below is an instruction that describes a task"
_WISH = "Write a response that appropriately completes the request"
ALPACA = PromptFormat(
    text=f"{_TASK}, paired with an input that provides further context. {_WISH}.\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
    without_input=f"{_TASK}. {_WISH}.\n\n### Instruction:\n{{instruction}}\n\n### Response:\n",
    system="{system}\n\n",
)


def conversation_of(row: Row, messages: list[Message]) -> Conversation:
    if text_of(row.get("system", ""), "system") and messages[0].role not in ("system", "developer"):
        messages = [Message("system", row["system"]), *messages]
    if not MEDIA.keys().isdisjoint(row) or any(message.media for message in messages):
        messages = _with_media(row, messages)
    return Conversation(tuple(messages), read_tools(row.get("tools")))


def _with_media(row: Row, messages: list[Message]) -> list[Message]:
    supply, filled = Supply(row), []
    placed = {given.kind for message in messages for given in message.media if given.value is None}
    unplaced = [
        f"<{kind}>" * supply.counts.get(kind, 0)
        for kind in row.get(IN_FRONT, ())
        if kind not in placed and not any(f"<{kind}>" in message.content for message in messages)
    ]
    for message in messages:
        text = "".join(unplaced) + message.content if message.role == "user" else message.content
        text, media = supply.fill(text, message.media)
        if media and message.role == "assistant":
            raise BadRow("an answer holds media, which no model could write")
        if message.stretches and text != message.content:
            raise BadRow("a message has both placeholders and weighted parts; give its media as parts too")
        unplaced = [] if message.role == "user" else unplaced
        filled.append(replace(message, content=text, media=media))
    supply.check()
    return filled


def refuse_media(row: Row) -> None:
    if column := next((key for key in MEDIA if row.get(key)), None):
        raise BadRow(f"has media in the column {column}, which need a conversation; set data.columns: {{user: ...}}")


def _words(row: Row, name: str) -> str:
    # A whole number has only one spelling, which is not so for 1.50 or true.
    return str(row[name]) if type(row.get(name)) is int else text_of(row.get(name, ""), name)


def asked_in(row: Row, name: str) -> list[Message]:
    """Alpaca's history and its last question, whose instruction is in the column `name`."""
    question = "\n".join(filter(None, (_words(row, name), _words(row, "input"))))
    return [*read_history(row.get("history")), Message("user", question)]


def _exchange(row: Row, user: str = "user", assistant: str = "assistant") -> Record:
    *history, question = asked_in(row, user)
    return conversation_of(row, [*history, *exchange(question.content, _words(row, assistant))])


def _formatted(row: Row, layout: PromptFormat, user: str, assistant: str) -> Record:
    if read_history(row.get("history")):
        raise BadRow("has a history, for which prompt_format has no place")
    refuse_media(row)
    fields = {"instruction": _words(row, user), "input": _words(row, "input"), "system": _words(row, "system")}
    text = layout.system * bool(fields["system"]) + ((not fields["input"] and layout.without_input) or layout.text)
    return Completion(re.sub(r"\{(\w+)\}", lambda name: fields.get(name[1], name[0]), text), _words(row, assistant))


def _messages(row: Row) -> Record:
    if (column := next((name for name in CHATS[:3] if name in row), None)) is None:
        raise BadRow('the column "messages" is missing or null')
    return conversation_of(row, read_messages(row[column], column))


def _completion_messages(row: Row) -> Record:
    prompt = [message.as_context() for message in read_messages(row["prompt"], "prompt")]
    if not isinstance(row["completion"], list):
        raise BadRow("prompt is a list of messages, so completion should be one too")
    return conversation_of(row, prompt + read_messages(row["completion"], "completion"))


def _completion_text(row: Row) -> Record:
    refuse_media(row)
    return Completion(text_of(row["prompt"], "prompt"), text_of(row["completion"], "completion"))


def _segments(row: Row) -> Record:
    pieces = row["segments"]
    if not isinstance(pieces, list) or not all(isinstance(p, dict) and p.get("label") in (0, 1) for p in pieces):
        raise BadRow(f"segments should be a list of {{text, label}}, each label true or false, not {brief(pieces)}")
    return Segments(tuple((text_of(piece.get("text"), "a segment's text"), bool(piece["label"])) for piece in pieces))


@dataclass(frozen=True)
class Format:
    needs: tuple[str, ...]
    also: tuple[str, ...]
    read: Callable[[Row], Record]


FORMATS = {
    "pre-tokenised": Format(("input_ids",), pretokenised.COLUMNS, pretokenised.read_tokens),
    "messages": Format((), (*CHATS[:3], *BESIDE), _messages),
    "Alpaca": Format(
        ("instruction", "output"), ("input", "history", *BESIDE), lambda row: _exchange(row, "instruction", "output")
    ),
    "user/assistant": Format(("user", "assistant"), ("input", "history", *BESIDE), _exchange),
    "prompt/completion messages": Format(("prompt", "completion"), BESIDE, _completion_messages),
    "prompt/completion text": Format(("prompt", "completion"), (), _completion_text),
    "segments": Format(("segments",), (), _segments),
    "text": Format(
        (), ("text", "content_split"), lambda row: Document(text_of(first(row, "text", "content_split"), "text"))
    ),
}
# Shapes that we know and do not read. They are named, so that a stray `text` or `prompt` beside them is not trained on.
REFUSED = {
    "preference": "preference pairs, which are for objective.name: dpo; supervised tuning takes one answer",
    "KTO": "answers labelled good or bad, and supervised tuning would learn the bad ones too; keep only the good "
    "rows and remove the label, or use objective.name: kto",
    "two chats": "more than one conversation each",
}
KNOWN = frozenset(
    {name for kind in FORMATS.values() for name in (*kind.needs, *kind.also)} - {"user", "assistant"}
    | {"chosen", "rejected", "chosen_messages", "rejected_messages", "label", "kto_tag"}
)


def shape(row: Row) -> str | None:
    """The first format that a row's columns fit."""
    chats = row.keys() & CHATS[:3]
    if "input_ids" in row:
        return "pre-tokenised"
    if ("rejected" in row or "rejected_messages" in row) and not _is_answered(row.get("messages")):
        return "preference"
    if "kto_tag" in row or ("label" in row and ("completion" in row or (chats and row["label"] in LABELS))):
        return "KTO"
    if chats:
        return "messages" if len(chats) == 1 else "two chats"
    if "instruction" in row and "output" in row:
        return "Alpaca"
    if "prompt" in row and "completion" in row:
        return "prompt/completion messages" if isinstance(row["prompt"], list) else "prompt/completion text"
    return "segments" if "segments" in row else "text" if "text" in row or "content_split" in row else None


LABELS = (True, False, "true", "false", "True", "False", "TRUE", "FALSE")


@dataclass(frozen=True)
class Layout:
    """How one file is read."""

    format: str
    mapping: dict[str, str]  # our name for a column -> the file's; empty where the format was detected
    unused: tuple[str, ...]
    prompt_format: PromptFormat | None = None

    def read(self, row: Row) -> Record:
        row, kind = renamed(row, self.mapping), FORMATS[self.format]
        if not decides(self.mapping) and (found := shape(row)) not in (self.format, None):
            raise BadRow(f"has the format {found}, but the file's is {self.format}; give each format its own file")
        for name in kind.needs:
            if name not in row and not (name in ("instruction", "user") and row.get("input")):
                raise BadRow(f"the column {brief(self.mapping.get(name, name))} is missing or null")
        return _formatted(row, self.prompt_format, *kind.needs) if self.prompt_format else kind.read(row)

    def __str__(self) -> str:
        mapping = f" from columns {spell(self.mapping)}" if self.mapping else ""
        raw = ", as raw text in its prompt_format" if self.prompt_format else ""
        return self.format + mapping + raw + (f" (not used: {listed(self.unused)})" if self.unused else "")


def detect(rows: list[Row], columns: Columns | None, where: str, written: PromptFormat | str | None = None) -> Layout:
    """The layout that most of a file's first rows have. `where` names the file and the first of them."""
    present, mapping = check_columns(rows, columns, where)
    rows, have = [renamed(row, {}) for row in rows], f"Its columns are: {listed(present) or 'none'}."
    shapes = Counter(filter(None, (shape(renamed(row, mapping)) for row in rows)))
    name = "user/assistant" if "user" in mapping else next((name for name, _ in shapes.most_common(1)), "")
    name = "KTO" if "label" in mapping else "preference" if "rejected" in mapping else name
    if name not in FORMATS:
        problem = f"the rows hold {REFUSED[name]}" if name else "the rows' format is not known"
        raise InputError(f"{where}: {problem}. {have} {'' if name == 'KTO' else _advice(rows)}".strip())
    if written and name not in ("Alpaca", "user/assistant"):
        raise InputError(f"{where}: prompt_format is for instructions, but the rows' format is {name}. {have}")
    known = {*FORMATS[name].needs, *FORMATS[name].also}
    used = {*mapping.values(), *(key for row in rows for key in renamed(row, mapping).keys() & known - set(mapping))}
    unused = tuple(key for key in present if key not in used and any(key in row for row in rows))
    return Layout(name, mapping, unused, ALPACA if isinstance(written, str) else written)


def check_columns(rows: list[Row], columns: Columns | None, where: str) -> tuple[list[str], dict[str, str]]:
    """The columns that the rows have, and the recipe's mapping of our names to them."""
    present = list(dict.fromkeys(key for row in rows for key in row))
    mapping = columns.named if columns else {}
    optional = {name for name in ("input", "history", "system", "tools") if mapping.get(name) == name}
    if missing := [column for column in mapping.values() if column not in present and column not in optional]:
        raise InputError(
            f"{where}: data.columns names {listed(missing)}, which the file lacks. "
            f"Its columns are: {listed(present) or 'none'}."
        )
    return present, mapping


def decides(mapping: dict[str, str]) -> bool:
    """Whether it settles the format, and so which columns count."""
    return any(name not in BESIDE for name in mapping)


def renamed(row: Row, mapping: dict[str, str], alone: bool = True) -> Row:
    """The columns that count, under our names: the mapping's `alone`, if it decides. Null is the same as absent."""
    if mapping:
        ours = {name: row.get(column) for name, column in mapping.items()}
        said = "".join(value for value in ours.values() if isinstance(value, str))
        chat = any(isinstance(value, list) for name, value in ours.items() if name != "history") or "messages" in ours
        beside = ["tools", *(column for column, kind in MEDIA.items() if chat or f"<{kind}>" in said)]
        carried = {key: row.get(key) for key in (beside if alone and decides(mapping) else row)}
        front = [MEDIA[name] for name in mapping if name in MEDIA]
        row = {k: v for k, v in carried.items() if k not in mapping.values()} | ours | {IN_FRONT: front or None}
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
        {"text": find(("text", "content", "document"), str)},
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
