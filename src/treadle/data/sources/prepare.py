"""From a recipe's paths to their samples, through the cache."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray

from treadle.data.chat.convert import WARNINGS
from treadle.data.chat.encoder import Encoder
from treadle.data.chat.outcome import Outcome
from treadle.data.formats.prompt_rows import Asking, Prompt
from treadle.data.formats.reading import Reading, prompt_of
from treadle.data.readers.digests import FileVersion, versions_of
from treadle.data.readers.files import Found, find
from treadle.data.readers.reader import Reader
from treadle.data.rows import printable
from treadle.data.sample import Sample
from treadle.data.sources.row_counts import RowCounts, check_length_loss, outcomes
from treadle.data.sources.source import drawn
from treadle.data.sources.store import Samples, Store
from treadle.data.workers import DataWorkers, tokenizer_pool_disabled
from treadle.recipe.sections.data import SPLIT, DataFile, DataSettings
from treadle.runtime.errors import InputError
from treadle.runtime.user_imports import source_digest

SMALL = 256 << 10  # bytes. Such a file of text is tokenised faster than it is worth keeping
# The keys of `data` and of a path that only choose or order rows. Any other key is part of the cache's key.
CHOOSING = {"train", "eval", "held_out", "shuffle", "stream", "buffer", "cache", "workers", "transform"}
CHOOSING_IN_PATH = {"path", "name", "weight", "subset", "split", "revision", "files", "rows", "draw", "transform"}
IN_ENCODER = {"chat_template", "fallback_template"}  # these may be paths; the encoder's fingerprint has their text


@dataclass(frozen=True)
class Prepared:
    """The samples of `data.train` or of the held-out set, with the account of how they were read."""

    key: str
    samples: Samples
    account: RowCounts
    sets: dict[str, slice]  # the samples of each path in the recipe, by a short name
    found: list[list[Found]]  # the files of each path in the recipe
    readings: list[Reading]  # one for each of the samples' stores
    versions: dict[str, FileVersion]  # by file
    warnings: list[str]
    prompts: list[Prompt] = field(default_factory=list)  # one for each sample, if they were asked for

    @property
    def digests(self) -> dict[str, str]:
        """The digest by which a resume knows each file."""
        return {path: version.identity for path, version in self.versions.items()}

    @property
    def tokens(self) -> str:
        """The digest of the samples. Checkpoints record it, so equal samples must keep their value."""
        each = [store.facts["digest"] for store, _, _ in self.samples.stores]
        return each[0] if len(each) == 1 else hashlib.sha256("".join(each).encode()).hexdigest()

    @property
    def sizes(self) -> list[int]:
        return [span.stop - span.start for span in self.sets.values()]

    @property
    def kinds(self) -> set[str]:
        """The kinds of media in the samples."""
        return {kind for store, _, _ in self.samples.stores for kind in store.facts["kinds"]}

    def summary(self) -> list[str]:
        account = self.account
        tokens = self.samples.lengths.sum()
        trained = self.samples.trained
        held = (
            f"prompts, {tokens:,} tokens"
            if self.samples and not trained
            else f"samples, {tokens:,} tokens, {trained:,} supervised"
        )
        files = list(dict.fromkeys(f"  {reading.path}: {reading}" for reading in self.readings))
        lines = [
            f"{self.key}: {account.read:,} rows read, {account.kept:,} kept, {account.read - account.kept:,} dropped; "
            f"{len(self.samples):,} {held}",
            *(files if len(files) <= 10 else [*files[:8], f"  and {len(files) - 8:,} more files"]),
        ]
        if left_out := self._left_out():
            more = f" and {len(left_out) - 5:,} more" if len(left_out) > 5 else ""
            lines.append(f"  not read, since their names are not of this split: {', '.join(left_out[:5])}{more}")
        for name, span in self.sets.items() if len(self.sets) > 1 else ():
            lines.append(f"  {name}: {span.stop - span.start:,} samples, {self.samples.lengths[span].sum():,} tokens")
        for reason, count in account.dropped.items():
            lines += [f"  dropped, {reason}: {count:,}", *(f"    {example}" for example in account.examples[reason])]
        lines += [f"  kept, {note}: {count:,}" for note, count in account.notes.items()]
        return [printable(line) for line in lines + [f"  warning: {warning}" for warning in self.warnings]]

    def _left_out(self) -> list[str]:
        paths = dict.fromkeys(path for own in self.found for found in own for path in found.left_out)
        return [Path(path).name for path in paths if path not in self.versions]

    def changed(self, change: Callable[[Sample], Sample]) -> "Prepared":
        return replace(self, samples=replace(self.samples, change=change))

    def split(self, share: float, seed: int) -> tuple["Prepared", "Prepared"]:
        """Hold out a share or a number of the rows, and return the rest and those. A row's samples stay together."""
        rows, places = np.unique(self.samples.rows, return_inverse=True)
        if (count := int(share) if share >= 1 else max(1, round(share * len(rows)))) >= len(rows):
            raise InputError(f"data.held_out: it takes {count:,} rows of {len(rows):,}, and leaves none to train on")
        held = np.isin(places, drawn([seed, 0, 0, 1], len(rows))[:count])
        rest = replace(self.account, notes={**self.account.notes, "held out": count})
        apart = replace(self._only(held), key="data.held_out", account=RowCounts(count), warnings=[])
        return replace(self._only(~held), account=rest), apart

    def _only(self, kept: NDArray[np.bool_]) -> "Prepared":
        before = np.append(0, np.cumsum(kept)).tolist()
        sets = {name: slice(before[span.start], before[span.stop]) for name, span in self.sets.items()}
        return replace(self, samples=replace(self.samples, picks=self.samples.picks[kept]), sets=sets)

    def with_prompts(self) -> "Prepared":
        """Add each sample's prompt. Rewards get a row's other columns too, so the rows are read once more."""
        prompts = {}
        for which, places, entries in self.samples.by_store():
            reading = self.readings[which]
            waiting: dict[tuple[int, int], list[int]] = {}
            for place, number, part in zip(
                places.tolist(), entries["row"].tolist(), entries["part"].tolist(), strict=True
            ):
                waiting.setdefault((number, part), []).append(place)
            for number, part, row in reading.transformed(reading.rows()):
                for place in waiting.pop((number, part), ()):
                    prompts[place] = prompt_of(reading, row, self.samples[place])
                if not waiting:
                    break
            self.versions[reading.path].check_unchanged()
            if waiting:
                raise InputError(
                    f"{reading.path}, row {min(waiting)[0]}: data.transform gave other rows for it the second time; "
                    "make its result depend on the row alone"
                )
        return replace(self, prompts=[prompts[place] for place in range(len(self.samples))])


