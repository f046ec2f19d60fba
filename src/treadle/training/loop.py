"""The one training loop."""

import itertools
import math
import signal
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, TypeVar

import torch

from treadle.data.pack import Pack
from treadle.data.source import Step
from treadle.errors import Stopped, TreadleError
from treadle.objectives.tally import metrics_of
from treadle.optim.schedule import learning_rate
from treadle.parallel import devices
from treadle.signals import on_signals
from treadle.training.folder import Metrics
from treadle.training.run import Run

T = TypeVar("T")

MOST_SKIPS = 3  # in a row: one bad batch is survived, but a run that has diverged ends


def train_steps(run: Run) -> None:
    recipe, learner, total = run.recipe, run.learner, run.source.total
    steps = itertools.islice(run.source.steps(run.position), total - run.done)
    packed = ((step, learner.pack(step.samples)) for step in steps)
    stop, skips, ended, owed = _StopRequest(run), 0, time.perf_counter(), False

    with on_signals(stop.take), run.display.live(run.done, total):
        for number, (step, packs) in enumerate(_ahead(packed) if run.source.independent else packed, run.done + 1):
            row = _train_step(run, number, step, packs, stop)
            row["seconds"], ended = time.perf_counter() - ended, time.perf_counter()
            skips = skips + 1 if row.get("skipped") else 0
            if recipe.data.evaluates and _due(number, recipe.train.eval_every, total):
                row |= run.evaluate(number)
            run.log(row, step.completions)

            if skips == min(MOST_SKIPS, total):
                _give_up(run, number, step, skips)
            owed = run.best.see(row) or owed or _due(number, recipe.output.save_every, total)
            if step.position is not None and (owed or stop.agreed):
                owed = False
                run.save(number, step.position)
                if stop.agreed:
                    run.finish_saving()
                    raise Stopped(stop.agreed, f"Step {number} is saved; the same command goes on from there.")
            if run.best.ended:
                break
        run.finish_saving()
        if run.best.exhausted:
            run.display.say(f"Stopping early: {recipe.eval.best} has not improved since step {run.best.step}.")


def _train_step(run: Run, number: int, step: Step, packs: list[Pack], stop: "_StopRequest") -> Metrics:
    learner, mesh, balance = run.learner, run.mesh, run.learner.balance
    # Seeded afresh, so that there is no random state to save. Tensor-parallel ranks must drop the same activations.
    seed = zlib.crc32(f"{run.recipe.train.seed} {number} {mesh.rank // mesh.tensor.size}".encode())
    if balance.needs_counts_first:
        torch.manual_seed(seed)
        balance.observe(learner.count_experts(packs), step.samples)
    scale = run.scale
    while True:  # once, unless fp16 overflows
        torch.manual_seed(seed)
        terms, tally = learner.score(packs, step.samples, train=True, scale=scale.value if scale else 1.0)
        # All that the ranks must agree on travels together, and is the step's one wait for the device.
        flags = torch.tensor([run.saver.busy, stop.asked == signal.SIGINT, stop.asked == signal.SIGTERM]).float()
        found = torch.stack([learner.model.squared_norm(), *terms.values()])
        numbers = torch.cat([flags.to(mesh.device, non_blocking=True), found])
        saving, interrupted, terminated, squared_norm, *losses = mesh.sum(numbers).tolist()
        if not (scale and scale.too_high(sum(losses), squared_norm)):
            break
        scale = scale.halved()
        learner.optimizer.clear_gradients()

    stop.agreed = signal.SIGINT if interrupted else signal.SIGTERM if terminated else None
    grad_norm, lr = math.sqrt(squared_norm), learning_rate(run.recipe.optimizer, number, run.source.total)
    finite = math.isfinite(grad_norm + sum(losses))
    counts, totals = learner.model.expert_counts(), tally.totals()  # while the device is idle

    if run.saver.borrows or not saving:
        run.finish_saving()
    of_update = learner.update(lr, grad_norm, finite)
    if finite:
        balance.observe(counts, step.samples)
        balance.move_bias(counts)
        run.scale = scale and scale.after_step()

    memories, tallies = zip(*mesh.gather((devices.peak_memory_mb(mesh.device), totals)), strict=True)
    return {
        "step": number,
        "loss": sum(losses),
        "grad_norm": grad_norm,
        "lr": lr,
        "tokens": step.tokens,
        "trained_tokens": step.trained_tokens,
        "seconds": None,
        "peak_memory_mb": round(max(memories), 1),
        **({"loss_scale": scale.value} if scale else {}),
        **({f"loss/{name}": loss for name, loss in zip(terms, losses, strict=True)} if len(terms) > 1 else {}),
        **step.metrics,
        **step.counts(learner.sources),
        **({"pipeline/skipped": sum(map(learner.skips, step.samples))} if "reward" in step.metrics else {}),
        **metrics_of(tallies),
        **balance.metrics(counts),
        **of_update,
        **({} if finite else {"skipped": True}),
    }


def _give_up(run: Run, number: int, step: Step, skips: int) -> NoReturn:
    # Keep good weights, but not as a finished run.
    if run.learner.optimizer.updates and number < run.source.total and step.position is not None:
        run.save(number, step.position)
    run.finish_saving()
    raise TreadleError(
        f"The loss or gradient was not finite in the last {skips} steps, so they were skipped. Try "
        "train.precision: fp32, or a lower optimizer.lr in a new output.dir."
    )


def _due(number: int, every: int | None, total: int) -> bool:
    return number == total or (every is not None and number % every == 0)


def _ahead(items: Iterator[T]) -> Iterator[T]:
    """Prepare the next item while this one is used."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


class _StopRequest:
    """A signal may reach one rank or all. They act on it together, at the end of a step."""

    def __init__(self, run: Run) -> None:
        self.display = run.display
        self.asked: int | None = None
        self.agreed: int | None = None
        self._since = 0.0

    def take(self, number: int) -> None:
        if self.asked is None:
            self.asked, self._since = number, time.monotonic()
            self.display.interject("Saving after this step. Press Ctrl-C again to stop at once.")
        elif number == signal.SIGINT and time.monotonic() > self._since + 0.2:  # torchrun passes on a second copy
            raise Stopped(number, "The steps since the last checkpoint are not saved.")
