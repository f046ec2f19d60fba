"""The invariants, measured on a miniature of the user's recipe through the same code that trains it."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.data.sources.prepare import PreparedData
from treadle.recipe.settings import Recipe
from treadle.runs.folder import RunFolder
from treadle.training.inputs.run_data import RunData
from treadle.verification.differences import Check
from treadle.verification.formulas import check_formulas
from treadle.verification.miniature import MOST_TOKENS, Miniature
from treadle.verification.objective import check_objective, check_rewards
from treadle.verification.stored_weights import check_stored_weights
from treadle.verification.trial import Trial


def run_checks(recipe: Recipe) -> Iterator[Check]:
    """Yield the result of each check of `treadle verify` as soon as it is known."""
    data = RunData.read(recipe)
    sampling = recipe.objective.sampling
    if sampling and sampling.has_rewards:
        yield check_rewards(recipe, data.encoder, data.train)
    with tempfile.TemporaryDirectory(prefix="treadle-verify-") as name:
        folder = Path(name)
        small = Miniature.of(recipe, data, folder)
        if stored_weights := check_stored_weights(recipe.model):
            yield stored_weights
        trial = Trial(small, folder)
        if recipe.optimizer.qk_clip:
            trial = trial.clipping_some_heads()
        base = trial.train("base")
        yield _check_visibility(data.train, trial.small, base)
        yield from check_formulas(trial, base, data)

        # On the real model `auto` may choose settings that save memory, which it never would on this one.
        recompute = {}
        if recipe.train.recompute == "auto":
            recompute["recompute"] = "selective" if small.selective else "full"
        what = "a pack for each sample against one for all"
        yield trial.same_run("layout", what, base, batch={"micro_tokens": 1}, train=recompute)

        resume_from = base
        how = "resumed from step 1"
        layout = _layout_changes(recipe, small)
        if layout:
            cut = "" if small.sizes == small.wanted else f"cut down from {small.wanted} to "
            what = f"{cut}{small.sizes} on {small.layout_device} against one process"
            yield trial.same_run("parallel", what, base, **layout)
            parallel_run = RunFolder(folder / "parallel")
            if parallel_run.open():
                resume_from = parallel_run
                how = "saved by those ranks at step 1 and resumed in one process"
        else:
            yield Check("parallel", "skipped", "the recipe has one process")
        yield trial.resumed("resume", how, resume_from, base)
        if recipe.train.weights == "bf16":
            yield trial.with_bf16_weights(base, recipe.optimizer.bits, layout or {})
        if not small.oracle.covers(recipe, small.recipe):
            yield from check_objective(recipe, trial, data, layout)
        if not sampling:
            yield Check("sampler", "skipped", f"{recipe.objective.name} has no sampler")


def _layout_changes(recipe: Recipe, small: Miniature) -> dict[str, Any] | None:
    """Return the sections that put the miniature on the recipe's layout, or None if that is one plain process."""
    if small.sizes.processes == 1 and not recipe.parallel.offload:
        return None
    parallel = {**recipe.parallel.model_dump(), **vars(small.sizes), "processes": small.sizes.processes}
    parallel["reduce_dtype"] = "fp32"
    least_memory = {"reshard_after_forward": True, "reduce_every": "pack"}
    parallel |= {key: value for key, value in least_memory.items() if parallel[key] == "auto"}
    train = {"device": small.layout_device}
    if recipe.train.recompute == "auto":
        train["recompute"] = "full"
    return {"parallel": parallel, "train": train, "batch": {"micro_tokens": MOST_TOKENS}}


def _check_visibility(data: PreparedData, small: Miniature, run: RunFolder) -> Check:
    """Check that a run trains as many targets as its rows show."""
    shown = small.oracle.targets(small.recipe, small.steps)
    trained = [row["trained_tokens"] for row in run.metrics()]
    counts = f"{data.counts.read:,} rows read, {data.counts.kept:,} kept"
    detail = f"{counts}; the trial shows {sum(shown)} targets and trains {sum(trained)}"
    return Check("visibility", "pass" if shown == trained else "fail", detail)
