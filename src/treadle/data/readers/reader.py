"""From a file to its rows, a few at a time, and from any place at which an earlier reader has stopped."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path, PurePath
from typing import IO, Any

from treadle.data.readers.columnar import MAGIC, RowTooLarge, columnar_rows
from treadle.data.readers.tables import HEAD, Header, table_in_text
from treadle.data.rows import DECODER, MAX_ROW, NOT_TEXT, BadRow, Row, explain, is_text, row_of
from treadle.runtime.errors import InputError, first_line

Mark = list[int]  # the last row's number, and for text its place: a `tell` and characters after that
Numbered = tuple[int, Row | BadRow]

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
UNREAD = {b"PK\x03\x04": "zip or Excel", b"version https://git-lfs": "Git LFS pointer", b"\x28\xb5\x2f\xfd": "zstd"}
SPACE = re.compile(r"[\s\ufeff]*")  # joining files leaves byte order marks between rows
CHUNK = 1 << 20  # characters
TOO_LARGE = (
    f"over {MAX_ROW >> 20} Mi characters long, which is the limit for a row; split it, or give its media as paths"
)
JSON_START = re.compile(r'\[?\s*+\{\s*+"')


def open_bytes(path: str) -> IO[bytes]:
    if not path.startswith("hf://"):
        return Path(path).open("rb")
    from huggingface_hub import HfFileSystem

    remote: Any = HfFileSystem().open(path, "rb")
    return remote


def as_text(file: IO[bytes], name: str) -> IO[str]:
    """Decode a file. Any line end becomes \\n. A bad byte becomes a surrogate, so it spoils only its own row."""
    start = file.read(32)
    file.seek(0)
    if kind := next((kind for magic, kind in UNREAD.items() if start.startswith(magic)), None):
        raise InputError(f"{name}: this is a {kind} file; give JSON, JSONL, CSV, text, Parquet or Arrow")
    if encoding := next((encoding for mark, encoding in ENCODINGS.items() if start.startswith(mark)), None):
        return io.TextIOWrapper(file, encoding, "surrogatepass")
    if b"\0" in start[:4]:
        raise InputError(f"{name}: binary, or UTF-16 without a byte order mark; save it as UTF-8")
    return io.TextIOWrapper(file, "utf-8", "surrogateescape")


class Reader:
    """The rows of one file, each with its number: its line in a text file, and else its place, from 1.

    A bad row is given as a BadRow. A file in which the next row cannot be found raises InputError.
    """

    def __init__(self, path: str, wanted: frozenset[str] = frozenset(), start: Mark | None = None) -> None:
        """The `wanted` columns help to find a table's header."""
        self.path = path
        self.wanted = wanted
        self.start = start
        self.number = start[0] if start else 0
        self.remark = ""  # on what was passed over
        self._place: Callable[[], list[int]] = list

    @property
    def mark(self) -> Mark:
        """A reader that starts there gives the rows that this one has yet to give."""
        return [self.number, *self._place()]

    def __iter__(self) -> Iterator[Numbered]:
        try:
            with ExitStack() as stack:
                yield from self._rows(stack)
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            where = f", after row {self.number}" if self.number else ""
            raise InputError(f"{self.path}{where}: {getattr(error, 'strerror', None) or first_line(error)}") from None

    def _rows(self, stack: ExitStack) -> Iterator[Numbered]:
        file: Any = stack.enter_context(open_bytes(self.path))
        if (magic := file.read(8)).startswith(b"\x1f\x8b"):
            file.seek(0)
            magic = (file := stack.enter_context(gzip.GzipFile(fileobj=file))).read(8)
        file.seek(0)
        if magic.startswith(MAGIC):
            return self._columnar(file, magic)
        text = stack.enter_context(as_text(file, self.path))
        self._place = lambda: [text.tell(), 0]
        suffix = PurePath(self.path.lower().removesuffix(".gz")).suffix
        if suffix in (".csv", ".tsv"):
            return self._table(text, Header.find(_first_lines(text), self.wanted, self.path))
        head = ""
        while not head and (more := text.read(200)):
            head = more[_skip(more, 0) :]
        head += text.read(200)
        plain = suffix == ".txt" and not JSON_START.match(head)
        if plain and (header := table_in_text(_first_lines(text), self.wanted, self.path)):
            return self._table(text, header)
        text.seek(self.start[1] if self.start else 0)
        if plain:
            return self._lines(text, lambda line: {"text": line} if is_text(line) else BadRow(NOT_TEXT))
        if head.startswith("["):
            return self._array(text)
        if re.match(r'\{[ \t]*\n+[ \t]+"', head):
            raise InputError(
                f"{self.path}, row 1: an object spans several lines; write one on each, or put them in [ ]"
            )
        return self._lines(text, _json_line)

    def _line(self, text: IO[str]) -> str:
        # Not splitlines(): JSON strings may hold U+2028 and its like unescaped.
        if len(line := text.readline(MAX_ROW + 1)) > MAX_ROW:
            raise InputError(f"{self.path}, row {self.number + 1}: {TOO_LARGE}")
        self.number += bool(line)
        return line.lstrip("\ufeff") or line

    def _lines(self, text: IO[str], read: Callable[[str], Row | BadRow]) -> Iterator[Numbered]:
        while line := self._line(text):
            if _skip(line, 0) < len(line):
                yield self.number, read(line.removesuffix("\n"))

    def _table(self, text: IO[str], header: Header | None) -> Iterator[Numbered]:
        if not header:
            return
        header.check(self.path)
        self.remark = header.remark
        text.seek(self.start[1] if self.start else 0)
        for _ in range(0 if self.start else header.lines):
            self._line(text)
        first, size = self.number + 1, 0  # the first line of the row that is being read, and its characters so far

        def lines() -> Iterator[str]:
            nonlocal size
            while line := self._line(text):
                size += len(line)
                if size > MAX_ROW:
                    raise BadRow(f"{TOO_LARGE}, or close the quote that opens in it")
                yield line

        try:
            for row in header.rows(lines()):
                if row:
                    yield first, row
                first = self.number + 1
                size = 0
        except BadRow as problem:
            raise InputError(f"{self.path}, row {first}: {problem}") from None

    def _array(self, text: IO[str]) -> Iterator[Numbered]:
        """One element at a time, so that a fault has a row number."""
        window = _Window(text, self.start[2] if self.start else 0)
        self._place = window.place
        if not self.start:
            window.take("[")
        while not window.take("]"):
            if self.number and not window.take(","):
                raise InputError(f"{self.path}, row {self.number}: not valid JSON: neither a comma nor ] follows it")
            if window.take("]"):
                break
            self.number += 1
            try:
                row = row_of(*window.value())
            except BadRow as problem:
                raise InputError(f"{self.path}, row {self.number}: {problem}") from None
            yield self.number, row
        if window.next():
            raise InputError(f"{self.path}: more follows the closing ]; write one array, or one object on each line")

    def _columnar(self, file: IO[bytes], magic: bytes) -> Iterator[Numbered]:
        try:
            for row in columnar_rows(file, magic, skip=self.number):
                self.number += 1
                yield self.number, row
        except RowTooLarge as problem:
            among = f" or one of the next {problem.rows - 1:,}" if problem.rows > 1 else ""
            raise InputError(f"{self.path}, row {self.number + 1}{among}: {TOO_LARGE}") from None
        except BadRow as problem:
            raise InputError(f"{self.path}: not a readable Parquet or Arrow file ({first_line(problem)})") from None


