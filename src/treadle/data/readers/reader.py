"""Reads the rows of one data file in constant memory, from its start or from a saved position."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path, PurePath
from typing import IO, Any

from treadle.data.readers.columnar import COLUMNAR_MAGIC, RowTooLarge, columnar_rows
from treadle.data.readers.hub_files import hub_file_system
from treadle.data.readers.tables import HEADER_LINES, Header, table_in_text
from treadle.data.rows import DECODER, MAX_ROW, NOT_TEXT, BadRow, Row, explain, is_text, row_of
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.terminal import printable

# A position in a file: the last row's number and, in a text file, a `tell()` value and the characters after that.
Mark = list[int]
Numbered = tuple[int, Row | BadRow]

GZIP_MAGIC = b"\x1f\x8b"
UNSUPPORTED_MAGIC = {
    b"PK\x03\x04": "zip or Excel",
    b"version https://git-lfs": "Git LFS pointer",
    b"\x28\xb5\x2f\xfd": "zstd",
}
SPACE = re.compile(r"[\s\ufeff]*")  # joining files leaves byte order marks between rows
CHUNK = 1 << 20  # characters
TOO_LARGE = (
    f"over {MAX_ROW >> 20} Mi characters long, which is the limit for a row; split it, or give its media as paths"
)
JSON_START = re.compile(r'\[?\s*+\{\s*+"')


def open_bytes(path: str) -> IO[bytes]:
    """Open a local file or an hf:// address."""
    if not path.startswith("hf://"):
        return Path(path).open("rb")
    return hub_file_system(path).open(path, "rb")


def open_text(file: IO[bytes], name: str) -> IO[str]:
    """Decode a file. Any line end becomes \\n. A bad byte becomes a surrogate, so it spoils only its own row."""
    start = file.read(32)
    file.seek(0)
    for magic, kind in UNSUPPORTED_MAGIC.items():
        if start.startswith(magic):
            raise InputError(f"{name}: this is a {kind} file; give JSON, JSONL, CSV, text, Parquet or Arrow")

    # Checkpoints hold positions from a codec that has no state and counts the byte order mark as a character.
    # So the byte order is part of the codec's name, and "utf-8-sig" will not do.
    encoding = json.detect_encoding(start)
    if encoding in ("utf-16", "utf-32"):
        return io.TextIOWrapper(file, encoding + ("-le" if start[0] == 0xFF else "-be"), "surrogatepass")
    if b"\0" in start[:4]:  # `detect_encoding` would guess, which is safe only if the text starts with ASCII
        raise InputError(f"{name}: binary, or UTF-16 without a byte order mark; save it as UTF-8")
    return io.TextIOWrapper(file, "utf-8", "surrogateescape")


