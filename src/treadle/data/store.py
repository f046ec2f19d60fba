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
from numpy.typing import NDArray

from treadle.data.account import Account
from treadle.data.convert import Outcome
from treadle.data.sample import GOOD, Media, Sample
from treadle.errors import InputError

COLUMNS = {"tokens": np.int32, "targets": np.int32, "weights": np.float32, "media": np.uint8}
INDEX = np.dtype([("end", "i8"), ("media", "i8"), ("row", "i8"), ("good", "i4"), ("trained", "i4")])
HASHED_AGAIN = 256 << 20  # bytes. A larger file's digest is remembered for as long as its size and times stay


@dataclass(frozen=True)
class Store:
    arrays: dict[str, NDArray[Any]]
    account: Account
    facts: dict[str, Any]  # the digest of its samples, and their kinds of media

    @classmethod
    def small(cls, outcomes: Iterable[Outcome]) -> Self:
        """In memory alone."""
        with tempfile.TemporaryDirectory(prefix="treadle-") as name:
            _write(Path(name), outcomes)
            return cls._open(Path(name), np.fromfile)

    @classmethod
    def cached(cls, folder: Path, outcomes: Callable[[], Iterable[Outcome]], bases: list[str]) -> Self:
        """Whoever comes first writes it. The others wait on a file's lock, which has no time limit.

        `bases` are where relative paths of media start.
        """
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with folder.with_suffix(".lock").open("w") as lock:
                with contextlib.suppress(OSError):  # some network disks have no locks; each then writes its own
                    fcntl.flock(lock, fcntl.LOCK_EX)
                with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                    store = cls._open(folder, _mapped)
                    if not (folder / "looked").stat().st_size or (store.facts["bases"] == bases and _unchanged(folder)):
                        return store
                with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f"{folder.name}.") as name:
                    (partial := Path(name, "partial")).mkdir()
                    _write(partial, outcomes(), bases)
                    store = cls._open(partial, _mapped)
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
        return cls(arrays, Account(**facts["account"]), facts)

    def __len__(self) -> int:
        return len(self.arrays["index"]) - 1

    def sample(self, number: int, source: int) -> Sample:
        (start, first, *_), (end, last, _, good, _) = self.arrays["index"][number : number + 2].tolist()
        tokens, targets, weights = (np.array(self.arrays[name][start:end]) for name in list(COLUMNS)[:3])
        media = json.loads(self.arrays["media"][first:last].tobytes() or "[]")
        return Sample(
            tokens,
            targets,
            weights,
            {} if good < 0 else {GOOD: np.array([good], np.float32)},
            media=tuple(Media.of(*fields) for fields in media),
            source=source,
        )


def _mapped(path: Path, kind: Any) -> NDArray[Any]:
    return np.memmap(path, kind, "r") if path.stat().st_size else np.empty(0, kind)


def _stamp(path: str) -> list[int] | None:
    try:
        found = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def _unchanged(folder: Path) -> bool:
    with (folder / "looked").open() as lines:
        return all(_stamp(path) == stamp for path, stamp in map(json.loads, lines))


def _write(folder: Path, outcomes: Iterable[Outcome], bases: Sequence[str] = ()) -> None:
    account, digest, kinds, end = Account(), hashlib.sha256(), set[str](), 0
    with contextlib.ExitStack() as stack:
        files = {
            name: stack.enter_context((folder / name).open("wb", 1 << 20)) for name in (*COLUMNS, "index", "looked")
        }
        files["index"].write(bytes(INDEX.itemsize))
        for outcome in outcomes:
            account.count(outcome)
            for path in outcome.looked:
                files["looked"].write(json.dumps([path, _stamp(path)]).encode() + b"\n")
            for sample in outcome.samples:
                add_to(digest, sample)
                for name in list(COLUMNS)[:3]:
                    files[name].write(getattr(sample, name).data)
                if sample.media:
                    files["media"].write(json.dumps(list(map(dataclasses.astuple, sample.media))).encode())
                    kinds.update(media.kind for media in sample.media)
                end += len(sample)
                good = int(sample.values[GOOD][0]) if sample.values else -1
                entry = (end, files["media"].tell(), outcome.number, good, sample.trained)
                files["index"].write(np.array(entry, INDEX).data)
        sizes = {name: file.tell() for name, file in files.items() if name != "looked"}
        for file in files.values() if bases else ():
            file.flush()
            os.fsync(file.fileno())
    facts = {"digest": digest.hexdigest(), "kinds": sorted(kinds), "sizes": sizes, "bases": bases}
    (folder / "facts.json").write_text(json.dumps(facts | {"account": vars(account)}))


def add_to(digest: Any, sample: Sample) -> None:
    digest.update(len(sample).to_bytes(8) + sample.seen + sample.targets.tobytes() + sample.weights.tobytes())


def digest_of_file(path: str, cache: Path) -> str:
    stamp = _stamp(path)
    memo = cache / "digests" / hashlib.sha256(json.dumps([path, stamp]).encode()).hexdigest()
    if (large := bool(stamp and stamp[0] > HASHED_AGAIN)) and memo.is_file() and len(known := memo.read_text()) == 64:
        return known
    try:
        with Path(path).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    with contextlib.suppress(OSError):
        if large:
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(digest)
    return digest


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
        """A sample's file and row."""
        which, number = self._place(index)
        store, path, _ = self.stores[which]
        return path, int(store.arrays["index"]["row"][number + 1])

    @functools.cached_property
    def lengths(self) -> NDArray[np.int64]:
        if self.change:
            return np.fromiter(map(len, self), np.int64, len(self))
        return np.concatenate([np.diff(store.arrays["index"]["end"]) for store, _, _ in self.stores])[self.picks]

    @property
    def rows(self) -> NDArray[np.int64]:
        """For each, a number that it shares with the other samples of its row."""
        new = [np.diff(store.arrays["index"]["row"]) != 0 for store, _, _ in self.stores]
        return np.cumsum(np.concatenate(new))[self.picks]

    @property
    def trained(self) -> int:
        if self.change:
            return sum(sample.trained for sample in self)
        return int(
            np.concatenate([store.arrays["index"]["trained"][1:] for store, _, _ in self.stores])[self.picks].sum()
        )
