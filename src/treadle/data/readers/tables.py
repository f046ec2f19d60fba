"""CSV and TSV, as spreadsheets save them and as people type them. Cells stay text, but for saved messages."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from treadle.data.messages.saved_messages import parsed_cell
from treadle.data.rows import MAX_ROW, NOT_TEXT, BadRow, Row, brief, folded, is_text
from treadle.runtime.errors import InputError
from treadle.runtime.terminal import printable

HEADER_LINES = 40  # lines in which the header is looked for
DELIMITERS = ",;\t|"
COLUMN_NAME = re.compile(r"[^\W\d][\w-]{0,30}( [\w-]{1,30})?")
QUOTING = 'put a cell that holds a quote in quotes, and write that quote twice, as in "5"" wide"'


@dataclass(frozen=True)
class _Record:
    """One row of a table."""

    cells: list[str]
    lines: list[str]  # as the file has them
    end: int  # the number of its last line

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def quotes(self, cell: str) -> bool:
        """Return whether one of its cells was written in quotes."""
        return '"' + cell.replace('"', '""') + '"' in "".join(self.lines)

    def has_quote_after_space(self) -> bool:
        """Return whether a cell starts as in `a, "b"`. The parser takes that space and the quotes for text."""
        suspects = [cell for cell in self.cells if cell.startswith(" ") and cell.lstrip(" ").startswith('"')]
        return not all(map(self.quotes, suspects[:8]))

    def has_space_after_delimiter(self) -> bool:
        return any(cell.startswith(" ") and cell.strip() for cell in self.cells[1:])

    def has_space_before_delimiter(self) -> bool:
        return any(cell.endswith(" ") and cell.strip() for cell in self.cells[:-1])


def _records(lines: Iterable[str], delimiter: str, spaced: bool = False, strict: bool = False) -> Iterator[_Record]:
    taken: list[str] = []

    def recording() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(recording(), delimiter=delimiter, skipinitialspace=spaced, strict=strict)
    for cells in reader:
        yield _Record(cells, taken.copy(), reader.line_num)
        taken.clear()


@dataclass(frozen=True)
class Header:
    """A table's column names, and how its rows are written."""

    names: tuple[str, ...]
    delimiter: str
    lines: int  # up to its end
    remark: str  # for the summary, on a title above it
    spaced: bool  # the spaces after a delimiter are not part of the next cell
    padded: bool  # nor are those before a delimiter part of the cell before it
    quotes_cells: bool  # its first rows show that whatever wrote it knew how to quote
    known: int  # how many of the names are wanted ones
    fits: bool  # it has several columns, and most rows below have as many cells

    @classmethod
    def find(cls, head: list[str], wanted: frozenset[str], name: str) -> "Header | None":
        """Find the header among a file's first lines, trying each delimiter. None if they are empty."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
        delimiters = DELIMITERS[::-1] if ".tsv" in name.lower() else DELIMITERS
        if head and (declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE)):
            delimiters = declared[1]
            head = ["\n", *head[1:]]
        known = set(map(folded, wanted))
        options = [option for delimiter in delimiters for option in _candidates(head, delimiter, known)]
        if not options:
            return None
        _, header = max(options, key=lambda option: (option[1].known, option[1].fits, -option[0]))
        return header

    def check(self, name: str) -> None:
        """Refuse a header whose names cannot be told apart."""
        if not is_text("".join(self.names)):
            raise InputError(f"{name}, row {self.lines}: {NOT_TEXT}")
        counts = Counter(folded(cell) for cell in self.names if cell.strip())
        if repeated := next((cell for cell, count in counts.items() if count > 1), None):
            raise InputError(
                f"{name}, row {self.lines}: the header names the column {brief(repeated)} twice; rename one"
            )

    def rows(self, lines: Iterator[str]) -> Iterator[Row | BadRow | None]:
        """Yield each row, or None for an empty one. Raises BadRow if the next row's start cannot be known."""
        header = list(map(folded, self.names))
        try:
            for record in _records(lines, self.delimiter, self.spaced, strict=True):
                if not self.quotes_cells and _joins_rows(record, self.delimiter, self.spaced, len(self.names)):
                    raise BadRow(
                        f"a quote opens here and closes {len(record.lines) - 1:,} lines later, which makes one row of "
                        f"what look like {len(record.lines):,}. If they are several, {QUOTING}. If they are one, put "
                        "each of its cells in quotes."
                    )
                repeats_header = [folded(cell[:99]) for cell in record.cells] == header  # files were joined
                yield self._row(record) if record.filled and not repeats_header else None
        except csv.Error as error:
            cause = "a quote opens a cell and does not close at that cell's very end"
            raise BadRow(f"not valid CSV ({printable(str(error))}): {cause}; {QUOTING}") from None

    def _row(self, record: _Record) -> Row | BadRow:
        cells = record.cells
        if not all(map(is_text, cells)):
            return BadRow(NOT_TEXT)
        if self.delimiter != "\t" and record.has_quote_after_space():
            return BadRow("has a space before a cell's opening quote, unlike the first rows; remove that space")
        named = max(number for number, name in enumerate(self.names, 1) if name.strip())
        if len(cells) < named or any(cell.strip() for cell in cells[named:]):
            noun = "cells" if len(cells) > 1 else "cell"
            return BadRow(
                f"has {len(cells)} {noun}, but the header has {named}, in the line "
                f"{brief(record.lines[0].rstrip())}; put a cell that holds {brief(self.delimiter)} "
                "or a line end in quotes"
            )
        if self.padded:
            cells = [cell if record.quotes(cell) else cell.rstrip(" ") for cell in cells[:named]]
        pairs = zip(self.names, cells, strict=False)
        return {name: parsed_cell(cell) or None for name, cell in pairs if name.strip()}


