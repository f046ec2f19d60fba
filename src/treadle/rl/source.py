"""The RL source, which the loop sees on every rank. Whatever needs all ranks happens here, on the main thread."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from treadle.data.sample import Sample
from treadle.data.sources.prepare import PreparedData
from treadle.data.sources.source import Position, Step
from treadle.parallel.mesh import Mesh
from treadle.recipe.sections.rl import RolloutSettings
from treadle.recipe.settings import Recipe
from treadle.rl.agreement import AgreementCheck
from treadle.rl.batches import BatchBuilder
from treadle.rl.metrics import describe_held_out
from treadle.rl.producer import Group, GroupRequest, Interrupted, Producer
from treadle.rl.replay import rollouts_of, sample_of
from treadle.runtime.errors import TreadleError
from treadle.sampling.weight_gather import WeightGatherer, drain

T = TypeVar("T")

EVAL_BATCH = 128  # held-out prompts in progress at once. Each may hold a connection and an environment


@dataclasses.dataclass
class RlSource:
    """A source whose steps are rollouts of the policy. It also sends the trainer's weights to the sampler."""

    recipe: Recipe
    settings: RolloutSettings
    total: int  # steps
    train: PreparedData
    held_out: PreparedData | None
    mesh: Mesh
    weights: WeightGatherer
    producer: Producer | None  # on rank 0
    agreement: AgreementCheck | None = None  # of a vLLM server
    independent: bool = False
    _sent: int | None = None  # the step whose weights the sampler has

    def steps(self, position: Position | None) -> Iterator[Step]:
        settings = self.settings
        first = position["version"] if position else 0
        builder = None
        if self.producer:
            builder = BatchBuilder(self.recipe, settings, self.producer, self.train, position)

        def next_step(sampler_version: int) -> Step | None:
            assert builder
            return builder.next_step(sampler_version)

        initial_metrics = {} if first else self._initial_metrics()
        for version in itertools.count(first):
            done = version * settings.num_iterations
            if version == first or version % settings.sync_interval == 0:
                self._sync_weights(done)
            if self.producer:
                self.producer.step = done
            sampler_version = max(first, version - version % settings.sync_interval)
            batch = self._wait(functools.partial(next_step, sampler_version), done)
            steps = [dataclasses.replace(batch, metrics={**batch.metrics, **initial_metrics})]
            initial_metrics = {}
            steps += [Step(batch.samples, batch.position)] * (settings.num_iterations - 1)
            for step in steps[:-1]:
                yield dataclasses.replace(step, position=None)  # a run can be resumed only between batches
            yield steps[-1]

    def _initial_metrics(self) -> dict[str, float]:
        """Return the held-out reward before training, if there is one."""
        if not self.held_out or not self.settings.has_rewards:
            return {}
        metrics, _ = self.evaluate(0)
        return {
            "eval/initial_reward": metrics["eval/reward"],
            "eval/initial_unscored": metrics["eval/pipeline/unscored"],
        }

    def evaluate(self, done: int) -> tuple[dict[str, float], list[Sample]]:
        """Roll out the held-out prompts, with the same seeds each time.

        Return their metrics and, if there are no rewards, their samples, whose loss is then the measure.
        """
        assert self.held_out
        self._sync_weights(done)
        data = self.held_out
        count = self.settings.num_generations_eval
        producer = self.producer
        # These two outlive an attempt that a lost sampler cuts short.
        futures: list[Future[Group]] = []
        groups: list[Group] = []

        def attempt() -> tuple[dict[str, float], list[Sample]] | None:
            assert producer
            while len(groups) < len(data.samples):
                if not futures:
                    rows = range(len(groups), min(len(groups) + EVAL_BATCH, len(data.samples)))
                    futures.extend(producer.submit([GroupRequest.of(data, row, f"eval {row}", count) for row in rows]))
                finished = producer.collect(futures)
                if finished is None:
                    return None
                if producer.rewards.names:
                    _drop_routes(finished)
                groups.extend(finished)
                futures.clear()
            episodes = [] if producer.rewards.names else [episode for group in groups for episode in group.episodes]
            samples = [sample_of(one) for episode in episodes for one in rollouts_of(episode, 0, self.settings)]
            return describe_held_out(groups, producer), samples

        result = self._wait(attempt, done)
        # The next batch must not find these prompts in the cache, which would round it differently than after a resume.
        if self.recipe.sampler.backend != "vllm":
            self._sent = -1  # sending the weights again empties it
        return result

    def stop_on(self, stop_signal: Callable[[], int | None]) -> None:
        """Give up waiting for rollouts soon after `stop_signal` begins to return a signal's number."""
        if self.producer:
            self.producer.stop_signal = stop_signal

    def _wait(self, produce: Callable[[], T | None], done: int) -> T:
        """Return rank 0's result of `produce`. While that is None, the sampler gets its weights again."""

        def attempt() -> tuple[T | None, int | None]:
            try:
                return produce(), None
            except Interrupted as stop:
                return None, stop.status - 128

        while True:
            result, stop_signal = self.mesh.on_rank0(attempt)
            if stop_signal:
                raise Interrupted(stop_signal, "The rollouts in progress are dropped, and a resume samples them again.")
            if result is not None:
                return result
            self._sent = None
            self._sync_weights(done)

    def _sync_weights(self, done: int) -> None:
        """Give the sampler the weights that the trainer has after `done` steps."""

        def send() -> bool:
            chunks = self.weights.chunks()
            start = time.monotonic()
            try:
                arrived = not self.producer or self.producer.load(chunks, done // self.settings.num_iterations)
            except TreadleError:
                drain(chunks)
                raise
            drain(chunks)  # after a broken transfer too, since the other ranks are still sending
            if self.producer:
                self.producer.stats["sync"] += time.monotonic() - start
            return arrived

        if self._sent == done:
            return
        was_lost = self._sent is None
        while not self.mesh.broadcast(self.mesh.on_all_ranks(send)):
            was_lost = True
        self._sent = done
        if self.agreement:
            self.agreement.after_transfer(was_lost)


def _drop_routes(groups: list[Group]) -> None:
    """Free the routes of groups that the trainer will not read."""
    for episode in (episode for group in groups for episode in group.episodes):
        for turn in episode.turns:
            turn.completion.routes = None
