"""A model's config as GGUF keys. Whatever llama.cpp would compute differently is folded into the weights or refused."""

import json
import math
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
from torch import Tensor

from treadle.models.export.gguf.families import Family, family_of, unsupported
from treadle.models.stock import Model, language_model_of, towers_of

SIZES = {
    "context_length": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
}
FIXED = {"is_causal": (True, None)}  # for all families
FIXED_YARN = {"beta_fast": (32, None), "beta_slow": (1, None), "truncate": (True,)}
NO_CAP = 2.0**20  # llama.cpp always caps Gemma 2's logits. This cap changes none of them in fp32
SLIDING = "sliding_attention"
FULL = "full_attention"


@dataclass
class Hyperparameters:
    """What a GGUF file says of a model, other than its weights and its vocabulary."""

    family: Family
    config: Any  # of the language model
    head_dim: int
    keys: dict[str, int | float | str] = field(default_factory=dict)  # without the architecture's prefix
    rope_factors: dict[str, Tensor] = field(default_factory=dict)  # tensors that divide RoPE's frequencies
    query_scale: float = 1  # to be folded into the weights
    adds_empty_layer: bool = False  # a last layer of zeros, which changes nothing
    notes: list[str] = field(default_factory=list)  # for the user

    @classmethod
    def of(cls, model: Model) -> Self:
        """Translate a model's config. Raises InputError if llama.cpp would not compute what transformers does."""
        family = family_of(model)
        decoder = language_model_of(model)
        if getattr(decoder.config, "is_heterogeneous", False):
            raise unsupported("it has a per_layer_config, and llama.cpp gives all layers one config")
        found = cls(family, decoder.config, decoder.layers[0].self_attn.head_dim)
        _check_fixed(decoder.config.to_dict(), FIXED | dict(family.fixed))
        found._add_sizes()
        if family.window_period:
            found._add_window()
        else:
            found._end_context_at_window()
        found._add_rope(decoder.rotary_emb)
        if family.layers_of_27b:
            found._add_gemma_scales(caps_logits=not towers_of(model))  # transformers' class with a tower has no cap
        return found

    def _add_sizes(self) -> None:
        config = self.config
        for key, name in (SIZES | dict(self.family.sizes)).items():
            self.keys[key] = int(getattr(config, name))
        for key, name in self.family.multipliers.items():
            value = getattr(config, name)
            if not value:
                raise unsupported(f"its {name} is {json.dumps(value)}, for which llama.cpp would use a default")
            self.keys[key] = float(value)
        if not self.family.any_head_dim and self.head_dim * config.num_attention_heads != config.hidden_size:
            raise unsupported(f"its head_dim is {self.head_dim}, and llama.cpp takes hidden_size / num_attention_heads")
        self.keys["attention.key_length"] = self.head_dim
        self.keys["attention.value_length"] = self.head_dim
        self.keys["attention.layer_norm_rms_epsilon"] = float(config.rms_norm_eps)

    def _end_context_at_window(self) -> None:
        """End the context where a sliding window would first act, since llama.cpp applies none in this family."""
        config = self.config
        declared = {each.name for each in fields(config)}  # Llama ignores a sliding_window, which some configs have
        window = config.sliding_window if "sliding_window" in declared else None
        slides = "layer_types" not in declared or SLIDING in config.layer_types
        if window and slides and window < config.max_position_embeddings:
            self.keys["context_length"] = window
            self.notes.append(
                "llama.cpp ignores this model's sliding_window, so the file limits the context to that window: "
                f"{window:,} tokens, not {config.max_position_embeddings:,}."
            )

    def _add_window(self) -> None:
        """Give the sliding window, and which layers have it."""
        layer_types = list(self.config.layer_types)
        layers = len(layer_types)
        period = layer_types.index(FULL) + 1 if FULL in layer_types else layers + 1
        if period == 1 or layer_types != layer_pattern(period, layers):
            raise unsupported("its layer_types do not repeat as some sliding layers and then one full layer")
        if FULL not in layer_types:  # llama.cpp crashes on a model without a full layer
            self.adds_empty_layer = True
            self.keys["block_count"] = layers + 1
        self.keys["attention.sliding_window"] = self.config.sliding_window or self.config.max_position_embeddings
        if period != self.family.window_period:
            self.keys["attention.sliding_window_pattern"] = period

    def _add_rope(self, rotary: Any) -> None:
        """Give RoPE's base and scaling. The frequencies come from transformers' own module."""
        rope = self.config.rope_parameters
        prefix = ""
        if isinstance(rotary.rope_type, dict):  # Gemma 3 has a table for each type of layer
            self._add_local_rope(rope[SLIDING])
            prefix = f"{FULL if FULL in rotary.rope_type else SLIDING}_"
            rope = rope[FULL]
        frequencies = getattr(rotary, f"{prefix}inv_freq")
        attention_factor = float(getattr(rotary, f"{prefix}attention_scaling"))

        kind = rope["rope_type"]
        if kind not in self.family.rope_types:
            known = ", ".join(self.family.rope_types)
            raise unsupported(f"its rope_type is {kind}, and for this family llama.cpp has only {known}")
        rotated = 2 * len(frequencies)
        if rotated != self.head_dim and not self.family.partial_rotary:
            raise unsupported("it has a partial_rotary_factor, and llama.cpp rotates this family's heads whole")
        self.keys["rope.dimension_count"] = rotated
        self.keys["rope.freq_base"] = float(rope["rope_theta"])

        match kind:
            case "dynamic":
                self.notes.append(
                    "llama.cpp has no dynamic RoPE scaling, so the context ends where that would begin, "
                    f"at {self.keys['context_length']:,} tokens."
                )
            case "linear":
                self.keys["rope.scaling.type"] = "linear"
                self.keys["rope.scaling.factor"] = float(rope["factor"])
            case "llama3":
                unscaled = rope["rope_theta"] ** -(torch.arange(0, rotated, 2, dtype=torch.float64) / rotated)
                self.rope_factors["rope_freqs"] = (unscaled / frequencies).float()
            case "yarn":
                self._add_yarn(rope, attention_factor)
            case "longrope":
                self._add_longrope(rope, attention_factor)

    def _add_local_rope(self, rope: dict[str, Any]) -> None:
        if rope["rope_type"] != "default":
            raise unsupported(
                f"its sliding layers have the rope_type {rope['rope_type']}, which llama.cpp would ignore"
            )
        self.keys["rope.freq_base_swa"] = float(rope["rope_theta"])
        self.keys["rope.local.freq_base"] = float(rope["rope_theta"])  # Ollama's name

    def _add_yarn(self, rope: dict[str, Any], attention_factor: float) -> None:
        _check_fixed(rope, FIXED_YARN)
        original = rope["original_max_position_embeddings"]
        factor = rope["factor"] or self.config.max_position_embeddings / original
        if self.family.ollama_engine:  # it leaves YaRN's factor on queries and keys out, so the weights must hold it
            self.query_scale *= attention_factor**2
            attention_factor = 1
        built_in = 1 + 0.1 * math.log(max(factor, 1))  # llama.cpp multiplies by this and by attn_factor
        self.keys["rope.scaling.type"] = "yarn"
        self.keys["rope.scaling.factor"] = float(factor)
        self.keys["rope.scaling.original_context_length"] = original
        self.keys["rope.scaling.attn_factor"] = attention_factor / built_in

    def _add_longrope(self, rope: dict[str, Any], attention_factor: float) -> None:
        original = rope["original_max_position_embeddings"]
        self.keys["rope.scaling.type"] = "longrope"
        self.keys["rope.scaling.original_context_length"] = original
        self.keys["rope.scaling.attn_factor"] = attention_factor
        self.rope_factors["rope_factors_long"] = torch.tensor(rope["long_factor"], dtype=torch.float32)
        self.rope_factors["rope_factors_short"] = torch.tensor(rope["short_factor"], dtype=torch.float32)
        if rope["long_factor"] != rope["short_factor"]:
            self.notes.append(
                "llama.cpp picks LongRoPE's factors by the size of its context, and training by the length of the "
                f"text. So give texts of up to {original:,} tokens a context of {original:,}, and longer ones a "
                "larger one. The Modelfile and the README have the one that fits the run's samples."
            )

    def _add_gemma_scales(self, caps_logits: bool) -> None:
        """Give the cap on the logits, and correct for query_pre_attn_scalar, for which GGUF has no key."""
        config = self.config
        is_27b = self.keys["block_count"] == self.family.layers_of_27b
        assumed = config.hidden_size // config.num_attention_heads if is_27b else self.head_dim
        self.query_scale *= math.sqrt(assumed / config.query_pre_attn_scalar)
        if caps_logits and config.final_logit_softcapping:
            self.keys["final_logit_softcapping"] = float(config.final_logit_softcapping)
        elif self.family.architecture == "gemma2":
            self.keys["final_logit_softcapping"] = NO_CAP


def layer_pattern(period: int, layers: int) -> list[str]:
    """Return the `layer_types` of a model in which the last layer of each period has no sliding window."""
    return [SLIDING if (layer + 1) % period else FULL for layer in range(layers)]


def _check_fixed(values: dict[str, Any], fixed: dict[str, Any]) -> None:
    for key, allowed in fixed.items():
        if key in values and values[key] not in allowed:
            found = json.dumps(values[key])
            raise unsupported(f"its {key} is {found}, and llama.cpp always computes as with {json.dumps(allowed[0])}")
