"""Lists and objects that arrive as text: in JSON, or in the notation of Python and NumPy, as pandas saves them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from treadle.data.rows import BadRow, Row, brief, parse_json

_ESCAPE = r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4})"""
TOKEN = re.compile(
    rf"""\s*+(?:
        (?P<string>'(?>(?:[^'\\\n\r\0]++|{_ESCAPE})*)'|"(?>(?:[^"\\\n\r\0]++|{_ESCAPE})*)")
      | (?P<open>array\(\[|[\[{{(])
      | (?P<close>\](?:,\s*+dtype=[\w'<]++)?\)|[\]}})])
      | (?P<separator>[,:])
      | (?P<word>[\w.+-]++)
    )""",
    re.VERBOSE,
)
WORDS = {"True": "true", "False": "false", "None": "null", "nan": "null"}


def parse_literal(text: str) -> Any:
    """Parse JSON, or a list or dict as Python or NumPy prints it. Nothing in the text is run."""
    try:
        return parse_json(text)
    except BadRow:
        if text.lstrip().startswith(("[", "{")):
            with suppress(BadRow, ValueError):
                return parse_json(_as_json(text.strip()))
        raise


def structured(value: Any, what: str) -> Any:
    """Return a list or an object, parsing it first if it is text. `what` names it in the error."""
    try:
        return parse_literal(value) if isinstance(value, str) else value
    except BadRow as problem:
        raise BadRow(f"{what} is the text {brief(value)}: {problem}") from None


def _as_json(text: str) -> str:
    """Respell Python's notation as JSON.

    `ast.literal_eval` would not do: NumPy puts no commas between items, so it would read `['a' 'b']` as `['ab']`.
    """
    pieces: list[str] = []
    opened: list[str] = []
    after_value = False
    position = 0
    while position < len(text):
        token = TOKEN.match(text, position)
        if not token or not token.lastgroup:
            raise ValueError("not Python's notation")
        kind = token.lastgroup
        spelling = token[kind]
        position = token.end()
        if after_value and kind in ("string", "open", "word"):
            if token.start(kind) == token.start():
                raise ValueError("two values touch, as where a quote was not escaped")
            pieces.append(",")
        after_value = kind not in ("open", "separator")

        if kind == "string":
            pieces.append(json.dumps(ast.literal_eval(spelling)))
        elif kind == "open":
            opened.append(spelling)
            pieces.append("{" if spelling == "{" else "[")
        elif kind == "close":
            in_array = bool(opened) and opened.pop() == "array(["
            if not in_array:  # a `)` after this `]` closes a tuple
                position = token.start(kind) + 1
            pieces.append("}" if spelling == "}" else "]")
        else:
            pieces.append(WORDS.get(spelling, spelling))
    return "".join(pieces)


def lookup(row: Row, path: str) -> Any:
    """Return the value at a column name or a dotted path, such as `reward_model.ground_truth`, or None if it has none.

    A key that itself holds dots wins over the path. A number indexes a list, and text is entered if it spells a
    list or an object, in JSON or in Python's notation.
    """
    return _descend(row, path)


def _descend(value: Any, path: str) -> Any:
    if isinstance(value, str):
        try:
            value = parse_literal(value)
        except BadRow:
            return None
    if isinstance(value, dict) and path in value:
        return value[path]
    key, dot, rest = path.partition(".")
    if isinstance(value, dict):
        inner = value.get(key)
    elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", key) and -len(value) <= int(key) < len(value):
        inner = value[int(key)]
    else:
        return None
    return _descend(inner, rest) if dot else inner
