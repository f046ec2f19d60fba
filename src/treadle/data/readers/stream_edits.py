"""Lets a stream resume after the user has fixed the bad row at which it stopped, or its transform.

A stream that stops at a bad row leaves a note in the cache, with a digest of the rows that it had taken from that file.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from treadle.data.readers.reader import Numbered, Reader
from treadle.data.readers.transform import transformed
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError
from treadle.runtime.machine import cache_folder


@dataclass(frozen=True)
class _Start:
    """The first rows of a streamed file."""

    source: int  # which of the recipe's paths the file is from
    wanted: list[str]  # the columns by which a table's header is found
    last_row: int

    def digest(self, recipe: Recipe, path: str) -> str:
        """Hash the rows, and their positions in the file, at one of which the stream resumes."""
        digest = hashlib.sha256()
        reader = Reader(path, frozenset(self.wanted))
        transform = recipe.data.train[self.source].transform or recipe.data.transform

        def rows() -> Iterator[Numbered]:
            for numbered in reader if self.last_row else ():
                yield numbered
                if reader.number >= self.last_row:
                    return

        for _, _, row in transformed(rows(), transform):
            digest.update(ascii([row, reader.mark]).encode())
        return digest.hexdigest()


def note_bad_row(recipe: Recipe, reader: Reader, source: int, digest: str) -> None:
    """Record that the run has stopped in a file, and has taken no row of it after the start of this reader."""
    start = _Start(source, sorted(reader.wanted), last_row=reader.start[0] if reader.start else 0)
    note = _note(recipe, digest)
    with suppress(OSError, InputError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps({"start": asdict(start), "digest": start.digest(recipe, reader.path)}))


def forget_bad_row(recipe: Recipe, digest: str) -> None:
    """Remove the note, since the run is about to take later rows of the file, as it does with `bad_rows: drop`."""
    with suppress(OSError):
        _note(recipe, digest).unlink()


def was_mended(recipe: Recipe, path: str, digest_before: str) -> bool:
    """Return whether the run stopped at a bad row of the earlier file, and the rows that it had taken are unchanged."""
    try:
        note = json.loads(_note(recipe, digest_before).read_bytes())
        return bool(note["digest"] == _Start(**note["start"]).digest(recipe, path))
    except (OSError, ValueError, IndexError, InputError):
        return False


def _note(recipe: Recipe, digest: str) -> Path:
    name = hashlib.sha256(json.dumps([str(Path(recipe.output.dir).resolve()), digest]).encode()).hexdigest()[:32]
    return Path(recipe.data.cache or cache_folder()) / "bad_rows" / name
