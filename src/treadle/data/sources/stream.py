"""Streaming: rows are read as the run goes, and shuffled a buffer at a time, so a resume rereads only one buffer.

Every rank reads a buffer's rows in the background, and tokenises its share of them. The ranks exchange their shares
when they move to that buffer, which all of them do at the same row of the same step.
"""

import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from treadle.data.chat.outcome import RowOutcome
from treadle.data.formats.prompt_rows import RowSpec
from treadle.data.formats.row_parser import RowParser
from treadle.data.readers import stream_edits
from treadle.data.readers.reader import Mark, Numbered, Reader
from treadle.data.sample import Sample
from treadle.data.sources.prepare import PreparedData
from treadle.data.sources.row_counts import RowCounts, check_length_loss
from treadle.data.sources.shares import Share, all_have_media, convert_share, join_shares
from treadle.data.sources.source import LOOKAHEAD, Position, SampleVariation, Step, best_fit, permutation, unvaried
from treadle.data.workers import DataWorkers
from treadle.recipe.sections.data import DataFile
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError, TreadleError
from treadle.runtime.peers import ALONE, Peers
from treadle.runtime.threads import in_thread

OPEN_FILES = 8  # the most that are open at a time, however many paths are mixed
ENOUGH_ROWS = 256  # rows to read before judging how much of a stream is too long


class _Shard(NamedTuple):
    """One file of a stream."""

    source: int  # the index of its path in `data.train`
    file: DataFile
    path: str


@dataclass(frozen=True)
class _FileShare:
    """This rank's share of the rows that one buffer takes from one file."""

    shard: _Shard
    reader: Reader
    share: Share
    rows_read: int  # by each rank, counted before any transform
    end: Mark  # after those rows


@dataclass(frozen=True)
class _BufferShare:
    """This rank's share of a buffer."""

    start: dict[str, Any]
    following: dict[str, Any]
    files: list[_FileShare]
    peers: Peers  # who have the other shares
    crash: Exception | None = None  # an unforeseen error, such as a network library's, which left it without files


@dataclass(frozen=True)
class _Buffer:
    """One shuffle buffer of converted rows."""

    start: dict[str, Any]  # its epoch, its number in that epoch, its first file, and the reader's mark in that file
    following: dict[str, Any]  # the `start` of the next buffer
    rows: list[list[Sample]]
    counts_by_file: list[tuple[str, RowCounts]]  # for each file that it was read from

    @property
    def dropped(self) -> int:
        return sum(counts.read - counts.kept for _, counts in self.counts_by_file)


