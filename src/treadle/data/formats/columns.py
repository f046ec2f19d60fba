"""Maps a file's columns to treadle's, in the same way for every objective.

A row first goes through the recipe's `data.columns`, and then through its vendor's layout. Then the columns that belong
in the prompt, such as `system` and `context`, are gathered under one name each.
"""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from treadle.data.messages.conversation import Message, read_history
from treadle.data.messages.literals import lookup
from treadle.data.messages.parts import MEDIA, media_in
from treadle.data.messages.saved_messages import ANSWERS, QUESTIONS, holds_messages, with_messages
from treadle.data.messages.vendors import hermes, standard_row
from treadle.data.messages.vendors.turns import CHATS, parsed_list, without
from treadle.data.rows import BadRow, Row, brief, folded, parse_json, with_wanted_names
from treadle.recipe.sections.data import BESIDE, Columns
from treadle.runtime.errors import InputError
from treadle.runtime.terminal import printable

SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
CONTEXTS = ("context", "contexts", "passage")
INPUTS = ("input", *CONTEXTS)
SWITCHES = ("loss", "train", "trainable")  # these weight a row only when they are true or false
ROW_WEIGHTS = (*SWITCHES, "weight", "loss_scale", "loss_weight", "loss_weights", "loss_mask", "sample_weight")
IN_PROMPT = frozenset({*SYSTEMS, *INPUTS, "history"})
# The file's columns that each of these keys of `data.columns` replaces, or switches off with `false`.
FOUND_BY_NAME = {
    "system": SYSTEMS,
    "input": INPUTS,
    "history": ("history",),
    "tools": ("tools", "functions"),
    **{f"{kind}s": (f"{kind}s", kind) for kind in MEDIA.values()},
}
KEPT_BESIDE_A_MAPPING = IN_PROMPT | {"tools", *MEDIA, *ROW_WEIGHTS}
RESPELT = IN_PROMPT | {"response", *ROW_WEIGHTS}
PROMPT_SOURCES = frozenset({*QUESTIONS, *CHATS})
QUOTING_FRACTION = 0.9  # A file's questions quote a column if they contain its text in this fraction of the first rows.


