"""The `optimizer` section: AdamW or Muon, and the learning rate schedule."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from treadle.recipe.sections.defaults import default_lr
from treadle.recipe.sections.values import BelowOne, Count, Names, NonNegative, Positive, Round, Section


class MuonSettings(Section):
    """The keys of `optimizer.muon`."""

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
    """The `optimizer` section."""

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
    """The bits of each value of AdamW's state."""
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
