"""A run in progress, and what it writes as it goes."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.data.source import Position, Source
from treadle.parallel.mesh import Mesh
from treadle.recipe.settings import Recipe
from treadle.training.checkpoint import Saver, State
from treadle.training.display import Display
from treadle.training.evaluation import Best
from treadle.training.folder import COMPLETIONS, METRICS, Metrics, RunFolder
from treadle.training.learner import Learner
from treadle.training.materials import Materials
from treadle.training.report import write_report
from treadle.training.scaling import LossScale

REPORT_EVERY = 60  # seconds


@dataclass
class Run:
    """What the loop works with."""

    recipe: Recipe
    materials: Materials
    mesh: Mesh
    learner: Learner
    source: Source
    evaluate: Callable[[int], Metrics]  # the held-out rows, after this many steps
    best: Best
    folder: RunFolder
    display: Display
    saver: Saver
    done: int  # steps, when this process began
    position: Position | None
    scale: LossScale | None  # in fp16
    _reported: float = field(default=float("-inf"), init=False)

    def log(self, row: Metrics, completions: Sequence[Mapping[str, Any]]) -> None:
        if self.mesh.rank == 0:
            self.folder.append(COMPLETIONS, [{"step": row["step"], **completion} for completion in completions])
            self.folder.append(METRICS, [row])
            self.display.step(row, self.source.total)
            if (
                time.monotonic() > self._reported + REPORT_EVERY
                or row["step"] == self.source.total
                or "eval/loss" in row
            ):
                self.report()

    def report(self) -> None:
        write_report(self.folder, self.display.facts, self.materials.excerpts())
        self._reported = time.monotonic()

    def save(self, step: int, position: Position) -> None:
        self.finish_saving()
        shares = self.learner.balance.shares.tolist()
        optimizer = self.learner.optimizer
        state = State(step, optimizer.updates, position, shares, self.materials.inputs, optimizer.roles, self.scale)
        self.saver.start(state, self.learner.state(), self.best.step)

    def finish_saving(self) -> None:
        if (saved := self.saver.finish()) and self.recipe.output.export_every_save:
            self.mesh.first(lambda: self.materials.export(self.recipe, self.folder, saved))
