"""From a file's bytes to its rows, exactly as they were written: key order, types and nulls stay."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from treadle.errors import InputError

Row = dict[str, Any]

MAX_DEPTH = 64

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
OTHER_CONTAINERS = {
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "zip or Excel",
    b"version https://git-lfs": "Git LFS pointer",
}
SPACE = re.compile(r"[\s\ufeff]*")  # joining files leaves byte order marks between rows
SURROGATE = re.compile("[\ud800-\udfff]")


class BadRow(Exception):
    """What is wrong with one row. Whoever catches it knows the file and the row's number."""


def brief(value: Any) -> str:
    """A value as its file spells it, short and safe to print."""
    text = json.dumps(value, ensure_ascii=False)
    return printable(text if len(text) <= 60 else text[:57] + "...")


def mended(text: str) -> str:
    """Without halves of characters, which cannot be tokenised."""
    return SURROGATE.sub("?", text)


def check_text(text: str) -> None:
    if not text.isascii() and (half := SURROGATE.search(text)):
        raise BadRow(f"holds {brief(half[0])}, a lone surrogate: half of a character, which is not text")


def printable(text: str) -> str:
    """Control characters as escapes, so that data cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def read_rows(raw: bytes, name: str) -> Iterator[tuple[int, Row | BadRow]]:
    """Each row with its number: the line in JSONL, the place in an array. A file beyond mending raises."""
    text = decode(raw, name)
    start = _skip(text, 0)
    if text.startswith("[", start):
        return _array(text, start + 1, name)
    if re.match(r'\{[ \t]*[\r\n]+[ \t]+"', text[start : start + 200]):
        raise InputError(f"{name}, row 1: an object spans several lines; write one on each line, or put them in [ ]")
    return _lines(text)


def parse_json(text: str) -> Any:
    """One JSON value, such as a line of a file or a column that holds JSON as text."""
    try:
        return _checked(_DECODER.decode(text))
    except (ValueError, RecursionError) as error:
        raise BadRow(_explain(error, lines=False)) from None


def decode(raw: bytes, name: str) -> str:
    for magic, container in OTHER_CONTAINERS.items():
        if raw.startswith(magic):
            raise InputError(f"{name}: this is a {container} file, and only JSON and JSONL are read")
    for marks, encoding in ENCODINGS.items():
        if raw.startswith(marks):
            try:
                return raw.decode(encoding, "surrogatepass")
            except UnicodeError:
                raise InputError(f"{name}: not valid {encoding.upper()}, though it starts as such") from None
    if b"\0" in raw[:4]:
        raise InputError(f"{name}: binary, or UTF-16 without a byte order mark; save it as UTF-8")
    # A bad byte becomes a surrogate, so it spoils only its own row.
    return raw.decode("utf-8", "surrogateescape")


def _skip(text: str, at: int) -> int:
    space = SPACE.match(text, at)
    return space.end() if space else at


def _lines(text: str) -> Iterator[tuple[int, Row | BadRow]]:
    # Not splitlines(): JSON strings may hold U+2028 and its like unescaped.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if (start := _skip(line, 0)) < len(line):
            try:
                yield number, _row(_DECODER.decode(line[start:]), line)
            except (ValueError, RecursionError) as error:
                yield number, BadRow(_explain(error, lines=False))


def _array(text: str, at: int, name: str) -> Iterator[tuple[int, Row | BadRow]]:
    """One element at a time, so that a fault has a row number."""
    number = 0
    while not text.startswith("]", at := _skip(text, at)):
        number += 1
        try:
            value, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, row {number}: {_explain(error, lines=True)}") from None
        yield number, _row(value, text[at:end])
        if not text.startswith((",", "]"), at := _skip(text, end)):
            raise InputError(f"{name}, row {number}: not valid JSON: neither a comma nor ] follows this row")
        at += text[at] == ","
    if _skip(text, at + 1) < len(text):
        raise InputError(f"{name}: more follows the closing ]; write one array of objects, or one object on each line")


def _row(value: Any, source: str) -> Row | BadRow:
    if not source.isascii() and SURROGATE.search(source):
        return BadRow("holds bytes that are not valid text; save the file as UTF-8")
    try:
        _checked(value)
    except BadRow as problem:
        return problem
    return value if isinstance(value, dict) else BadRow(f"a row should be a JSON object, not {brief(value)}")


def _object(pairs: list[tuple[str, Any]]) -> Row | BadRow:
    # Returned, not raised: the parser must reach the row's end for the next row to be found.
    if len(members := dict(pairs)) < len(pairs):
        return BadRow(f"the key {brief(Counter(key for key, _ in pairs).most_common(1)[0][0])} is given twice")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _checked(value: Any) -> Any:
    """The value, unless it repeats a key or nests too deeply for the code that walks it later."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, BadRow):
                raise item
            if isinstance(item, (dict, list)):
                below += item.values() if isinstance(item, dict) else item
        if not (level := below):
            return value
    raise BadRow(f"nested more than {MAX_DEPTH} levels deep")


def _explain(error: Exception, lines: bool) -> str:
    if isinstance(error, RecursionError):
        return f"nested more than {MAX_DEPTH} levels deep"
    if isinstance(error, json.JSONDecodeError):
        line = f"line {error.lineno}, " if lines else ""
        near = printable(error.doc[max(error.pos - 15, 0) : error.pos + 15])
        return f"not valid JSON: {error.msg.removesuffix(' at')} at {line}column {error.colno}, near `{near}`"
    return "holds a number with too many digits"