@dataclass(frozen=True)
class ColumnSelection:
    """Which of a file's columns are read, and under which names."""

    mapping: dict[str, str]  # treadle's name for a column -> the file's name or dotted path
    unread: frozenset[str]  # columns that the mapping has replaced or switched off
    exclusive: bool  # whether the mapping decides the format, so that only the prompt's columns are kept beside it
    prints_calls: bool  # whether the chat template has its own syntax for tool calls
    chat_prompts: bool = False  # whether a text prompt is the user's turn, as other columns need a conversation
    quoted: frozenset[tuple[str, str]] = frozenset()  # (a question's column, a column whose text it already has)

    @classmethod
    def detect(
        cls, rows: list[Row], columns: Columns | None, where: str, preference: bool, prints_calls: bool
    ) -> "ColumnSelection":
        """Build the selection from the recipe's mapping and a file's first rows. Raise InputError if they disagree.

        With `preference`, the mapping may name only some of the columns.
        """
        mapping = columns.named if columns else {}
        settings = columns.model_dump(exclude_none=True) if columns else {}
        unread = {column for name in settings for column in FOUND_BY_NAME.get(name, ())}
        if mapping.keys() & PROMPT_SOURCES:
            unread |= PROMPT_SOURCES
        exclusive = not preference and any(name not in (*BESIDE, "input", "history") for name in mapping)
        self = cls(mapping, frozenset(unread), exclusive, prints_calls)

        selected = self.readable(rows)
        present = columns_of(rows)
        optional = {name for name in ("input", "history", "system", "tools") if mapping.get(name) == name}
        missing = [
            column
            for name, column in mapping.items()
            if column not in present and name not in optional and selected and not any(name in row for row in selected)
        ]
        if missing:
            raise InputError(
                f"{where}: data.columns names {listed(missing)}, which the file lacks. "
                f"Its columns are: {listed(present) or 'none'}."
            )

        named = []
        for row in rows:
            with suppress(BadRow):  # the row will be refused when it is read
                named.append(self._named(row))
        found_by_name = ("system",) if "input" in mapping else ("system", *INPUTS)
        self = replace(self, quoted=_quoted_columns(named, found_by_name))
        if any(_is_measurement(row["weight"]) for row in named if "weight" in row):
            self = replace(self, unread=self.unread | {"weight"})
        with suppress(BadRow):
            return replace(self, chat_prompts=any(map(needs_conversation, self.readable(rows))))
        return self

    def readable(self, rows: list[Row]) -> list[Row]:
        """Apply the selection to each row, and leave out those that it refuses."""
        selected = []
        for row in rows:
            with suppress(BadRow):
                selected.append(self.apply(row))
        return selected

    def apply(self, raw_row: Row) -> Row:
        """Return a row with its columns under treadle's names. A null column counts as absent."""
        named = self._named(raw_row)
        row = self._with_text_prompt(named) if isinstance(named.get("prompt"), str) else named
        if "user" in self.mapping:
            return self._with_question(row, "user")
        if "instruction" in raw_row and "instruction" not in self.unread:
            return self._with_question(row, "instruction")
        return row

    def _named(self, raw_row: Row) -> Row:
        row = self._mapped(raw_row)
        row = _with_system(row)
        row = with_messages(row)
        return hermes.row(row) if self.prints_calls else row

    def _mapped(self, raw_row: Row) -> Row:
        """Apply the recipe's mapping and the vendor's layout."""
        row = {key: value for key, value in raw_row.items() if value is not None and key != "user"}
        if not self.mapping and not self.unread:
            return standard_row(with_wanted_names(row, RESPELT))
        named = {name: value for name, path in self.mapping.items() if (value := lookup(raw_row, path)) is not None}
        nested_parents = IN_PROMPT & {path.partition(".")[0] for path in self.mapping.values()}
        rest = with_wanted_names(without(row, *self.mapping, *self.mapping.values(), *nested_parents), RESPELT)
        row = standard_row(without(rest, *self.unread) | named)
        # A mapping may also name a column that only the vendor's layout has made, such as `chosen`.
        derived = {
            name: row[path] for name, path in self.mapping.items() if path in row.keys() - raw_row.keys() - set(named)
        }
        if self.exclusive:
            kept = KEPT_BESIDE_A_MAPPING | set(named)
            row = {key: value for key, value in row.items() if key in kept}
        return without(row, *self.unread.difference(named)) | derived

    def _with_question(self, row: Row, name: str) -> Row:
        """Gather under `input` the texts that follow the question, in column `name`, in the user's turn."""
        if not isinstance(row.get(name), list):  # a list of messages is complete as it is
            finished = self.mapping.get(name) == "prompt" or (name != "user" and row.keys() & {"prompt", *CHATS})
            row = row | {"input": self._inputs(row, name, strict=not finished)}
        if name == "user" and "history" not in self.mapping and not parsed_list(row.get("history")):
            row = without(row, "history")  # it is no conversation, but something like a patient's history
        if row.get("input"):
            row = {name: ""} | row
        if "response" in row and name == "instruction" and not row.keys() & {"output", "completion"}:
            row = row | {"output": row["response"]}
        return row

    def _with_text_prompt(self, row: Row) -> Row:
        """Add the row's input, context and history to a prompt that is a string."""
        prompt = row["prompt"]
        inputs = self._inputs(row, "prompt", strict=False)
        if isinstance(row.get("system"), str) and self._is_quoted(row, "prompt", "system", row["system"]):
            row = without(row, "system")
        if self.chat_prompts or (inputs and any(holds_messages(row.get(name)) for name in ANSWERS)):
            question = {"role": "user", "content": f"{prompt}\n{inputs}" if inputs else prompt}
            return row | {"prompt": [*_earlier_turns(row), question]}
        # Raw text is continued from its last word, so its context goes in front.
        return row | {"prompt": f"{inputs}\n{prompt}"} if inputs else row

    def _inputs(self, row: Row, question: str, strict: bool) -> str:
        """Return the text of a row's input and context columns, except those that the question already quotes.

        With `strict`, as beside a bare question, a value that is not text is refused. Beside a finished prompt it is
        left for the reward functions.
        """
        texts = []
        for name in INPUTS:
            passages = _passages(row, name)
            if passages is None and (strict or name in self.mapping):
                column = self.mapping.get(name, name)
                raise BadRow(
                    f"{column} should be text, not {brief(row[name])}; name a text inside it, as in "
                    f"data.columns.input: {column}.KEY, make it text in a data.transform, or leave it out with "
                    "data.columns.input: false"
                )
            texts += [text for text in passages or () if not self._is_quoted(row, question, name, text)]
        return "\n".join(texts)

    def _is_quoted(self, row: Row, question: str, name: str, text: str) -> bool:
        return (question, name) in self.quoted and text.strip() in str(row.get(question, ""))

    def column(self, name: str) -> str:
        """Return the file's name for one of our columns, in quotes."""
        return brief(self.mapping.get(name, name))

    def missing(self, name: str) -> BadRow:
        """Return the error for a row that lacks this column."""
        return BadRow(f"the column {self.column(name)} is missing or null; fill it in, or name another in data.columns")

    def __str__(self) -> str:
        return f" from columns {spell(self.mapping)}" if self.mapping else ""


