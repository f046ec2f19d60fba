"""From a recipe's data paths to their tokenised samples, through the token cache."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import transformers
from numpy.typing import NDArray

from treadle.data.chat.encoder import Encoder
from treadle.data.chat.outcome import WARNINGS, RowOutcome
from treadle.data.formats.prompt_rows import Prompt, RowSpec
from treadle.data.formats.row_parser import RowParser, prompt_of
from treadle.data.readers.digests import FileVersion, versions_of
from treadle.data.readers.files import FoundFiles, find
from treadle.data.readers.reader import Reader
from treadle.data.rows import printable
from treadle.data.sample import Sample
from treadle.data.sources.row_counts import RowCounts, check_length_loss, convert_rows
from treadle.data.sources.source import permutation
from treadle.data.sources.store import SampleStore, StoredSamples
from treadle.data.workers import DataWorkers, tokenizer_pool_disabled
from treadle.recipe.sections.data import SPLIT, DataFile, DataSettings
from treadle.runtime.errors import InputError
from treadle.runtime.user_imports import source_digest

SMALL = 256 << 10  # bytes. A smaller text file is tokenised so fast that it is not cached
# The keys of `data`, and of one of its paths, that only select or order rows. Every other key is part of the cache key.
SELECTION_KEYS = {"train", "eval", "held_out", "shuffle", "stream", "buffer", "cache", "workers", "transform"}
PATH_SELECTION_KEYS = {"path", "name", "weight", "subset", "split", "revision", "files", "rows", "draw", "transform"}
# These may be paths, so the encoder's fingerprint covers their text instead.
TEMPLATE_KEYS = {"chat_template", "fallback_template"}


@dataclass(frozen=True)
class PreparedData:
    """The tokenised samples of `data.train` or of the held-out set, with a record of how they were read."""

    key: str  # the recipe's key, for messages
    samples: StoredSamples
    counts: RowCounts
    sets: dict[str, slice]  # the range of samples from each path in the recipe, by a short name
    found: list[list[FoundFiles]]  # the files of each path in the recipe
    parsers: list[RowParser]  # one for each store of `samples`
    versions: dict[str, FileVersion]  # by file
    warnings: list[str]
    prompts: list[Prompt] = field(default_factory=list)  # one for each sample, after `with_prompts`

    @property
    def digests(self) -> dict[str, str]:
        """The digest by which a resume recognises each file."""
        return {path: version.identity for path, version in self.versions.items()}

    @property
    def tokens(self) -> str:
        """The digest of the samples. Checkpoints record it, so its value for given samples must never change."""
        each = [store.facts["digest"] for store, _, _ in self.samples.stores]
        return each[0] if len(each) == 1 else hashlib.sha256("".join(each).encode()).hexdigest()

    @property
    def sizes(self) -> list[int]:
        """The number of samples from each path in the recipe."""
        return [span.stop - span.start for span in self.sets.values()]

    @property
    def kinds(self) -> set[str]:
        """The kinds of media in the samples."""
        return {kind for store, _, _ in self.samples.stores for kind in store.facts["kinds"]}

    def summary(self) -> list[str]:
        """Return the lines that a run prints about this data: what was read, kept and dropped, and why."""
        counts = self.counts
        tokens = self.samples.lengths.sum()
        trained = self.samples.trained
        if any(parser.row_spec.tasks for parser in self.parsers):
            contents = "tasks"
        elif self.samples and not trained:
            contents = f"prompts, {tokens:,} tokens"
        else:
            contents = f"samples, {tokens:,} tokens, {trained:,} supervised"
        lines = [
            f"{self.key}: {counts.read:,} rows read, {counts.kept:,} kept, {counts.read - counts.kept:,} dropped; "
            f"{len(self.samples):,} {contents}"
        ]
        files = list(dict.fromkeys(f"  {parser.path}: {parser}" for parser in self.parsers))
        lines += files if len(files) <= 10 else [*files[:8], f"  and {len(files) - 8:,} more files"]
        if left_out := self._left_out():
            more = f" and {len(left_out) - 5:,} more" if len(left_out) > 5 else ""
            lines.append(f"  not read, since their names are not of this split: {', '.join(left_out[:5])}{more}")
        if len(self.sets) > 1:
            for name, span in self.sets.items():
                set_tokens = self.samples.lengths[span].sum()
                lines.append(f"  {name}: {span.stop - span.start:,} samples, {set_tokens:,} tokens")
        for reason, count in counts.dropped.items():
            lines.append(f"  dropped, {reason}: {count:,}")
            lines += [f"    {example}" for example in counts.examples[reason]]
        lines += [f"  kept, {note}: {count:,}" for note, count in counts.notes.items()]
        lines += [f"  warning: {warning}" for warning in self.warnings]
        return [printable(line) for line in lines]

    def _left_out(self) -> list[str]:
        """Return the names of the files that were skipped because they belong to another split."""
        paths = dict.fromkeys(
            path for found_in_path in self.found for found in found_in_path for path in found.left_out
        )
        return [Path(path).name for path in paths if path not in self.versions]

    def changed(self, change: Callable[[Sample], Sample]) -> "PreparedData":
        """Return this data with `change` applied to each sample as it is read."""
        return replace(self, samples=replace(self.samples, change=change))

    def split(self, share: float, seed: int) -> tuple["PreparedData", "PreparedData"]:
        """Hold out a fraction, or a number, of the rows. Return the remaining rows and the held-out ones.

        The samples of a row stay together.
        """
        rows, row_of_sample = np.unique(self.samples.rows, return_inverse=True)
        count = int(share) if share >= 1 else max(1, round(share * len(rows)))
        if count >= len(rows):
            raise InputError(f"data.held_out: it takes {count:,} rows of {len(rows):,}, and leaves none to train on")
        is_held_out = np.isin(row_of_sample, permutation([seed, 0, 0, 1], len(rows))[:count])
        train_counts = replace(self.counts, notes={**self.counts.notes, "held out": count})
        train = replace(self._select(~is_held_out), counts=train_counts)
        held_out = replace(self._select(is_held_out), key="data.held_out", counts=RowCounts(count), warnings=[])
        return train, held_out

    def _select(self, kept: NDArray[np.bool_]) -> "PreparedData":
        """Return the samples where `kept` is true."""
        before = np.append(0, np.cumsum(kept)).tolist()
        sets = {name: slice(before[span.start], before[span.stop]) for name, span in self.sets.items()}
        return replace(self, samples=replace(self.samples, picks=self.samples.picks[kept]), sets=sets)

    def with_prompts(self) -> "PreparedData":
        """Return this data with `prompts` filled in.

        The rows are read again, because rewards get their other columns.
        """
        prompts = {}
        for store_index, indices, records in self.samples.by_store():
            parser = self.parsers[store_index]
            waiting: dict[tuple[int, int], list[int]] = {}
            for index, number, part in zip(
                indices.tolist(), records["row"].tolist(), records["part"].tolist(), strict=True
            ):
                waiting.setdefault((number, part), []).append(index)
            for number, part, row in parser.transformed(parser.rows()):
                for index in waiting.pop((number, part), ()):
                    prompts[index] = prompt_of(parser, row, self.samples[index])
                if not waiting:
                    break
            self.versions[parser.path].check_unchanged()
            if waiting:
                raise InputError(
                    f"{parser.path}, row {min(waiting)[0]}: data.transform gave other rows for it the second time; "
                    "make its result depend on the row alone"
                )
        return replace(self, prompts=[prompts[index] for index in range(len(self.samples))])


def prepare(
    files: tuple[DataFile, ...],
    data: DataSettings,
    workers: DataWorkers,
    key: str,
    row_spec: RowSpec = RowSpec(),  # noqa: B008
    seed: int = 0,
    first_rows: int | None = None,
) -> PreparedData:
    """Read and tokenise the rows of these paths. `workers.state` is the `Encoder`.

    A prompt's sample has no targets. A preference pair gives two samples, the chosen one first. For a stream,
    `first_rows` is the number of rows to take from each path, and those are not cached.
    """
    encoder: Encoder = workers.state
    found_files = [find(file, key, download=not first_rows) for file in files]
    paths = [path for found_in_path in found_files for found in found_in_path for path in found.paths]
    versions = versions_of(paths, encoder.processor.media_store.cache)

    if first_rows:  # a resume cannot compare all of a stream's samples, so it compares the code that makes them
        _add_transforms(versions, found_files, data)
    if first_rows and row_spec.row_format:
        for version in versions.values():
            version.transforms += row_spec.row_format.digest

    stores: list[tuple[SampleStore, str, int]] = []
    parsers: list[RowParser] = []
    picks = [np.empty(0, np.int64)]
    counts = RowCounts()
    sets = {}
    stored = 0  # samples in the stores so far
    picked = 0  # how many of those are used, counting repeats
    for source, name in enumerate(names_of(files)):
        start = picked
        for found in found_files[source]:
            first = stored
            for parser, store in _stores(found, versions, data, row_spec, workers, first_rows):
                stores.append((store, parser.path, source))
                parsers.append(parser)
                counts.add(store.counts, parser.path)
                stored += len(store)
            indices = np.arange(first, stored)
            if found.file.draw and len(indices):
                indices = _draw_rows(StoredSamples(stores, indices), found.file.draw, seed)
            picks.append(indices)
            picked += len(indices)
        sets[name] = slice(start, picked)

    warnings = [WARNINGS[note] for note in counts.notes if note in WARNINGS]
    for variable in data.template_args:
        if not re.search(rf"\b{re.escape(variable)}\b", str(encoder.tokenizer.chat_template)):
            warnings.append(f"the chat template never reads data.template_args.{variable}")
    samples = StoredSamples(stores or [(SampleStore.small([]), "", 0)], np.concatenate(picks))
    prepared = PreparedData(key, samples, counts, sets, found_files, parsers, versions, warnings)
    if data.overlong == "auto":
        check_length_loss(counts, encoder, key, row_spec.room)
    empty = [
        file.path for file, span in zip(files, sets.values(), strict=True) if file.weight and span.start == span.stop
    ]
    if empty or (files and not samples):
        what = f"of {empty[0]}, which has a weight" if empty else f"of {counts.read:,} rows"
        raise InputError("\n".join([f"{key}: no sample remains {what}", *prepared.summary()[1:]]))
    return prepared


def names_of(files: tuple[DataFile, ...]) -> list[str]:
    """Return a short name for each path, for summaries and metrics. Equal names get a number."""
    names = [file.name or file.subset or Path(file.path.removesuffix(".gz")).stem for file in files]
    return [name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names, 1)]


def _add_transforms(versions: dict[str, FileVersion], found_files: list[list[FoundFiles]], data: DataSettings) -> None:
    """Make the source of each file's `data.transform` part of that file's identity."""
    for found in chain.from_iterable(found_files):
        if transform := found.file.transform or data.transform:
            digest = source_digest(transform, "data.transform")
            for path in found.paths:
                versions[path].transforms += digest


def _stores(
    found: FoundFiles,
    versions: dict[str, FileVersion],
    data: DataSettings,
    row_spec: RowSpec,
    workers: DataWorkers,
    first_rows: int | None,
) -> Iterator[tuple[RowParser, SampleStore]]:
    """Yield the store of each file that has rows within the slice."""
    skip, limit = _row_range(found)
    limit = first_rows or limit
    for path in found.paths:
        if limit == 0:
            return
        if skip:
            count = _count_rows(path)
            if skip >= count:
                skip -= count
                continue
        parser = RowParser.detect(path, found.file, data, row_spec, workers.state.prints_calls)
        store = _store(parser, versions[path], skip, limit, workers, cached=not first_rows)
        yield parser, store
        skip = 0
        if limit is not None:
            limit -= store.counts.read - store.counts.added


def _count_rows(path: str) -> int:
    return sum(1 for _ in Reader(path))


def _row_range(found: FoundFiles) -> tuple[int, int | None]:
    """Return how many rows to skip, and how many to read (None for all), from a path's `split` and `rows`."""
    match = SPLIT.fullmatch(found.file.split or "train")
    assert match
    bounds = match.groups()[1:]
    # Only percentages and negative bounds need the rows to be counted.
    needs_count = any(bound and not bound.isdigit() for bound in bounds)
    total = sum(map(_count_rows, found.paths)) if needs_count else 2**62
    kept = range(total)[slice(*(_row_index(bound, total) for bound in bounds))][: found.file.rows]
    return kept.start, len(kept) if len(kept) < 2**61 else None


