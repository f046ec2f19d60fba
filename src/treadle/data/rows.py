"""A row of a data file, its errors, and its parsing from JSON. A row keeps its key order, types and nulls."""

import functools
import json
import re
from collections import Counter
from typing import Any

from treadle.runtime.terminal import printable, without_userinfo

Row = dict[str, Any]

MAX_DEPTH = 64
MAX_ROW = 64 << 20  # characters
SURROGATE = re.compile("[\ud800-\udfff]")
NOT_TEXT = "holds bytes that are not valid text; save the file as UTF-8"
TRANSFORM_ADVICE = "a data.transform can rewrite such rows"  # the advice where no setting would help


class BadRow(Exception):
    """A fault in one row. The code that catches it adds the file and the row's number."""


class LeftOut(BadRow):
    """A row that `data.transform` chose to leave out. It is counted as dropped, and never stops the run."""


def brief(value: Any) -> str:
    """Return a value as JSON for a message: shortened, and safe to print."""
    text = json.dumps(value, ensure_ascii=False, default=lambda other: f"<{type(other).__name__}>")
    text = without_userinfo(text)
    return printable(text if len(text) <= 60 else text[:57] + "...")


def replace_surrogates(text: str) -> str:
    """Return the text with `?` for each lone surrogate, which a tokenizer would refuse."""
    return SURROGATE.sub("?", text)


def is_text(text: str) -> bool:
    """Return whether a string is free of lone surrogates, which bad bytes and bad JSON escapes leave."""
    return text.isascii() or not SURROGATE.search(text)


def check_text(text: str) -> None:
    """Raise BadRow if a string holds a lone surrogate."""
    surrogate = None if text.isascii() else SURROGATE.search(text)
    if surrogate:
        raise BadRow(f"holds {brief(surrogate[0])}, a lone surrogate: half of a character, which is not text")


def folded(name: str) -> str:
    """Return a column's name in lower case and with underscores for spaces, for comparing spellings."""
    return "_".join(name.replace("\ufeff", "").lower().split())


def with_wanted_names(row: Row, wanted: frozenset[str]) -> Row:
    """Return the row with each `wanted` column under that exact name, however the file spells it."""
    names = _spellings(tuple(row), wanted)
    return row if names is None else dict(zip(names, row.values(), strict=True))


@functools.lru_cache(64)
def _spellings(columns: tuple[str, ...], wanted: frozenset[str]) -> tuple[str, ...] | None:
    """Return the columns' names with the `wanted` spellings, or None if none changes."""
    ours = {folded(name): name for name in sorted(wanted)}
    names = tuple(column if column in wanted else ours.get(folded(column), column) for column in columns)
    twins = [column for column, name in zip(columns, names, strict=True) if names.count(name) > 1]
    if twins:
        raise BadRow(f"the columns {brief(twins[0])} and {brief(twins[1])} differ only in their spelling; rename one")
    return None if names == columns else names


def parse_json(text: str) -> Any:
    """Parse one JSON value, such as a column that holds JSON as text. Raises BadRow."""
    try:
        return checked(DECODER.decode(text))
    except (ValueError, RecursionError) as error:
        raise BadRow(explain(error)) from None


def row_of(value: Any, source: str) -> Row | BadRow:
    """Return a value that `DECODER` parsed from `source` as a row, or the reason why it is none."""
    if not is_text(source):
        return BadRow(NOT_TEXT)
    try:
        checked(value)
    except BadRow as problem:
        return problem
    return value if isinstance(value, dict) else BadRow(f"a row should be a JSON object, not {brief(value)}")


def _object(pairs: list[tuple[str, Any]]) -> Row | BadRow:
    # Returned, not raised: the parser must reach the row's end for the next row to be found.
    members = dict(pairs)
    if len(members) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        return BadRow(f"the key {brief(repeated)} is given twice")
    return members


DECODER = json.JSONDecoder(object_pairs_hook=_object)


def checked(value: Any) -> Any:
    """Return a parsed value. Raises BadRow if it repeats a key, or nests too deeply for the code that walks it."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is BadRow:
                raise item
            if kind is dict:
                below += item.values()
            elif kind is list:
                below += item
        if not below:
            return value
        level = below
    raise BadRow(f"nested more than {MAX_DEPTH} levels deep")


def explain(error: Exception) -> str:
    """Return the message for an error of the JSON parser."""
    if isinstance(error, RecursionError):
        return f"nested more than {MAX_DEPTH} levels deep"
    if isinstance(error, json.JSONDecodeError):
        near = printable(error.doc[max(error.pos - 15, 0) : error.pos + 15])
        return f"not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')} near `{near}`"
    return "holds a number with too many digits"
