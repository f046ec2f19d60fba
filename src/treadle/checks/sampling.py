"""The invariants of a recipe that samples: the same miniature, trained with the recipe's loss on its own samples."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from treadle.checks.trial import GRADIENT, Check, Trial, judged
from treadle.data.encode import Encoder
from treadle.data.prepare import Prepared
from treadle.recipe.rl import GrpoSettings
from treadle.recipe.settings import Recipe
from treadle.rl.episodes import Player
from treadle.rl.rewards import Rewards
from treadle.rl.tools import Toolbox
from treadle.training.folder import RunFolder

GAP = "sampling/sampling_logp_difference/max"
SMALL = {
    **{"rewards": ["treadle.checks.checksum:checksum"], "reward_weights": None, "reward_num_workers": 1},
    **{"tools": (), "environment_factory": None, "num_generations": 3, "max_completion_length": 8},
    **{"max_staleness": 0, "sync_interval": 1, "num_iterations": 1, "mask_truncated_completions": False},
}


def check_rewards(settings: GrpoSettings, encoder: Encoder, data: Prepared) -> Check:
    toolbox = Toolbox.load(settings)
    Player(settings, encoder, toolbox, encoder.max_length)
    with closing(Rewards(settings, data.prompts, toolbox.reward)) as rewards:
        return Check("rewards", "pass", f"{', '.join(rewards.names)}: imported, and able to take the rows' columns")


def check_sampling(
    recipe: Recipe, trial: Trial, encoder: Encoder, data: Prepared, layout: dict[str, Any] | None
) -> Iterator[Check]:
    (folder := trial.folder / "sampling").mkdir()
    ends = (encoder.tokenizer.decode(sample.tokens[-40 + 3 * i :]) for i, sample in enumerate(data.samples[:4]))
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in ends))
    settings = trial.small.recipe.model_dump()
    settings["data"]["train"], settings["batch"]["rows"] = str(folder / "prompts.jsonl"), 2
    settings["objective"] = recipe.objective.model_dump() | SMALL
    small = dataclasses.replace(trial.small, recipe=Recipe.model_validate(settings))
    trial = Trial(small, folder, compares_loss=False)  # advantages add up to 0, and so may the loss
    base = trial.train("base")

    what = "each completion with its own prompt and pack, against shared prompts"
    yield trial.same_run("sharing", what, base, batch={"micro_tokens": 1}, objective={"shared_prompt": False})
    if layout:
        yield trial.same_run("rl layout", "the recipe's loss on that layout against one process", base, **layout)
    yield trial.resumed("rl resume", "resumed from step 1", base, base)

    def gaps(name: str) -> list[float]:
        return [row.get(GAP) or 0 if GAP in row else float("inf") for row in RunFolder(folder / name).metrics()]

    differences = {
        "at the start": gaps("base")[0],
        "after a sync": gaps("base")[1],
        "after a resume": gaps("rl resume")[-1],
    }
    if layout:
        differences["on that layout"] = max(gaps("rl layout"), default=float("inf"))
    what = "the built-in sampler's log-probabilities against the trainer's"
    yield judged("sampler", what, {when: (gap, GRADIENT) for when, gap in differences.items()})
