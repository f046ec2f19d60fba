"""A file's samples as flat arrays on disk, mapped into memory, under a key of all that they depend on."""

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

from treadle.data.chat.outcome import Outcome
from treadle.data.media.downloads import any_answers, is_address
from treadle.data.readers.digests import stamp_of
from treadle.data.sample import GOOD, Media, Sample
from treadle.data.sources.mapped import map_array
from treadle.data.sources.row_counts import RowCounts
from treadle.runtime.errors import InputError

COLUMNS = {"tokens": np.int32, "targets": np.int32, "weights": np.float32, "media": np.uint8, "values": np.float32}
INDEX = np.dtype([("end", "i8"), ("media", "i8"), ("row", "i8"), ("part", "i8"), ("trained", "i8")])


@dataclass(frozen=True)
class Store:
    """The samples of one data file."""

    arrays: dict[str, NDArray[Any]]
    account: RowCounts
    facts: dict[str, Any]  # the digest of its samples, their kinds of media, and the names of their values

    @classmethod
    def small(cls, outcomes: Iterable[Outcome]) -> Self:
        """Build a store that is kept in memory and not in the cache."""
        with tempfile.TemporaryDirectory(prefix="treadle-") as name:
            _write(Path(name), outcomes)
            return cls._open(Path(name), np.fromfile)

    @classmethod
    def cached(cls, folder: Path, outcomes: Callable[[], Iterable[Outcome]], bases: list[str]) -> Self:
        """Open the store in `folder`, writing it first if it is absent, damaged or out of date.

        Whoever comes first writes it. The others wait on a file's lock, which has no time limit.
        `bases` are the folders from which relative paths of media start.
        """
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with folder.with_suffix(".lock").open("w") as lock:
                with contextlib.suppress(OSError):  # some network disks have no locks; each then writes its own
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
        arrays = {name: read(folder / name, kind) for name, kind in (COLUMNS | {"index": INDEX}).items()}
        if {name: array.nbytes for name, array in arrays.items()} != facts["sizes"]:
            raise ValueError("a file is cut short")
        return cls(arrays, RowCounts(**facts["account"]), facts)

    def __len__(self) -> int:
        return len(self.arrays["index"]) - 1

    def sample(self, number: int, source: int) -> Sample:
        before, own = self.arrays["index"][number : number + 2].tolist()
        start, first, *_ = before
        end, last, *_ = own
        tokens, targets, weights = (np.array(self.arrays[name][start:end]) for name in list(COLUMNS)[:3])
        media = json.loads(self.arrays["media"][first:last].tobytes() or "[]")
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
    """Tell whether each path is as it was when the rows were read, and each address that failed still fails."""
    if not looked.stat().st_size:
        return True
    if not same_bases:
        return False
    failed = set()
    with looked.open() as lines:
        for place, stamp in map(json.loads, lines):
            if is_address(place):
                failed.add(place)
            elif stamp_of(place) != stamp:
                return False
    if not failed or _touched_by_another_rank(looked):  # all ranks must drop the same rows, so only one of them asks
        return True
    if any_answers(failed):
        return False
    looked.touch()
    return True


def _touched_by_another_rank(file: Path) -> bool:
    ranks = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1)
    return ranks > 1 and file.stat().st_mtime >= psutil.Process().create_time()


def _write(folder: Path, outcomes: Iterable[Outcome], bases: Sequence[str] = ()) -> None:
    account = RowCounts()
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
            account.count(outcome)
            for path in outcome.looked:
                files["looked"].write(json.dumps([path, stamp_of(path)]).encode() + b"\n")
            for sample in outcome.samples:
                add_to(digest, sample)
                for name in list(COLUMNS)[:3]:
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
                entry = (end, files["media"].tell(), outcome.number, outcome.part, sample.trained)
                files["index"].write(np.array(entry, INDEX).data)
        sizes = {name: file.tell() for name, file in files.items() if name != "looked"}
        for file in files.values() if bases else ():
            file.flush()
            os.fsync(file.fileno())
    facts = {
        "digest": digest.hexdigest(),
        "kinds": sorted(kinds),
        "values": value_names,
        "sizes": sizes,
        "bases": bases,
    }
    (folder / "facts.json").write_text(json.dumps(facts | {"account": vars(account)}))


def add_to(digest: Any, sample: Sample) -> None:
    digest.update(len(sample).to_bytes(8) + sample.seen + sample.targets.tobytes() + sample.weights.tobytes())


@dataclass(frozen=True)
class Samples(Sequence[Sample]):
    """Some of the samples of several stores. Each is read when it is asked for."""

    stores: Sequence[tuple[Store, str, int]]  # each with its file and its source
    picks: NDArray[np.int64]  # numbered through all the stores
    change: Callable[[Sample], Sample] | None = None

    @functools.cached_property
    def _starts(self) -> NDArray[np.int64]:
        return np.cumsum([0, *(len(store) for store, _, _ in self.stores)])

    def _place(self, index: int) -> tuple[int, int]:
        which = int(np.searchsorted(self._starts, self.picks[index], "right")) - 1
        return which, int(self.picks[index] - self._starts[which])

    def __len__(self) -> int:
        return len(self.picks)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Sample | Self:
        if isinstance(index, slice):
            return dataclasses.replace(self, picks=self.picks[index])
        which, number = self._place(index)
        store, _, source = self.stores[which]
        sample = store.sample(number, source)
        return self.change(sample) if self.change else sample

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def origin(self, index: int) -> tuple[str, int]:
        """Return a sample's file and row."""
        which, number = self._place(index)
        store, path, _ = self.stores[which]
        return path, int(store.arrays["index"]["row"][number + 1])

    def by_store(self) -> Iterator[tuple[int, NDArray[np.int64], NDArray[Any]]]:
        """Yield each store's number, the places of its samples among these, and their entries in its index."""
        order = np.argsort(self.picks, kind="stable")
        edges = np.searchsorted(self.picks[order], self._starts)
        for which, (store, _, _) in enumerate(self.stores):
            places = order[edges[which] : edges[which + 1]]
            if len(places):
                yield which, places, store.arrays["index"][self.picks[places] - self._starts[which] + 1]

    @functools.cached_property
    def lengths(self) -> NDArray[np.int64]:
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
        if self.change:
            return sum(sample.trained for sample in self)
        return int(
            np.concatenate([store.arrays["index"]["trained"][1:] for store, _, _ in self.stores])[self.picks].sum()
        )
