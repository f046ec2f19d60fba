"""`data.transform`: the user's own function from a file's row to the rows that are read."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from treadle.data.rows import MAX_DEPTH, BadRow, LeftOut, Row, brief
from treadle.runtime.errors import first_line
from treadle.runtime.terminal import printable
from treadle.runtime.user_imports import import_callable

# A row's number in its file, its index among the rows that the transform made of it, and the row.
Transformed = tuple[int, int, Row | BadRow]


def transformed(rows: Iterable[tuple[int, Row | BadRow]], path: str | None) -> Iterator[Transformed]:
    """Apply the function at `path` to each row, in order. Every row gives at least one item, so that it is counted."""
    function = import_callable(path, "data.transform") if path else None
    for number, row in rows:
        results = [row] if function is None or isinstance(row, BadRow) else _apply(function, row)
        for part, result_row in enumerate(results):
            yield number, part, result_row


def _apply(function: Callable[[Row], Any], row: Row) -> list[Row | BadRow]:
    """Call the user's function on one row. Its errors, and results that are not rows, become BadRow."""
    try:
        result = function(row)
        if isinstance(result, Iterator):
            result = list(result)
    except (Exception, SystemExit) as error:
        return [
            BadRow(f"data.transform raised {describe_error(error)}; mend the function, or return None for such a row")
        ]
    results = result if isinstance(result, list | tuple) else [result]
    rows = [checked_row(result_row, "data.transform") for result_row in results if result_row is not None]
    return rows or [LeftOut("the function returned no row")]


def describe_error(error: BaseException) -> str:
    """Name an exception, and the line of the user's function at which it arose."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    user_frames = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f" ({user_frames[-1].filename}, line {user_frames[-1].lineno})" if user_frames else ""
    return printable(f"{type(error).__name__}: {first_line(error)[:300]}{where}")


def checked_row(result: Any, function: str) -> Row | BadRow:
    if not isinstance(result, Mapping):
        return BadRow(f"{function} should return a dict, a list of dicts or None, not {brief(result)}")
    try:
        row: Row = _copied(result, MAX_DEPTH)
    except BadRow as problem:
        return BadRow(f"{function} returned a row that {problem}")
    return row


def _copied(value: Any, depth: int) -> Any:
    """Copy a value as a file could hold it. Rows are tokenised later, when the function may have reused its own."""
    if depth < 0:
        raise BadRow(f"is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {str(key): _copied(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(item, depth - 1) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's arrays and numbers