def prepare(
    files: tuple[DataFile, ...],
    data: DataSettings,
    workers: DataWorkers,
    key: str,
    asking: Asking = Asking(),  # noqa: B008
    seed: int = 0,
    glance: int | None = None,
) -> Prepared:
    """Read and tokenise the rows of some paths. The workers' state is the encoder.

    A prompt's sample has no targets. A pair gives two samples, the chosen one first.
    For a stream, `glance` is the number of rows to take from each path. They are not cached.
    """
    encoder: Encoder = workers.state
    found_files = [find(file, key, download=not glance) for file in files]
    paths = [path for own in found_files for found in own for path in found.paths]
    versions = versions_of(paths, encoder.processor.media_store.cache)

    if glance:  # a resume cannot compare all of a stream's samples, so it compares what makes them
        _add_transforms(versions, found_files, data)
    if glance and asking.row_format:
        for version in versions.values():
            version.transforms += asking.row_format.digest

    stores: list[tuple[Store, str, int]] = []
    readings: list[Reading] = []
    picks = [np.empty(0, np.int64)]
    account = RowCounts()
    sets = {}
    stored = picked = 0  # samples so far
    for source, name in enumerate(names_of(files)):
        start = picked
        for found in found_files[source]:
            first = stored
            for reading, store in _stores(found, versions, data, asking, workers, glance):
                stores.append((store, reading.path, source))
                readings.append(reading)
                account.add(store.account, reading.path)
                stored += len(store)
            own = np.arange(first, stored)
            picks.append(_drawn(Samples(stores, own), found.file.draw, seed) if found.file.draw and len(own) else own)
            picked += len(picks[-1])
        sets[name] = slice(start, picked)

    warnings = [WARNINGS[note] for note in account.notes if note in WARNINGS]
    for variable in data.template_args:
        if not re.search(rf"\b{re.escape(variable)}\b", str(encoder.tokenizer.chat_template)):
            warnings.append(f"the chat template never reads data.template_args.{variable}")
    samples = Samples(stores or [(Store.small([]), "", 0)], np.concatenate(picks))
    prepared = Prepared(key, samples, account, sets, found_files, readings, versions, warnings)
    if data.overlong == "auto":
        check_length_loss(account, encoder, key, asking.room)
    empty = [
        file.path for file, span in zip(files, sets.values(), strict=True) if file.weight and span.start == span.stop
    ]
    if empty or (files and not samples):
        what = f"of {empty[0]}, which has a weight" if empty else f"of {account.read:,} rows"
        raise InputError("\n".join([f"{key}: no sample remains {what}", *prepared.summary()[1:]]))
    return prepared


