"""An objective's own row format: a function from a raw row to a supported one, with numbers for its samples."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, SupportsFloat

import numpy as np

from treadle.data.readers.transform import Transformed, checked_row, describe_error
from treadle.data.rows import BadRow, Row, brief
from treadle.data.sample import Sample

HOOK = "the objective's read_row"  # how messages name the function
LARGEST = float(np.finfo(np.float32).max)


class ValuedRow(Row):
    """A row in a supported format, with the numbers that each of its samples carries into `pack.values`."""

    def __init__(self, row: Row, numbers: dict[str, float]) -> None:
        super().__init__(row)
        self.numbers = numbers

    def add_values(self, sample: Sample) -> Sample:
        """Return one of the row's samples with the row's numbers."""
        values = {name: np.array([number], np.float32) for name, number in self.numbers.items()}
        return replace(sample, values={**sample.values, **values})


@dataclass(eq=False, repr=False)
class RowFormat:
    """Applies an objective's `read_row`. It runs in the rank's own process, so data workers import no user code."""

    read_row: Callable[[Row], Any]
    digest: str  # of its source and its settings, for the token cache and for a stream's resume
    _names: list[str] | None = None  # of the first row's numbers, which every row must give

    def __getstate__(self) -> dict[str, Any]:
        """Leave the function out of a data worker's copy. The rows that a worker gets have been through it."""
        return {"digest": self.digest}

    def apply(self, rows: Iterable[Transformed]) -> Iterator[Transformed]:
        """Yield each row as a `ValuedRow`, or as a `BadRow` if the function fails on it."""
        for number, part, row in rows:
            if not isinstance(row, BadRow):
                try:
                    row = self._read(row)
                except BadRow as problem:
                    row = problem
            yield number, part, row

    def _read(self, row: Row) -> ValuedRow:
        try:
            result = self.read_row(row)
        except (Exception, SystemExit) as error:
            raise BadRow(f"{HOOK} raised {describe_error(error)}") from None
        if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(part, Mapping) for part in result)):
            raise BadRow(f"{HOOK} should return a row and a dict of numbers, not {brief(result)}")
        supported = checked_row(result[0], HOOK)
        if isinstance(supported, BadRow):
            raise supported
        numbers = {str(name): _number(name, value) for name, value in result[1].items()}
        names = sorted(numbers)
        if self._names is None:
            self._names = names
        if names != self._names:
            raise BadRow(f"{HOOK} gave the numbers {brief(names)} for this row, but {brief(self._names)} for the first")
        return ValuedRow(supported, {name: numbers[name] for name in names})


def _number(name: str, value: Any) -> float:
    try:
        number = float(value) if isinstance(value, SupportsFloat) else math.nan
    except (TypeError, ValueError, OverflowError):  # an array of several numbers, or a huge integer
        number = math.nan
    if not abs(number) <= LARGEST:
        raise BadRow(f"{HOOK} gave {brief(value)} for {name}, which is not a finite number")
    return number
