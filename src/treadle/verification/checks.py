"""The invariants, measured on a miniature of the user's recipe through the same code that trains it."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from treadle.data.sample import IGNORE
from treadle.data.sources.prepare import Prepared
from treadle.recipe.objectives.grpo import GrpoSettings
from treadle.recipe.settings import Recipe
from treadle.runs.folder import RunFolder
from treadle.training.inputs.run_data import RunData
from treadle.verification.differences import Check
from treadle.verification.miniature import MOST_TOKENS, Miniature
from treadle.verification.objective import check_objective, check_rewards
from treadle.verification.trial import Trial


def run_checks(recipe: Recipe) -> Iterator[Check]:
    data = RunData.read(recipe)
    objective = recipe.objective
    if isinstance(objective, GrpoSettings):
        yield check_rewards(objective, data.encoder, data.train)
    with tempfile.TemporaryDirectory(prefix="treadle-verify-") as name:
        small = Miniature.of(recipe, data, Path(name))
        trial = Trial(small, Path(name))
        if recipe.optimizer.qk_clip:
            trial = trial.clipping_some_heads()
        base = trial.train("base")
        yield _visibility(data.train, trial, base)
        yield from trial.against_formulas(base, data)
        # On the real model `auto` may choose settings that save memory, which it never would on this one.
        auto = recipe.train.recompute == "auto"
        recompute = {"recompute": "selective" if small.selective else "full"} if auto else {}
        what = "a pack for each sample against one for all"
        yield trial.same_run("layout", what, base, batch={"micro_tokens": 1}, train=recompute)

        resume_from = base
        how = "resumed from step 1"
        changes = None
        cut = "" if small.sizes == small.wanted else f"cut down from {small.wanted} to "
        if small.sizes.processes > 1 or recipe.parallel.offload:
            layout = {**recipe.parallel.model_dump(), **vars(small.sizes), "processes": small.sizes.processes}
            layout["reduce_dtype"] = "fp32"
            lean = {"reshard_after_forward": True, "reduce_every": "pack"}
            layout |= {key: value for key, value in lean.items() if layout[key] == "auto"}
            changes = {
                "parallel": layout,
                "train": {"device": small.layout_device} | ({"recompute": "full"} if auto else {}),
                "batch": {"micro_tokens": MOST_TOKENS},
            }
            yield trial.same_run(
                "parallel", f"{cut}{small.sizes} on {small.layout_device} against one process", base, **changes
            )
            if (ranks := RunFolder(Path(name) / "parallel")).open():
                resume_from = ranks
                how = "saved by those ranks at step 1 and resumed in one process"
        else:
            yield Check("parallel", "skipped", "the recipe has one process")
        yield trial.resumed("resume", how, resume_from, base)
        if objective != small.recipe.objective and objective.name != "diffusion":
            yield from check_objective(recipe, trial, data, changes)
        if not objective.sampling:
            yield Check("sampler", "skipped", f"{objective.name} has no sampler")


def _visibility(data: Prepared, trial: Trial, run: RunFolder) -> Check:
    shown = [sum(label != IGNORE for row in rows for label in row["labels"][1:]) for rows in trial.small.steps]
    if trial.small.recipe.objective.name == "diffusion":
        shown = [sum(int(draw.masked.sum()) for draw in trial.draws(step)) for step in range(2)]
    trained = [row["trained_tokens"] for row in run.metrics()]
    whole = shown == trained
    account = data.account
    counts = f"{account.read:,} rows read, {account.kept:,} kept; the trial shows {sum(shown)} targets"
    counts += f" and trains {sum(trained)}"
    return Check("visibility", "pass" if whole else "fail", counts)
