"""The one edit after which a stream may resume: the user has mended the bad row at which it stopped.

A stream that stops at a bad row leaves a note in the cache, with a digest of the rows that it had taken from that file.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from treadle.data.containers import Reader
from treadle.errors import InputError
from treadle.machine import cache_folder
from treadle.recipe.settings import Recipe


def note_bad_row(recipe: Recipe, reader: Reader, digest: str) -> None:
    """Record that the run has stopped in a file, and has taken no row of it after the start of this reader."""
    last_taken = reader.start[0] if reader.start else 0
    note = _note(recipe, digest)
    with suppress(OSError, InputError):
        note.parent.mkdir(parents=True, exist_ok=True)
        taken = _digest_of_start(reader.path, reader.wanted, last_taken)
        note.write_text(json.dumps({"last_taken": last_taken, "wanted": sorted(reader.wanted), "digest": taken}))


def forget_bad_row(recipe: Recipe, digest: str) -> None:
    """Remove the note, since the run is about to take later rows of the file, as it does with `bad_rows: drop`."""
    with suppress(OSError):
        _note(recipe, digest).unlink()


def was_mended(recipe: Recipe, path: str, digest_before: str) -> bool:
    """Tell whether the run stopped at a bad row of the earlier file, and the rows that it had taken are unchanged."""
    try:
        note = json.loads(_note(recipe, digest_before).read_bytes())
        return bool(note["digest"] == _digest_of_start(path, frozenset(note["wanted"]), note["last_taken"]))
    except (OSError, ValueError, InputError):
        return False


def _note(recipe: Recipe, digest: str) -> Path:
    name = hashlib.sha256(json.dumps([str(Path(recipe.output.dir).resolve()), digest]).encode()).hexdigest()[:32]
    return Path(recipe.data.cache or cache_folder()) / "bad_rows" / name


def _digest_of_start(path: str, wanted: frozenset[str], last: int) -> str:
    """Hash the rows up to number `last`, with their places in the file, at one of which the stream resumes."""
    digest = hashlib.sha256()
    reader = Reader(path, wanted)
    for _, row in reader if last else ():
        digest.update(ascii([row, reader.mark]).encode())
        if reader.number >= last:
            break
    return digest.hexdigest()
