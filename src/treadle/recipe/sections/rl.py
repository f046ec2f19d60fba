"""The settings of reinforcement learning. Where TRL or axolotl has a name for one, it has that name."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from treadle.recipe.sections.defaults import default_beta
from treadle.recipe.sections.reference import Reference, ReferenceSettings
from treadle.recipe.sections.values import (
    Auto,
    Count,
    Name,
    Natural,
    NonNegative,
    Number,
    Positive,
    Section,
    Share,
    listed,
)

SHIPPED_REWARDS = ("math", "exact_match", "format", "length")
CLIPPED = ("dapo", "bnpo", "grpo", "dr_grpo", "luspo")
# The losses that read each setting.
READERS = {
    "epsilon": CLIPPED,
    "delta": CLIPPED,
    "epsilon_high": (*CLIPPED, "cispo"),
    **dict.fromkeys(["sapo_temperature_pos", "sapo_temperature_neg"], ("sapo",)),
    **dict.fromkeys(["vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"], ("vespo",)),
}


def _import_path(value: str) -> str:
    where, _, name = value.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"should be file.py:name or package.module:name, not {value!r}")
    return value


ImportPath = Annotated[Name, AfterValidator(_import_path)]


class Reward(Section):
    function: Name
    """`file.py:function`, `package.module:function`, or one of `math`, `exact_match`, `format` and `length`."""
    args: dict[str, JsonValue] = {}
    """More keyword arguments for each call."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _findable(self) -> Self:
        if self.function not in SHIPPED_REWARDS:
            if ":" not in self.function:
                raise ValueError(f"{self.function!r} is not file.py:function, or one of {', '.join(SHIPPED_REWARDS)}")
            _import_path(self.function)
        return self


class SamplingSettings(Section):
    """How a token is drawn."""

    temperature: Positive = 1.0
    """Divides the logits, in the sampler and in the loss."""
    top_p: Annotated[Share, Field(gt=0)] = 1.0
    """Draw among the likeliest tokens that make up this much probability."""
    top_k: Natural = 0
    """Draw among this many likeliest tokens; 0 is all."""
    min_p: Share = 0.0
    """Draw among tokens that have at least this share of the likeliest one's probability."""
    repetition_penalty: Positive = 1.0
    """Divides the positive logits, and multiplies the negative ones, of tokens that have occurred."""

    @property
    def filters(self) -> list[str]:
        """Those in use. They change what is drawn, but not the log-probability that is recorded."""
        return self.changed("top_p", "top_k", "min_p", "repetition_penalty")


