"""The families that can be written as GGUF, and what llama.cpp's code for each takes for granted."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from treadle.models.stock import Model
from treadle.runtime.errors import InputError

# From a module's path, in a layer or beside the layers, to its name in GGUF. A fused stack is split between two names.
MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",  # llama.cpp keeps Phi-3's fused
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps",
}
GEMMA_MODULES = MODULES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


@dataclass(frozen=True)
class Family:
    """How llama.cpp runs one of transformers' model types."""

    architecture: str  # llama.cpp's name
    # From a GGUF key to the config's, beyond those that all families have.
    sizes: Mapping[str, str] = field(default_factory=dict)
    multipliers: Mapping[str, str] = field(default_factory=dict)
    # The config's keys that llama.cpp hard-codes, each with the values that mean what it computes.
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    modules: Mapping[str, str] = field(default_factory=lambda: MODULES)
    rope_types: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")
    rotates_neighbours: bool = False  # RoPE pairs a head's rows 2i and 2i + 1, and transformers i and i + head_dim / 2
    partial_rotary: bool = False
    any_head_dim: bool = True  # or else only hidden_size / num_attention_heads
    head: Literal["either", "tied", "untied"] = "either"
    norm_shift: float = 0  # transformers adds this to a norm's weight as it runs, and llama.cpp does not
    window_period: int = 0  # by default, each n-th layer has no sliding window. With 0, llama.cpp applies none at all
    layers_of_27b: int | None = None  # with this many, llama.cpp scales queries by hidden_size / heads, not head_dim
    ollama_engine: bool = False  # Ollama runs it with code of its own, not with llama.cpp's


SILU = {"hidden_act": ("silu", "swish")}
NO_BIAS = {"attention_bias": (False,)}
ONLY_MOE_LAYERS = {"mlp_only_layers": ([],), "decoder_sparse_step": (1,)}
EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
QWEN_EXPERTS = EXPERTS | {"expert_count": "num_experts", "expert_feed_forward_length": "moe_intermediate_size"}

LLAMA = Family(
    "llama",
    fixed=SILU,
    rope_types=("default", "dynamic", "linear", "yarn", "llama3", "longrope"),
    rotates_neighbours=True,
)
GRANITE = replace(
    LLAMA,
    architecture="granite",
    multipliers={
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    },
)
GEMMA2 = Family(
    "gemma2",
    multipliers={"attn_logit_softcapping": "attn_logit_softcapping"},
    fixed={
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
        "use_bidirectional_attention": (False, None),
        **NO_BIAS,
    },
    modules=GEMMA_MODULES,
    head="tied",
    norm_shift=1,
    window_period=2,
    layers_of_27b=46,
)
GEMMA3 = replace(
    GEMMA2,
    architecture="gemma3",
    multipliers={},
    fixed={**GEMMA2.fixed, "attn_logit_softcapping": (None,)},
    rope_types=("default", "dynamic", "linear"),
    head="either",
    window_period=6,
    layers_of_27b=62,
    ollama_engine=True,
)

FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "ministral": LLAMA,
    "mixtral": replace(LLAMA, sizes=EXPERTS),
    "qwen2": Family("qwen2", fixed=SILU, any_head_dim=False),
    "qwen2_moe": Family(
        "qwen2moe",
        sizes=QWEN_EXPERTS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
        fixed={**SILU, **ONLY_MOE_LAYERS, "norm_topk_prob": (False,)},
        any_head_dim=False,
        head="untied",
    ),
    "qwen3": Family("qwen3", fixed={**SILU, **NO_BIAS}, ollama_engine=True),
    "qwen3_moe": Family(
        "qwen3moe",
        sizes=QWEN_EXPERTS,
        fixed={**SILU, **NO_BIAS, **ONLY_MOE_LAYERS, "norm_topk_prob": (True,)},
        ollama_engine=True,
    ),
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3,
    "gemma3": GEMMA3,  # without its vision tower
    "phi3": Family("phi3", fixed=SILU, rope_types=("default", "longrope"), partial_rotary=True, any_head_dim=False),
    "granite": GRANITE,
    "granitemoe": replace(GRANITE, architecture="granitemoe", sizes=EXPERTS),
}


def family_of(model: Model) -> Family:
    """Return the model's family, or refuse a model that has none."""
    model_type = model.config.model_type
    if model_type not in FAMILIES:
        raise unsupported(f"the model's type is {model_type}, and treadle converts only {', '.join(FAMILIES)}")
    if not type(model).__module__.startswith("transformers.models."):
        raise unsupported("the model runs code of its own (model.trust_remote_code), which llama.cpp would not run")
    return FAMILIES[model_type]


def unsupported(reason: str) -> InputError:
    """Return the error for a model that llama.cpp would not run as it was trained."""
    return InputError(f"format: this model cannot be written as GGUF, because {reason}. Export it as safetensors")
