"""From a recipe's paths to their samples, through the cache."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray

from treadle.data.account import Account, outcomes
from treadle.data.containers import Reader, open_bytes
from treadle.data.convert import WARNINGS, Outcome
from treadle.data.encode import Encoder
from treadle.data.files import Found, find
from treadle.data.prompts import Asking, Prompt
from treadle.data.reading import Reading, prompt_of
from treadle.data.rows import printable
from treadle.data.sample import Sample
from treadle.data.source import drawn
from treadle.data.store import Samples, Store, digest_of_file
from treadle.data.workers import Workers, unpooled
from treadle.errors import InputError
from treadle.recipe.data import SPLIT, DataFile, DataSettings

SMALL = 256 << 10  # bytes. Such a file of text is tokenised faster than it is worth keeping
# The keys of `data` that a row's outcome depends on, beyond those that made the encoder.
DECIDING = {"columns", "supervise", "system", "system_role", "overlong", "bad_rows"}


@dataclass(frozen=True)
class Prepared:
    key: str
    samples: Samples
    account: Account
    sets: dict[str, slice]  # the samples of each path in the recipe, by a short name
    readings: dict[str, Reading]  # by file
    digests: dict[str, str]
    warnings: list[str]
    prompts: list[Prompt] = field(default_factory=list)  # one for each sample, if they were asked for

    @property
    def tokens(self) -> str:
        """Their digest."""
        each = [store.facts["digest"] for store, _, _ in self.samples.stores]
        return each[0] if len(each) == 1 else hashlib.sha256("".join(each).encode()).hexdigest()

    @property
    def sizes(self) -> list[int]:
        return [span.stop - span.start for span in self.sets.values()]

    @property
    def kinds(self) -> set[str]:
        """Of its media."""
        return {kind for store, _, _ in self.samples.stores for kind in store.facts["kinds"]}

    def summary(self) -> list[str]:
        account, tokens, trained = self.account, self.samples.lengths.sum(), self.samples.trained
        held = (
            f"prompts, {tokens:,} tokens"
            if self.samples and not trained
            else f"samples, {tokens:,} tokens, {trained:,} supervised"
        )
        files = [f"  {path}: {reading}" for path, reading in self.readings.items()]
        lines = [
            f"{self.key}: {account.read:,} rows read, {account.kept:,} kept, {account.read - account.kept:,} dropped; "
            f"{len(self.samples):,} {held}",
            *(files if len(files) <= 10 else [*files[:8], f"  and {len(files) - 8:,} more files"]),
        ]
        for name, span in self.sets.items() if len(self.sets) > 1 else ():
            lines.append(f"  {name}: {span.stop - span.start:,} samples, {self.samples.lengths[span].sum():,} tokens")
        for reason, count in account.dropped.items():
            lines += [f"  dropped, {reason}: {count:,}", *(f"    {example}" for example in account.examples[reason])]
        lines += [f"  kept, {note}: {count:,}" for note, count in account.notes.items()]
        return [printable(line) for line in lines + [f"  warning: {warning}" for warning in self.warnings]]

    def changed(self, change: Callable[[Sample], Sample]) -> "Prepared":
        return replace(self, samples=replace(self.samples, change=change))

    def split(self, share: float, seed: int) -> tuple["Prepared", "Prepared"]:
        """The rest, and a share or a number of held-out rows. All the samples of a row go together."""
        rows, places = np.unique(self.samples.rows, return_inverse=True)
        if (count := int(share) if share >= 1 else max(1, round(share * len(rows)))) >= len(rows):
            raise InputError(f"data.held_out: it takes {count:,} rows of {len(rows):,}, and leaves none to train on")
        held = np.isin(places, drawn([seed, 0, 0, 1], len(rows))[:count])
        rest = replace(self.account, notes={**self.account.notes, "held out": count})
        apart = replace(self._only(held), key="data.held_out", account=Account(count), warnings=[])
        return replace(self._only(~held), account=rest), apart

    def _only(self, kept: NDArray[np.bool_]) -> "Prepared":
        before = np.append(0, np.cumsum(kept)).tolist()
        sets = {name: slice(before[span.start], before[span.stop]) for name, span in self.sets.items()}
        return replace(self, samples=replace(self.samples, picks=self.samples.picks[kept]), sets=sets)

    def with_prompts(self) -> "Prepared":
        """Rewards get a row's other columns too, which may hold anything. So the rows are read once more."""
        places: dict[str, dict[int, list[int]]] = {path: {} for path in self.readings}
        for index in range(len(self.samples)):
            path, number = self.samples.origin(index)
            places[path].setdefault(number, []).append(index)
        prompts = {}
        for path, rows in places.items():
            for number, row in self.readings[path].rows() if rows else ():
                for index in rows.pop(number, ()):
                    prompts[index] = prompt_of(self.readings[path], row, self.samples[index])
                if not rows:
                    break
        return replace(self, prompts=[prompts[index] for index in range(len(self.samples))])