class Reader:
    """An iterable of one file's rows, each with its number from 1: its line number, or its index in an array.

    A bad row is yielded as a BadRow. A file in which the next row cannot be found raises InputError.
    """

    def __init__(self, path: str, wanted: frozenset[str] = frozenset(), start: Mark | None = None) -> None:
        """Start reading at `start`, if given. The `wanted` columns help to find a table's header."""
        self.path = path
        self.wanted = wanted
        self.start = start
        self.number = start[0] if start else 0
        self.remark = ""  # for the summary, on any lines that were skipped above the header
        self._text_position: Callable[[], list[int]] = list

    @property
    def mark(self) -> Mark:
        """The current position. A reader that starts there yields the rows that this one has not yet yielded."""
        return [self.number, *self._text_position()]

    def __iter__(self) -> Iterator[Numbered]:
        try:
            with ExitStack() as stack:
                yield from self._rows(stack)
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            where = f", after row {self.number}" if self.number else ""
            reason = getattr(error, "strerror", None) or first_line(error)
            raise InputError(f"{self.path}{where}: {printable(reason)}") from None

    def _rows(self, stack: ExitStack) -> Iterator[Numbered]:
        file: Any = stack.enter_context(open_bytes(self.path))
        magic = file.read(8)
        if magic.startswith(GZIP_MAGIC):
            file.seek(0)
            file = stack.enter_context(gzip.GzipFile(fileobj=file))
            magic = file.read(8)
        file.seek(0)
        if magic.startswith(COLUMNAR_MAGIC):
            return self._columnar(file, magic)
        text = stack.enter_context(open_text(file, self.path))
        self._text_position = lambda: [text.tell(), 0]
        suffix = PurePath(self.path.lower().removesuffix(".gz")).suffix
        if suffix in (".csv", ".tsv"):
            return self._table(text, Header.find(_first_lines(text), self.wanted, self.path))
        head = ""
        while not head and (more := text.read(200)):
            head = more[_skip_space(more, 0) :]
        head += text.read(200)
        is_plain_text = suffix == ".txt" and not JSON_START.match(head)
        if is_plain_text and (header := table_in_text(_first_lines(text), self.wanted, self.path)):
            return self._table(text, header)
        text.seek(self.start[1] if self.start else 0)
        if is_plain_text:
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
        line = text.readline(MAX_ROW + 1)
        if len(line) > MAX_ROW:
            raise InputError(f"{self.path}, row {self.number + 1}: {TOO_LARGE}")
        if line:
            self.number += 1
        return line.lstrip("\ufeff") or line

    def _lines(self, text: IO[str], read: Callable[[str], Row | BadRow]) -> Iterator[Numbered]:
        while line := self._line(text):
            if _skip_space(line, 0) < len(line):
                yield self.number, read(line.removesuffix("\n"))

    def _table(self, text: IO[str], header: Header | None) -> Iterator[Numbered]:
        if not header:
            return
        header.check(self.path)
        self.remark = header.remark
        text.seek(self.start[1] if self.start else 0)
        for _ in range(0 if self.start else header.lines):
            self._line(text)
        first = self.number + 1  # the first line of the row that is being read
        size = 0  # its characters so far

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
        """Parse a JSON array one element at a time, so that memory stays small and a fault has a row number."""
        window = _JsonWindow(text, self.start[2] if self.start else 0)
        self._text_position = window.position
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
        if window.peek():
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
            reason = printable(first_line(problem))  # pyarrow may quote the damaged bytes
            raise InputError(f"{self.path}: not a readable Parquet or Arrow file ({reason})") from None


class _JsonWindow:
    """A sliding window on a long JSON text. `at` is the index of the next character in it."""

    def __init__(self, file: IO[str], at: int) -> None:
        self.file = file
        self.text = ""
        self.at = at
        self.chunks: list[tuple[int, int]] = []  # the `tell()` value and the length of each read that `text` holds
        self._read_more(at + CHUNK)

    def position(self) -> list[int]:
        return [self.chunks[0][0], self.at]

    def _read_more(self, size: int) -> bool:
        """Read on, and drop the chunks that have been parsed. Return False at the end of the file."""
        offset = self.file.tell()
        more = self.file.read(size)
        self.chunks.append((offset, len(more)))
        self.text += more
        while len(self.chunks) > 1 and self.at >= self.chunks[0][1]:
            _, length = self.chunks.pop(0)
            self.text = self.text[length:]
            self.at -= length
        return bool(more)

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while (at := _skip_space(self.text, self.at)) == len(self.text):
            self.at = at
            if not self._read_more(CHUNK):
                return ""
        self.at = at
        return self.text[at]

    def take(self, character: str) -> bool:
        """Consume the next character if it is this one, and return whether it was."""
        found = self.peek() == character
        if found:
            self.at += 1
        return found

    def value(self) -> tuple[Any, str]:
        """Parse the next value, and return it with its source text."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
                if end - self.at > MAX_ROW:
                    raise BadRow(TOO_LARGE)
                source = self.text[self.at : end]
                self.at = end
                return value, source
            except (ValueError, RecursionError) as error:
                truncated = isinstance(error, json.JSONDecodeError) and (
                    error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                )
                if truncated and len(self.text) - self.at > MAX_ROW:
                    raise BadRow(TOO_LARGE) from None
                if not truncated or not self._read_more(max(CHUNK, len(self.text) - self.at)):
                    raise BadRow(explain(error)) from None


def _first_lines(text: IO[str]) -> list[str]:
    """Read the lines in which a table's header may be. A very long one is cut, and is the last."""
    text.seek(0)
    lines: list[str] = []
    while len(lines) < HEADER_LINES and (line := text.readline(CHUNK)):
        lines.append(line.lstrip("\ufeff"))
        if not line.endswith("\n"):
            break
    return lines


def _skip_space(text: str, at: int) -> int:
    space = SPACE.match(text, at)
    return space.end() if space else at


def _json_line(line: str) -> Row | BadRow:
    try:
        return row_of(DECODER.decode(line[_skip_space(line, 0) :]), line)
    except (ValueError, RecursionError) as error:
        return BadRow(explain(error))
