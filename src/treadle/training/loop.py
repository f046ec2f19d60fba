"""The one training loop: when to step, evaluate, save and stop. `Trainer` does the step, and `Run` the bookkeeping."""

from collections.abc import Iterator

from treadle.training.backward import PackedStep
from treadle.training.run.bookkeeping import Run
from treadle.training.run.saving import FinishedStep


def train_steps(run: Run) -> None:
    """Train until the run ends or is stopped."""
    with run.guarded() as heartbeat:
        for step in _finished_steps(run):
            if run.evaluation_is_due(step):
                run.evaluate(step)
            run.record(step)
            heartbeat()
            run.save_if_due(step)
            if run.ends_after(step):
                break
        run.finish_saving()
    run.conclude(step)


def _finished_steps(run: Run) -> Iterator[FinishedStep]:
    """Train each remaining step, and yield it."""
    if run.unlogged:  # it was saved, and the run was killed before its evaluation had ended
        yield run.unlogged
    for batch in run.batches():
        with run.profiling():
            step = _train_step(run, batch)
        yield step


def _train_step(run: Run, batch: PackedStep) -> FinishedStep:
    metrics = run.trainer.forward_backward(batch)
    run.before_update()
    metrics |= run.trainer.optim_step()
    return run.after_update(batch, metrics)
