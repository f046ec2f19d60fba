"""A model, and the adapter that is trained on it."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from treadle.recipe.sections.values import BelowOne, Count, Name, Names, Natural, Positive, Section, listed


class ModelSettings(Section):
    """Which model to load: the `model` section, a teacher or a reference."""

    name: Name
    """A hub name or a folder. A PEFT adapter stands for its base model, with `adapter` set to it."""
    adapter: Name | None = None
    """The folder of a LoRA adapter that is part of the model, with its tokenizer. A `lora` section trains it further.
    Without one, it is merged in."""
    revision: Name | None = None
    """A branch, tag or commit on the hub."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    init_seed: Natural | None = None
    """Start from random weights, drawn with this seed. The model then needs only its config and tokenizer."""
    config: dict[str, JsonValue] = {}
    """Overrides of the model's `config.json`, such as RoPE scaling. Exports have them."""
    extra_tensors: Names = ()
    """Patterns, such as `draft.*`, of stored tensors that the config has no place for and that are to go unused.
    Any other such tensor is refused, except known kinds such as multi-token heads."""


class LoraSettings(Section):
    """The `lora` section."""

    rank: Count = 16
    """The rank of each adapter."""
    alpha: Positive = 32
    """The adapter's output is scaled by `alpha / rank`."""
    dropout: BelowOne = 0
    """Dropout on the adapter's input."""
    targets: Annotated[tuple[Name, ...], BeforeValidator(listed), Field(min_length=1)] = ("all-linear",)
    """`all-linear`, `experts`, `towers`, or the endings of module names, such as `[q_proj, lm_head]`."""
    rslora: bool = False
    """Scale by `alpha / sqrt(rank)` instead."""
    dora: bool = False
    """Also train the length of each row of the adapted weights."""
    lr_ratio: Positive = 1
    """LoRA+: the B matrices get this many times the learning rate. 16 is usual."""
    modules_to_save: Names = ()
    """The endings of the names of modules that are trained whole, such as `[embed_tokens, norm]`."""
    quantize: Literal["nf4"] | None = None
    """QLoRA: hold the blocks' frozen linear layers and experts in 4 bits. A base that is stored in 4 bits stays so
    without it."""
    init: Name | None = None
    """A PEFT adapter's folder to go on from. `rank` and `targets` must cover it."""
    untrained_tokens: Literal["train", "freeze"] = "train"
    """Whether to train the rows, in the embedding and the head, of special tokens that the data uses and the model
    never learned, such as a base model's end of turn."""

    @property
    def scale(self) -> float:
        """The factor on the adapter's output."""
        return float(self.alpha / self.rank ** (0.5 if self.rslora else 1))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if "experts" in self.targets and (self.dora or self.dropout):
            raise ValueError("lora.dora and lora.dropout cannot be used with the target experts")
        if self.dora and self.quantize:
            raise ValueError("lora.dora cannot be used with lora.quantize")
        return self


def _from_name(value: Any) -> Any:
    return {"name": value} if isinstance(value, str | Path) else value


AnotherModel = Annotated[ModelSettings, BeforeValidator(_from_name)]
