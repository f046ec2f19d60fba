"""Running a step or an evaluation again with leaner settings, until it fits in memory.

One process does so in place. With several ranks, the others are inside a collective that will never finish, and cannot
be called back from it. So the rank that failed records the leaner settings and ends the run, whose next start reads
them. treadle's own launcher makes that start at once.
"""

import dataclasses
import gc
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from treadle.data.packing.packer import Packer
from treadle.parallel import devices
from treadle.parallel.model import ParallelModel, PassRecord
from treadle.reporting.display import Display
from treadle.runs.folder import Metrics, RunFolder
from treadle.runtime.errors import LeanerRestart, OutOfMemory
from treadle.training.out_of_memory import allocation_failure, out_of_memory
from treadle.training.reference import ForwardScorer, FrozenModel
from treadle.training.retry.history import Failure, FailureFile
from treadle.training.retry.ladder import Ladder, MemorySettings

T = TypeVar("T")

Leaner = Callable[[MemorySettings, PassRecord], MemorySettings | None]


class MemoryRetry:
    """Holds a policy's memory settings, and makes them leaner each time that some work runs out of memory.

    The work must start from its samples each time, and leave nothing behind when it fails.
    """

    def __init__(self, model: ParallelModel, scorer: ForwardScorer, ladder: Ladder, display: Display) -> None:
        """The model and the scorer's packer have the planned settings."""
        self.packer: Packer = scorer.packer  # of a step. The scorer's own is for the passes outside one
        self._model = model
        self._scorer = scorer
        self._ladder = ladder
        self._display = display
        self._enabled = ladder.recipe.recovery.out_of_memory == "retry"
        self._planned = MemorySettings(
            micro_tokens=self.packer.capacity,
            recompute=model.checkpointing.mode,
            scoring_tokens=self.packer.capacity,
            reshard=model.sharding.fsdp_policy.reshard,
            reduce_each_pack=model.sharding.fsdp_policy.reduce_each_pack,
        )
        self._failures: list[Failure] = []
        self._file: FailureFile | None = None
        self._unsaved = False

    @property
    def settings(self) -> MemorySettings:
        return self._failures[-1].settings.at_least(self._planned) if self._failures else self._planned

    def resume(self, folder: RunFolder, memory: int, run: str | None) -> None:
        """Take up the settings that an earlier start has left in the folder, and keep later ones there.

        All ranks call it. `memory` and `run` are as for `FailureFile`.
        """
        if not self._enabled:
            return
        mesh = self._model.mesh
        file = mesh.on_rank0(lambda: FailureFile.of(folder, self._ladder.recipe, mesh.sizes, memory, run))
        self._file = dataclasses.replace(file, folder=folder)
        self._apply(mesh.on_rank0(file.take_up))
        for failure in self._failures:
            self._display.fact("memory", f"warning: {failure.text}")
        if self._failures:
            self._display.fact("memory", f"to go back to the planned settings, delete {file}")

    def step(self, number: int, attempt: Callable[[], T]) -> T:
        """Return the result of a step's forward and backward passes."""
        return self._run(f"step {number}", attempt, self._ladder.after_step)

    def scoring(self, work: str, attempt: Callable[[], T]) -> T:
        """Return the result of forward passes outside a step. `work` is what the messages call them."""
        return self._run(work, attempt, self._ladder.after_scoring)

    def failures_of(self, number: int) -> int:
        """Return how often a step has run out of memory, in this start of the run and in earlier ones."""
        return sum(failure.work == f"step {number}" for failure in self._failures)

    def metrics(self, number: int) -> Metrics:
        """Return how often a step ran out of memory, if it did."""
        retries = self.failures_of(number)
        return {"memory/retries": retries, "memory/micro_tokens": self.settings.micro_tokens} if retries else {}

    def save(self) -> None:
        """Record any new settings in the run folder, once a run has begun there."""
        if self._unsaved and self._file and self._file.folder.is_run:
            with suppress(OSError):  # a resumed run would only have to find them again
                self._file.write(self._failures)
                self._unsaved = False

    def _run(self, work: str, attempt: Callable[[], T], leaner: Leaner) -> T:
        earlier = self._failures
        while True:
            for model in self._models():
                model.latest_pass = None
            try:
                result = attempt()
            except (MemoryError, RuntimeError) as error:
                cause = allocation_failure(error)
                if cause is None:
                    raise
            else:
                self.save()
                return result

            # Only here is the traceback gone, whose frames hold the attempt's activations.
            failed = next((model.latest_pass for model in self._models() if model.latest_pass), None)
            settings = leaner(self.settings, failed) if failed and self._enabled else None
            self._release_memory()
            if settings is None:
                final_error = self._final_error(work, cause, failed)
                self._apply(earlier)  # a caller who goes on with other rows should not pay for these
                raise final_error
            self._make_leaner(work, cause, settings)

    def _models(self) -> list[ParallelModel]:
        """Return the policy and any reference with weights of its own, whose pass comes before the policy's."""
        reference = self._scorer.reference
        return [self._model, reference.model] if isinstance(reference, FrozenModel) else [self._model]

    def _make_leaner(self, work: str, cause: str, settings: MemorySettings) -> None:
        """Switch to the settings and say so, or end the run for a start that has them."""
        mesh = self._model.mesh
        where = f" on rank {mesh.rank}" if mesh.world > 1 else ""
        change = self._ladder.describe(self.settings, settings)
        text = f"{work} ran out of memory{where} ({cause}), so the run does it again and goes on with {change}"
        failures = [*self._failures, Failure(work, text, settings)]
        if not self._model.can_run_again:
            raise self._restart(failures, cause)
        self._apply(failures)
        self._unsaved = True
        self._display.fact("memory", f"warning: {text}")

    def _restart(self, failures: list[Failure], cause: str) -> OutOfMemory:
        """Record the failures, and return the error that asks for a new start."""
        if self._file is None:
            return out_of_memory(cause)
        try:
            self._file.write(failures, for_next_start=True)
        except OSError as error:
            return out_of_memory(cause, f"The run could not record leaner settings for a new start: {error}.")
        text = failures[-1].text
        return LeanerRestart(f"{text[0].upper()}{text[1:]}. For that it must start again, from its latest checkpoint.")

    def _final_error(self, work: str, cause: str, failed: PassRecord | None) -> OutOfMemory:
        """Return the error for work that no leaner setting can help, which says what has been tried."""
        if not any(failure.work == work for failure in self._failures):
            return out_of_memory(cause)
        tried = f"Leaner settings were tried, and {work} did not fit even with one row in a pack"
        if failed and failed.backward:
            tried += f" and recompute {self.settings.recompute}"
        return out_of_memory(cause, f"{tried}.")

    def _apply(self, failures: list[Failure]) -> None:
        """Give the models and the packers the settings that follow from these failures."""
        self._failures = failures
        settings = self.settings
        self._model.checkpointing.mode = settings.recompute
        for model in self._models():
            model.sharding.set_policy(settings.fsdp_policy)
        self.packer = dataclasses.replace(self.packer, capacity=settings.micro_tokens)
        self._scorer.packer = dataclasses.replace(self.packer, capacity=settings.scoring_tokens)

    def _release_memory(self) -> None:
        """Free what the failed attempt has left, and wait for the device.

        Over NCCL, a rank that fails after another has may have queued a collective that the first never joins. It then
        blocks here until the launcher ends it. That is intended: its emergency checkpoint could not finish anyway.
        """
        gc.collect()  # frames and autograd's graph hold each other in cycles
        devices.release_cached_memory(self._model.mesh.device)
