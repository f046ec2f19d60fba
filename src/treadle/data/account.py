"""Converting a file's rows in the background, with an account of each: rows read = rows kept + rows dropped."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice

from treadle.data.containers import Numbered
from treadle.data.convert import BAD, BAD_MEDIA, TOO_LONG, Outcome, convert
from treadle.data.reading import Reading
from treadle.data.transform import Transformed
from treadle.data.workers import Crashed, Workers
from treadle.errors import InputError

EXAMPLES = 3
ROWS, ROWS_WITH_MEDIA = 256, 8  # in one task
LARGE = 64 << 20  # bytes of a file for which processes repay their start


@dataclass
class Account:
    read: int = 0
    dropped: dict[str, int] = field(default_factory=Counter)  # rows, by reason
    notes: dict[str, int] = field(default_factory=Counter)  # kept rows to which something happened
    examples: dict[str, list[str]] = field(default_factory=dict)  # the first dropped rows, by reason
    added: int = 0  # rows that data.transform made, beyond one for each of the file's

    @property
    def kept(self) -> int:
        return self.read - sum(self.dropped.values())

    def count(self, outcome: Outcome) -> None:
        self.read += 1
        self.added += outcome.part > 0
        for note in sorted(outcome.notes):
            self.notes[note] += 1
        if outcome.reason:
            self.dropped[outcome.reason] += 1
            if self.dropped[outcome.reason] <= EXAMPLES:
                self.examples.setdefault(outcome.reason, []).append(f"row {outcome.number}: {outcome.detail}")

    def add(self, other: "Account", path: str) -> None:
        """That of one file."""
        self.read += other.read
        self.added += other.added
        self.dropped = Counter(self.dropped) + Counter(other.dropped)
        self.notes = Counter(self.notes) + Counter(other.notes)
        for reason, examples in other.examples.items():
            self.examples[reason] = [*self.examples.get(reason, ()), *(f"{path}, {e}" for e in examples)][:EXAMPLES]


def outcomes(reading: Reading, rows: Iterable[Numbered], workers: Workers) -> Iterator[Outcome]:
    """In the rows' order. The first row that must stop the run does."""
    # With few cores, threads keep them all busy: the tokenizer works outside Python's lock.
    large = workers.count > 2 and (not os.path.isfile(reading.path) or os.path.getsize(reading.path) > LARGE)  # noqa: PTH113, PTH202
    apart = reading.has_media or large or reading.data.workers not in ("auto", 0)
    data = reading.data
    coming = reading.transformed(rows)

    def start(batch: list[Transformed]) -> tuple[list[Transformed], Future[list[Outcome]]]:
        return batch, workers.submit(apart, convert, reading, batch)

    def finish(batch: list[Transformed], future: Future[list[Outcome]]) -> list[Outcome]:
        try:
            return future.result()
        except Crashed as error:
            if not reading.has_media:
                raise Crashed(f"{reading.path}, near row {batch[0][0]}: {error}") from None
            if len(batch) == 1:
                return [Outcome(batch[0][0], reason=BAD_MEDIA, detail=str(error), part=batch[0][1])]
            return [outcome for row in batch for outcome in finish(*start([row]))]

    batches = iter(lambda: list(islice(coming, ROWS_WITH_MEDIA if reading.has_media else ROWS)), [])
    for task in workers.in_order(map(start, batches)):
        for outcome in finish(*task):
            if outcome.reason in BAD and data.bad_rows == "error":
                advice = "data.bad_rows: drop skips such rows"
            elif outcome.reason == TOO_LONG and data.overlong == "error":
                advice = "data.overlong is error"
            else:
                yield outcome
                continue
            raise InputError(f"{reading.path}, row {outcome.number}: {outcome.detail} ({advice})")
