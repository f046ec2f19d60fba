"""CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from treadle.data.rows import MAX_ROW, NOT_TEXT, BadRow, Row, brief, folded, is_text, parse_json
from treadle.errors import InputError

HEAD = 40  # lines in which the header is looked for
DELIMITERS = ",;\t|"
# Cells stay text ("NA", "007"), but for JSON in these columns. The second kind may be text too.
LISTS = {
    *("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", "prompt_lengths", "segments"),
    *("completion_mask", "assistant_masks", "loss_mask", "images", "videos", "audios"),
}
TURNS = re.compile(r'\s*\[?\s*\{.*"(role|from)"\s*:', re.DOTALL)
MAYBE_TURNS = {"prompt", "completion", "chosen", "rejected", "chosen_messages", "rejected_messages"}


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    delimiter: str
    lines: int  # up to its end
    remark: str

    @classmethod
    def find(cls, head: list[str], wanted: frozenset[str], name: str) -> "Header | None":
        """The first record that is as wide as those below it. A narrower one above it is a title."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
        declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE) if head else None
        known, skipped = set(map(folded, wanted)), int(bool(declared))
        options = []
        for delimiter in declared[1] if declared else DELIMITERS[::-1] if ".tsv" in name.lower() else DELIMITERS:
            reader, records = csv.reader(head[skipped:], delimiter=delimiter), []
            with suppress(csv.Error):
                for cells in reader:
                    if filled := sum(bool(cell.strip()) for cell in cells):
                        records.append((cells, filled, reader.line_num + skipped))
            for place, (cells, filled, lines) in enumerate(records[:8]):
                hits = sum(folded(cell) in known for cell in cells)
                if all(above < filled or filled == hits == 1 for _, above, _ in records[:place]):
                    alike = sum(len(below) == len(cells) >= count > 0 for below, count, _ in records[place + 1 :])
                    fits = 2 * alike >= len(records) - place - 1
                    title = f"below the title {brief(''.join(records[0][0]).strip())}" if place else ""
                    options.append(((hits, fits and filled > 1, -place), cls(tuple(cells), delimiter, lines, title)))
        if not options:
            return None
        header = max(options, key=lambda option: option[0])[1]
        counts = Counter(folded(cell) for cell in header.names if cell.strip())
        if not is_text("".join(header.names)):
            raise InputError(f"{name}, row {header.lines}: {NOT_TEXT}")
        if twice := next((cell for cell, count in counts.items() if count > 1), None):
            raise InputError(f"{name}, row {header.lines}: the header names the column {brief(twice)} twice")
        return header

    def rows(self, lines: Iterator[str]) -> Iterator[Row | BadRow | None]:
        """None for an empty one."""
        try:
            for cells in csv.reader(lines, delimiter=self.delimiter, strict=True):
                yield self._row(cells) if any(map(str.strip, cells)) else None
        except csv.Error as error:
            raise BadRow(f"not valid CSV ({error}); a quote inside a quoted cell is written twice") from None

    def _row(self, cells: list[str]) -> Row | BadRow | None:
        if not all(map(is_text, cells)):
            return BadRow(NOT_TEXT)
        if [folded(cell[:99]) for cell in cells] == list(map(folded, self.names)):  # files were joined
            return None
        named = max(place for place, name in enumerate(self.names, 1) if name.strip())
        if len(cells) < named or any(cell.strip() for cell in cells[named:]):
            return BadRow(
                f"has {len(cells)} cells, but the header has {named}; put a cell that holds {brief(self.delimiter)} "
                "or a line end in quotes"
            )
        pairs = zip(self.names, cells, strict=False)
        return {name: _value(folded(name), cell) if cell else None for name, cell in pairs if name.strip()}


def _value(column: str, cell: str) -> Any:
    if column in LISTS or (column in MAYBE_TURNS and TURNS.match(cell)):
        with suppress(BadRow):
            return parse_json(cell)
    return cell
