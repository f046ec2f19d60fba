"""Which checkpoints stay."""

from dataclasses import dataclass, field
from pathlib import Path

from treadle.runs import checkpoint_files
from treadle.runs.best import last_sound
from treadle.runs.checkpoint_files import saved_steps


@dataclass
class Retention:
    """Keeps the `keep` latest checkpoints, the best one, and the last one that is known to be sound."""

    checkpoints: Path
    keep: int | None
    finite_step: int  # the last step that was not skipped
    best: int | None  # the best step that is on the disk
    interim: set[int] = field(default_factory=set)  # saved by the clock alone: they last until the next save

    def prune(self, best: int | None, finished: bool = False) -> None:
        """Delete the rest. A run that has `finished` well needs no sound checkpoint to fall back on."""
        saved = saved_steps(self.checkpoints)
        if best in saved:  # a new best step replaces the old one only once it is saved
            self.best = best
        regular = [step for step in saved if step not in self.interim]
        staying = {*(regular[-self.keep :] if self.keep else regular), max(saved, default=None), self.best}
        if not finished:
            staying.add(last_sound(saved, self.finite_step))
        for step, folder in saved.items():
            if step not in staying:
                checkpoint_files.delete(folder)