def prepare(
    files: tuple[DataFile, ...],
    data: DataSettings,
    workers: Workers,
    key: str,
    asking: Asking = Asking(),  # noqa: B008
    seed: int = 0,
    glance: int | None = None,
) -> Prepared:
    """A prompt's sample has no targets. A pair gives two samples, the chosen one first.

    The workers' state is the encoder. A `glance` takes only that many rows of each path, as they are, for a stream.
    """
    encoder: Encoder = workers.state
    stores, picks, account = list[tuple[Store, str, int]](), [np.empty(0, np.int64)], Account()
    sets, readings, digests = {}, {}, {}
    for source, name in enumerate(names_of(files)):
        before = sum(map(len, picks))
        for found in find(files[source], key, download=not glance):
            first, (skip, limit) = sum(len(store) for store, _, _ in stores), _range(found)
            limit = glance or limit
            for path in found.paths:
                digests[path] = _outline(path) if glance else digest_of_file(path, encoder.processor.shelf.cache)
                if limit == 0:
                    continue
                if skip and skip >= (count := _count(path)):
                    skip -= count
                    continue
                readings[path] = reading = Reading.detect(path, found.file, data, asking)
                store = _store(reading, skip, limit, workers, None if glance else digests[path])
                stores.append((store, path, source))
                account.add(store.account, path)
                skip, limit = 0, limit and limit - store.account.read
            own = np.arange(first, sum(len(store) for store, _, _ in stores))
            picks.append(_drawn(Samples(stores, own), found.file.draw, seed) if found.file.draw and len(own) else own)
        sets[name] = slice(before, sum(map(len, picks)))
    warnings = [WARNINGS[note] for note in account.notes if note in WARNINGS]
    for variable in data.template_args:
        if not re.search(rf"\b{re.escape(variable)}\b", str(encoder.tokenizer.chat_template)):
            warnings.append(f"the chat template never reads data.template_args.{variable}")
    samples = Samples(stores or [(Store.small([]), "", 0)], np.concatenate(picks))
    prepared = Prepared(key, samples, account, sets, readings, digests, warnings)
    empty = [
        file.path for file, span in zip(files, sets.values(), strict=True) if file.weight and span.start == span.stop
    ]
    if empty or not samples:
        what = f"of {empty[0]}, which has a weight" if empty else f"of {account.read:,} rows"
        raise InputError("\n".join([f"{key}: no sample remains {what}", *prepared.summary()[1:]]))
    return prepared


def names_of(files: tuple[DataFile, ...]) -> list[str]:
    names = [file.name or file.subset or Path(file.path.removesuffix(".gz")).stem for file in files]
    return [name if names.count(name) == 1 else f"{name}-{place}" for place, name in enumerate(names, 1)]


def _count(path: str) -> int:
    return sum(1 for _ in Reader(path))


def _range(found: Found) -> tuple[int, int | None]:
    """How many rows are passed over, and how many are read."""
    match, rows = SPLIT.fullmatch(found.file.split or "train"), found.file.rows
    assert match
    bounds = match.groups()[1:]
    total = sum(map(_count, found.paths)) if any(bound and not bound.isdigit() for bound in bounds) else 2**62
    numbers: Any = (b and (round(int(b[:-1]) * total / 100) if "%" in b else int(b)) for b in bounds)
    kept = range(total)[slice(*numbers)][:rows]
    return kept.start, len(kept) if len(kept) < 2**61 else None


def _drawn(samples: Samples, count: int, seed: int) -> NDArray[np.int64]:
    """The samples of `count` rows. A row that is drawn twice has all its samples twice, in their order."""
    rows = np.split(samples.picks, np.flatnonzero(np.diff(samples.rows)) + 1)
    again = np.random.PCG64([seed, 0, 0, 2]).random_raw(max(0, count - len(rows))) % len(rows)
    return np.concatenate([rows[row] for row in [*sorted(drawn([seed, 0, 0, 3], len(rows))[:count]), *again.tolist()]])


def _outline(path: str) -> str:
    """A digest of a file that is too large to read for one: its size and its start."""
    try:
        with open_bytes(path) as file:
            return hashlib.sha256(file.read(1 << 16) + str(file.seek(0, 2)).encode()).hexdigest()
    except OSError as error:
        raise InputError(f"{path}: {error}") from None


def _store(reading: Reading, skip: int, limit: int | None, workers: Workers, digest: str | None) -> Store:
    def converted() -> Iterator[Outcome]:
        return outcomes(reading, islice(reading.rows(), skip, None if limit is None else skip + limit), workers)

    if not digest or (os.path.getsize(reading.path) < SMALL and not reading.has_media):  # noqa: PTH202
        return Store.small(converted())
    file = reading.file.model_dump(mode="json", include={"columns", "keys", "prompt_format", "supervise"})
    settings = file, reading.data.model_dump(mode="json", include=DECIDING), vars(reading.asking), skip, limit
    given = [_code(), digest, Path(reading.path).suffixes, workers.state.fingerprint, settings]
    key, shelf = hashlib.sha256(json.dumps(given).encode()).hexdigest()[:32], workers.state.processor.shelf
    bases = [str(shelf.settings.dir), str(Path(reading.path).parent)]
    with unpooled():
        return Store.cached(shelf.cache / "tokens" / key, converted, bases)


@functools.cache
def _code() -> str:
    """Of the code that makes samples, so that no upgrade finds an earlier one's."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"".join(sources) + transformers.__version__.encode()).hexdigest()
