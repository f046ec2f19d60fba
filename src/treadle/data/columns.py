"""From a file's columns to ours, in the same way for every objective.

A row goes through the recipe's mapping, then through its vendor's layout. Then the columns that belong in the prompt,
such as `system` and `context`, are gathered under one name each.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from treadle.data.layouts import hermes, standard_row
from treadle.data.layouts.turns import CHATS, parsed_list, role_of, without
from treadle.data.literals import structured
from treadle.data.parts import MEDIA, first, media_in
from treadle.data.rows import BadRow, Row, brief, folded, lookup, printable, respelt
from treadle.errors import InputError
from treadle.recipe.data import BESIDE, Columns

SYSTEMS = ("system", "system_prompt", "system_message")
CONTEXTS = ("context", "contexts", "passage")
ROW_WEIGHTS = ("loss", "loss_scale", "loss_weight", "loss_weights", "loss_mask", "sample_weight")
IN_PROMPT = frozenset({*SYSTEMS, *CONTEXTS, "input", "history"})
# The file's columns that each of these keys of `data.columns` replaces, or switches off with `false`.
FOUND_BY_NAME = {
    "system": SYSTEMS,
    "input": ("input", *CONTEXTS),
    "history": ("history",),
    "tools": ("tools", "functions"),
    **{f"{kind}s": (f"{kind}s", kind) for kind in MEDIA.values()},
}
KEPT_BESIDE_A_MAPPING = IN_PROMPT | {"tools", *MEDIA, *ROW_WEIGHTS}
RESPELT = IN_PROMPT | {"response", *ROW_WEIGHTS}
PROMPT_SOURCES = frozenset({"user", "prompt", "instruction", *CHATS})
ANSWERS = ("completion", "chosen", "rejected", "chosen_messages", "rejected_messages", "rejected_response")
ROLE_KEY = re.compile(r"""['"](?:role|from)['"]: ?['"](?:system|user|human|assistant|gpt)['"]""")


@dataclass(frozen=True)
class Selection:
    """Which of a file's columns are read, and under which names."""

    mapping: dict[str, str]  # our name for a column -> the file's name or dotted path
    unread: frozenset[str]  # columns that the mapping has replaced or switched off
    exclusive: bool  # the mapping settles the format, so only what belongs in the prompt is kept beside it
    prints_calls: bool  # the chat template has a syntax of its own for tool calls
    chat_prompts: bool = False  # a text prompt is the user's turn, since the file has a system text or media for it

    @classmethod
    def detect(
        cls, rows: list[Row], columns: Columns | None, where: str, judged: bool, prints_calls: bool
    ) -> "Selection":
        """Check the recipe's mapping against a file's first rows. `judged` rows may have only some columns mapped."""
        mapping = columns.named if columns else {}
        given = columns.model_dump(exclude_none=True) if columns else {}
        unread = {column for name in given for column in FOUND_BY_NAME.get(name, ())}
        if mapping.keys() & PROMPT_SOURCES:
            unread |= PROMPT_SOURCES
        exclusive = not judged and any(name not in BESIDE for name in mapping)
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
        with suppress(BadRow):  # the row will be refused when it is read
            return replace(self, chat_prompts=any(map(needs_conversation, selected)))
        return self

    def readable(self, rows: list[Row]) -> list[Row]:
        """Apply the selection to each row, and leave out those that it refuses."""
        selected = []
        for row in rows:
            with suppress(BadRow):
                selected.append(self.apply(row))
        return selected

    def apply(self, given: Row) -> Row:
        """Return a row's columns under our names. Null is the same as absent."""
        row = self._mapped(given)
        row = _with_system(row)
        row = _with_turns(row)
        if self.prints_calls:
            row = hermes.row(row)
        if "user" in self.mapping or ("instruction" in given and "instruction" not in self.unread):
            row = self._with_question(row)
        return self._with_text_prompt(row) if isinstance(row.get("prompt"), str) else row

    def _mapped(self, given: Row) -> Row:
        row = {key: value for key, value in given.items() if value is not None and key != "user"}
        if not self.mapping and not self.unread:
            return standard_row(respelt(row, RESPELT))
        named = {name: value for name, path in self.mapping.items() if (value := lookup(given, path)) is not None}
        entered = IN_PROMPT & {path.partition(".")[0] for path in self.mapping.values()}
        rest = respelt(without(row, *self.mapping, *self.mapping.values(), *entered), RESPELT)
        row = standard_row(without(rest, *self.unread) | named)
        # A mapping may also name a column that only the vendor's layout has made, such as `chosen`.
        made = {
            name: row[path] for name, path in self.mapping.items() if path in row.keys() - given.keys() - set(named)
        }
        if self.exclusive:
            # Beside an `output` that is not the answer, `input` is half of a test case.
            tests = ("input",) if "output" in row and self.mapping.get("user") != "instruction" else ()
            kept = KEPT_BESIDE_A_MAPPING.difference(tests) | set(named)
            row = {key: value for key, value in row.items() if key in kept}
        return without(row, *self.unread.difference(named)) | made

    def _with_question(self, row: Row) -> Row:
        """Gather under `input` all that follows the question in the user's turn."""
        name = "user" if "user" in self.mapping else "instruction"
        question = str(row.get(name, ""))
        if "input" not in self.mapping:
            extra = row.get("input", "")
            if name == "user" and not (isinstance(extra, str) and extra not in question):
                extra = ""
            if context := _context(row, question, strict=name == "user" or row.keys().isdisjoint({"prompt", *CHATS})):
                extra = f"{extra}\n{context}" if extra != "" else context
            row = row | {"input": extra}
        if name == "user" and "history" not in self.mapping and not parsed_list(row.get("history")):
            row = without(row, "history")  # such as a patient's
        if row.get("input"):
            row = {name: ""} | row
        if "response" in row and name == "instruction" and not row.keys() & {"output", "completion"}:
            row = row | {"output": row["response"]}
        return row

    def _with_text_prompt(self, row: Row) -> Row:
        prompt = row["prompt"]
        context = _context(row, prompt, strict=False)
        if self.chat_prompts:
            return row | {"prompt": [{"role": "user", "content": f"{prompt}\n{context}" if context else prompt}]}
        # Raw text is continued from its last word, so its context goes in front.
        return row | {"prompt": f"{context}\n{prompt}"} if context else row

    def column(self, name: str) -> str:
        """Return the file's name for one of our columns, in quotes."""
        return brief(self.mapping.get(name, name))

    def missing(self, name: str) -> BadRow:
        return BadRow(f"the column {self.column(name)} is missing or null; fill it in, or name another in data.columns")

    def __str__(self) -> str:
        return f" from columns {spell(self.mapping)}" if self.mapping else ""


def needs_conversation(row: Row) -> str | None:
    """Name a column for which a row's text prompt has no place: its system text or its media."""
    if not isinstance(prompt := row.get("prompt"), str):
        return None
    system = row.get("system", "")
    if not isinstance(system, str) or system.strip() not in prompt:
        return "system"
    return next((column for column in MEDIA if media_in(row, column)), None)


def _with_system(row: Row) -> Row:
    system = next((row[name] for name in SYSTEMS if row.get(name) not in (None, "", [])), None)
    if system is None:
        return without(row, "system") if "system" in row else row
    blocks = parsed_list(system)
    if blocks and all(isinstance(block, dict) and "text" in block for block in blocks):
        system = blocks
    return row | {"system": system}


def _context(row: Row, question: str, strict: bool) -> str:
    """Return the text of a row's context columns, less any that the question quotes already.

    Beside a finished prompt a context that is not text is for the rewards. Beside a bare question it is refused.
    """
    texts = []
    for name in CONTEXTS:
        value = row.get(name, [])
        passages = parsed_list(value) if name == "contexts" else []
        for passage in passages or (value if isinstance(value, list) else [value]):
            if strict and not isinstance(passage, str):
                raise BadRow(
                    f"{name} should be text, not {brief(value)}; name a text inside it, as in data.columns.input: "
                    f"{name}.KEY, or leave it out of the prompt with data.columns.input: false"
                )
            if isinstance(passage, str) and passage.strip() not in question:
                texts.append(passage)
    return "\n".join(texts)


def _with_turns(row: Row) -> Row:
    """Parse the prompt and the answers where they are messages that were saved as text, as in a CSV file."""
    if (prompt := _turns(row.get("prompt"), "prompt")) and isinstance(prompt, list):
        row = row | {"prompt": prompt}
    question = first(row, "user", "prompt", "instruction")
    in_chat = isinstance(question, list) or bool(row.keys() & CHATS)
    for name in ANSWERS:
        if name == "completion" and not in_chat and not row.keys() & {"label", "kto_tag"}:
            continue
        if (turns := _turns(row.get(name), name)) is None:
            continue
        # A dialogue that does not hold the question is an answer to it: the task is to write dialogues.
        dialogue = isinstance(turns, list) and role_of(turns[0]) != "assistant"
        if in_chat or question is None or not dialogue or any(str(question).strip() in _said(one) for one in turns):
            row = row | {name: turns}
    return row


def _said(message: Any) -> str:
    content = first(message, "content", "value") if isinstance(message, dict) else None
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def _turns(value: Any, column: str) -> Any:
    """Return the message or the list of messages that a text spells, or None if it is any other text."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")) or text[-1] not in "]}":
        return None
    try:
        parsed = structured(text, column)
    except BadRow:
        if text.startswith("[{") and text.endswith("}]") and ROLE_KEY.search(text):
            raise  # damaged messages, whose brackets must not be trained as text
        return None
    head = parsed[0] if isinstance(parsed, list) and parsed else parsed
    is_message = role_of(head) and head.keys() & {"content", "value", "parts", "tool_calls"}
    return parsed if is_message and (isinstance(parsed, list) or role_of(head) == "assistant") else None


def columns_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def find_column(names: Iterable[str], wanted: Iterable[str]) -> str | None:
    """Return the column with the earliest of the `wanted` names, whatever its letter case."""
    spellings = {folded(name): name for name in names}
    return next((spellings[name] for name in wanted if name in spellings), None)


def spell(mapping: dict[str, str]) -> str:
    """Write a mapping as a recipe would have it."""
    return "{" + ", ".join(f"{name}: {_yaml(column)}" for name, column in mapping.items()) + "}"


def _yaml(column: str) -> str:
    plain = re.fullmatch(r"[^\W\d][\w.]*", column) and column.lower() not in ("true", "false", "null", "yes", "no")
    return column if plain else json.dumps(column)


def listed(columns: list[str] | tuple[str, ...]) -> str:
    """Write columns' names for a message."""
    names = [printable(name) if name.isidentifier() and len(name) < 60 else brief(name) for name in columns[:20]]
    return ", ".join(names) + (", ..." if len(columns) > 20 else "")
