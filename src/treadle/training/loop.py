"""The one training loop."""

import itertools
import math
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, TypeVar

import torch

from treadle.data.pack import Pack
from treadle.data.source import Step
from treadle.errors import TreadleError
from treadle.objectives.tally import metrics_of
from treadle.optim.schedule import learning_rate
from treadle.parallel import devices
from treadle.signals import on_signals
from treadle.training.folder import Metrics
from treadle.training.run import Run
from treadle.training.stopping import watchdog

T = TypeVar("T")

MOST_SKIPS = 3  # in a row: one bad batch is survived, but a run that has diverged ends


def train_steps(run: Run) -> None:
    recipe, learner, total = run.recipe, run.learner, run.source.total
    steps = itertools.islice(run.source.steps(run.position), total - run.done)
    packed = ((step, learner.pack(step.samples)) for step in steps)
    stop, skips, ended, owed = run.stop, 0, time.perf_counter(), False

    with on_signals(stop.take), run.display.live(run.done, total), watchdog(recipe.recovery.step_timeout) as alive:
        for number, (step, packs) in enumerate(_ahead(packed) if run.source.independent else packed, run.done + 1):
            with run.profiling(number):
                row = _train_step(run, number, step, packs)
            row["seconds"], ended = time.perf_counter() - ended, time.perf_counter()
            row |= run.arithmetic.utilisation(row["flops"], row["seconds"])
            skips = skips + 1 if row.get("skipped") else 0
            if recipe.data.evaluates and _due(number, recipe.train.eval_every, total):
                row |= run.evaluate(number)
            if run.log:
                run.log.step(row, step.completions)
            stop.after_step(row, saveable=step.position is not None)
            alive()

            if skips == min(MOST_SKIPS, total):
                _give_up(run, number, step, skips)
            owed = run.best.see(row) or owed or _due(number, recipe.output.save_every, total)
            if step.position is not None and (owed or stop.wanted):
                owed = False
                run.save(number, step.position)
                if stop.wanted:
                    break
            if run.best.ended:
                break
        run.finish_saving()
    run.close_log()
    if stop.wanted:
        stop.end(number)
    if run.best.exhausted:
        run.display.say(f"Stopping early: {recipe.eval.best} has not improved since step {run.best.step}.")


def _train_step(run: Run, number: int, step: Step, packs: list[Pack]) -> Metrics:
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
        flags = torch.tensor([run.saver.busy, *run.stop.flags(last=number == run.source.total)]).float()
        found = torch.stack([learner.model.squared_norm(), *terms.values()])
        numbers = torch.cat([flags.to(mesh.device, non_blocking=True), found])
        sums = mesh.sum(numbers).tolist()
        (saving, *reasons), (squared_norm, *losses) = sums[: len(flags)], sums[len(flags) :]
        if not (scale and scale.too_high(sum(losses), squared_norm)):
            break
        scale = scale.halved()
        learner.optimizer.clear_gradients()

    run.stop.agree(reasons)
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

    if run.log:
        run.log.count_experts(counts)
    own = devices.peak_memory_mb(mesh.device), run.arithmetic.share(packs), totals
    memories, flops, tallies = zip(*mesh.gather(own), strict=True)
    return {
        "step": number,
        "loss": sum(losses),
        "grad_norm": grad_norm,
        "lr": lr,
        "tokens": step.tokens,
        "trained_tokens": step.trained_tokens,
        "seconds": None,
        "peak_memory_mb": round(max(memories), 1),
        "flops": round(sum(flops)),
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
