"""The token cache: a file's samples as flat arrays on disk, memory-mapped, under a key of all that they depend on."""

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
import psutil
from numpy.typing import NDArray

from treadle.data.chat.outcome import RowOutcome
from treadle.data.media.downloads import any_answers, is_address
from treadle.data.sample import GOOD, Media, Sample
from treadle.data.sources.mapped import map_array
from treadle.data.sources.row_counts import RowCounts
from treadle.runtime.errors import InputError
from treadle.runtime.file_stamps import stamp_of

TOKEN_COLUMNS = {"tokens": np.int32, "targets": np.int32, "weights": np.float32}  # each has one value for each token
# `media` is JSON. `values` has the same number of values for each sample.
COLUMNS = TOKEN_COLUMNS | {"media": np.uint8, "values": np.float32}
# One record for each sample, after a first record of zeros. `end` and `media` are where the sample ends in the token
# columns and in the media column.
INDEX = np.dtype([("end", "i8"), ("media", "i8"), ("row", "i8"), ("part", "i8"), ("trained", "i8")])


@dataclass(frozen=True)
class SampleStore:
    """The samples of one data file."""

    arrays: dict[str, NDArray[Any]]
    counts: RowCounts
    facts: dict[str, Any]  # the digest of its samples, their kinds of media, and the names of their values

    @classmethod
    def small(cls, outcomes: Iterable[RowOutcome]) -> Self:
        """Build a store that is kept in memory and not in the cache."""
        with tempfile.TemporaryDirectory(prefix="treadle-") as name:
            _write(Path(name), outcomes)
            return cls._open(Path(name), np.fromfile)

    @classmethod
    def cached(cls, folder: Path, outcomes: Callable[[], Iterable[RowOutcome]], bases: list[str]) -> Self:
        """Open the store in `folder`. Write it first if it is absent, damaged or out of date.

        The first process to come writes it, and the others wait on a file lock, without a time limit. `bases` are the
        folders that relative media paths start from.
        """
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with folder.with_suffix(".lock").open("w") as lock:
                # Some network file systems have no locks. Each process then writes its own.
                with contextlib.suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                    store = cls._open(folder, map_array)
                    if _media_unchanged(folder / "looked", same_bases=store.facts["bases"] == bases):
                        return store
                with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f"{folder.name}.") as name:
                    partial = Path(name, "partial")
                    partial.mkdir()
                    _write(partial, outcomes(), bases)
                    store = cls._open(partial, map_array)
                    shutil.rmtree(folder, ignore_errors=True)
                    with contextlib.suppress(OSError):
                        partial.rename(folder)
                return store
        except OSError as error:
            raise InputError(f"data.cache: cannot write to {folder.parent}: {error.strerror}") from None

    @classmethod
    def _open(cls, folder: Path, read: Callable[[Path, Any], NDArray[Any]]) -> Self:
        facts = json.loads((folder / "facts.json").read_bytes())
        arrays = {name: read(folder / name, dtype) for name, dtype in (COLUMNS | {"index": INDEX}).items()}
        if {name: array.nbytes for name, array in arrays.items()} != facts["sizes"]:
            raise ValueError("a file is cut short")
        return cls(arrays, RowCounts(**facts["counts"]), facts)

    def __len__(self) -> int:
        return len(self.arrays["index"]) - 1

    def sample(self, number: int, source: int) -> Sample:
        """Read one sample. `source` is the index of the store's path in `data.train`."""
        previous, record = self.arrays["index"][number : number + 2].tolist()
        start, media_start, *_ = previous
        end, media_end, *_ = record
        tokens, targets, weights = (np.array(self.arrays[name][start:end]) for name in TOKEN_COLUMNS)
        media = json.loads(self.arrays["media"][media_start:media_end].tobytes() or "[]")
        names = self.facts["values"]
        values = np.array(self.arrays["values"][number * len(names) : (number + 1) * len(names)])
        return Sample(
            tokens,
            targets,
            weights,
            {name: values[place : place + 1] for place, name in enumerate(names)},
            media=tuple(Media.of(*fields) for fields in media),
            source=source,
        )


def _media_unchanged(looked: Path, same_bases: bool) -> bool:
    """Return whether every media file is as it was when the rows were read, and every URL that failed still fails.

    `looked` is the store's file that lists them.
    """
    if not looked.stat().st_size:
        return True
    if not same_bases:
        return False
    failed = set()
    with looked.open() as lines:
        for path, stamp in map(json.loads, lines):
            if is_address(path):
                failed.add(path)
            elif stamp_of(path) != stamp:
                return False
    # All ranks must drop the same rows, so only one retries the URLs.
    if not failed or _touched_by_another_rank(looked):
        return True
    if any_answers(failed):
        return False
    looked.touch()
    return True


def _touched_by_another_rank(file: Path) -> bool:
    ranks = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1)
    return ranks > 1 and file.stat().st_mtime >= psutil.Process().create_time()