class _Window:
    """The part of a long text that is being parsed."""

    def __init__(self, file: IO[str], at: int) -> None:
        self.file, self.text, self.at, self.chunks = file, "", at, list[tuple[int, int]]()  # their places and lengths
        self._more(at + CHUNK)

    def place(self) -> list[int]:
        return [self.chunks[0][0], self.at]

    def _more(self, size: int) -> bool:
        self.chunks.append((self.file.tell(), len(more := self.file.read(size))))
        self.text += more
        while len(self.chunks) > 1 and self.at >= (length := self.chunks[0][1]):
            self.text, self.at, self.chunks = self.text[length:], self.at - length, self.chunks[1:]
        return bool(more)

    def next(self) -> str:
        while (at := _skip(self.text, self.at)) == len(self.text):
            self.at = at
            if not self._more(CHUNK):
                return ""
        self.at = at
        return self.text[at]

    def take(self, mark: str) -> bool:
        found = self.next() == mark
        self.at += found
        return found

    def value(self) -> tuple[Any, str]:
        self.next()
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
                if end - self.at > MAX_ROW:
                    raise BadRow(TOO_LARGE)
                source = self.text[self.at : end]
                self.at = end
                return value, source
            except (ValueError, RecursionError) as error:
                cut = isinstance(error, json.JSONDecodeError) and (
                    error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                )
                if cut and len(self.text) - self.at > MAX_ROW:
                    raise BadRow(TOO_LARGE) from None
                if not cut or not self._more(max(CHUNK, len(self.text) - self.at)):
                    raise BadRow(explain(error)) from None


def _first_lines(text: IO[str]) -> list[str]:
    """Read the lines in which a table's header may be. A very long one is cut, and is the last."""
    text.seek(0)
    lines: list[str] = []
    while len(lines) < HEAD and (line := text.readline(CHUNK)):
        lines.append(line.lstrip("\ufeff"))
        if not line.endswith("\n"):
            break
    return lines


def _skip(text: str, at: int) -> int:
    space = SPACE.match(text, at)
    return space.end() if space else at


def _json_line(line: str) -> Row | BadRow:
    try:
        return row_of(DECODER.decode(line[_skip(line, 0) :]), line)
    except (ValueError, RecursionError) as error:
        return BadRow(explain(error))
