"""The times that a run has run out of memory. The run folder keeps them, so that its next start stays as lean."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from treadle.parallel.mesh import MeshSizes
from treadle.recipe.settings import Recipe
from treadle.runs.folder import RunFolder
from treadle.runs.ownership import PRIVATE
from treadle.training.retry.ladder import MemorySettings

NOTE = "out-of-memory"
# The keys that decide how much memory a step takes. After a change to one, the run starts from its plan again.
MEMORY_KEYS: dict[str, Any] = {
    **dict.fromkeys(("model", "lora", "towers", "media", "optimizer", "batch", "parallel", "kernels"), True),
    "data": {"max_length"},
    "objective": {"name"},
    "train": {"precision", "weights", "recompute", "compile"},
}


@dataclass(frozen=True)
class Failure:
    """An attempt that ran out of memory."""

    work: str  # such as "step 3"
    text: str  # what the run said about it
    settings: MemorySettings  # of the next attempt


@dataclass(frozen=True)
class FailureFile:
    """The note in a run folder that lists its failures. They count only under the conditions that they were met in."""

    folder: RunFolder
    conditions: str  # a digest
    run: str | None  # tells this run from those that it has overwritten

    @classmethod
    def of(cls, folder: RunFolder, recipe: Recipe, sizes: MeshSizes, memory: int, run: str | None) -> "FailureFile":
        """Return the folder's note for a run with this recipe and layout, whose ranks have `memory` bytes each."""
        conditions = [recipe.model_dump(mode="json", include=MEMORY_KEYS), asdict(sizes), memory]
        return cls(folder, hashlib.sha256(json.dumps(conditions, sort_keys=True).encode()).hexdigest(), run)

    def __str__(self) -> str:
        return str(self.folder.path / PRIVATE / f"{NOTE}.json")

    def take_up(self) -> list[Failure]:
        """Return the failures, in order. A note that is damaged, or is of other conditions or another run, has none.

        A note for the next start becomes this run's, even if this start overwrites the run that left it. Otherwise a
        command with `--overwrite` would fail in the same way each time that it was repeated.
        """
        note = self.folder.note(NOTE)
        try:
            applies = note["conditions"] == self.conditions and (note["run"] == self.run or note["for_next_start"])
            failures = [Failure(**one | {"settings": MemorySettings(**one["settings"])}) for one in note["failures"]]
        except (KeyError, TypeError, ValueError):
            return []
        if not applies:
            return []
        with suppress(OSError):
            self.write(failures)
        return failures

    def write(self, failures: list[Failure], for_next_start: bool = False) -> None:
        """Replace the note at once. Any rank may do so, and of several that fail together the last one's stands."""
        note = {
            "conditions": self.conditions,
            "run": self.run,
            "for_next_start": for_next_start,
            "failures": list(map(asdict, failures)),
        }
        self.folder.path.mkdir(parents=True, exist_ok=True)
        self.folder.write_note(NOTE, note)
