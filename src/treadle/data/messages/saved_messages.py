"""Parses messages that were saved as text, and tells them from an answer that merely is JSON."""

import re
from contextlib import suppress
from typing import Any

from treadle.data.messages.literals import parse_literal, structured
from treadle.data.messages.parts import first
from treadle.data.messages.vendors.turns import CHATS, role_of
from treadle.data.rows import BadRow, Row

QUESTIONS = ("user", "prompt", "instruction")
PAIRED = ("chosen", "rejected", "chosen_messages", "rejected_messages", "rejected_response")
ANSWERS = ("completion", "assistant", "output", *PAIRED)
ROLE_KEY = re.compile(r"""['"](?:role|from)['"]: ?['"](?:system|user|human|assistant|gpt)['"]""")


def holds_messages(value: Any) -> bool:
    """Return whether a value is a list of messages, whose roles may have the file's own names, or one answer."""
    head = value[0] if isinstance(value, list) and value else value
    if not isinstance(head, dict) or head.keys().isdisjoint({"content", "value", "parts", "tool_calls"}):
        return False
    if isinstance(value, list):
        return "role" in head or role_of(head) is not None
    return role_of(head) == "assistant"


def parsed_cell(cell: str) -> Any:
    """Return the messages that pandas saved in a table's cell, in Python's notation. Any other cell stays text."""
    if cell.startswith(("[{'", "{'")):
        with suppress(BadRow):
            if holds_messages(value := parse_literal(cell)):
                return value
    return cell


def with_messages(row: Row) -> Row:
    """Parse the question and the answers where their text spells messages."""
    for name in QUESTIONS:
        if isinstance(turns := _turns(row.get(name), name), list):
            row = row | {name: turns}
    question = first(row, *QUESTIONS)
    in_chat = isinstance(question, list) or bool(row.keys() & CHATS)
    names: tuple[str, ...] = PAIRED
    if isinstance(question, list):
        names = ANSWERS
    elif in_chat or row.keys() & {"label", "kto_tag"}:
        names = ("completion", *PAIRED)
    for name in names:
        turns = _turns(row.get(name), name)
        role = role_of(turns[0] if isinstance(turns, list) else turns)
        if role is None:
            continue
        # A dialogue that does not hold the question is an answer to it: the task is to write dialogues.
        if in_chat or question is None or role == "assistant" or _holds_question(turns, question):
            row = row | {name: turns}
    return row


def _holds_question(turns: list[Any], question: Any) -> bool:
    return any(str(question).strip() in _message_text(turn) for turn in turns)


def _message_text(message: Any) -> str:
    content = first(message, "content", "value") if isinstance(message, dict) else None
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def _turns(value: Any, column: str) -> Any:
    """Return the message or the list of messages that a text spells, or None if it is any other text."""
    text = value.strip() if isinstance(value, str) else ""
    if not text.startswith(("[", "{")) or not text.endswith(("]", "}")):
        return None
    try:
        parsed = structured(text, column)
    except BadRow:
        if text.startswith("[{") and text.endswith("}]") and ROLE_KEY.search(text):
            raise  # damaged messages, whose brackets must not be trained as text
        return None
    return parsed if holds_messages(parsed) else None
