"""The invariants under the recipe's own objective: the same miniature, trained on rows that suit it."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from treadle.data.chat.encoder import Encoder
from treadle.data.sources.prepare import Prepared
from treadle.recipe.objectives.distill import DistillSettings
from treadle.recipe.objectives.grpo import GrpoSettings
from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.rl.rewards.scoring import Rewards
from treadle.rl.rollouts import RolloutRunner
from treadle.rl.tools import Toolbox
from treadle.runs.folder import RunFolder
from treadle.training.inputs.run_data import RunData
from treadle.verification.differences import GRADIENT, Check, judged
from treadle.verification.reference import check_reference
from treadle.verification.trial import Trial

GAP = "sampling/sampling_logp_difference/max"
SMALL = {
    **{"rewards": ["treadle.verification.checksum:checksum"], "reward_weights": None, "reward_num_workers": 1},
    **{"tools": (), "environment_factory": None, "num_generations": 3, "max_completion_length": 8},
    **{"max_staleness": 0, "sync_interval": 1, "num_iterations": 1, "mask_truncated_completions": False},
}


def check_rewards(settings: GrpoSettings, encoder: Encoder, data: Prepared) -> Check:
    toolbox = Toolbox.load(settings)
    RolloutRunner(settings, encoder, toolbox, encoder.max_length)
    with closing(Rewards.from_settings(settings, data.prompts, toolbox.reward)) as rewards:
        return Check("rewards", "pass", f"{', '.join(rewards.names)}: imported, and able to take the rows' columns")


def check_objective(recipe: Recipe, trial: Trial, data: RunData, layout: dict[str, Any] | None) -> Iterator[Check]:
    (folder := trial.folder / "objective").mkdir()
    settings = trial.small.recipe.model_dump()
    own = recipe.objective
    samples = data.train.samples
    settings["objective"] = objective = own.model_dump()
    if own.reads != "answers":
        texts = [data.encoder.tokenizer.decode(samples[i % len(samples)].tokens[-40 + 3 * i :]) for i in range(6)]
        rows = [
            {
                "prompt": text,
                "chosen": " Yes" + "!" * i,
                "rejected": " No.",
                "completion": " So" * (i + 1),
                "label": i % 2,
            }
            for i, text in enumerate(texts)
        ]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings["data"]["train"] = str(folder / "rows.jsonl")
        settings["batch"]["rows"] = 3
    if isinstance(own, GrpoSettings):
        objective |= SMALL
    other_weights = {**settings["model"], "init_seed": 1}
    if isinstance(own, DistillSettings):
        objective["teacher"] = other_weights
        if own.on_policy:
            objective["max_completion_length"] = 8
    elif isinstance(own.reference_model, ModelSettings):
        objective["reference"] = other_weights
    if has_init := bool(recipe.lora and recipe.lora.init):  # the user's adapter may not fit the miniature
        first_stage = trial.train("first stage", train={"steps": 1}, optimizer={"eps": 1e-8})
        settings["lora"]["init"] = str(first_stage.model)
    small = dataclasses.replace(trial.small, recipe=Recipe.model_validate(settings))
    trial = Trial(
        small, folder, compares_loss=not isinstance(own, GrpoSettings)
    )  # advantages add up to 0, and so may the loss
    base = trial.train("base")

    unshared = {"objective": {"shared_prompt": False}} if isinstance(own, GrpoSettings) else {}
    what = f"{own.name} with a pack for each row{', and no shared prompts,' if unshared else ''} against one for all"
    yield trial.same_run("own packs", what, base, batch={"micro_tokens": 1}, **unshared)
    if layout:
        yield trial.same_run("own layout", f"{own.name} on that layout against one process", base, **layout)
    yield trial.resumed("own resume", f"{own.name} resumed from step 1", base, base)
    if own.reference_model and (has_init or objective.get("reference", "start") != "start"):
        yield check_reference(small.recipe, base, small.steps[0][0]["input_ids"])
    if not own.sampling:
        return

    def gaps(name: str) -> list[float]:
        return [row.get(GAP) or 0 if GAP in row else float("inf") for row in RunFolder(folder / name).metrics()]

    differences = {
        "at the start": gaps("base")[0],
        "after a sync": gaps("base")[1],
        "after a resume": gaps("own resume")[-1],
    }
    if layout:
        differences["on that layout"] = max(gaps("own layout"), default=float("inf"))
    what = "the built-in sampler's log-probabilities against the trainer's"
    yield judged("sampler", what, {when: (gap, GRADIENT) for when, gap in differences.items()})
