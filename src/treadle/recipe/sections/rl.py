"""The settings of rollouts, rewards and the sampler. Where TRL or axolotl has a name for one, it has that name."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from treadle.recipe.sections.addresses import ServerAddresses
from treadle.recipe.sections.values import (
    Auto,
    Count,
    ImportPath,
    Name,
    Natural,
    Number,
    Positive,
    Section,
    Share,
    check_import_path,
    listed,
)

SHIPPED_REWARDS = ("math", "exact_match", "format", "length")


class Reward(Section):
    """A reward function, with its arguments."""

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
            check_import_path(self.function)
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
    """The most tokens in a completion, with its tools' results. With `agent`, in the answer to each of its calls."""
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

    agent: ImportPath | None = None
    """`file.py:function`, which plays an episode through any OpenAI client. See [agents.md](agents.md)."""
    agent_max_calls: Count = 100
    """The most completions that the agent gets in an episode."""
    agent_timeout: Positive = 300
    """Seconds that the agent may take for an episode, without those in which it waits for the model."""
    agent_num_workers: Count = 64
    """The most episodes in progress at once. Each has a process."""

    log_groups: Natural = 1
    """Groups of each batch that are written to `completions.jsonl`."""

    @property
    def has_rewards(self) -> bool:
        """Whether anything scores the episodes."""
        return bool(self.rewards or self.environment_factory or self.agent)

    @model_validator(mode="after")
    def _rollouts_consistent(self) -> Self:
        if self.agent:
            for name in self.changed("tools", "environment_factory", "max_tool_calling_iterations", "tool_timeout"):
                raise ValueError(f"objective.{name} has no effect with objective.agent, which calls its own tools")
        for name in () if self.agent else self.changed("agent_max_calls", "agent_timeout", "agent_num_workers"):
            raise ValueError(f"objective.{name} has no effect without objective.agent")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"objective.reward_weights needs one number for each of the {len(self.rewards)} rewards")
        if self.sync_interval > self.max_staleness + 1:
            raise ValueError("objective.sync_interval is above max_staleness + 1, so the sampler would wait for ever")
        return self


class SamplerSettings(Section):
    """The `sampler` section: where rollouts are generated."""

    backend: Literal["builtin", "process", "vllm"] = "builtin"
    """`builtin` takes turns with rank 0 on its device; `process` is the same in a process of its own."""
    device: Annotated[str, Field(pattern=r"^(cpu|mps|(cuda|npu)(:\d+)?)$")] | None = None
    """The process's device, such as `cuda:7`. Rank 0's if absent. Giving it selects `process`."""
    url: ServerAddresses | None = None
    """A vLLM server, such as `http://127.0.0.1:8000`, or a list of them. Giving it selects `vllm`."""
    rows: Count | Auto = "auto"
    """Completions in progress at once. `auto` is a whole batch, as far as its cache fits."""
    adapters: bool = True
    """With LoRA, send vLLM only the adapter. If false it gets merged weights."""
    transfer: Literal["auto", "nccl", "folder"] = "auto"
    """How whole weights reach vLLM. `auto` is NCCL if it can run, and otherwise a folder."""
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
        read_by = {"device": ["process"], "rows": ["builtin", "process"]}
        read_by |= {name: ["vllm"] for name in ("adapters", "transfer", "weights_dir", "max_logprob_gap")}
        for name, backends in read_by.items():
            if self.backend not in backends and self.changed(name):
                raise ValueError(f"sampler.{name} has no effect with sampler.backend: {self.backend}")
        if self.transfer == "nccl" and self.weights_dir:
            raise ValueError("sampler.weights_dir has no effect with sampler.transfer: nccl")
        return self