def table_in_text(head: list[str], wanted: frozenset[str], name: str) -> Header | None:
    """Find the header of a .txt file that is a table, as a spreadsheet saves one. None if its lines are documents."""
    header = Header.find(head, wanted, name)
    if not header or not header.fits:
        return None
    names = [name.strip() for name in header.names if name.strip()]
    if header.known > 1 or (header.known and not header.spaced and all(map(COLUMN_NAME.fullmatch, names))):
        return header
    is_prose = any(len(name) > 80 or name.endswith((".", "!", "。")) for name in names)
    if header.delimiter == "\t" and not is_prose and _has_even_rows(head, header):
        raise InputError(
            f"{name}: this looks like a table with the columns {', '.join(map(brief, names))}. To read it as one, "
            'name it .tsv. To train on each line as a document, save the lines as JSONL: {"text": ...}.'
        )
    return None


def _has_even_rows(head: list[str], header: Header) -> bool:
    """Return whether all rows below a header of tabs are as wide as it is, either line by line or with quoted cells."""
    lines = [line.split("\t") for line in head[header.lines :] if line.strip()]
    records = [record.cells for record in _first_records(head[header.lines :], "\t", spaced=False)]
    if len(head) == HEADER_LINES:
        records = records[:-1]  # it may have been cut
    return any({len(cells) for cells in rows} == {len(header.names)} for rows in (lines, records))


def _candidates(head: list[str], delimiter: str, known: set[str]) -> Iterator[tuple[int, Header]]:
    """Yield each record that could be the header, with its index. Narrower records above it are a title."""
    records = _first_records(head, delimiter, spaced=False)
    spaced_records = _first_records(head, delimiter, spaced=True)
    quotes_after_spaces = delimiter != "\t" and any(record.has_quote_after_space() for record in records)
    for index, record in enumerate(spaced_records[:8]):
        hits = sum(folded(cell) in known for cell in record.cells)
        if not all(above.filled < record.filled or record.filled == hits == 1 for above in spaced_records[:index]):
            continue
        spaced = quotes_after_spaces or _is_usual(_Record.has_space_after_delimiter, records, record.end)
        below = [other for other in (spaced_records if spaced else records) if other.end > record.end]
        width = len(record.cells)
        alike = sum(len(other.cells) == width for other in below)
        title = "".join(spaced_records[0].cells).strip()
        quotes_cells = any(_quoted_on_purpose(other, delimiter, spaced, width) for other in below[:-1])
        header = Header(
            names=tuple(record.cells),
            delimiter=delimiter,
            lines=record.end,
            remark=f"below the title {brief(title)}" if index else "",
            spaced=spaced,
            padded=_is_usual(_Record.has_space_before_delimiter, spaced_records, record.end),
            quotes_cells=delimiter != "\t" and quotes_cells,
            known=hits,
            fits=record.filled > 1 and 2 * alike >= len(below),
        )
        yield index, header


def _first_records(head: list[str], delimiter: str, spaced: bool) -> list[_Record]:
    records = []
    with suppress(csv.Error):
        for record in _records(head, delimiter, spaced):
            if record.filled:
                records.append(record)
    return records


def _is_usual(has_style: Callable[[_Record], bool], records: list[_Record], header_end: int) -> bool:
    """Return whether the header and at least half of the rows below it are written in some way."""
    header = [has_style(record) for record in records if record.end == header_end]
    below = [has_style(record) for record in records if record.end > header_end]
    return any(header) and 2 * sum(below) >= len(below)


def _quoted_on_purpose(record: _Record, delimiter: str, spaced: bool, width: int) -> bool:
    """Return whether a row was quoted on purpose: it doubles a quote, or has a cell of several lines."""
    if len(record.lines) > 1:
        return len(record.cells) == width and not _joins_rows(record, delimiter, spaced, width)
    return any('"' in cell and record.quotes(cell) for cell in record.cells[:99])


def _joins_rows(record: _Record, delimiter: str, spaced: bool, width: int) -> bool:
    """Return whether two stray quotes may have joined several rows: its first and its last line would be whole rows."""
    lines = [line for line in record.lines if line.strip()]
    if len(lines) < 2 or width < 2 or any(line.count(delimiter) != width - 1 for line in (lines[0], lines[-1])):
        return False
    text = "".join(lines)
    if text.count('"') >= 2 * len(record.cells) + 2 * sum(cell.count('"') for cell in record.cells):
        return False  # every cell is in quotes
    cell = next((cell for cell in record.cells if "\n" in cell), "")
    if lines[-1].startswith(delimiter) and not lines[0].startswith(delimiter) and delimiter not in cell.split("\n")[0]:
        return False  # indented code
    if delimiter == "\t":
        return True
    # Unlike a tab, the other delimiters are common in text, so any sign of text counts.
    in_prose = not spaced and f"{delimiter} " in text
    return not in_prose and '"' not in cell and all(line.count(delimiter) >= width - 1 for line in lines)
