"""A tiny model of any causal type in transformers, made by shrinking the type's default config.

The rule keeps one layer of each kind, so a tiny model has all the mixers, experts and windows of the large one.
`EXCEPTIONS` has what the rule cannot know, and turns on what real checkpoints use and the default config does not.
"""

import copy
import dataclasses

import torch
import transformers
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import tiny

# Of a window, a chunk or a top-k. It is shorter than most rows of the sweep. Like a real one, it is longer than the
# samples of `probe`, which therefore cannot see it at work.
SPAN = 16
DEPTH = 4
DEPTH_KEYS = "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers num_blocks"
HEADS_KEYS = """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
    encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads"""
# The upper limit of each size.
LIMITS = {
    key: limit
    for limit, keys in {
        # More than a row of the sweep, and less than its pack.
        60: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length",
        tiny.VOCABULARY: """vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size
            encoder_hash_byte_group_vocab ngram_vocab_size_base shape_vocab_size pronunciation_vocab_size""",
        96: """intermediate_size intermediate_size_mlp ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_ff dff
            d_inner dim_ff feed_forward_size dense_intermediate_size first_dense_intermediate_size
            mlp_only_intermediate_size""",
        64: """hidden_size d_model n_embd emb_dim embedding_dim embed_dim word_embed_proj_dim lru_width ple_embed_dim
            attention_hidden_size out_hidden_size""",
        32: """moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size
            shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size embedding_size
            input_embedding_size output_embedding_size shape_embed_dim pronunciation_embed_dim router_hidden_size""",
        24: "q_lora_rank",
        16: """head_dim d_head d_kv dim_head kv_channels swa_head_dim global_head_dim attention_head_size v_head_dim
            qk_nope_head_dim kv_lora_rank o_lora_rank query_pre_attn_scalar linear_head_dim linear_key_head_dim
            linear_value_head_dim index_head_dim indexer_head_dim mamba_d_head mamba_head_dim
            hidden_size_per_layer_input index_n_heads indexer_n_heads""",
        8: """qk_rope_head_dim rotary_dim mamba_d_state ssm_state_size state_size mamba_dt_rank time_step_rank
            mamba_n_heads mamba_num_heads adapter_rank laurel_rank hc_lowrank loop_gate_rank num_experts
            num_local_experts n_routed_experts moe_num_experts""",
        4: f"{HEADS_KEYS} linear_num_heads linear_num_value_heads zero_expert_num split_ngram_parts",
        2: """num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k n_group num_expert_group n_groups
            o_groups linear_num_key_heads encoder_layers num_encoder_layers depth heads_per_ngram""",
        1: "topk_group first_k_dense_replace num_dense_layers",
    }.items()
    for key in keys.split()
}
SPAN_KEYS = """sliding_window sliding_window_size window_size attention_window_size local_attention keep_window_size
    attention_chunk_size chunk_size mamba_chunk_size index_topk indexer_budget floor_scale log_scaling_n_floor
    rel_extent"""
LIMITS |= dict.fromkeys(SPAN_KEYS.split(), SPAN)
RANDOMNESS = ("dropout", "pdrop", "layerdrop", "jitter_noise", "dropout_prob", "dropout_rate", "drop_path_rate")

SLIDING, FULL, INDEXED, LINEAR = "sliding_attention", "full_attention", "indexed_attention", "linear_attention"
EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
SHARED_KV = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
GEMMA4 = SHARED_KV | {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": SPAN}
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {
        "layer_types": [SLIDING, FULL] * 2,
        "rope_parameters": {SLIDING: ROPE | {"mrope_section": [4, 2, 2]}, FULL: None},
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 1.0}},
    "deepseek_v2": EXPERTS,
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
        "partial_rotary_factor": 0.5,
        "index_topk": SPAN // 2,
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": EXPERTS,
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64, "downsample_hidden_size": 8},
    "dots3_note_text": {
        **{"head_dim": 24, "swa_head_dim": 24, "swa_qk_nope_head_dim": 16, "swa_v_head_dim": 16},
        **{"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 24, "swa_kv_lora_rank": 24},
    },
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "emu3": {"vocabulary_map": {"<image>": 1, "<|extra_200|>": 2}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 16, "attn_resolutions": []},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": SHARED_KV | {"intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
    "gemma4_text": GEMMA4 | GEMMA4_EXPERTS,
    "gemma4_unified_text": GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL] * 2},
    "hrm_text": {"num_hidden_layers": 2},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 4, "n_layers_per_attn_res_block": 1},
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 2},
    "kolibri1_1": {
        **{"num_hidden_layers": 4, "layer_types": [SLIDING, INDEXED] * 2, "kv_source_layers": [0, 1, 2, 1]},
        **{"index_num_heads": 2, "index_pool_size": 24, "index_compression": 2},
        **{"index_num_local_tokens": 4, "index_num_sink_tokens": 2},
    },
    "lfm2": {"layer_types": ["conv", FULL] * 2},
    "lfm2_moe": {"layer_types": ["conv", FULL] * 2},
    "llama4_vision_model": dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 64),
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        **{"layer_types": [FULL, INDEXED] * 2, "mlp_layer_types": ["dense", "sparse"] * 2},
        **{"index_block_size": 4, "index_topk_blocks": SPAN // 4, "index_n_heads": 2},
    },
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {
        "num_global_layers": 1,
        "intermediate_layers_indices": [0],
        "image_size": 28,
        "vision_output_dim": 128,
    },
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 4, "ple_layer_ids": [1], "eos_token_id": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": [LINEAR, "hybrid"] * 2},
    "zamba2": {
        "num_hidden_layers": 4,
        "layers_block_type": [LINEAR, "hybrid"] * 2,
        "use_shared_attention_adapter": True,
    },
}
IMPOSSIBLE = {
    **dict.fromkeys(["gemma4_assistant", "gemma4_unified_assistant"], "it drafts from another model's hidden states"),
    **dict.fromkeys(["musicgen", "musicgen_melody"], "it predicts several codebooks of audio, not text"),
    "gemma3n": "its vision tower needs timm",
    "reformer": "it trains only on lengths that its chunks divide",
}


