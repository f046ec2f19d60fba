"""Digests of data files, by which the token cache and a resume recognise them under any path."""

import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from treadle.data.readers.hub_files import hub_file_system
from treadle.data.readers.reader import open_bytes
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.file_stamps import Stamp, stamp_of

CACHED_DIGEST_BYTES = 8 << 20  # a larger file's digest is cached while its size and times stay the same
SETTLE_SECONDS = 2  # a younger file could change again within the resolution of its times


@dataclass
class FileVersion:
    """A file's content at the start of the run."""

    path: str
    digest: str  # its SHA-256
    stamp: Stamp
    transforms: str = ""  # in a stream, the digests of the functions that its rows pass through

    @property
    def identity(self) -> str:
        """The digest of the content and the transforms together."""
        return hashlib.sha256((self.digest + self.transforms).encode()).hexdigest() if self.transforms else self.digest

    @classmethod
    def of(cls, path: str, cache: Path) -> "FileVersion":
        """Hash a file, or look up the digest of a large one in `cache`."""
        stamp = stamp_of(path)
        if not stamp or not _is_worth_caching(stamp):
            return cls(path, _sha256(path), stamp)
        cached = cache / "digests" / hashlib.sha256(json.dumps([path, stamp]).encode()).hexdigest()
        if cached.is_file() and len(known := cached.read_text()) == 64:
            return cls(path, known, stamp)
        digest = _sha256(path)
        with suppress(OSError):
            cached.parent.mkdir(parents=True, exist_ok=True)
            cached.write_text(digest)
        return cls(path, digest, stamp)

    def check_unchanged(self) -> None:
        """Refuse a file whose content has changed. It is read again only if its size or times have."""
        stamp = stamp_of(self.path)
        if stamp == self.stamp:
            return
        if stamp is None:
            raise InputError(f"{self.path} has gone while it was being read; put it back, or give its new path")
        if _sha256(self.path) != self.digest:
            raise InputError(
                f"{self.path} has changed while it was being read. Restore it to go on with this run, or start "
                "another in a new output.dir."
            )
        self.stamp = stamp


def _is_worth_caching(stamp: list[int]) -> bool:
    size, _, changed_ns = stamp
    return size > CACHED_DIGEST_BYTES and time.time() - changed_ns / 1e9 >= SETTLE_SECONDS


def versions_of(paths: list[str], cache: Path) -> dict[str, FileVersion]:
    """Hash several files at once."""
    with ThreadPoolExecutor(8) as threads:
        return {version.path: version for version in threads.map(lambda path: FileVersion.of(path, cache), paths)}


def outline_digest(path: str) -> str:
    """Hash a file's size and first 64 kB, which is all that a format-1 checkpoint knows of a streamed file."""
    try:
        with open_bytes(path) as file:
            return hashlib.sha256(file.read(1 << 16) + str(file.seek(0, 2)).encode()).hexdigest()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or first_line(error)}") from None


def _sha256(path: str) -> str:
    try:
        if path.startswith("hf://") and (known := _hub_sha256(path)):
            return known
        digest = hashlib.sha256()
        with open_bytes(path) as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or first_line(error)}") from None


def _hub_sha256(address: str) -> str | None:
    """Return the SHA-256 that the hub keeps of each large file, so that a stream need not download it first."""
    lfs = hub_file_system(address).info(address).get("lfs")
    return str(lfs["sha256"]) if lfs else None
