"""Rows that are Python objects, which may hold arrays, paths, bytes and Pillow images."""

import base64
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from treadle.data.rows import BadRow, Row, row_of
from treadle.runtime.errors import InputError, first_line


def numbered_rows(rows: Any, key: str) -> list[tuple[int, Row | BadRow]]:
    """Return the rows as a reader of their JSONL file would. `key` names them in an error."""
    if isinstance(rows, Mapping | str | bytes | os.PathLike) or not isinstance(rows, Iterable):
        raise InputError(f"{key}: give a list with a mapping for each row, not {rows!r:.60}")
    return [(number, row_of(json.loads(line), line)) for number, line in enumerate(json_lines(rows, key), 1)]


def json_lines(rows: Iterable[Any], key: str) -> Iterator[str]:
    """Yield each row as the line that it would be in a JSONL file. `key` names the rows in an error."""
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise InputError(f"{key}, row {number}: a row is a mapping, not {row!r:.60}")
        try:
            yield json.dumps(row, default=as_json)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{key}, row {number}: {first_line(error)}") from None


def as_json(value: Any) -> Any:
    """Return a value that JSON lacks as one that it has. This is the `default` of `json.dumps`."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # numpy's and torch's
        return value.tolist()
    if hasattr(value, "getexif"):  # Pillow's
        value = _as_png(value)
    if isinstance(value, bytes):
        return "data:;base64," + base64.b64encode(value).decode()
    raise TypeError(f"a {type(value).__name__} cannot be stored as JSON")


def _as_png(image: Any) -> bytes:
    storable = image if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else image.convert("RGB")
    stored = io.BytesIO()
    storable.save(stored, "PNG", compress_level=1, exif=image.getexif())
    return stored.getvalue()