def _row_index(bound: str | None, total: int) -> int | None:
    """Turn a bound of a split's slice, such as `100` or `90%`, into an index."""
    if not bound:
        return None
    return round(int(bound[:-1]) * total / 100) if "%" in bound else int(bound)


def _draw_rows(samples: StoredSamples, count: int, seed: int) -> NDArray[np.int64]:
    """Draw `count` rows, and return the indices of their samples. Rows repeat only if there are fewer than that."""
    rows = np.split(samples.picks, np.flatnonzero(np.diff(samples.rows)) + 1)
    distinct = sorted(permutation([seed, 0, 0, 3], len(rows))[:count])
    repeats = np.random.PCG64([seed, 0, 0, 2]).random_raw(max(0, count - len(rows))) % len(rows)
    return np.concatenate([rows[row] for row in [*distinct, *repeats.tolist()]])


def _store(
    parser: RowParser, version: FileVersion, skip: int, limit: int | None, workers: DataWorkers, cached: bool
) -> SampleStore:
    """Convert `limit` rows of a file after its first `skip`, or load them from the cache."""

    def converted() -> Iterator[RowOutcome]:
        yield from convert_rows(parser, islice(parser.rows(), skip, None if limit is None else skip + limit), workers)
        version.check_unchanged()  # otherwise the cache would keep these samples under the old content's key

    if not cached or (Path(parser.path).stat().st_size < SMALL and not parser.has_media):
        return SampleStore.small(converted())
    depends_on = [
        _code_digest(),
        version.digest,
        Path(parser.path).suffixes,
        workers.state.fingerprint,
        parser.transform_digest,
        parser.file.model_dump(mode="json", exclude=PATH_SELECTION_KEYS),
        parser.data.model_dump(mode="json", exclude=SELECTION_KEYS | TEMPLATE_KEYS),
        parser.row_spec.cache_key,
        skip,
        limit,
    ]
    key = hashlib.sha256(json.dumps(depends_on).encode()).hexdigest()[:32]
    media_store = workers.state.processor.media_store
    bases = [str(media_store.settings.dir), str(Path(parser.path).parent)]
    with tokenizer_pool_disabled():
        return SampleStore.cached(media_store.cache / "tokens" / key, converted, bases)


@functools.cache
def _code_digest() -> str:
    """Hash the code that makes samples, so that an upgrade never reuses an earlier version's cache."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(b"".join(sources) + transformers.__version__.encode()).hexdigest()
