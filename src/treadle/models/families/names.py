"""The names by which the parts of a stock model are recognised, for the families that differ.

This module is plain data and imports nothing, so that Muon can use it without transformers.
"""

# Attention

# Projections that give the queries alone, and those that give queries, keys and values at once.
QUERY_PROJECTIONS = ("q_proj", "q_b_proj")
FUSED_QKV_PROJECTIONS = ("qkv_proj", "query_key_value", "c_attn")
# How a fused projection orders its outputs, by the attention's class and the weight's name in it. Muon and QK-clip
# split the weight accordingly. An unlisted one stays whole.
#   "concatenated": all queries, then all keys, then all values, where there may be fewer key-value heads
#   "interleaved":  the query, key and value of each head in turn
#   "thirds":       three equal parts
#   "columns":      square parts side by side, in a weight that is stored as [inputs, outputs]
FUSED_QKV_LAYOUTS = {
    ("Phi3Attention", "qkv_proj.weight"): "concatenated",
    ("Phi4MultimodalAttention", "qkv_proj.weight"): "concatenated",
    ("GPTNeoXAttention", "query_key_value.weight"): "interleaved",
    ("BloomAttention", "query_key_value.weight"): "interleaved",
    ("PersimmonAttention", "query_key_value.weight"): "interleaved",
    ("GPT2Attention", "c_attn.weight"): "columns",
    ("MultiheadAttention", "in_proj_weight"): "thirds",
}
# Norms of the queries. They would undo QK-clip's scaling.
QUERY_NORMS = ("q_norm", "q_layernorm", "query_layernorm", "qk_norm")
# The modules of a layer that follow attention and work token by token. `probe` checks that they do.
AFTER_ATTENTION = ("o_proj", "mlp")
# The flag of an attention module that reuses an earlier layer's keys and values.
REUSES_KV = "is_kv_shared_layer"

# Recurrent layers

# Linear layers that the stock code does not call in training, as it multiplies by their weights itself. They get no
# adapter, which would have no effect, and are not quantised.
UNCALLED_LINEARS = ("dt_proj", "correction_coefs")
# The linear layers that PEFT refuses to adapt, by `model_type`, since mamba-ssm's fused kernel would skip the adapter.
PEFT_REFUSES = dict.fromkeys(("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), ("out_proj",))

# MoE

# The router's name in the block that holds the experts.
ROUTERS = ("gate", "router")
# By a router's class: the index of the logits in its output, if another value for each expert comes before them.
ROUTER_LOGITS_INDEX = {"Llama4Router": 1}
# The classes of routers that return the softmax of their logits in their place.
SOFTMAX_ROUTERS = ("Gemma4TextRouter",)
# Config keys for the number of experts that a token picks.
TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts")
# Decoders whose config has a `router_aux_loss_coef` that their stock code never uses.
WITHOUT_BALANCE_LOSS = ("llama4_text",)

# Images, video and audio

# A pattern for the weights of a tower that `towers.freeze: projector` freezes.
PROJECTOR_PATTERN = r"merger|connector|projector|audio_tower\.proj|embed_(vision|audio)"
# The decoder's arguments with which Qwen3-VL adds visual features after its first layers too (DeepStack).
DEEPSTACK_FEATURES = "deepstack_visual_embeds"
DEEPSTACK_MASK = "visual_pos_masks"

# Stored files

# Patterns for stored tensors that a model may leave unused. None of them is part of the next token's logits.
UNUSED_TENSOR_PATTERNS = (
    r"(^|\.)(mtp\w*|nextn\w*|medusa_head|v_head|value_head)\.",  # multi-token prediction and value heads
    r"(^|\.)(inv_freq|cos_cached|sin_cached|masked_bias|causal_mask|(attn|attention)\.bias)$",  # once stored buffers
    r"\.(input|k|v|kv)_scale$",  # for quantised activations and KV caches
    r"^(talker|token2wav|code2wav)\.",  # an omni model's speech
)
# A pattern for the towers' tensors, which are unused if the model's class holds only the decoder.
TOWER_TENSOR_PATTERN = r"(^|\.)(visual|vision_\w+|audio_\w+|embed_(vision|audio)|multi_modal_projector)\."
# Config keys that count the multi-token prediction layers, which are stored after the last ordinary layer.
MULTI_TOKEN_LAYER_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
# Files that an export copies from the source model, beside its configs and tokenizer. They are never opened.
EXTRA_FILES = ("spk_dict.pt",)  # Qwen-Omni's voices
