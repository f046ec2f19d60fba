"""The gold answers that the `math` and `exact_match` rewards compare with: finding them in a row, and reading them."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.data.messages.literals import lookup
from treadle.data.rows import Row
from treadle.runtime.errors import InputError

DEFAULT_COLUMNS = ("answer", "reward_model.ground_truth")  # the second is verl's
QUOTED = r"""(?:"[^"\n]*"|'[^'\n]*')"""
LIST_OF_TEXTS = re.compile(rf"\[\s*{QUOTED}(?:\s*,\s*{QUOTED})*\s*\]")


def find_column(args: Mapping[str, Any], rows: Sequence[Row], key: str) -> str:
    """Return the column or dotted path that a reward reads its golds from."""
    wanted = [str(args["column"])] if "column" in args else DEFAULT_COLUMNS
    for column in wanted:
        if any(column in row or lookup(row, column) is not None for row in rows):
            return column
    raise InputError(f"{key}: the rows have no column {wanted[0]}. {column_advice(rows)}")


def column_advice(rows: Sequence[Row]) -> str:
    paths = dict.fromkeys(path for row in rows[:100] for path in _paths(row) if path != "prompt")
    found = ", ".join(list(paths)[:20]) or "none"
    return f"Name the one with the gold answers in args: {{column: ...}}; the columns with values are: {found}"


def _paths(row: Mapping[str, Any]) -> list[str]:
    paths = []
    for name, value in row.items():
        if isinstance(value, Mapping):
            paths += [f"{name}.{inner}" for inner in _paths(value)]
        elif alternatives(value):
            paths.append(name)
    return paths


def alternatives(value: Any) -> list[str | int | float]:
    """Return each answer that a row accepts: its value, or the items of a list. It is empty if the row has none."""
    if isinstance(value, Mapping):
        return alternatives(value.get("ground_truth"))  # verl's reward_model
    if isinstance(value, list | tuple):
        return [gold for item in value for gold in alternatives(item)]
    if isinstance(value, str):
        # A CSV cell holds a list as text. Only one of quoted items is read as such: [1, 2] may be an interval.
        if LIST_OF_TEXTS.fullmatch(value.strip()):
            return [*_listed(value.strip()), value]
        return [value] if value.strip() else []
    if isinstance(value, float) and not math.isfinite(value):
        return []
    return [] if value is None else [value]


def _listed(text: str) -> list[str]:
    try:
        return [item for item in ast.literal_eval(text) if item.strip()]
    except (ValueError, SyntaxError):
        return []
