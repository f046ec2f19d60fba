"""A run in progress, and what it writes as it goes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from treadle.data.source import Position, Source
from treadle.parallel.mesh import Mesh
from treadle.recipe.settings import Recipe
from treadle.training.checkpoint import Saver, State
from treadle.training.display import Display
from treadle.training.evaluation import Best
from treadle.training.export import export_step
from treadle.training.folder import Metrics, RunFolder
from treadle.training.learner import Learner
from treadle.training.log import Log
from treadle.training.materials import Materials
from treadle.training.scaling import LossScale
from treadle.training.stopping import Stop
from treadle.training.utilisation import Arithmetic, traced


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
    log: Log | None  # on rank 0
    saver: Saver
    stop: Stop
    arithmetic: Arithmetic
    done: int  # steps, when this process began
    position: Position | None
    scale: LossScale | None  # in fp16

    def profiling(self, step: int) -> AbstractContextManager[None]:
        if step not in self.recipe.output.profile:
            return nullcontext()
        return traced(self.folder.path / "profiles" / f"step-{step}-rank-{self.mesh.rank}.json.gz", self.display.warn)

    def save(self, step: int, position: Position) -> None:
        self.finish_saving()
        shares = self.learner.balance.shares.tolist()
        optimizer = self.learner.optimizer
        state = State(step, optimizer.updates, position, shares, self.materials.inputs, optimizer.roles, self.scale)
        if self.log:
            self.folder.flush_logs()
        self.saver.start(state, self.learner.state(), self.best.step)

    def finish_saving(self) -> None:
        if (saved := self.saver.finish()) and self.recipe.output.export_every_save:
            self.mesh.first(lambda: export_step(self.recipe, self.materials.model, self.folder, saved))

    def close_log(self) -> None:
        """The other ranks wait for the log, since a launcher ends them all soon after the first has left."""
        self.mesh.first(self.log.close if self.log else lambda: None)