class _Stream:
    """The rows of some files, epoch after epoch. Its position is a buffer's start and the rows taken from it."""

    def __init__(self, source: "StreamSource", files: list[_Shard], saved: Position | None) -> None:
        self.source = source
        self.files = files
        self.counts = RowCounts()  # of the buffers since the start, or since a resume
        self.saved = saved or {"start": {"epoch": 0, "buffer": 0, "file": 0, "mark": None}, "next": 0, "early": []}
        self._enter(self._join(self._read(self.saved["start"], source.peers)))
        self.next: int = self.saved["next"]  # the first row of the buffer that has not been taken
        # Later rows that were taken out of order, to fill a token budget.
        self.early: list[int] = list(self.saved["early"])
        self.dropped = self.saved.get("dropped", self.buffer.dropped)

    @property
    def position(self) -> Position:
        return {"start": self.buffer.start, "next": self.next, "early": list(self.early), "dropped": self.dropped}

    def waiting(self) -> list[int]:
        """Return the indices of the next rows in the buffer. Move to the next buffer if this one is used up."""
        first_epoch = self.buffer.start["epoch"]
        while True:
            ahead = range(self.next, len(self.buffer.rows))[:LOOKAHEAD]
            if indices := [index for index in ahead if index not in self.early]:
                return indices
            self._enter(self._join(self._next_buffer.result()))
            self.next = 0
            self.early = []
            self.dropped += self.buffer.dropped
            if self.buffer.start["epoch"] > first_epoch + 1:
                raise InputError(f"data.train: no sample remains of {self.files[0].path}")

    def take(self, index: int) -> list[Sample]:
        """Return the buffer's row at this index, and mark it as taken."""
        self.early.append(index)
        while self.next in self.early:
            self.early.remove(self.next)
            self.next += 1
        return self.buffer.rows[index]

    def _enter(self, buffer: _Buffer) -> None:
        """Move to a buffer, and start to read the next one. Stop the run if the length limit loses too much data."""
        for path, counts in buffer.counts_by_file:
            self.counts.add(counts, path)
        if self.source.recipe.data.overlong == "auto" and self.counts.read >= ENOUGH_ROWS:
            check_length_loss(self.counts, self.source.workers.state, "data.train", self.source.row_spec.room)
        self.buffer = buffer
        self._next_buffer: Future[_BufferShare] = in_thread(self._read, buffer.following, self.source.peers)

    def _read(self, start: dict[str, Any], peers: Peers) -> _BufferShare:
        """Return this rank's share of a buffer. It holds any error, since the other ranks must hear of that."""
        try:
            return self._read_files(start, peers)
        except Exception as error:
            return _BufferShare(start, start, [], peers, crash=error)

    def _read_files(self, start: dict[str, Any], peers: Peers) -> _BufferShare:
        """Read the next `data.buffer` rows, or those that are left of the epoch, and convert this rank's share."""
        recipe = self.source.recipe
        data = recipe.data
        epoch = start["epoch"]
        mark = start["mark"]
        count = len(self.files)
        order = permutation([recipe.train.seed, epoch, 0, 4], count) if data.shuffle else range(count)
        following = {"epoch": epoch + 1, "buffer": 0, "file": 0, "mark": None}
        files = []
        taken = 0  # counted in the files' own rows, before any transform
        for file_index in range(start["file"], count):
            file = self.source.read(self.files[order[file_index]], mark, data.buffer - taken, peers, taken)
            files.append(file)
            taken += file.rows_read
            if file.share.error or taken == data.buffer:
                following = {"epoch": epoch, "buffer": start["buffer"] + 1, "file": file_index, "mark": file.end}
                break
            mark = None
        return _BufferShare(start, following, files, peers)

    def _join(self, own: _BufferShare) -> _Buffer:
        """Exchange the ranks' shares of a buffer, and shuffle its rows."""
        recipe = self.source.recipe
        width = recipe.objective.samples_in_row
        epoch = own.start["epoch"]
        rows: list[list[Sample]] = []
        counts_by_file = []
        shares_by_rank = _exchange(own)
        for file, *shares in zip(own.files, *shares_by_rank, strict=False):  # a rank's shares end at its first error
            counts = RowCounts()
            for outcome in self.source.outcomes(file, shares, epoch):
                samples = [replace(sample, source=file.shard.source) for sample in outcome.samples]
                rows += [samples[at : at + width] for at in range(0, len(samples), width)]
                counts.count(outcome)
            counts_by_file.append((file.shard.path, counts))
        if not all_have_media(own.peers, itertools.chain(*rows)):
            self.source.peers = ALONE  # the machines share no cache, so each rank converts all rows from now on
            return self._join(self._read(own.start, ALONE))
        if recipe.data.shuffle:
            key = [recipe.train.seed, epoch, own.start["buffer"], 5 + self.files[0].source]
            rows = [rows[index] for index in permutation(key, len(rows))]
        return _Buffer(own.start, own.following, rows, counts_by_file)


def _exchange(own: _BufferShare) -> list[list[Share]]:
    """Return each rank's shares of a buffer's files. If one rank's reading has crashed, raise on every rank."""
    # Another library's error may not survive pickling, so only its text travels.
    by_rank = own.peers.gather(repr(own.crash) if own.crash else [file.share for file in own.files])
    if own.crash:
        raise own.crash
    for rank, sent in enumerate(by_rank):
        if isinstance(sent, str):
            raise RuntimeError(f"Rank {rank} could not read its share of the stream: {sent}")
    return by_rank


