"""How `verify` checks each objective. This is the only file outside the objectives' own that tells them apart.

An oracle must share no code with what it checks, so it cannot be a method of the objective.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.nn.functional as F

from treadle.hub import DIFFUSION
from treadle.objectives.noise import Draw, Noise
from treadle.recipe.objectives.diffusion import DiffusionSettings
from treadle.recipe.settings import Recipe
from treadle.runs.folder import RunFolder
from treadle.training.inputs.run_data import RunData
from treadle.verification import oracle
from treadle.verification.oracle import Rows, StepResult


class Oracle(Protocol):
    """A loss that the miniature is trained with, and that stock transformers computes again."""

    shrinks_window: bool  # the miniature's sliding window may be shorter than its samples

    def adapt(self, miniature: dict[str, Any], recipe: Recipe, data: RunData, row_tokens: int) -> None:
        """Set the loss in the miniature's settings. `recipe` and `data` are the user's."""

    def covers(self, recipe: Recipe, miniature: Recipe) -> bool:
        """Return whether the miniature trains the user's own objective, which then needs no further runs."""

    def targets(self, miniature: Recipe, steps: list[Rows]) -> list[int]:
        """Return how many targets each step should train."""

    def second_step(
        self, model: Any, miniature: Recipe, steps: list[Rows], run: RunFolder, balance: float
    ) -> StepResult:
        """Compute step 2 on a stock `model` that has its weights of step 1. `balance` weighs the MoE loss."""


class CrossEntropyOracle:
    """Supervised tuning, which stands in for each objective that has no oracle of its own."""

    shrinks_window = True

    def adapt(self, miniature: dict[str, Any], recipe: Recipe, data: RunData, row_tokens: int) -> None:
        miniature["objective"] = {"name": "sft"}

    def covers(self, recipe: Recipe, miniature: Recipe) -> bool:
        return recipe.objective == miniature.objective

    def targets(self, miniature: Recipe, steps: list[Rows]) -> list[int]:
        return [sum(label != -100 for row in rows for label in row["labels"][1:]) for rows in steps]

    def second_step(
        self, model: Any, miniature: Recipe, steps: list[Rows], run: RunFolder, balance: float
    ) -> StepResult:
        shares = None
        if balance and miniature.moe.counts == "exact":
            shares = oracle.expert_shares(model, steps[1])
        elif balance:
            base = Path(miniature.model.name)
            shares = oracle.expert_shares(oracle.load(base, base, miniature.model.trust_remote_code), steps[0])
        return oracle.cross_entropy_step(model, steps[1], balance, shares)


class DiffusionOracle:
    """Masked diffusion, without the trimming and the block masks of training."""

    shrinks_window = False

    def adapt(self, miniature: dict[str, Any], recipe: Recipe, data: RunData, row_tokens: int) -> None:
        miniature["objective"] = recipe.objective.model_dump(mode="json") | recipe.objective.miniature()
        block = miniature["objective"]["block_size"] or 1
        miniature["data"]["max_length"] = min(data.encoder.max_length, row_tokens + block) // block * block
        miniature["moe"]["balance_loss"] = 0  # the oracle would count the tokens that are trimmed
        miniature["batch"]["micro_tokens"] *= 6  # two copies of up to two samples, filled up to whole blocks

    def covers(self, recipe: Recipe, miniature: Recipe) -> bool:
        return True

    def targets(self, miniature: Recipe, steps: list[Rows]) -> list[int]:
        return [sum(int(draw.masked.sum()) for draw in draws) for draws in _draws(miniature, steps)]

    def second_step(
        self, model: Any, miniature: Recipe, steps: list[Rows], run: RunFolder, balance: float
    ) -> StepResult:
        assert isinstance(miniature.objective, DiffusionSettings)
        return _diffusion_step(model, _draws(miniature, steps)[1], miniature.objective, run.tokenizer)


@dataclass(frozen=True)
class ObjectiveChecks:
    """What `verify` does differently for one objective."""

    oracle: Oracle = field(default_factory=CrossEntropyOracle)
    compares_loss: bool = True
    unshared_prompts: Mapping[str, Any] = field(default_factory=dict)  # its keys that make each sample stand alone


CHECKS = {
    "diffusion": ObjectiveChecks(DiffusionOracle()),
    # Its advantages add up to 0, and so may its loss, which then has no relative error.
    "grpo": ObjectiveChecks(compares_loss=False, unshared_prompts={"shared_prompt": False}),
}


def checks_for(recipe: Recipe) -> ObjectiveChecks:
    """Return how the recipe's objective is checked."""
    return CHECKS.get(recipe.objective.name, ObjectiveChecks())


def _draws(miniature: Recipe, steps: list[Rows]) -> list[list[Draw]]:
    """Return the masks that training draws in each step."""
    data = RunData.read(miniature)
    assert isinstance(data.transform, Noise)
    draws: list[list[Draw]] = [[] for _ in steps]
    for index, sample in enumerate(data.train.samples):
        draws[index // len(steps[0])] += data.transform.draws(sample, 0, index)
    return draws


def _diffusion_step(model: Any, draws: list[Draw], settings: DiffusionSettings, export: Path) -> StepResult:
    """Run each sample as a whole noisy copy and a whole clean one, under a dense mask."""
    counts = {
        "sample": sum(bool(draw.masked.any()) for draw in draws),
        "token": sum(int(draw.masked.sum()) for draw in draws),
        "elbo": sum(len(draw.tokens) - draw.start for draw in draws),
    }
    total = 0.0
    for draw in (draw for draw in draws if draw.masked.any()):
        clean = torch.tensor(draw.tokens).long()
        masked = torch.tensor(draw.masked)
        length = len(draw.tokens)
        size = settings.block_size or length
        positions = torch.arange(length).repeat(2)
        block = positions // size
        is_clean = torch.arange(2 * length) >= length
        seen = (is_clean & (block < block[:, None])) | ((is_clean == is_clean[:, None]) & (block == block[:, None]))
        logits = model(
            input_ids=torch.cat([clean.masked_fill(masked, _mask_token(export)), clean])[None],
            position_ids=positions[None],
            attention_mask=torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)[None, None],
            use_cache=False,
        ).logits[0]
        places = masked.nonzero().squeeze(1)
        if settings.shift:  # a block's first token is read from the clean copy
            places = places - 1 + length * (places % size == 0)
        logits = logits[places]
        share = {"sample": len(places), "token": 1, "elbo": draw.rate}[settings.normalisation]
        loss = F.cross_entropy(logits, clean[masked], reduction="sum") / share / counts[settings.normalisation]
        right = logits[logits.argmax(-1) == clean[masked]]
        if settings.confidence_loss and len(right):
            entropy = torch.distributions.Categorical(logits=right / settings.confidence_temperature).entropy()
            loss = loss + settings.confidence_loss * entropy.mean() / counts["sample"]
        loss.backward()
        total += loss.item()
    return oracle.step_result(model, total)


def _mask_token(export: Path) -> int:
    return int(json.loads((export / DIFFUSION).read_bytes())["mask_token_id"])