def names_of(files: tuple[DataFile, ...]) -> list[str]:
    names = [file.name or file.subset or Path(file.path.removesuffix(".gz")).stem for file in files]
    return [name if names.count(name) == 1 else f"{name}-{place}" for place, name in enumerate(names, 1)]


def _add_transforms(versions: dict[str, FileVersion], found_files: list[list[Found]], data: DataSettings) -> None:
    for found in chain.from_iterable(found_files):
        if transform := found.file.transform or data.transform:
            digest = source_digest(transform, "data.transform")
            for path in found.paths:
                versions[path].transforms += digest


def _stores(
    found: Found,
    versions: dict[str, FileVersion],
    data: DataSettings,
    asking: Asking,
    workers: DataWorkers,
    glance: int | None,
) -> Iterator[tuple[Reading, Store]]:
    """Yield the store of each file that has rows within the slice."""
    skip, limit = _range(found)
    limit = glance or limit
    for path in found.paths:
        if limit == 0:
            return
        if skip and skip >= (count := _count(path)):
            skip -= count
            continue
        reading = Reading.detect(path, found.file, data, asking, workers.state.prints_calls)
        store = _store(reading, versions[path], skip, limit, workers, cached=not glance)
        yield reading, store
        skip = 0
        if limit is not None:
            limit -= store.account.read - store.account.added


def _count(path: str) -> int:
    return sum(1 for _ in Reader(path))


def _range(found: Found) -> tuple[int, int | None]:
    """Return how many rows are passed over, and how many are read."""
    match = SPLIT.fullmatch(found.file.split or "train")
    rows = found.file.rows
    assert match
    bounds = match.groups()[1:]
    total = sum(map(_count, found.paths)) if any(bound and not bound.isdigit() for bound in bounds) else 2**62
    numbers: Any = (b and (round(int(b[:-1]) * total / 100) if "%" in b else int(b)) for b in bounds)
    kept = range(total)[slice(*numbers)][:rows]
    return kept.start, len(kept) if len(kept) < 2**61 else None


def _drawn(samples: Samples, count: int, seed: int) -> NDArray[np.int64]:
    """Draw the samples of `count` rows. A row that is drawn twice has all its samples twice, in their order."""
    rows = np.split(samples.picks, np.flatnonzero(np.diff(samples.rows)) + 1)
    again = np.random.PCG64([seed, 0, 0, 2]).random_raw(max(0, count - len(rows))) % len(rows)
    return np.concatenate([rows[row] for row in [*sorted(drawn([seed, 0, 0, 3], len(rows))[:count]), *again.tolist()]])


def _store(
    reading: Reading, version: FileVersion, skip: int, limit: int | None, workers: DataWorkers, cached: bool
) -> Store:
    """Convert `limit` rows of a file, after its first `skip`, or find them in the cache."""

    def converted() -> Iterator[Outcome]:
        yield from outcomes(reading, islice(reading.rows(), skip, None if limit is None else skip + limit), workers)
        version.check_unchanged()  # or the cache would keep these samples under another content's key

    if not cached or (Path(reading.path).stat().st_size < SMALL and not reading.has_media):
        return Store.small(converted())
    depends_on = [
        _code(),
        version.digest,
        Path(reading.path).suffixes,
        workers.state.fingerprint,
        reading.transform_digest,
        reading.file.model_dump(mode="json", exclude=CHOOSING_IN_PATH),
        reading.data.model_dump(mode="json", exclude=CHOOSING | IN_ENCODER),
        reading.asking.cache_key,
        skip,
        limit,
    ]
    key = hashlib.sha256(json.dumps(depends_on).encode()).hexdigest()[:32]
    media_store = workers.state.processor.media_store
    bases = [str(media_store.settings.dir), str(Path(reading.path).parent)]
    with tokenizer_pool_disabled():
        return Store.cached(media_store.cache / "tokens" / key, converted, bases)


@functools.cache
def _code() -> str:
    """Hash the code that makes samples, so that no upgrade finds an earlier one's."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(b"".join(sources) + transformers.__version__.encode()).hexdigest()
