"""Rows whose answers have been judged: a chosen one beside a rejected one, or one that is labelled good or bad."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.data.conversation import Conversation, Message, read_messages
from treadle.data.formats import (
    CHATS,
    QUESTIONS,
    Completion,
    asked_in,
    check_columns,
    conversation_of,
    listed,
    refuse_media,
    renamed,
    spell,
)
from treadle.data.rows import BadRow, Row, brief
from treadle.data.sample import GOOD, Sample
from treadle.errors import InputError
from treadle.recipe.data import Columns

SYNONYMS = {
    **{"chosen_messages": "chosen", "rejected_messages": "rejected", "kto_tag": "label"},
    **dict.fromkeys(["output", "assistant"], "completion"),
}
LABELS = {True: True, False: False, "true": True, "false": False, "1": True, "0": False}


@dataclass(frozen=True, slots=True)
class Judged:
    answers: tuple[Conversation | Completion, ...]  # each after its prompt. Only the answer is scored
    good: bool | None = None

    def marked(self, samples: list[Sample]) -> list[Sample]:
        """Its tokenised answers. A message's own weight means nothing here."""
        values = {} if self.good is None else {GOOD: np.array([self.good], np.float32)}
        return [replace(s, weights=np.sign(s.weights), values=values) for s in samples]


@dataclass(frozen=True)
class JudgedLayout:
    paired: bool
    mapping: dict[str, str]
    prompted: bool = False  # the file has a column for the prompt, so a row without one is not taken to imply it

    @classmethod
    def detect(cls, rows: list[Row], columns: Columns | None, where: str, paired: bool) -> "JudgedLayout":
        present, mapping = check_columns(rows, columns, where)
        self = cls(paired, mapping)
        names = {name for row in rows for name in self._ours(row)}
        have = f"Its columns are: {listed(present) or 'none'}."
        if missing := [name for name in (("chosen", "rejected") if paired else ("label",)) if name not in names]:
            raise InputError(f"{where}: the objective needs a column {missing[0]}. {have} Name it in data.columns.")
        asked = names & {"user", "instruction", "prompt", *CHATS[:3]}
        question = next((key for key in present if key.strip().lower() in QUESTIONS), None)
        if question and not asked and any(isinstance(self._ours(row).get("chosen", ""), str) for row in rows):
            raise InputError(
                f"{where}: no column is read as the prompt. {have} Set data.columns: {spell({'user': question})}"
            )
        return replace(self, prompted=bool(asked))

    def _ours(self, row: Row) -> Row:
        # The rest of Alpaca's columns count only with its `instruction`, or where they are named.
        unread = ("user", "input", "history") if "user" in self.mapping else ("user",)
        row = {key: value for key, value in row.items() if key not in unread or key in self.mapping.values()}
        return {SYNONYMS.get(key, key): value for key, value in renamed(row, self.mapping, alone=False).items()}

    def read(self, row: Row) -> Judged:
        row = self._ours(row)
        if (context := _context(row)) is None and self.prompted:
            raise BadRow("it has no prompt")
        if self.paired:
            if missing := [name for name in ("chosen", "rejected") if name not in row]:
                raise BadRow(f"the column {brief(self.mapping.get(missing[0], missing[0]))} is missing or null")
            return Judged(_answered(row, context, {name: row[name] for name in ("chosen", "rejected")}))
        label = row.get("label")
        if (
            not isinstance(label, int | float | str)
            or (good := LABELS.get(label.strip().lower() if isinstance(label, str) else label)) is None
        ):
            raise BadRow(f"the label should be true or false, not {brief(label)}")
        if "completion" in row:
            return Judged(_answered(row, context, {"completion": row["completion"]}), good)
        if not isinstance(context, list) or context[-1].role != "assistant":
            raise BadRow("it has no completion, and no conversation that ends with an answer")
        return Judged((_joined(row, context[:-1], context[-1:]),), good)

    def __str__(self) -> str:
        mapping = f" from columns {spell(self.mapping)}" if self.mapping else ""
        return ("preference pairs" if self.paired else "labelled answers") + mapping


def _context(row: Row) -> list[Message] | str | None:
    """What the row gives as its prompt. Text has no template."""
    if "user" in row:
        return asked_in(row, "user")
    if chat := next((name for name in CHATS[:3] if name in row), None):
        plain = isinstance(row[chat], str) and not row[chat].lstrip().startswith("[{")
        return [Message("user", row[chat])] if plain else read_messages(row[chat], chat)
    if "prompt" in row:
        return row["prompt"] if isinstance(row["prompt"], str) else read_messages(row["prompt"], "prompt")
    return asked_in(row, "instruction") if "instruction" in row else None


def _answered(
    row: Row, context: list[Message] | str | None, given: dict[str, Any]
) -> tuple[Conversation | Completion, ...]:
    if not isinstance(context, list) and all(isinstance(text, str) for text in given.values()):
        refuse_media(row)
        if context is not None:
            return tuple(Completion(context, text) for text in given.values())
        # The prompt is what the two have in common, up to a space, since a token may begin with one.
        shared = os.path.commonprefix(list(given.values())).rpartition(" ")[0]
        if len(given) < 2 or not shared:
            raise BadRow("it has no prompt")
        return tuple(Completion(shared, text[len(shared) :]) for text in given.values())

    answers = [read_messages(_listed_turns(value), name) for name, value in given.items()]
    if all(turns[0].role == "assistant" for turns in answers):
        if context is None:
            raise BadRow("it has no prompt")
        prompt = [Message("user", context)] if isinstance(context, str) else context
        return tuple(_joined(row, prompt, turns) for turns in answers)
    if isinstance(context, list):
        return tuple(_joined(row, context, turns[-1:]) for turns in answers)
    # Whole conversations. A text prompt beside them only repeats their start.
    count = len(os.path.commonprefix([list(map(repr, turns[:-1])) for turns in answers]))
    return tuple(_joined(row, turns[:count], turns[count:]) for turns in answers)


def _listed_turns(value: Any) -> Any:
    return (
        [{"role": "assistant", "content": value}]
        if isinstance(value, str)
        else [value]
        if isinstance(value, dict)
        else value
    )


def _joined(row: Row, prompt: list[Message], answer: list[Message]) -> Conversation:
    if not prompt or answer[-1].role != "assistant":
        raise BadRow("each answer needs a prompt that it shares with the other, and must end with the assistant's turn")
    return conversation_of(row, [*(message.as_context() for message in prompt), *answer])