class StreamSource:
    """The steps of a run with `data.stream`. Its files must keep the content that they had at the start."""

    independent = True

    def __init__(
        self,
        recipe: Recipe,
        first_rows: PreparedData,
        workers: DataWorkers,
        row_spec: RowSpec,
        vary: SampleVariation | None = None,
        peers: Peers = ALONE,
    ) -> None:
        """All `peers` must take the same steps, each in one thread at a time."""
        self.recipe = recipe
        self.peers = peers
        self.found = first_rows.found
        self.versions = first_rows.versions
        self.workers = workers
        self.row_spec = row_spec
        self.vary = vary or unvaried
        self.total = recipe.train.steps or 1
        self._parsers: dict[tuple[str, str], RowParser] = {}
        self._open_files = threading.Semaphore(OPEN_FILES)

    def read(self, shard: _Shard, mark: Mark | None, count: int, peers: Peers, dealt: int) -> _FileShare:
        """Read up to `count` rows of a file from `mark` on, and convert this rank's share. It holds any error."""
        _, file, path = shard
        reader = RowParser(path, file, self.recipe.data, self.row_spec).rows(mark)
        rows_read = 0

        def counted(rows: Iterator[Numbered]) -> Iterator[Numbered]:
            nonlocal rows_read
            for row in itertools.islice(rows, count):
                rows_read += 1
                yield row

        with self._open_files:
            rows = iter(reader)  # the iterator keeps the file open, which `reader.mark` needs
            try:
                share = convert_share(self._parser(path, file), counted(rows), self.workers, peers, dealt)
                self.versions[path].check_unchanged()  # an edit is also the real cause of what looks like a bad row
            except TreadleError as error:
                share = Share(first=0, error=error)
            at_end = share.error or rows_read < count
            return _FileShare(shard, reader, share, rows_read, [] if at_end else reader.mark)

    def outcomes(self, file: _FileShare, shares: list[Share], epoch: int) -> list[RowOutcome]:
        """Join all ranks' shares of a file's rows. If one met a bad row, every rank notes that and raises its error."""
        try:
            return join_shares(shares)
        except InputError:
            version = self.versions[file.shard.path]
            version.check_unchanged()  # rows of an edited file must not be noted as those that the run has taken
            if epoch == 0:
                stream_edits.note_bad_row(self.recipe, file.reader, file.shard.source, version.identity)
            raise

    def _parser(self, path: str, file: DataFile) -> RowParser:
        key = (path, file.model_dump_json())
        if key not in self._parsers:
            self._parsers[key] = RowParser.detect(
                path, file, self.recipe.data, self.row_spec, self.workers.state.prints_calls
            )
        return self._parsers[key]

    def steps(self, position: Position | None) -> Iterator[Step]:
        """Yield the steps that follow a saved position. Paths with weights are a stream each, and others one in all."""
        for version in self.versions.values():
            stream_edits.forget_bad_row(self.recipe, version.identity)
        shards_by_path = [
            [_Shard(source, found.file, path) for found in found_in_path for path in found.paths]
            for source, found_in_path in enumerate(self.found)
        ]
        weights = [file.weight for file in self.recipe.data.train if file.weight] or [1.0]
        groups = shards_by_path if len(weights) > 1 else [list(itertools.chain(*shards_by_path))]
        saved = position or {"step": 0, "counts": [0] * len(groups), "streams": [None] * len(groups)}
        streams = [_Stream(self, files, start) for files, start in zip(groups, saved["streams"], strict=True)]
        taken = list(saved["counts"])  # rows so far, from each stream
        for done in itertools.count(saved["step"]):
            samples = self._fill_step(streams, weights, taken, self.recipe.batch.budget(done))
            reached = {"step": done + 1, "counts": list(taken), "streams": [stream.position for stream in streams]}
            metrics = {
                "data/dropped": sum(stream.dropped for stream in streams),
                "data/epoch": min(stream.buffer.start["epoch"] for stream in streams),
            }
            yield Step(samples, reached, metrics)

    def _fill_step(self, streams: list[_Stream], weights: list[float], taken: list[int], room: int) -> list[Sample]:
        """Take one step's rows, and count them in `taken`. `room` is the step's budget, in rows or in tokens."""
        samples: list[Sample] = []
        while room > 0:
            # The next row comes from the stream that is furthest behind its weight.
            which = min(range(len(streams)), key=lambda index: (taken[index] + 0.5) / weights[index])
            stream = streams[which]
            candidates = stream.waiting()
            rows = stream.buffer.rows
            sizes = [sum(map(len, rows[candidates[0]])) if self.recipe.batch.tokens else 1]
            if samples and sizes[0] > room and self.recipe.data.shuffle:  # a later row may still fit
                sizes = [sum(map(len, rows[index])) for index in candidates]
            choice = best_fit(sizes, room) if samples else 0
            if choice is None:
                break
            for sample in stream.take(candidates[choice]):
                # A row's noise is seeded by its number among all the rows that the run has taken.
                samples += self.vary(sample, 0, sum(taken))
            taken[which] += 1
            room -= sizes[choice]
        return samples
