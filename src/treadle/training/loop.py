"""The one training loop."""

import itertools
import math
import shlex
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from treadle.data.packing.pack import Pack
from treadle.data.sources.source import Step
from treadle.objectives.metrics import metrics_of
from treadle.optim.schedule import learning_rate
from treadle.parallel import devices
from treadle.runs.best import result_of
from treadle.runs.folder import Metrics, RunFolder
from treadle.runtime.errors import TreadleError
from treadle.runtime.signals import on_signals
from treadle.training.run import FinishedStep, Run
from treadle.training.stopping import watchdog

T = TypeVar("T")

MOST_SKIPS = 3  # in a row: one bad batch is survived, but a run that has diverged ends


def train_steps(run: Run) -> None:
    """Train, evaluate and save until the run ends or is stopped."""
    recipe = run.recipe
    stop = run.stop
    total = run.source.total
    skips = 0
    save_due = False  # it stays so until a step can be saved

    with (
        on_signals(stop.take),
        run.display.live(run.done, total),
        watchdog(recipe.recovery.step_timeout) as alive,
        run.saving_on_error(),
    ):
        for step in _finished_steps(run):
            skips = skips + 1 if step.row.get("skipped") else 0
            diverged = skips == min(MOST_SKIPS, total)
            save_due = save_due or _due(step.number, recipe.output.save_every, total)
            evaluates = recipe.data.evaluates and _due(step.number, recipe.train.eval_every, total)
            if evaluates:
                if save_due or stop.wanted:  # first, since an evaluation may be long or run out of memory
                    run.save(step)
                    run.finish_saving()
                run.evaluate(step)
            save_due = run.record(step, evaluates) or save_due
            stop.after_step(step.row, saveable=step.position is not None)
            alive()

            if diverged:
                if run.trainer.optimizer.updates:
                    run.save(step)
                break
            if save_due or stop.wanted or stop.overdue:
                run.save(step, interim=not (save_due or stop.wanted))
            save_due = save_due and not step.saved
            if (stop.wanted and step.saved) or run.best.ended:
                break
        run.finish_saving()
        run.prune(finished=not skips and not stop.wanted)
    run.close_log()
    if diverged:
        raise not_finite(run.folder, skips)
    if stop.wanted:
        stop.end(step.number)
    if run.best.exhausted:
        run.display.say(f"Stopping early: {recipe.eval.best} has not improved since step {run.best.step}.")


def _finished_steps(run: Run) -> Iterator[FinishedStep]:
    """Train each remaining step, and yield it."""
    if run.last:  # it was saved, and the run was killed before its evaluation had ended
        yield run.last
    steps = itertools.islice(run.source.steps(run.position), run.source.total - run.done)
    packed = ((step, run.trainer.pack(step.samples)) for step in steps)
    began = time.perf_counter()
    for number, (step, packs) in enumerate(_ahead(packed) if run.source.independent else packed, run.done + 1):
        with run.profiling(number):
            row = _train_step(run, number, step, packs)
        ended = time.perf_counter()
        row["seconds"] = ended - began
        began = ended
        row |= run.flop_counter.utilisation(row["flops"], row["seconds"])
        run.last = FinishedStep(row, step.completions, step.position)
        yield run.last


def _train_step(run: Run, number: int, step: Step, packs: list[Pack]) -> Metrics:
    trainer = run.trainer
    mesh = run.mesh
    balance = run.trainer.balance
    # Seeded afresh, so that there is no random state to save. Tensor-parallel ranks must drop the same activations.
    seed = zlib.crc32(f"{run.recipe.train.seed} {number} {mesh.rank // mesh.tensor.size}".encode())
    if balance.needs_counts_first:
        torch.manual_seed(seed)
        balance.observe(trainer.count_experts(packs), step.samples)
    scale = run.scale
    while True:  # once, unless fp16 overflows
        torch.manual_seed(seed)
        terms, accumulator = trainer.score(packs, step.samples, train=True, scale=scale.value if scale else 1.0)
        # All that the ranks must agree on travels together, and is the step's one wait for the device.
        flags = torch.tensor([run.saver.busy, *run.stop.flags(last=number == run.source.total)]).float()
        found = torch.stack([trainer.model.squared_norm(), *terms.values()])
        numbers = torch.cat([flags.to(mesh.device, non_blocking=True), found])
        sums = mesh.sum(numbers).tolist()
        (saving, *reasons) = sums[: len(flags)]
        (squared_norm, *losses) = sums[len(flags) :]
        if not (scale and scale.too_high(sum(losses), squared_norm)):
            break
        scale = scale.halved()
        trainer.optimizer.clear_gradients()

    run.stop.agree(reasons)
    grad_norm = math.sqrt(squared_norm)
    lr = learning_rate(run.recipe.optimizer, number, run.source.total)
    finite = math.isfinite(grad_norm + sum(losses))
    counts, totals = trainer.model.expert_counts(), accumulator.totals()  # while the device is idle

    if finite:
        run.retention.finite_step = number
    if run.saver.borrows or not saving:
        run.finish_saving()
    run.last = None
    of_update = trainer.update(lr, grad_norm, finite)
    if finite:
        balance.observe(counts, step.samples)
        balance.move_bias(counts)
        run.scale = scale and scale.after_step()

    if run.log:
        run.log.count_experts(counts)
    own = devices.peak_memory_mb(mesh.device), run.flop_counter.share(packs), totals
    memories, flops, rank_totals = zip(*mesh.gather(own), strict=True)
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
        **step.counts(trainer.sources),
        **({"pipeline/skipped": sum(map(trainer.skips, step.samples))} if "reward" in step.metrics else {}),
        **metrics_of(rank_totals),
        **balance.metrics(counts),
        **of_update,
        **({} if finite else {"skipped": True}),
    }


def not_finite(folder: RunFolder, skips: int) -> TreadleError:
    """Return the failure of a run whose last steps were skipped."""
    steps = f"the last {skips} steps, so they were" if skips > 1 else "the last step, so it was"
    message = f"The loss or gradient was not finite in {steps} skipped."
    if result := result_of(folder):
        message += f" `treadle export {shlex.quote(str(folder.path))} --out DIR` writes {result}."
    return TreadleError(
        f"{message} To train again, try train.precision: fp32 or a lower optimizer.lr, with --overwrite or in a new "
        "output.dir."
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
