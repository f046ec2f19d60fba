"""The source that the loop sees, on every rank. Whatever needs all ranks happens here, on the main thread."""

import dataclasses
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from treadle.data.sample import Sample
from treadle.data.sources.prepare import Prepared
from treadle.data.sources.source import Position, Step
from treadle.parallel.mesh import Mesh
from treadle.recipe.sections.rl import RolloutSettings
from treadle.recipe.settings import Recipe
from treadle.rl import metrics
from treadle.rl.agreement import AgreementCheck
from treadle.rl.batches import Batches, ticket
from treadle.rl.producer import Group, Interrupted, Producer
from treadle.rl.replay import rollout_of, sample_of
from treadle.runtime.errors import TreadleError
from treadle.sampling.weight_gather import WeightGatherer

T = TypeVar("T")

AT_ONCE = 128  # held-out prompts. Each may hold a connection and an environment


@dataclasses.dataclass
class RlSource:
    recipe: Recipe
    settings: RolloutSettings
    total: int
    train: Prepared
    held_out: Prepared | None
    mesh: Mesh
    weights: WeightGatherer
    producer: Producer | None  # on rank 0
    say: Callable[[str], None]
    agreement: AgreementCheck | None = None  # of a vLLM server
    independent: bool = False
    _sent: int | None = None  # the step whose weights the sampler has

    def steps(self, position: Position | None) -> Iterator[Step]:
        settings = self.settings
        first = position["version"] if position else 0
        batches: Any = self.producer and Batches(self.recipe, settings, self.producer, self.train, position, self.say)
        initial: dict[str, float] = {}
        if self.held_out and not first and (settings.rewards or settings.environment_factory):
            found, _ = self.evaluate(0)
            initial["eval/initial_reward"] = found["eval/reward"]
            initial["eval/initial_unscored"] = found["eval/pipeline/unscored"]
        for version in itertools.count(first):
            done = version * settings.num_iterations
            if version == first or version % settings.sync_interval == 0:
                self._send(done)
            if self.producer:
                self.producer.step = done
            held = max(first, version - version % settings.sync_interval)
            step = self._wait(lambda: batches.issue(held) or batches.take(), done)  # noqa: B023 (called at once)
            steps = [dataclasses.replace(step, metrics={**step.metrics, **initial})]
            initial = {}
            steps += [Step(step.samples, step.position)] * (settings.num_iterations - 1)
            # A run can be resumed only between batches.
            yield from (dataclasses.replace(early, position=None) for early in steps[:-1])
            yield steps[-1]

    def evaluate(self, done: int) -> tuple[dict[str, float], list[Sample]]:
        """The held-out prompts' metrics and, if there are no rewards, samples. Their seeds are the same each time."""
        assert self.held_out
        self._send(done)
        data = self.held_out
        count = self.settings.num_generations_eval
        producer = self.producer
        futures = list[Any]()
        groups: list[Group] = []

        def scored() -> tuple[dict[str, float], list[Sample]] | None:
            assert producer
            while (start := len(groups)) < len(data.samples):
                rows = range(start, min(start + AT_ONCE, len(data.samples)))
                futures[:] = futures or producer.issue([ticket(data, f"eval {row}", row, count) for row in rows])
                if not (more := producer.collect(futures)):
                    return None
                groups.extend(more)
                futures.clear()
            episodes = [] if producer.rewards.names else [episode for group in groups for episode in group.episodes]
            found = metrics.describe_held_out(groups, producer)
            return found, [sample_of(rollout_of(episode, 0, self.settings)) for episode in episodes]

        return self._wait(scored, done)

    def stop_on(self, stop_signal: Callable[[], int | None]) -> None:
        """Give up waiting for rollouts soon after `stop_signal` begins to return a signal's number."""
        if self.producer:
            self.producer.stop_signal = stop_signal

    def _wait(self, work: Callable[[], T | None], done: int) -> T:
        """Return rank 0's result of `work`. While that is None, the sampler gets its weights again."""

        def attempt() -> tuple[T | None, int | None]:
            try:
                return work(), None
            except Interrupted as stop:
                return None, stop.status - 128

        while True:
            result, stop_signal = self.mesh.on_rank0(attempt)
            if stop_signal:
                raise Interrupted(stop_signal, "The rollouts in progress are dropped, and a resume samples them again.")
            if result is not None:
                return result
            self._sent = None
            self._send(done)

    def _send(self, done: int) -> None:
        """Give the sampler the weights that the trainer has after `done` steps."""

        def send() -> bool:
            chunks = self.weights.chunks()
            began = time.monotonic()
            try:
                arrived = not self.producer or self.producer.load(chunks, done // self.settings.num_iterations)
            except TreadleError:
                deque(chunks, 0)
                raise
            deque(chunks, 0)  # after a broken transfer too, since the other ranks are still sending
            if self.producer:
                self.producer.spent["sync"] += time.monotonic() - began
            return arrived

        if self._sent == done:
            return
        was_lost = self._sent is None
        while not all(self.mesh.gather(self.mesh.on_all_ranks(send))):
            was_lost = True
        self._sent = done
        if self.agreement:
            self.agreement.after_transfer(was_lost)
