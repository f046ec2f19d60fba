"""Writing and deleting files, without ever replacing or deleting one that treadle did not write.

Every command changes a run folder or an export through this module, or through `checkpoint/files.py`.
Names that start with `.treadle` are ours. Any other file is ours only while it has contents that we recorded.
"""

import errno
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from treadle.runtime.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, EXPORT_STAMP

PRIVATE = ".treadle"
CARD = "README.md"  # where the user has written their own, it stays in place of ours
# A loader would prefer one of these to the files of an export that lacks it.
SHADOWING = (
    "config.json",
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    "model.safetensors",
    "model.safetensors.index.json",
)
REPORT = "report.html"
# How each report begins. A report may be anywhere, so it is known by this and not by a record.
PAGE_START = b"""<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""

ANY_CONTENTS = "log"  # in a record, for a file that grows
BLOCK = 1 << 20
BLOCKS = 64  # how many a fingerprint reads


class NotOurs(FileExistsError):
    """A file of the user's is in the way."""

    def __init__(self, path: Path) -> None:
        super().__init__(errno.EEXIST, "the file is yours", str(path))

    def __str__(self) -> str:
        return f"{self.filename} is in the way, and is your own file or one that you changed. Move it elsewhere"


def flush(path: Path) -> None:
    """Make a file, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def fingerprint(path: Path) -> str:
    """Return a file's size and checksum. Of a file over 64 MiB, evenly spaced blocks are read."""
    size = path.stat().st_size
    checksum = 0
    with path.open("rb") as file:
        for start in range(0, size, max(BLOCK, size // BLOCKS)):
            file.seek(start)
            checksum = zlib.crc32(file.read(BLOCK), checksum)
    return f"{size}-{checksum:08x}"


def files_under(folder: Path) -> list[Path]:
    """Return the files and links in a folder, at any depth."""
    return sorted(path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


def is_empty(folder: Path) -> bool:
    """Return whether a folder holds nothing but what a file system, or an export that was killed, leaves there."""
    return all(path.name == "lost+found" or path.name == f"{PRIVATE}.partial" for path in folder.iterdir())


def is_page(path: Path) -> bool:
    """Return whether a file is one of treadle's reports."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(PAGE_START)) == PAGE_START


def write_page(path: Path, text: str) -> None:
    """Write a report. It may replace only an earlier report."""
    if os.path.lexists(path) and not is_page(path):
        raise NotOurs(path)
    with _staged_text(path, text) as staged:
        staged.replace(path)


def write_private(path: Path, text: str) -> None:
    """Replace the text of a file in a `.treadle` folder."""
    assert path.parent.name == PRIVATE
    path.parent.mkdir(exist_ok=True)
    with _staged_text(path, text) as staged:
        staged.replace(path)


@contextmanager
def _staged_text(path: Path, text: str) -> Iterator[Path]:
    """Write the text beside `path`, to be renamed. Readers then see the old text or the new, never half."""
    staged = path.with_name(f"{PRIVATE}-{secrets.token_hex(4)}-{path.name}.partial")
    try:
        staged.write_text(text, encoding="utf-8", errors="backslashreplace")
        flush(staged)
        yield staged
    finally:
        staged.unlink(missing_ok=True)


@contextmanager
def staging_folder(out: Path) -> Iterator[Path]:
    """Make an empty folder in which to prepare the files of `out`.

    If `out` exists, it may be a mount point or a shell's working directory, so the files are prepared inside it.
    """
    staging = out / f"{PRIVATE}.partial" if out.is_dir() else out.with_name(f"{PRIVATE}-{out.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def move_in(staging: Path, out: Path) -> None:
    """Move the staged files into `out`, with an export's stamp last. A file that is there already stays."""
    staged = sorted(files_under(staging), key=lambda path: path.name == EXPORT_STAMP)
    for path in staged:
        flush(path)
    if not os.path.lexists(out):
        staging.rename(out)
        flush(out.parent)
        return
    for path in staged:
        target = out / path.relative_to(staging)
        if not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
    flush(out)


@dataclass(frozen=True)
class OwnFiles:
    """The files that treadle has written under `root`.

    Each has a record, `.treadle/written/PATH.sums`, with a fingerprint on each line. A fingerprint is recorded before
    its file is put in place, so a kill never leaves a file of ours without a record.
    """

    root: Path

    @property
    def records(self) -> Path:
        return self.root / PRIVATE / "written"

    def _record_of(self, path: Path) -> Path:
        return self.records / f"{path.relative_to(self.root)}.sums"

    def recorded(self, path: Path) -> list[str]:
        """Return the fingerprints of all that treadle has written at this path."""
        record = self._record_of(path)
        return record.read_text(errors="replace").split() if record.is_file() else []

    def record(self, path: Path, checksum: str) -> None:
        """Note that treadle writes contents with this fingerprint at this path."""
        if checksum not in self.recorded(path):
            record = self._record_of(path)
            record.parent.mkdir(parents=True, exist_ok=True)
            with record.open("a") as file:
                file.write(f"\n{checksum}")

    def owns(self, path: Path) -> bool:
        """Return whether this is a file that treadle wrote, and that nobody has changed."""
        if path.is_symlink() or not path.is_file():
            return False
        if path == self.root / REPORT:
            return is_page(path)
        checksums = self.recorded(path)
        return bool(checksums) and (ANY_CONTENTS in checksums or fingerprint(path) in checksums)

    def is_foreign(self, path: Path) -> bool:
        """Return whether something that is not ours is at this path."""
        return os.path.lexists(path) and not self.owns(path)

    def under(self, folder: Path) -> list[Path]:
        """Return our files in a folder, at any depth."""
        records = files_under(self.records / folder.relative_to(self.root))
        paths = [self.root / record.relative_to(self.records).with_suffix("") for record in records]
        return [path for path in paths if self.owns(path)]

    def write(self, path: Path, text: str, grows: bool = False) -> None:
        """Replace a file's text at once. A file that `grows` is a log, and stays ours as lines are added."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with _staged_text(path, text) as staged:
            self.put(staged, path, grows)

    def put(self, staged: Path, path: Path, grows: bool = False) -> None:
        """Rename a file that has just been written to its own path."""
        if self.is_foreign(path):
            raise NotOurs(path)
        if path != self.root / REPORT:
            self.record(path, ANY_CONTENTS if grows else fingerprint(staged))
        staged.replace(path)

    def remove(self, paths: Sequence[Path]) -> None:
        """Delete those of these files that are ours, and the folders that this empties. A stamp goes first."""
        for path in sorted(paths, key=lambda path: path.name != EXPORT_STAMP):
            if not self.owns(path):
                continue
            path.unlink()
            self._record_of(path).unlink(missing_ok=True)
            with suppress(OSError):  # at the first folder that holds something else
                for folder in path.relative_to(self.root).parents[:-1]:
                    (self.root / folder).rmdir()

    def check_replaceable(self, out: Path) -> None:
        """Refuse a folder in which a file of the user's would be mixed up with a new model's."""
        if os.path.lexists(out) and not out.is_dir():
            raise NotOurs(out)
        for path in files_under(out):
            read_by_loaders = (path.parent == out and path.name in SHADOWING) or bool(self.recorded(path))
            if read_by_loaders and path.name != CARD and not self.owns(path):
                raise NotOurs(path)

    def replace_folder(self, staging: Path, out: Path) -> None:
        """Replace our files in `out` by the staged ones. The user's files stay, and so does an identical file."""
        new = {out / path.relative_to(staging): fingerprint(path) for path in files_under(staging)}
        if out.is_dir():
            self.check_replaceable(out)
        for path, checksum in new.items():
            if path.name == CARD or not self.is_foreign(path):
                continue
            if not path.is_file() or fingerprint(path) != checksum:
                raise NotOurs(path)

        # All old files go before a new one comes, so that a kill cannot leave a mix of two models.
        self.remove([path for path in self.under(out) if not _unchanged(path, new.get(path))])
        for path, checksum in new.items():
            if not os.path.lexists(path):
                self.record(path, checksum)
        move_in(staging, out)


def _unchanged(path: Path, new_fingerprint: str | None) -> bool:
    """Return whether an old file can stay in place for its readers. Weights never can: their fingerprint is partial."""
    return path.name != EXPORT_STAMP and path.suffix != ".safetensors" and fingerprint(path) == new_fingerprint
