"""Translates LLaDA2's config to stock GLM-4 MoE's, which computes the same function under another attention mask."""

from typing import Any

from transformers import Glm4MoeConfig

from treadle.runtime.errors import InputError

TYPES = {"per-expert": "llada2_moe", "merged": "llada2_moe_veomni"}  # by the layout of the experts
SAME_NAMES = [
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size"),
    *("intermediate_size", "moe_intermediate_size", "num_experts_per_tok", "n_group", "topk_group"),
    *("routed_scaling_factor", "first_k_dense_replace", "rms_norm_eps", "max_position_embeddings"),
]
OPTIONAL = ["hidden_act", "attention_dropout", "initializer_range", "pad_token_id", "bos_token_id", "eos_token_id"]
RENAMED = {"num_experts": "n_routed_experts", "num_shared_experts": "n_shared_experts"}
# Any other value would be a function that the stock class does not compute.
FIXED = {
    **{"score_function": "sigmoid", "router_dtype": "fp32", "moe_router_enable_expert_bias": True, "use_rmsnorm": True},
    **{"embedding_dropout": 0, "output_dropout": 0, "rope_scaling": None, "quantization_config": None},
    **dict.fromkeys(["use_bias", "norm_head", "norm_softmax", "use_sliding_window"], False),
    "using_split_qkv_in_self_attention": False,
}


def translate(given: dict[str, Any], where: str) -> Any:
    """Return the stock config for LLaDA2's JSON. Errors start with `where`."""
    missing = [name for name in [*SAME_NAMES, *RENAMED, "rope_theta"] if given.get(name) is None]
    if missing:
        raise InputError(f"{where} has no {missing[0]}")
    head_dim = given.get("head_dim") or given["hidden_size"] // given["num_attention_heads"]
    rotary_share = given.get("partial_rotary_factor", 0.5)
    for name, value in {**FIXED, "rotary_dim": int(head_dim * rotary_share)}.items():
        if given.get(name, value) != value:
            raise InputError(f"{where} has {name}: {given[name]!r}, and only {value!r} is supported")
    return Glm4MoeConfig(
        **{name: given[name] for name in [*SAME_NAMES, *OPTIONAL] if name in given},
        **{ours: given[theirs] for theirs, ours in RENAMED.items()},
        head_dim=head_dim,
        attention_bias=given.get("use_qkv_bias", False),
        tie_word_embeddings=given.get("tie_word_embeddings", False),
        norm_topk_prob=given.get("norm_topk_prob", True) and given["num_experts_per_tok"] > 1,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": given["rope_theta"],
            "partial_rotary_factor": rotary_share,
        },
        partial_rotary_factor=rotary_share,
        use_qk_norm=True,  # always, whatever its config says
        num_mtp_layers=0,
        from_llada2=True,
    )


def is_llada2(config: Any) -> bool:
    return bool(getattr(config, "from_llada2", False))
