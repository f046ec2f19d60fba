"""Each objective's default learning rate and beta, with their sources. `docs/recipe.md` shows this table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ObjectiveDefaults:
    """One objective's row of the table."""

    lr: float
    lora_lr: float  # ten times `lr`, as TRL's guide to PEFT advises
    source: str
    beta: float | None = None


DEFAULTS = {
    "sft": ObjectiveDefaults(2e-5, 2e-4, "TRL's `SFTConfig`"),
    "dft": ObjectiveDefaults(2e-5, 2e-4, "TRL's `SFTConfig`, of which it is a `loss_type`"),
    "asft": ObjectiveDefaults(2e-5, 2e-4, "As `dft`"),
    "distill": ObjectiveDefaults(2e-5, 2e-4, "TRL's `GKDConfig`"),
    "dpo": ObjectiveDefaults(5e-7, 5e-6, "TRL's guide to PEFT; `beta` from its `DPOConfig`", beta=0.1),
    "ipo": ObjectiveDefaults(5e-7, 5e-6, "As `dpo`, of which it is a `loss_type` in TRL", beta=0.1),
    "simpo": ObjectiveDefaults(5e-7, 5e-6, "The tuning advice in SimPO's repository", beta=2.0),
    "orpo": ObjectiveDefaults(5e-6, 5e-5, "ORPO's script for Mistral; `beta` from TRL's `ORPOConfig`", beta=0.1),
    "kto": ObjectiveDefaults(5e-7, 5e-6, "TRL's guide to KTO", beta=0.1),
    "grpo": ObjectiveDefaults(1e-6, 1e-5, "TRL's `GRPOConfig`", beta=0.0),
    "diffusion": ObjectiveDefaults(2e-5, 2e-4, "As `sft`"),
    "custom": ObjectiveDefaults(2e-5, 2e-4, "As `sft`"),
}


def default_lr(objective: str, lora: bool) -> float:
    """Return the peak learning rate of a recipe that gives none."""
    return DEFAULTS[objective].lora_lr if lora else DEFAULTS[objective].lr


def default_beta(objective: str) -> float:
    """Return the `objective.beta` of a recipe that gives none. The objective must have one in the table."""
    beta = DEFAULTS[objective].beta
    assert beta is not None
    return beta