def _write(folder: Path, outcomes: Iterable[RowOutcome], bases: Sequence[str] = ()) -> None:
    """Write a store's files. A store for the cache has `bases`, and is synced to the disk."""
    counts = RowCounts()
    digest = hashlib.sha256()
    kinds = set[str]()
    value_names: list[str] = []  # the same for all samples, with one number each
    end = 0
    with contextlib.ExitStack() as stack:
        files = {
            name: stack.enter_context((folder / name).open("wb", 1 << 20)) for name in (*COLUMNS, "index", "looked")
        }
        files["index"].write(bytes(INDEX.itemsize))
        for outcome in outcomes:
            counts.count(outcome)
            for path in outcome.looked:
                files["looked"].write(json.dumps([path, stamp_of(path)]).encode() + b"\n")
            for sample in outcome.samples:
                add_to_digest(digest, sample)
                for name in TOKEN_COLUMNS:
                    files[name].write(getattr(sample, name).data)
                if sample.media:
                    files["media"].write(json.dumps(list(map(dataclasses.astuple, sample.media))).encode())
                    kinds.update(media.kind for media in sample.media)
                end += len(sample)
                value_names = list(sample.values)
                for name, value in sample.values.items():
                    files["values"].write(value.data)
                    if name != GOOD:  # checkpoints record the digest, and have never had this one in it
                        digest.update(name.encode() + value.tobytes())
                record = (end, files["media"].tell(), outcome.number, outcome.part, sample.trained)
                files["index"].write(np.array(record, INDEX).data)
        sizes = {name: file.tell() for name, file in files.items() if name != "looked"}
        if bases:
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
    facts = {
        "digest": digest.hexdigest(),
        "kinds": sorted(kinds),
        "values": value_names,
        "sizes": sizes,
        "bases": bases,
    }
    (folder / "facts.json").write_text(json.dumps(facts | {"counts": vars(counts)}))


def add_to_digest(digest: Any, sample: Sample) -> None:
    """Add a sample to a hash. Checkpoints record the result, so what is hashed must never change."""
    digest.update(len(sample).to_bytes(8) + sample.input_bytes + sample.targets.tobytes() + sample.weights.tobytes())


@dataclass(frozen=True)
class StoredSamples(Sequence[Sample]):
    """A selection of the samples of several stores. A sample is read only when it is indexed."""

    stores: Sequence[tuple[SampleStore, str, int]]  # each with its file's path, and that path's index in the recipe
    picks: NDArray[np.int64]  # the selected samples, as indices into all the stores laid end to end
    change: Callable[[Sample], Sample] | None = None  # applied to each sample as it is read

    @functools.cached_property
    def _starts(self) -> NDArray[np.int64]:
        return np.cumsum([0, *(len(store) for store, _, _ in self.stores)])

    def _locate(self, index: int) -> tuple[int, int]:
        """Return which store holds a sample, and its index in that store."""
        store_index = int(np.searchsorted(self._starts, self.picks[index], "right")) - 1
        return store_index, int(self.picks[index] - self._starts[store_index])

    def __len__(self) -> int:
        return len(self.picks)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Sample | Self:
        if isinstance(index, slice):
            return dataclasses.replace(self, picks=self.picks[index])
        store_index, number = self._locate(index)
        store, _, source = self.stores[store_index]
        sample = store.sample(number, source)
        return self.change(sample) if self.change else sample

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def origin(self, index: int) -> tuple[str, int]:
        """Return a sample's file and row."""
        store_index, number = self._locate(index)
        store, path, _ = self.stores[store_index]
        return path, int(store.arrays["index"]["row"][number + 1])

    def by_store(self) -> Iterator[tuple[int, NDArray[np.int64], NDArray[Any]]]:
        """Yield each store's index, the indices of its samples in this selection, and their `INDEX` records."""
        order = np.argsort(self.picks, kind="stable")
        edges = np.searchsorted(self.picks[order], self._starts)
        for store_index, (store, _, _) in enumerate(self.stores):
            indices = order[edges[store_index] : edges[store_index + 1]]
            if len(indices):
                yield store_index, indices, store.arrays["index"][self.picks[indices] - self._starts[store_index] + 1]

    @functools.cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each sample."""
        if self.change:
            return np.fromiter(map(len, self), np.int64, len(self))
        return np.concatenate([np.diff(store.arrays["index"]["end"]) for store, _, _ in self.stores])[self.picks]

    @property
    def rows(self) -> NDArray[np.int64]:
        """For each sample, a number that it shares with the other samples of its row."""
        new = [np.diff(store.arrays["index"]["row"]) != 0 for store, _, _ in self.stores]
        return np.cumsum(np.concatenate(new))[self.picks]

    @property
    def trained(self) -> int:
        """The number of supervised tokens in all samples."""
        if self.change:
            return sum(sample.trained for sample in self)
        per_sample = np.concatenate([store.arrays["index"]["trained"][1:] for store, _, _ in self.stores])
        return int(per_sample[self.picks].sum())
