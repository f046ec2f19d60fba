"""The `moe`, `batch`, `train` and `eval` sections: what a step is, how many there are, and how they are evaluated."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from treadle.recipe.sections.rl import Reward
from treadle.recipe.sections.values import Auto, Count, Name, Natural, NonNegative, Positive, Section, Share, listed


class MoeSettings(Section):
    """The `moe` section: load balancing between experts, and routing replay."""

    balance_loss: NonNegative | Auto = "auto"
    """The weight of the router's balance loss. `auto` is the model's `router_aux_loss_coef` for `sft`, or else 0."""
    counts: Literal["previous", "exact"] = "previous"
    """Take expert counts from the previous step, or from an extra forward pass (equal to transformers' loss)."""
    bias_rate: NonNegative = 0
    """How far each step moves a DeepSeek-style router's bias; 0.001 is usual. 0 keeps it frozen."""
    routing_replay: bool = False
    """In RL, train each token through the experts that the built-in sampler chose for it (R3)."""


def _one_of(section: str, value: Any, usual: str, default: int, other: str) -> Any:
    """Refuse both of two keys that say the same thing, and fill in the usual one if there is neither."""
    if not isinstance(value, Mapping):
        return value
    if value.get(other) is None:
        return {**value, usual: default} if value.get(usual) is None else value
    if value.get(usual) is not None:
        raise ValueError(f"{section}.{usual} and {section}.{other} contradict each other; remove one or set it to null")
    return {**value, usual: None}


class BatchSettings(Section):
    """The `batch` section: the size of an optimizer step, and of a micro-batch."""

    rows: Count | None = 16
    """Samples, pairs or prompts in one optimizer step, over all ranks."""
    tokens: Count | None = None
    """In place of `rows`: a step takes as many samples as fit in this many tokens."""
    warmup: Natural = 0
    """Steps over which the budget grows to `tokens`."""
    warmup_from: Count | None = None
    """The first step's budget. A tenth of `tokens` if absent."""
    micro_tokens: Count | Auto = "auto"
    """The most tokens in a micro-batch. A longer sample goes alone. It changes only speed and memory."""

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
        """Return the tokens, or else the rows, of the step that follows `done` others."""
        full = self.tokens or self.rows or 1
        first = self.warmup_from or max(1, full // 10)
        if done < self.warmup:
            return first + (full - first) * done // self.warmup
        return full


class TrainSettings(Section):
    """The `train` section."""

    epochs: Positive | None = 1
    """Passes over the data."""
    steps: Count | None = None
    """In place of `epochs`: optimizer steps."""
    seed: Natural = 0
    """Fixes the order of the data, the adapters' first values and dropout."""
    eval_every: Count | None = None
    """Steps between held-out losses. There is always one at the last step."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    """`auto` is bf16 where the hardware has it. fp16 scales the loss; fp8 is bf16 with fp8 matmuls in the blocks."""
    weights: Literal["fp32", "bf16"] = "fp32"
    """The dtype of trained weights and their gradients. bf16 halves both, and rounds each update stochastically."""
    device: Literal["auto", "cpu", "cuda", "npu", "mps"] = "auto"
    """`auto` takes the first of CUDA, Ascend and CPU that is there."""
    recompute: Literal["auto", "none", "selective", "full", "tiled"] = "auto"
    """Activation checkpointing. `selective` keeps matmuls and attention; `tiled` is `full` with a tiled MLP."""
    compile: bool | Auto = "auto"
    """Compile each block with `torch.compile`. `auto` does so on a GPU, for fp8 and for long runs that gain."""
    deterministic: bool = False
    """Use only kernels that give the same bits in every run."""

    @model_validator(mode="before")
    @classmethod
    def _one_length(cls, value: Any) -> Any:
        return _one_of("train", value, "epochs", 1, "steps")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.weights == "bf16" and self.precision in ("fp32", "fp16"):
            raise ValueError(
                f"train.weights: bf16 cannot be used with train.precision: {self.precision}, since the model computes "
                "on the weights as they are; set train.precision: bf16, or train.weights: fp32"
            )
        return self

    @property
    def compute_precision(self) -> str:
        """`precision`, except that bf16 weights settle `auto` on any hardware."""
        return "bf16" if self.precision == "auto" and self.weights == "bf16" else self.precision


class EvalSettings(Section):
    """The `eval` section: generation on held-out prompts, and the choice of the best step."""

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
        changed = self.changed("metrics", "scorers", "rows", "max_tokens", "temperature", "threshold")
        if changed and not self.generate:
            raise ValueError(f"eval.{changed[0]} has no effect without eval.generate: true")
        if self.patience and not self.best:
            raise ValueError("eval.patience needs eval.best, such as loss")
        return self
