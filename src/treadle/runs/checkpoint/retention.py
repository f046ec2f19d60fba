"""Which checkpoints are kept, and deleting the rest."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from treadle.runs.checkpoint import files
from treadle.runs.checkpoint.files import saved_steps


def last_sound(saved: Iterable[int], finite_step: int) -> int | None:
    """Return the last checkpoint that a finite step followed. Later ones may hold weights that have diverged."""
    return max((step for step in saved if step < finite_step), default=None)


@dataclass
class Retention:
    """Keeps the `keep` latest checkpoints, the best one, and the last one that is known to be sound."""

    checkpoints: Path
    keep: int | None
    finite_step: int  # the last step that was not skipped
    best: int | None  # the best step that is on the disk
    interim: set[int] = field(default_factory=set)  # timed checkpoints, which last until the next save

    def prune(self, best: int | None, finished: bool = False) -> None:
        """Delete all other checkpoints. A run that has `finished` well needs no sound one to fall back on."""
        saved = saved_steps(self.checkpoints)
        if best in saved:  # a new best step replaces the old one only once it is saved
            self.best = best
        regular = [step for step in saved if step not in self.interim]
        recent = regular[-self.keep :] if self.keep else regular
        latest = max(saved, default=None)
        kept = {*recent, latest, self.best}
        if not finished:
            kept.add(last_sound(saved, self.finite_step))
        for step, folder in saved.items():
            if step not in kept:
                files.delete(folder)