class RolloutSettings(SamplingSettings):
    """How an objective that trains on the model's own samples has them generated and rewarded."""

    rewards: Annotated[tuple[Reward, ...], BeforeValidator(listed)] = ()
    """A list of functions, or of `{function, args}`."""
    reward_weights: Annotated[tuple[Number, ...], BeforeValidator(listed)] | None = None
    """One for each of `rewards`. All 1 if absent."""
    reward_num_workers: Count = 1
    """Processes that run the plain reward functions. `async` ones share one more."""
    reward_timeout: Positive = 60
    """Seconds for one call of the rewards."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the advantages."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    """The second standardises each reward within its group first, and ignores `scale_rewards`."""

    num_generations: Count = 1
    """Completions of each prompt."""
    num_generations_eval: Count = 1
    """Completions of each held-out prompt."""
    max_completion_length: Count = 512
    """The most tokens in a completion, with its tools' results."""
    mask_truncated_completions: bool = False
    """Do not train on a completion that was cut off. Its reward still counts in its group."""
    num_iterations: Count = 1
    """Optimizer steps on each batch."""

    max_staleness: Natural = 1
    """How many batches sampling may run ahead of training. 0 is synchronous."""
    sync_interval: Count = 1
    """Batches between transfers of the weights to the sampler."""
    replay_buffer_size: Natural = 0
    """Keep this many groups, to train on in place of groups whose rewards are all equal."""
    replay_max_age: Count = 16
    """Batches after which a kept group expires."""
    reroll_start_fraction: Share = 1.0
    """From this share of the run on, try again the prompts whose rewards were all 0. 1 is never."""
    reroll_max_groups: Count = 1
    """The most such prompts in a batch."""

    tools: Annotated[tuple[ImportPath, ...], BeforeValidator(listed)] = ()
    """Functions that the model may call, each as `file.py:function`."""
    environment_factory: ImportPath | None = None
    """Makes an object for each episode, whose public methods are tools."""
    max_tool_calling_iterations: Count | None = None
    """The most rounds of calls in an episode."""
    tool_timeout: Positive = 60
    """Seconds for one call of a tool or of the environment."""
    log_groups: Natural = 1
    """Groups of each batch that are written to `completions.jsonl`."""

    @model_validator(mode="after")
    def _rollouts_consistent(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"objective.reward_weights needs one number for each of the {len(self.rewards)} rewards")
        if self.sync_interval > self.max_staleness + 1:
            raise ValueError("objective.sync_interval is above max_staleness + 1, so the sampler would wait for ever")
        return self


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
    """And above at `1 + epsilon_high`; `epsilon` if absent. With `cispo` it caps the ratio itself, at 5 if absent."""
    delta: Positive | None = None
    """A cap on the unclipped ratio."""
    sapo_temperature_pos: Positive = 1.0
    """`sapo`'s temperature for positive advantages."""
    sapo_temperature_neg: Positive = 1.05
    """And for the others."""
    vespo_k_pos: NonNegative = 2.0
    """`vespo`'s power for advantages of 0 or more."""
    vespo_lambda_pos: NonNegative = 3.0
    """And its rate of decay."""
    vespo_k_neg: NonNegative = 3.0
    """The power for negative advantages."""
    vespo_lambda_neg: NonNegative = 2.0
    """And its rate of decay."""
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
    """Its high end."""
    off_policy_mask_threshold: NonNegative | None = None
    """Leave out a completion of negative advantage whose mean log-probability has fallen by more than this."""

    shared_prompt: bool = True
    """Compute a group's prompt once. It changes only speed."""
    skip_zero_advantage: bool = True
    """Do not compute completions that add nothing to the loss. It changes only speed."""

    @property
    def sampling(self) -> RolloutSettings:
        return self

    @property
    def reference_model(self) -> Reference | None:
        return self.reference if self.beta else None

    @property
    def code(self) -> list[tuple[str, str]]:
        factory = [("environment_factory", self.environment_factory)] if self.environment_factory else []
        return [*(("rewards", r.function) for r in self.rewards), *(("tools", tool) for tool in self.tools), *factory]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.rewards and not self.environment_factory:
            raise ValueError("objective.rewards is required with grpo, unless an environment gives the reward")
        if not self.beta and not isinstance(self.reference, str):
            raise ValueError("objective.reference has no effect with objective.beta: 0; set a beta, such as 0.04")
        for name in self.changed(*READERS):
            if self.loss_type not in READERS[name]:
                raise ValueError(f"objective.{name} has no effect with objective.loss_type: {self.loss_type}")
        if self.loss_type == "vespo" and self.correction.startswith("sequence"):
            raise ValueError("objective.correction must be a token one with vespo, which forms the product itself")
        if self.old == "sampler" and self.correction not in ("token_truncate", "none"):
            raise ValueError("objective.correction has no effect with objective.old: sampler")
        if self.correction_low > self.correction_high:
            raise ValueError("objective.correction_low is above objective.correction_high")
        return self


class SamplerSettings(Section):
    backend: Literal["builtin", "process", "vllm"] = "builtin"
    """`builtin` takes turns with rank 0 on its device; `process` is the same in a process of its own."""
    device: Annotated[str, Field(pattern=r"^(cpu|mps|(cuda|npu)(:\d+)?)$")] | None = None
    """The process's device, such as `cuda:7`. Rank 0's if absent. Giving it selects `process`."""
    url: Annotated[str, Field(pattern=r"^https?://[^/\s@]+(/\S*)?$")] | None = None
    """A vLLM server, such as `http://127.0.0.1:8000`. Giving it selects `vllm`."""
    rows: Count | Auto = "auto"
    """Completions in progress at once. `auto` is a whole batch, as far as its cache fits."""
    adapters: bool = True
    """With LoRA, send vLLM only the adapter. If false it gets merged weights."""
    weights_dir: Name | None = None
    """Where weights are written for vLLM, which must see them at the same path. Inside `output.dir` if absent."""
    chunk_mb: Positive = 512
    """The weights travel in chunks of at most this size. A larger tensor goes alone."""
    timeout: Positive = 300
    """Seconds of silence after which the sampler counts as lost."""
    max_logprob_gap: Positive | Auto = "auto"
    """Refuse a vLLM server whose log-probabilities differ from the trainer's by more, on average. `auto` is 0.1, or 0.4
    if the trainer is quantised."""

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if given.get("url"):
            return {"backend": "vllm"}
        return {"backend": "process"} if given.get("device") else {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.backend == "vllm") != (self.url is not None):
            raise ValueError("sampler.url and sampler.backend: vllm need each other")
        owners = {"device": ["process"], "rows": ["builtin", "process"]}
        owners |= {name: ["vllm"] for name in ("adapters", "weights_dir", "max_logprob_gap")}
        for name, backends in owners.items():
            if self.backend not in backends and self.changed(name):
                raise ValueError(f"sampler.{name} has no effect with sampler.backend: {self.backend}")
        return self
