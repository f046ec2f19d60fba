"""The settings of GRPO and its relatives. Where TRL or axolotl has a name for one, it has that name."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from treadle.recipe.objectives.section import Reference, ReferenceSettings
from treadle.recipe.sections.all_sections import RecipeSections
from treadle.recipe.sections.defaults import default_beta
from treadle.recipe.sections.rl import RolloutSettings
from treadle.recipe.sections.values import Count, NonNegative, Positive

CLIPPED = ("dapo", "bnpo", "grpo", "dr_grpo", "luspo")
LOSSES_THAT_READ = {
    "epsilon": CLIPPED,
    "delta": CLIPPED,
    "epsilon_high": (*CLIPPED, "cispo"),
    **dict.fromkeys(["sapo_temperature_pos", "sapo_temperature_neg"], ("sapo",)),
    **dict.fromkeys(["vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"], ("vespo",)),
}


class GrpoSettings(RolloutSettings, ReferenceSettings):
    name: Literal["grpo"]
    """Reinforcement learning on groups of sampled completions. See [rl.md](rl.md)."""
    num_generations: Annotated[Count, Field(ge=2)] = 8
    """Completions of each prompt."""

    loss_type: Literal["dapo", "bnpo", "grpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo"] = "dapo"
    """The policy loss."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """With `sequence` a completion's tokens share one ratio, their geometric mean. `luspo` always does."""
    epsilon: NonNegative = 0.2
    """The ratio is clipped below at `1 - epsilon`."""
    epsilon_high: NonNegative | None = None
    """The ratio is clipped above at `1 + epsilon_high`; `epsilon` if absent.
    With `cispo` it caps the ratio itself, at 5 if absent."""
    delta: Positive | None = None
    """A cap on the unclipped ratio."""
    sapo_temperature_pos: Positive = 1.0
    """`sapo`'s temperature for positive advantages."""
    sapo_temperature_neg: Positive = 1.05
    """`sapo`'s temperature for the other advantages."""
    vespo_k_pos: NonNegative = 2.0
    """`vespo`'s power for advantages of 0 or more."""
    vespo_lambda_pos: NonNegative = 3.0
    """`vespo`'s rate of decay for advantages of 0 or more."""
    vespo_k_neg: NonNegative = 3.0
    """`vespo`'s power for negative advantages."""
    vespo_lambda_neg: NonNegative = 2.0
    """`vespo`'s rate of decay for negative advantages."""
    beta: NonNegative = default_beta("grpo")
    """The weight of the KL divergence from the reference model, which is loaded only if this is above 0."""
    use_bias_correction_kl: bool = True
    """Multiply each token's KL term by its ratio."""

    old: Literal["trainer", "sampler"] = "trainer"
    """Whose log-probabilities the ratio starts from. With `sampler` there is no further correction."""
    correction: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"] = "token_truncate"
    """Weigh tokens by the trainer's probability over the sampler's, and clamp or zero weights that are out of range."""
    correction_low: NonNegative = 0
    """The low end of that range."""
    correction_high: Positive = 3.0
    """The high end of that range."""
    off_policy_mask_threshold: NonNegative | None = None
    """Leave out a completion of negative advantage whose mean log-probability has fallen by more than this."""

    shared_prompt: bool = True
    """Compute a group's prompt once. It changes only speed."""
    skip_zero_advantage: bool = True
    """Do not compute completions that add nothing to the loss. It changes only speed."""

    free_on_resume = (
        "agent_num_workers",
        "agent_timeout",
        "log_groups",
        "num_generations_eval",
        "reward_num_workers",
        "reward_timeout",
        "shared_prompt",
        "skip_zero_advantage",
        "tool_timeout",
    )

    @property
    def sampling(self) -> RolloutSettings:
        return self

    @property
    def eval_generations(self) -> int:
        return self.num_generations_eval

    @property
    def reference_model(self) -> Reference | None:
        return self.reference if self.beta else None

    @property
    def code(self) -> list[tuple[str, str]]:
        paths = [("rewards", reward.function) for reward in self.rewards]
        paths += [("tools", tool) for tool in self.tools]
        if self.environment_factory:
            paths.append(("environment_factory", self.environment_factory))
        if self.agent:
            paths.append(("agent", self.agent))
        return paths

    def check(self, recipe: RecipeSections) -> None:
        if not self.agent:
            return
        files = (*recipe.data.train, *(recipe.data.eval or ()))
        if recipe.data.columns or any(file.columns or file.keys or file.prompt_format for file in files):
            raise ValueError(
                "data.columns, keys and prompt_format have no effect with objective.agent, which gets each row as it "
                "is; to change the rows, use data.transform"
            )

    def miniature(self) -> dict[str, Any]:
        agent = {"agent": "treadle.verification.agent:play", "agent_max_calls": 100, "agent_timeout": 300}
        return {
            **(agent if self.agent else {}),
            "rewards": ["treadle.verification.checksum:checksum"],  # a random model earns no real reward
            "reward_weights": None,
            "reward_num_workers": 1,
            "tools": (),
            "environment_factory": None,
            "num_generations": 3,
            "max_completion_length": 8,
            "mask_truncated_completions": False,
            "max_staleness": 0,
            "sync_interval": 1,
            "num_iterations": 1,
        }

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.has_rewards:
            raise ValueError("objective.rewards is required with grpo, unless an agent or an environment gives one")
        if not self.beta and not isinstance(self.reference, str):
            raise ValueError("objective.reference has no effect with objective.beta: 0; set a beta, such as 0.04")
        for name in self.changed(*LOSSES_THAT_READ):
            if self.loss_type not in LOSSES_THAT_READ[name]:
                raise ValueError(f"objective.{name} has no effect with objective.loss_type: {self.loss_type}")
        if self.loss_type == "vespo" and self.correction.startswith("sequence"):
            raise ValueError("objective.correction must be a token one with vespo, which forms the product itself")
        if self.old == "sampler" and self.correction not in ("token_truncate", "none"):
            raise ValueError("objective.correction has no effect with objective.old: sampler")
        if self.correction_low > self.correction_high:
            raise ValueError("objective.correction_low is above objective.correction_high")
        return self