def needs_conversation(row: Row) -> str | None:
    """Return a column that a raw-text prompt has no place for (system text, history or media), or None."""
    if not isinstance(row.get("prompt"), str):
        return None
    if str(row.get("system", "")).strip():
        return "system"
    if parsed_list(row.get("history")):
        return "history"
    return next((column for column in MEDIA if media_in(row, column)), None)


def history_of(row: Row) -> list[Message]:
    try:
        return read_history(row.get("history"))
    except BadRow as problem:
        raise BadRow(f"{problem}; if it is no earlier conversation, set data.columns.history: false") from None


def _earlier_turns(row: Row) -> list[Row]:
    """Return the history before a text prompt, as message dictionaries."""
    history = parsed_list(row.get("history"))
    if all(isinstance(turn, dict) for turn in history):
        return history
    return [{"role": message.role, "content": message.content} for message in history_of(row)]


def scalar(value: Any) -> Any:
    """Parse a table cell's text as a number or a boolean. Return any other value unchanged."""
    if isinstance(value, str):
        with suppress(BadRow):
            return parse_json(value.lower())
    return value


def _is_measurement(weight: Any) -> bool:
    """Return whether a row's `weight` cannot be a loss weight, and so is something else, such as kilograms."""
    number = scalar(weight)
    return not isinstance(number, int | float) or not 0 <= number <= 1


def _with_system(row: Row) -> Row:
    """Put a row's system text under `system`, whichever of its usual names the column has."""
    system = next((row[name] for name in SYSTEMS if row.get(name) not in (None, "", [])), None)
    if system is None:
        return without(row, "system") if "system" in row else row
    blocks = parsed_list(system)
    if blocks and all(isinstance(block, dict) and "text" in block for block in blocks):
        system = blocks
    return row | {"system": system}


def _passages(row: Row, name: str) -> list[str] | None:
    """Return the texts of a column that belongs in the prompt, or None if it holds something else."""
    value = row.get(name, "")
    if type(value) in (int, float):
        return [] if isinstance(value, float) and math.isnan(value) else [str(value)]  # NaN is pandas's null
    if name in CONTEXTS and (value in ([], "[]") or parsed_list(value)):
        passages = parsed_list(value)
        if all(isinstance(passage, str) for passage in passages):
            return [passage for passage in passages if passage.strip()]
    if not isinstance(value, str):
        return None
    return [value] if (value if name == "input" else value.strip()) else []


def _quoted_columns(rows: list[Row], names: tuple[str, ...]) -> frozenset[tuple[str, str]]:
    """Return the pairs (question's column, one of `names`) where nearly every question contains the other's text."""
    quoted = set()
    for question, name in product(QUESTIONS, names):
        with_question = [row for row in rows if isinstance(row.get(question), str)]
        pairs = [(text.strip(), row[question]) for row in with_question for text in _passages(row, name) or ()]
        found = [(text, question_text) for text, question_text in pairs if text in question_text]
        # A word or two may be there by chance, as `negative` is in "Is it positive or negative?".
        many = len({text for text, _ in found}) >= 5
        deliberate = many or any(
            len(text) >= 20 or f"\n{text}\n" in f"\n{question_text}\n" for text, question_text in found
        )
        if deliberate and len(found) >= QUOTING_FRACTION * len(pairs):
            quoted.add((question, name))
    return frozenset(quoted)


def columns_of(rows: Iterable[Row]) -> list[str]:
    """Return the names of all the rows' columns, in order of first appearance."""
    return list(dict.fromkeys(key for row in rows for key in row))


def find_column(names: Iterable[str], wanted: Iterable[str]) -> str | None:
    """Return the column with the earliest of the `wanted` names, whatever its letter case."""
    spellings = {folded(name): name for name in names}
    return next((spellings[name] for name in wanted if name in spellings), None)


def spell(mapping: dict[str, str]) -> str:
    """Format a column mapping as it is written in a recipe."""
    return "{" + ", ".join(f"{name}: {_yaml(column)}" for name, column in mapping.items()) + "}"


def _yaml(column: str) -> str:
    plain = re.fullmatch(r"[^\W\d][\w.]*", column) and column.lower() not in ("true", "false", "null", "yes", "no")
    return column if plain else json.dumps(column)


def listed(columns: list[str] | tuple[str, ...]) -> str:
    """Format column names for an error message."""
    names = [printable(name) if name.isidentifier() and len(name) < 60 else brief(name) for name in columns[:20]]
    return ", ".join(names) + (", ..." if len(columns) > 20 else "")