def config_of(kind):
    """Return the tiny config of a model type."""
    config_class = transformers.CONFIG_MAPPING[kind]
    return config_class(**copy.deepcopy(_shrunk(config_class())))


def build(kind):
    """Return a tiny stock model with random weights, none of which is all ones or all zeros."""
    torch.manual_seed(0)
    config = config_of(kind)
    # As in its real checkpoints, a model has its towers. The class for causal models may leave them out.
    has_towers = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and hasattr(config, "text_config")
    auto_class = transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    if size > 5_000_000:
        raise ValueError(f"it still has {size:,} weights")
    model = auto_class.from_config(config)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    router_biases = [
        buffer for name, buffer in model.named_buffers() if name.endswith(("correction_bias", "expert_bias"))
    ]
    with torch.no_grad():
        for tensor in trained + router_biases:
            if tensor.ndim < 2 or tensor.min() == tensor.max():
                tensor += 0.05 * torch.randn_like(tensor)
    return model


def _shrunk(default):
    """Return the arguments for a tiny config of the same class."""
    stored = vars(default)
    # A field whose default is None is derived from the others, and the class derives it again.
    given = {field.name: field.default for field in dataclasses.fields(default)}
    values = {key: stored[key] for key in given if key in stored}
    # Some classes store a field under another name.
    values |= {key: stored[alias] for key, alias in default.attribute_map.items() if key in given and alias in stored}
    small = {key: min(value, LIMITS[key]) for key, value in values.items() if key in LIMITS and type(value) is int}
    small = {key: value for key, value in small.items() if given[key] is not None}
    small |= {key: 0.0 for key, value in values.items() if key.endswith(RANDOMNESS) and isinstance(value, float)}
    nested = {key: value for key, value in values.items() if isinstance(value, PreTrainedConfig)}
    small |= {key: type(value)(**_shrunk(value)) for key, value in nested.items()}
    small |= _token_ids(values) | _fewer_layers(values)
    heads = next((values[key] for key in HEADS_KEYS.split() if values.get(key)), None)
    for key in ("num_key_value_heads", "swa_num_key_value_heads"):
        if heads and values.get(key):
            small[key] = 4 if values[key] == heads else min(2, values[key])
    if "head_dim" in values and values["head_dim"] is None:
        small["head_dim"] = LIMITS["head_dim"]
    if "qk_rope_head_dim" in small and values.get("head_dim") == values["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    rope = values.get("rope_parameters") or {}
    if "llama_4_scaling_beta" in rope:  # queries are scaled only beyond the original length
        small["rope_parameters"] = rope | {"original_max_position_embeddings": SPAN}
    small |= {key: 0.1 for key in ("initializer_range", "init_std") if values.get(key)}
    if "is_decoder" in values:
        small["is_decoder"] = True
    return small | EXCEPTIONS.get(default.model_type, {})


def _token_ids(values):
    """Move the special tokens into the tiny vocabulary. Rows have no token below 3."""
    ids = {key: value for key, value in values.items() if key.endswith(("_token_id", "_token_index")) and value}
    return {key: 2 for key, value in ids.items() if not isinstance(value, int) or value > 2}


def _fewer_layers(values):
    """Return the depth and the per-layer lists of a model that has the first layer of each kind."""
    depths = {key: values[key] for key in DEPTH_KEYS.split() if values.get(key)}
    if not depths:
        return {}
    depth = next(iter(depths.values()))
    lists = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == depth > DEPTH}
    lists = {key: value for key, value in lists.items() if value != list(range(depth))}  # those are indices
    kinds = [[value[index] for value in lists.values()] for index in range(depth)]
    kept = {kinds.index(kind) for kind in kinds}
    others = [index for index in range(depth) if index not in kept]
    kept = sorted([*kept, *others[: max(0, DEPTH - len(kept))]])
    return dict.fromkeys(depths, len(kept)) | {key: [value[i] for i in kept] for key, value in lists.items()}
