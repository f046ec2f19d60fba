"""The check that an objective compares the policy with the model that `objective.reference` names."""

from pathlib import Path

import torch
from torch import Tensor

from treadle import hub
from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.runs.folder import RunFolder
from treadle.training.build import lone_policy
from treadle.training.inputs.run_inputs import RunInputs
from treadle.verification import oracle
from treadle.verification.differences import LOSS, Check, check_limits, relative_error


def check_reference(recipe: Recipe, run: RunFolder, tokens: list[int]) -> Check:
    """Compare the reference with stock transformers and PEFT on these tokens, once the policy has been trained."""
    inputs = RunInputs.read(recipe)
    if inputs.model.new_tokens:
        return Check("reference", "skipped", "stock code has no rows for the tokens that this run adds")
    policy = lone_policy(recipe, inputs, run.open())
    if not policy.objective.needs.reference:
        return Check("reference", "skipped", "the objective uses no reference")
    scored: list[Tensor] = []
    pack = Pack.of([[Sample.from_labels(tokens, [1] * len(tokens))]])
    policy.scorer.visit([pack], lambda _, head: scored.append(head.scores().log_probs.cpu()), reference=True)
    del policy  # before the stock model is loaded

    base = Path(recipe.model.name)
    reference = recipe.objective.reference_model
    if isinstance(reference, ModelSettings):
        what = "another model"
        folder = hub.fetch(reference, weights=True)
    elif reference == "start" and recipe.lora and recipe.lora.init:
        what = "the model with its first adapter"
        folder = Path(recipe.lora.init)
    else:
        what = "the base model"
        folder = base
    logits = oracle.logits(oracle.load(folder, base, recipe.model.trust_remote_code), {"input_ids": tokens})
    expected = logits[:-1].log_softmax(-1).gather(1, torch.tensor(tokens[1:])[:, None]).squeeze(1)
    difference = relative_error(scored[0], expected)
    return check_limits(
        "reference", f"{what}, after training, against stock code", {"log-probabilities": (difference, LOSS)}
    )
