"""One row, exactly as it was written: key order, types and nulls stay."""

import functools
import json
import re
from collections import Counter
from typing import Any

from treadle.runtime.terminal import printable as printable

Row = dict[str, Any]

MAX_DEPTH = 64
MAX_ROW = 64 << 20  # characters
SURROGATE = re.compile("[\ud800-\udfff]")
NOT_TEXT = "holds bytes that are not valid text; save the file as UTF-8"
TRANSFORM = "a data.transform can rewrite such rows"  # the advice where no setting would help


class BadRow(Exception):
    """What is wrong with one row. Whoever catches it knows the file and the row's number."""


class LeftOut(BadRow):
    """A row that `data.transform` chose to leave out. It is counted as dropped, and never stops the run."""


def brief(value: Any) -> str:
    """A value as its file spells it, short and safe to print."""
    text = json.dumps(value, ensure_ascii=False, default=lambda other: f"<{type(other).__name__}>")
    return printable(text if len(text) <= 60 else text[:57] + "...")


def mended(text: str) -> str:
    """Without halves of characters, which cannot be tokenised."""
    return SURROGATE.sub("?", text)


def is_text(text: str) -> bool:
    return text.isascii() or not SURROGATE.search(text)


def check_text(text: str) -> None:
    if not text.isascii() and (half := SURROGATE.search(text)):
        raise BadRow(f"holds {brief(half[0])}, a lone surrogate: half of a character, which is not text")


def folded(name: str) -> str:
    """A column's name without its letter case and spaces."""
    return "_".join(name.replace("\ufeff", "").lower().split())


def respelt(row: Row, wanted: frozenset[str]) -> Row:
    """With the columns that are `wanted` under those very names, however the file spells them."""
    names = _spellings(tuple(row), wanted)
    return row if names is None else dict(zip(names, row.values(), strict=True))


@functools.lru_cache(64)
def _spellings(columns: tuple[str, ...], wanted: frozenset[str]) -> tuple[str, ...] | None:
    ours = {folded(name): name for name in sorted(wanted)}
    names = tuple(column if column in wanted else ours.get(folded(column), column) for column in columns)
    if twins := [column for column, name in zip(columns, names, strict=True) if names.count(name) > 1]:
        raise BadRow(f"the columns {brief(twins[0])} and {brief(twins[1])} differ only in their spelling; rename one")
    return None if names == columns else names


def parse_json(text: str) -> Any:
    """One JSON value, such as a line of a file or a column that holds JSON as text."""
    try:
        return checked(DECODER.decode(text))
    except (ValueError, RecursionError) as error:
        raise BadRow(explain(error)) from None


def row_of(value: Any, source: str) -> Row | BadRow:
    if not is_text(source):
        return BadRow(NOT_TEXT)
    try:
        checked(value)
    except BadRow as problem:
        return problem
    return value if isinstance(value, dict) else BadRow(f"a row should be a JSON object, not {brief(value)}")


def _object(pairs: list[tuple[str, Any]]) -> Row | BadRow:
    # Returned, not raised: the parser must reach the row's end for the next row to be found.
    if len(members := dict(pairs)) < len(pairs):
        return BadRow(f"the key {brief(Counter(key for key, _ in pairs).most_common(1)[0][0])} is given twice")
    return members


DECODER = json.JSONDecoder(object_pairs_hook=_object)


def checked(value: Any) -> Any:
    """The value, unless it repeats a key or nests too deeply for the code that walks it later."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if (kind := type(item)) is BadRow:
                raise item
            if kind is dict or kind is list:
                below += item.values() if kind is dict else item
        if not (level := below):
            return value
    raise BadRow(f"nested more than {MAX_DEPTH} levels deep")


def explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"nested more than {MAX_DEPTH} levels deep"
    if isinstance(error, json.JSONDecodeError):
        near = printable(error.doc[max(error.pos - 15, 0) : error.pos + 15])
        return f"not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')} near `{near}`"
    return "holds a number with too many digits"
