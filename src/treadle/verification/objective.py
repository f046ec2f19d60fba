"""The invariants under the recipe's own objective: the same miniature, trained on rows that suit it."""

import dataclasses
import json
import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from treadle.data.chat.encoder import Encoder
from treadle.data.sources.prepare import PreparedData
from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.rl.build import start_runner
from treadle.rl.rewards.scoring import Rewards
from treadle.runs.folder import RunFolder
from treadle.training.inputs.run_data import RunData
from treadle.verification.differences import GRADIENT, Check, check_limits
from treadle.verification.objective_table import checks_for
from treadle.verification.reference import check_reference
from treadle.verification.trial import Trial

GAP = "sampling/sampling_logp_difference/max"
ROWS_IN_STEP = 3


def check_rewards(recipe: Recipe, encoder: Encoder, data: PreparedData) -> Check:
    """Load the rewards, and the agent or the tools, as a run does. Raise InputError if they do not fit the rows."""
    settings = recipe.objective.sampling
    assert settings
    with (
        closing(start_runner(recipe, encoder, data.prompts, encoder.max_length)) as runner,
        closing(Rewards.from_settings(settings, data.prompts, runner.reward)) as rewards,
    ):
        return Check("rewards", "pass", f"{', '.join(rewards.names)}: imported, and able to take the rows' columns")


def check_objective(recipe: Recipe, trial: Trial, data: RunData, layout: dict[str, Any] | None) -> Iterator[Check]:
    """Check the user's own objective against itself: in other packs, on the `layout`, and after a resume."""
    objective = recipe.objective
    if data.row_spec.row_format and data.kinds:
        yield Check("own packs", "skipped", "the objective reads its own rows, and the miniature takes no media")
        return
    checks = checks_for(recipe)
    folder = trial.folder / "objective"
    folder.mkdir()
    settings = trial.small.recipe.model_dump()
    settings["objective"] = objective.model_dump() | objective.miniature()
    settings["moe"]["routing_replay"] = recipe.moe.routing_replay
    _use_suitable_rows(settings, recipe, data, folder)
    if isinstance(objective.reference_model, ModelSettings):
        settings["objective"][objective.frozen_role.key] = {**settings["model"], "init_seed": 1}
    has_init = bool(recipe.lora and recipe.lora.init)
    if has_init:  # the user's adapter may not fit the miniature
        first_stage = trial.train("first stage", train={"steps": 1}, optimizer={"eps": 1e-8})
        settings["lora"]["init"] = str(first_stage.model)
    small = dataclasses.replace(trial.small, recipe=Recipe.model_validate(settings))
    trial = Trial(small, folder, checks.compares_loss)
    base = trial.train("base")

    name = objective.name
    unshared = ", and no shared prompts," if checks.unshared_prompts else ""
    what = f"{name} with a pack for each row{unshared} against one for all"
    yield trial.same_run("own packs", what, base, batch={"micro_tokens": 1}, objective=dict(checks.unshared_prompts))
    if layout:
        yield trial.same_run("own layout", f"{name} on that layout against one process", base, **layout)
    yield trial.resumed("own resume", f"{name} resumed from step 1", base, base)
    if objective.reference_model and (has_init or settings["objective"].get("reference", "start") != "start"):
        yield check_reference(small.recipe, base, small.steps[0][0]["input_ids"])
    if objective.sampling:
        yield _check_sampler(folder, on_layout=bool(layout))


def _use_suitable_rows(settings: dict[str, Any], recipe: Recipe, data: RunData, folder: Path) -> None:
    """Replace the miniature's token ids with rows that the objective can read, if it cannot read those."""
    if data.row_spec.row_format:  # only the user's own rows have its columns
        settings["data"] = recipe.data.model_dump() | {"eval": None, "held_out": None}
    elif recipe.objective.reads != "answers":
        samples = data.train.samples
        lines = []
        for index in range(2 * ROWS_IN_STEP):
            tokens = samples[index % len(samples)].tokens[-40 + 3 * index :]
            row = {
                "prompt": data.encoder.tokenizer.decode(tokens),
                "chosen": " Yes" + "!" * index,
                "rejected": " No.",
                "completion": " So" * (index + 1),
                "label": index % 2,
            }
            lines.append(json.dumps(row) + "\n")
        (folder / "rows.jsonl").write_text("".join(lines))
        settings["data"]["train"] = str(folder / "rows.jsonl")
    else:
        return
    settings["batch"]["rows"] = ROWS_IN_STEP


def _check_sampler(folder: Path, on_layout: bool) -> Check:
    """Check that the sampler and the trainer agreed in the runs under `folder`."""

    def gaps(run: str) -> list[float]:
        return [row.get(GAP, math.inf) or 0 for row in RunFolder(folder / run).metrics()]

    differences = {
        "at the start": gaps("base")[0],
        "after a sync": gaps("base")[1],
        "after a resume": gaps("own resume")[-1],
    }
    if on_layout:
        differences["on that layout"] = max(gaps("own layout"), default=math.inf)
    what = "the built-in sampler's log-probabilities against the trainer's"
    if rows := [row for row in RunFolder(folder / "base").metrics() if "agent/calls" in row]:
        what += f", with an agent that makes {rows[0]['agent/calls']:.3g} calls in several branches"
    return check_limits("sampler", what, {when: (gap, GRADIENT) for when, gap in differences.items()})
