"""Converts a file's rows in the background, and counts what becomes of each: rows read = kept + dropped."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from treadle.data.chat.convert import convert
from treadle.data.chat.encoder import Encoder
from treadle.data.chat.outcome import (
    BAD_MEDIA,
    MALFORMED,
    MASKED,
    NOTHING_LEFT,
    PADDED,
    REFUSED,
    SHORTENED,
    TOO_LONG,
    TRUNCATED,
    UNKNOWN_ID,
    UNREADABLE,
    RowOutcome,
)
from treadle.data.formats.row_parser import RowParser
from treadle.data.readers.reader import Numbered
from treadle.data.readers.transform import Transformed
from treadle.data.rows import printable
from treadle.data.workers import DataWorkers
from treadle.runtime.errors import InputError
from treadle.runtime.workers.worker import WorkerLost

EXAMPLES = 3  # dropped rows that are shown for each reason
# The size of one worker task.
ROWS = 256
ROWS_WITH_MEDIA = 8
CHARACTERS = 1 << 22  # unless a single row has more
LARGE = 64 << 20  # bytes. For a larger file, worker processes are worth their start-up time
MAX_LOST_FRACTION = 0.25  # the largest fraction of the data that `data.overlong: auto` may lose
WHOLE_TURNS = "To train on only the whole turns that fit, set data.overlong: turns."
# The reasons that stop the run unless `data.bad_rows` is `drop`, each with a way to keep the row.
REMEDIES = {
    UNREADABLE: "correct the file",
    MALFORMED: "correct the row, in the file or with data.transform",
    REFUSED: "name a template that can show the row in data.chat_template, or reshape it with data.transform",
    UNKNOWN_ID: "tokenise the row with this model's tokenizer, or name the new tokens in data.add_tokens",
    MASKED: "choose an objective.mask_token that the text does not hold",
    PADDED: "take that token out of the row, in the file or with data.transform",
    BAD_MEDIA: "correct the row or its file, or the settings under media",
}


@dataclass
class RowCounts:
    """How many rows were read, dropped and changed, and why."""

    read: int = 0
    dropped: dict[str, int] = field(default_factory=Counter)  # rows, by reason
    notes: dict[str, int] = field(default_factory=Counter)  # kept rows that were changed, by the kind of change
    examples: dict[str, list[str]] = field(default_factory=dict)  # the first dropped rows, by reason
    added: int = 0  # extra rows that data.transform made, beyond one for each row of the file
    lost: float = 0  # rows lost to the length limit. A row that keeps one of its four answers counts as 0.75
    # The rows that lost something, by the length limit that would keep them whole.
    lengths: dict[str, int] = field(default_factory=Counter)

    @property
    def kept(self) -> int:
        return self.read - sum(self.dropped.values())

    @property
    def overlong(self) -> int:
        """The rows that were cut or dropped for their length."""
        cut = sum(self.notes.get(note, 0) for note in (TRUNCATED, SHORTENED))
        return cut + sum(self.dropped.get(reason, 0) for reason in (TOO_LONG, NOTHING_LEFT))

    def count(self, outcome: RowOutcome) -> None:
        """Count one row."""
        self.read += 1
        self.added += outcome.part > 0
        if outcome.lost:
            self.lost += outcome.lost
            self.lengths[str(outcome.length)] += 1
        for note in sorted(outcome.notes):
            self.notes[note] += 1
        if outcome.reason:
            self.dropped[outcome.reason] += 1
            if self.dropped[outcome.reason] <= EXAMPLES:
                self.examples.setdefault(outcome.reason, []).append(f"row {outcome.number}: {outcome.detail}")

    def add(self, other: "RowCounts", path: str) -> None:
        """Add the counts of the file at `path`."""
        self.read += other.read
        self.added += other.added
        self.lost += other.lost
        self.lengths = Counter(self.lengths) + Counter(other.lengths)
        self.dropped = Counter(self.dropped) + Counter(other.dropped)
        self.notes = Counter(self.notes) + Counter(other.notes)
        for reason, examples in other.examples.items():
            self.examples[reason] = [*self.examples.get(reason, ()), *(f"{path}, {e}" for e in examples)][:EXAMPLES]


def check_length_loss(counts: RowCounts, encoder: Encoder, key: str, room: int) -> None:
    """Raise InputError if the length limit loses much of the data, and name the limit that would keep it.

    If the rows are prompts, `room` is the number of tokens that each must leave for its completion.
    """
    usable = counts.kept + counts.dropped.get(TOO_LONG, 0)
    if counts.lost <= MAX_LOST_FRACTION * usable:
        return
    lengths = {int(length): count for length, count in counts.lengths.items()}
    longest = max(lengths)
    positions = encoder.positions
    advice = f"Set data.max_length: {longest} to keep them all."
    if positions and longest > positions:
        within = [length for length in lengths if length <= positions]
        partial_advice = ""
        if within:
            partial_advice = (
                f"data.max_length: {max(within)} keeps {sum(lengths[length] for length in within):,} of them. "
            )
        advice = (
            f"{partial_advice}Keeping all takes data.max_length: {longest}, which is beyond the {positions:,} "
            "positions that the model was made for: choose a model with a longer context, or split those rows with "
            "data.transform."
        )
    limit = min(encoder.max_length, positions or encoder.max_length) if room else encoder.max_length
    alternatives = _prompt_advice(lengths, limit, room) if room else WHOLE_TURNS
    lines = [
        f"{key}: {sum(lengths.values()):,} of {usable:,} rows are too long for the limit of {limit:,} "
        f"tokens, and {counts.lost / usable:.0%} of the data would be lost. {advice} {alternatives}",
        *(f"  {printable(example)}" for example in counts.examples.get(TOO_LONG, ())),
    ]
    raise InputError("\n".join(lines))


def _prompt_advice(lengths: dict[int, int], limit: int, room: int) -> str:
    """Return the advice for prompts that are too long. Each of the `lengths` includes the `room` for a completion."""
    drop = "To train without those prompts, set data.overlong: drop."
    fitting = [length for length in lengths if length - room < limit]
    if not fitting:
        return drop
    left = limit - (max(fitting) - room)
    kept = "them all" if len(fitting) == len(lengths) else f"{sum(lengths[length] for length in fitting):,} of them"
    return f"Or lower objective.max_completion_length from {room} to {left}, which keeps {kept}. {drop}"


def convert_rows(
    parser: RowParser, rows: Iterable[Numbered], workers: DataWorkers, share: slice = slice(None)
) -> Iterator[RowOutcome]:
    """Yield each row's outcome, in order. Raise InputError at the first row that must stop the run.

    Only a `share` of the transformed rows is converted. `data.transform` sees them all, since it may keep a state.
    """
    # With few cores, threads are enough to keep them busy, because the tokenizer releases the GIL.
    large = workers.count > 2 and (not os.path.isfile(parser.path) or os.path.getsize(parser.path) > LARGE)  # noqa: PTH113, PTH202
    use_processes = parser.has_media or large or parser.data.workers not in ("auto", 0)
    data = parser.data

    def start(batch: list[Transformed]) -> tuple[list[Transformed], Future[list[RowOutcome]]]:
        return batch, workers.submit(use_processes, convert, parser, batch)

    def finish(batch: list[Transformed], future: Future[list[RowOutcome]]) -> list[RowOutcome]:
        """Return a task's outcomes. If a decoder killed the worker, retry row by row to find the bad one."""
        try:
            return future.result()
        except WorkerLost as error:
            number, part, _ = batch[0]
            if not parser.has_media:
                raise WorkerLost(f"{parser.path}, near row {number}: {error}") from None
            if len(batch) == 1:
                return [RowOutcome(number, reason=BAD_MEDIA, detail=str(error), part=part)]
            return [outcome for row in batch for outcome in finish(*start([row]))]

    own_rows = itertools.islice(parser.transformed(rows), share.start, share.stop, share.step)
    batches = _batches(own_rows, ROWS_WITH_MEDIA if parser.has_media else ROWS)
    for task in workers.in_order(map(start, batches)):
        for outcome in finish(*task):
            if outcome.reason in REMEDIES and data.bad_rows == "error":
                advice = f"{REMEDIES[outcome.reason]}; data.bad_rows: drop skips such rows"
            elif outcome.reason == TOO_LONG and data.overlong == "error":
                advice = "data.overlong is error; raise data.max_length to keep the row"
            else:
                yield outcome
                continue
            raise InputError(f"{parser.path}, row {outcome.number}: {outcome.detail} ({advice})")


def _batches(rows: Iterable[Transformed], max_rows: int) -> Iterator[list[Transformed]]:
    """Group rows into worker tasks. Several tasks are in memory at once, so a task of long rows has fewer."""
    batch = []
    size = 0
    for row in rows:
        batch.append(row)
        size += _size(row[2])
        if len(batch) == max_rows or size >= CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _size(value: Any) -> int:
    """Estimate how many characters a row's value has."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list) and value:
        return 4 * len(value) if isinstance(value[0], int) else sum(map(_size, value))
    return 0
