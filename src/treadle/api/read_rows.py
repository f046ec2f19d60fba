"""`treadle.read_rows`."""

import os
from collections.abc import Iterator

from treadle.data.readers.reader import Reader
from treadle.data.rows import BadRow, Row


def read_rows(path: str | os.PathLike[str]) -> Iterator[Row]:
    """Yield the rows of one data file as a `data.transform` gets them. Rows that cannot be parsed are skipped."""
    for _, row in Reader(os.fspath(path)):
        if not isinstance(row, BadRow):
            yield row
