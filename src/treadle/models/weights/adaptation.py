"""What a LoRA run finds out from its inputs as it begins. Checkpoints record it, so that it never changes later."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Nf4Scales = Literal["fp16", "fp32"]  # fp32 in the runs and adapters of releases that did not record it


class BaseChange(BaseModel):
    """How PEFT changes the adapted weights when it loads an adapter with this `init_lora_weights`."""

    model_config = ConfigDict(frozen=True)

    method: Literal["pissa", "olora", "loftq"]
    weights: tuple[str, ...]  # their names
    rank: int
    scale: float
    bits: int = 4  # of LoftQ
    iterations: int = 1  # of LoftQ


class Adaptation(BaseModel):
    """How a LoRA run differs from plain adapters on the source model."""

    model_config = ConfigDict(frozen=True)

    token_rows: tuple[int, ...] = ()  # tokens of the source model whose rows in the embedding and the head are trained
    base_change: BaseChange | None = None
    init_digest: str | None = None  # of the adapter in `lora.init`
    nf4_scales: Nf4Scales = "fp16"  # of `lora.quantize`
    own_head: bool = False  # `lora.init` has trained a tied embedding and head apart

    @property
    def beyond_plain_lora(self) -> str | None:
        """Why A and B matrices on the source model are not enough to serve this run, if they are not."""
        if self.base_change:
            return f"lora.init was made with {self.base_change.method}, which changes the base model"
        if self.token_rows:
            return "this run trains the rows of some tokens too (see lora.untrained_tokens)"
        return None
