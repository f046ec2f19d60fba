"""A recipe's keys, with their types, defaults and meanings. `docs/recipe.md` is generated from them."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from treadle.recipe.conflicts import check
from treadle.recipe.sections.data import DataSettings
from treadle.recipe.sections.defaults import default_lr
from treadle.recipe.sections.media import MediaSettings, TowerSettings
from treadle.recipe.sections.model import LoraSettings, ModelSettings
from treadle.recipe.sections.objectives import ObjectiveSettings, SftSettings
from treadle.recipe.sections.output import OutputSettings, RecoverySettings
from treadle.recipe.sections.rl import Reward, SamplerSettings
from treadle.recipe.sections.values import (
    Auto,
    BelowOne,
    Count,
    Name,
    Names,
    Natural,
    NonNegative,
    Positive,
    Round,
    Section,
    Share,
    listed,
)


class MoeSettings(Section):
    balance_loss: NonNegative | Auto = "auto"
    """The weight of the router's balance loss. `auto` is the model's `router_aux_loss_coef` for `sft`, or else 0."""
    counts: Literal["previous", "exact"] = "previous"
    """Take expert counts from the previous step, or from an extra forward pass (equal to transformers' loss)."""
    bias_rate: NonNegative = 0
    """How far each step moves a DeepSeek-style router's bias; 0.001 is usual. 0 keeps it frozen."""


class MuonSettings(Section):
    momentum: BelowOne = 0.95
    """The decay rate of the sum of gradients."""
    nesterov: bool = True
    """Add the gradient once more before orthogonalising."""
    coefficients: Literal["tuned", "polar", "classic"] | Annotated[tuple[Round, ...], Field(min_length=1)] = "tuned"
    """The iteration's schedule: `tuned`, `polar`, `classic`, or a list with `[a, b, c]` for each round."""
    include: Names = ()
    """More weights for Muon: `routers`, `convolutions`, `lora`, or parts of names such as `layers.*.mlp`."""
    exclude: Names = ()
    """Weights for AdamW in place of Muon, given in the same way. `projections` and `experts` are kinds too."""
    split_fused: bool = True
    """Treat each part of a fused projection as a matrix of its own."""
    dtype: Literal["auto", "fp32", "bf16"] = "auto"
    """The iteration's working dtype. `auto` is the compute dtype, and so bf16 only where the hardware has it."""
    gram: bool = True
    """Iterate on the small Gram matrix of a wide weight, which takes less arithmetic."""
    chunk_size: Count | None = None
    """Matrices in one exchange between ranks. Four for each rank if absent."""
    warmup_step: Count = 2
    """Chunks gathered ahead of the one being worked on."""
    share_replicas: bool = True
    """Replicas split the work and send each other the updates, rather than each doing all of it."""


class OptimizerSettings(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """With `muon`, AdamW still takes the embeddings, the head and all vectors."""
    lr: NonNegative = default_lr("sft", lora=False)
    """The peak learning rate. The default depends on the objective, and is ten times as high with `lora`."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "constant"
    """What follows the warm-up. `wsd` holds the rate, then decays it linearly."""
    warmup: NonNegative = 0
    """A number of steps or, below 1, a share of the run."""
    decay: Positive | None = None
    """The length of `wsd`'s decay, given like `warmup`. A tenth of the run if absent."""
    min_lr: NonNegative = 0
    """The rate at which a decay ends."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """The decay rates of AdamW's two moments. With `muon` the default is `[0.9, 0.95]`."""
    eps: Positive = 1e-8
    """Added to the root of the second moment."""
    weight_decay: NonNegative = 0
    """Decoupled decay of matrices. Biases and norm weights have none. With `muon` the default is 0.1."""
    clip: NonNegative | None = 1.0
    """The largest gradient norm. 0 or null turns clipping off."""
    qk_clip: Positive | None = None
    """After each step, shrink the heads whose largest attention logit was above this. `true` is 100."""
    bits: Literal[32, 8] = 32
    """Of AdamW's moments."""
    muon: MuonSettings | None = None

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"betas": (0.9, 0.95), "weight_decay": 0.1, "muon": {}} if given.get("name") == "muon" else {}

    @field_validator("qk_clip", mode="before")
    @classmethod
    def _threshold_from_flag(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return 100 if value else None
        return value

    @field_validator("warmup", "decay")
    @classmethod
    def _steps_or_share(cls, value: float | None) -> float | None:
        if value is not None and value > 1 and value % 1:
            raise ValueError("should be a whole number of steps, or a share below 1")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.decay is not None and self.schedule != "wsd":
            raise ValueError(f"optimizer.decay has no effect with optimizer.schedule: {self.schedule}; use wsd")
        if self.min_lr and self.schedule == "constant":
            raise ValueError("optimizer.min_lr has no effect with optimizer.schedule: constant")
        if self.muon and self.name != "muon":
            raise ValueError(f"optimizer.muon has no effect with optimizer.name: {self.name}")
        if self.min_lr > self.lr:
            raise ValueError(f"optimizer.min_lr is above optimizer.lr, which is {self.lr:g}")
        return self


def _one_of(section: str, value: Any, usual: str, default: int, other: str) -> Any:
    """Two keys that say the same thing: refuse both, and fill in the usual one if there is neither."""
    if not isinstance(value, Mapping):
        return value
    if value.get(other) is None:
        return {**value, usual: default} if value.get(usual) is None else value
    if value.get(usual) is not None:
        raise ValueError(f"{section}.{usual} and {section}.{other} contradict each other; remove one or set it to null")
    return {**value, usual: None}


class BatchSettings(Section):
    rows: Count | None = 16
    """Samples, pairs or prompts in one optimizer step, over all ranks."""
    tokens: Count | None = None
    """In place of `rows`: a step takes as many samples as fit in this many tokens."""
    warmup: Natural = 0
    """Steps over which the budget grows to `tokens`."""
    warmup_from: Count | None = None
    """The first step's budget. A tenth of `tokens` if absent."""
    micro_tokens: Count | Auto = "auto"
    """The most tokens in one forward pass. A longer sample goes alone. It changes only speed and memory."""

    @model_validator(mode="before")
    @classmethod
    def _one_size(cls, value: Any) -> Any:
        return _one_of("batch", value, "rows", 16, "tokens")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.warmup and not self.tokens) or (self.warmup_from and not self.warmup):
            raise ValueError("batch.warmup needs batch.tokens, and batch.warmup_from needs both")
        if (self.warmup_from or 0) > (self.tokens or 0):
            raise ValueError("batch.warmup_from is above batch.tokens")
        return self

    def budget(self, done: int) -> int:
        """The tokens, or else the rows, of the step that follows `done` others."""
        full = self.tokens or self.rows or 1
        first = self.warmup_from or max(1, full // 10)
        return first + (full - first) * done // self.warmup if done < self.warmup else full


class TrainSettings(Section):
    epochs: Positive | None = 1
    """Passes over the data."""
    steps: Count | None = None
    """In place of `epochs`: optimizer steps."""
    seed: Natural = 0
    """Fixes the order of the data, the adapters' first values and dropout."""
    eval_every: Count | None = None
    """Steps between held-out losses. There is always one at the last step."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    """`auto` is bf16 where the hardware has it. fp16 scales the loss; fp8 is bf16 with fp8 products in the blocks."""
    device: Literal["auto", "cpu", "cuda", "npu", "mps"] = "auto"
    """`auto` takes the first of CUDA, Ascend and CPU that is there."""
    recompute: Literal["auto", "none", "selective", "full"] = "auto"
    """Recompute activations in the backward pass. `selective` keeps the matrix products."""
    compile: bool | Auto = "auto"
    """Compile each block with `torch.compile`. `auto` does so only for fp8 on a GPU."""
    deterministic: bool = False
    """Use only kernels that give the same bits in every run."""

    @model_validator(mode="before")
    @classmethod
    def _one_length(cls, value: Any) -> Any:
        return _one_of("train", value, "epochs", 1, "steps")


class ParallelSettings(Section):
    processes: Count | Auto = "auto"
    """replicate x shard x tensor x sequence x pipeline. `auto` is one for each accelerator, or what the sizes need."""
    replicate: Count = 1
    """Copies of the model, each with its own samples."""
    shard: Count | Auto = "auto"
    """FSDP2: ranks that split the weights and the samples. `auto` takes the ranks that are left."""
    tensor: Count = 1
    """Ranks that split each layer's heads and hidden units."""
    sequence: Count = 1
    """Ulysses: ranks that split each pack's tokens. They shard the weights too."""
    expert: Count = 1
    """Ranks that split the experts. It regroups the replicate x shard x sequence ranks."""
    pipeline: Count = 1
    """Stages that split the layers."""
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"
    """The dtype in which FSDP adds up gradients: over ranks, and over the packs that it reduces together."""
    reshard_after_forward: bool | Auto = "auto"
    """Free each layer's gathered weights after use. `auto` keeps them through a step where memory allows."""
    reduce_every: Literal["auto", "step", "pack"] = "auto"
    """When ranks add up gradients. `auto` is once a step where memory allows."""
    offload: bool = False
    """Keep weights, gradients and optimizer state in the host's memory."""
    offload_activations: bool = False
    """Keep what each block saves for the backward pass in the host's memory."""
    timeout: Positive = 1800
    """Seconds that a rank waits for the others."""

    @property
    def fixed(self) -> int:
        """The product of the sizes that were given."""
        shard = 1 if self.shard == "auto" else self.shard
        return math.prod([self.replicate, shard, self.tensor, self.sequence, self.pipeline])

    @property
    def fewest(self) -> int:
        """The fewest processes that these sizes allow."""
        return math.lcm(self.fixed, self.expert * self.tensor * self.pipeline)

    def shard_for(self, processes: int) -> int:
        """The shard size at this rank count, or a ValueError if the sizes do not multiply to it."""
        if processes % self.fixed or (self.shard != "auto" and processes != self.fixed):
            raise ValueError(
                f"parallel.processes is {processes}, but replicate x shard x tensor x sequence x pipeline is "
                f"{self.replicate} x {self.shard} x {self.tensor} x {self.sequence} x {self.pipeline}"
            )
        ranks = processes // (self.tensor * self.pipeline)
        if ranks % self.expert:
            raise ValueError(f"parallel.expert is {self.expert}, but must divide replicate x shard x sequence, {ranks}")
        return ranks // (self.replicate * self.sequence)

    @model_validator(mode="after")
    def _sizes_multiply(self) -> Self:
        if self.processes != "auto":
            self.shard_for(self.processes)
        elif self.shard != "auto":
            self.shard_for(self.fixed)
        return self


class KernelSettings(Section):
    attention: Literal[
        "auto", "flash3", "flash2", "varlen", "ascend", "flex", "native", "sdpa", "reference", "stock"
    ] = "auto"
    """`varlen` is torch's flash kernel for packs; `stock` is the model's own attention, one sample at a time."""
    linear: Literal["auto", "native", "reference"] = "auto"
    """The matrix products. `native`, here and in other slots, is C that gcc compiles for the processor."""
    rms_norm: Literal["auto", "triton", "liger", "ascend", "native", "fused", "reference"] = "auto"
    """`fused` runs anywhere, and keeps only its input for the backward pass."""
    swiglu: Literal["auto", "triton", "liger", "ascend", "native", "fused", "reference"] = "auto"
    """`fused` runs anywhere, and keeps only its two inputs for the backward pass."""
    rope: Literal["auto", "triton", "liger", "ascend", "native", "fused", "reference"] = "auto"
    """`reference` is the model's own rotation."""
    head: Literal["auto", "triton", "liger", "chunked", "reference"] = "auto"
    """All form logits a few targets at a time, but for `reference`, which takes the model's own full logits."""
    experts: Literal["auto", "grouped", "reference"] = "auto"
    """`grouped` runs all experts in one product; `reference` loops over them."""
    symmetric: Literal["auto", "triton", "strips", "reference"] = "auto"
    """Muon's products. `triton` and, on a CPU, `strips` compute little more than one triangle of each."""
    max_logits: Literal["auto", "triton", "reference"] = "auto"
    """QK-clip's maxima. `triton` never stores the logits."""


class EvalSettings(Section):
    generate: bool = False
    """Also answer the held-out prompts, into `generated_predictions.jsonl`, and score the answers."""
    metrics: Annotated[tuple[Literal["rouge", "bleu", "exact_match"], ...], BeforeValidator(listed)] = (
        "rouge",
        "bleu",
        "exact_match",
    )
    """Which of `rouge`, `bleu` and `exact_match` compare each answer with its label."""
    scorers: Annotated[tuple[Reward, ...], BeforeValidator(listed)] = ()
    """Reward functions that score the answers too, given as in `objective.rewards`."""
    rows: Count | None = None
    """Answer only this many of the first prompts."""
    max_tokens: Count = 256
    """The longest answer."""
    temperature: NonNegative = 0
    """0 takes the likeliest token."""
    threshold: Share = 0.95
    """A diffusion model accepts tokens that are likelier than this."""
    show: Natural = 1
    """Answers that are printed at each evaluation."""
    best: Name | None = None
    """A held-out metric, such as `loss` or `rouge-l`. Its best step's checkpoint is kept, and becomes the result."""
    patience: Count | None = None
    """Stop after this many evaluations in a row that are not the best."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        idle = self.changed("metrics", "scorers", "rows", "max_tokens", "temperature", "threshold")
        if idle and not self.generate:
            raise ValueError(f"eval.{idle[0]} has no effect without eval.generate: true")
        if self.patience and not self.best:
            raise ValueError("eval.patience needs eval.best, such as loss")
        return self


class Recipe(Section):
    """All the settings of a run."""

    version: Literal[1] = 1
    model: ModelSettings
    lora: LoraSettings | None = None
    towers: TowerSettings = Field(default_factory=TowerSettings)
    data: DataSettings
    media: MediaSettings = Field(default_factory=MediaSettings)
    objective: ObjectiveSettings = Field(default_factory=SftSettings)
    sampler: SamplerSettings = Field(default_factory=SamplerSettings)
    moe: MoeSettings = Field(default_factory=MoeSettings)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings, validate_default=True)
    batch: BatchSettings = Field(default_factory=BatchSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    parallel: ParallelSettings = Field(default_factory=ParallelSettings)
    kernels: KernelSettings = Field(default_factory=KernelSettings)
    output: OutputSettings = Field(default_factory=OutputSettings)
    recovery: RecoverySettings = Field(default_factory=RecoverySettings)

    @property
    def quantised(self) -> bool:
        return bool(self.lora and self.lora.quantize)

    @field_validator("optimizer", mode="wrap")
    @classmethod
    def _default_lr(cls, value: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        """Fill in the objective's learning rate. It stays unset, so that it follows a later change of objective."""
        given = value.model_dump(exclude_unset=True) if isinstance(value, OptimizerSettings) else value
        if not isinstance(given, Mapping) or given.get("lr") is not None or "objective" not in info.data:
            return validate(value)
        lr = default_lr(info.data["objective"].name, lora=info.data.get("lora") is not None)
        optimizer = validate({**given, "lr": lr})
        optimizer.model_fields_set.discard("lr")
        return optimizer

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check(self)
        return self
