"""Tiny random models with a byte-level tokenizer, and rows for them. Nothing here needs the network."""

import copy
import json
import random

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

import plain

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
VOCABULARY = 259  # odd, so that it never shards evenly
OLDEST = transformers.__version__.startswith("5.17.")  # `docs/limits.md` says what it lacks
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
MOE = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
MLA_MOE = {
    **MOE,
    **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_hidden_layers": 3},
    **{"q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
    "num_key_value_heads": 4,
}
# With few heads, ReLU would give many keys a score of 0, and top-k would break those ties in no fixed way.
INDEXER = {"index_topk": 6, "index_n_heads": 16, "index_head_dim": 16}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 1, "mamba_d_state": 16, "mamba_chunk_size": 16}
GEMMA = {  # with per-layer embeddings, and two layers that reuse the keys and values of the first two
    # With the usual epsilon, random layers magnify rounding so much that stock SDPA and eager differ by 1e-4.
    "rms_norm_eps": 1.0,
    **{"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    **{"num_hidden_layers": 4, "num_kv_shared_layers": 2},
    **{"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY},
}
# Mistral's models scale the queries that lie beyond the original length, which is here shorter than the rows.
QUERIES_BY_POSITION = {
    **{"rope_type": "yarn", "rope_theta": 10000.0, "factor": 64.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    **{"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5},
}
SPARSE = {  # transformers 5.17 has other code for them, which is not packed
    "deepseek_v32": {**MLA_MOE, **INDEXER},
    "glm_moe_dsa": {**MLA_MOE, **INDEXER, "indexer_types": ["full", "shared", "full"]},
    "deepseek_v4": {
        **{"moe_intermediate_size": 32, "intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2},
        **{"num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 16, "partial_rotary_factor": 0.5},
        **{"q_lora_rank": 24, "o_groups": 2, "o_lora_rank": 16, "hc_mult": 2, "hc_sinkhorn_iters": 2},
        **{**INDEXER, "index_topk": 3, "sliding_window": 4, "router_aux_loss_coef": 0.1},
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 8},
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
    },
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "num_hidden_layers": 4, "attention_bias": True, "mlp_bias": True},
    "qwen2": {},
    "seed_oss": {"head_dim": 16, "attention_dropout": 0.0, "residual_dropout": 0.0},
    "qwen3": {"head_dim": 16, "num_hidden_layers": 4},
    "qwen3_moe": {**MOE, "head_dim": 16, "num_experts": 8, "router_aux_loss_coef": 0.1, "num_hidden_layers": 4},
    "deepseek_v3": {
        **MOE,
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_hidden_layers": 3},
        **{"q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
        "num_key_value_heads": 4,
    },
    "mistral": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma2": {
        **{"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 4},
        **{"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    },
    "gemma3_text": {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.3, "embedding_multiplier": 2.0},
    "cohere": {"logit_scale": 0.25},
    "phi3": {},
    "phi": {},  # a head with a bias
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {},
    "bloom": {},  # its own attention code, with ALiBi
    "falcon": {"alibi": True, "multi_query": False},  # it adds its bias to the mask, and so cannot be packed
    # Recurrent and convolution mixers
    "lfm2": {"layer_types": ["conv", "full_attention"]},  # a convolution over neighbouring tokens
    "lfm2_moe": {**MOE, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "num_experts": 4},
    "nemotron_h": {
        **{"layers_block_type": ["mamba", "attention", "moe", "mamba"], "num_hidden_layers": 4, "head_dim": 16},
        **{"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16},
        **{**MOE, "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32},
    },
    "falcon_h1": {
        **{**MAMBA2, "mamba_d_ssm": 128, "head_dim": 16},
        **{"ssm_multipliers": [0.5, 1.5, 0.7, 1.2, 0.9], "mlp_multipliers": [0.8, 1.3]},
    },
    "granitemoehybrid": {
        **{**MAMBA2, "layer_types": ["mamba", "attention"], "shared_intermediate_size": 48},
        **{"num_local_experts": 4, "num_experts_per_tok": 2},
    },
    "jamba": {
        **{"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 2, "expert_layer_offset": 1},
        **{"num_experts": 4, "num_experts_per_tok": 2, "mamba_d_state": 8, "mamba_dt_rank": 8},
    },
    "qwen3_next": {
        **{**MOE, "num_experts": 4, "shared_expert_intermediate_size": 32, "head_dim": 16},
        **{"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2},
        **{"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 8},
    },
    "kimi_linear": {
        **{**MOE, "num_local_experts": 4, "mlp_layer_types": ["dense", "sparse"], "num_key_value_heads": 4},
        **{"layer_types": ["linear_attention", "full_attention"], "linear_num_heads": 4, "linear_head_dim": 16},
        **{"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
    },
    # Chunked attention, shared KV layers and heads of several sizes
    "gemma4_text": GEMMA | {"global_head_dim": 16, "use_double_wide_mlp": True},
    "gemma3n_text": GEMMA | {"laurel_rank": 8, "activation_sparsity_pattern": [0.5, 0.0, 0.5, 0.0]},
    "llama4_text": {
        **{"head_dim": 16, "attention_chunk_size": 6, "no_rope_layers": [1, 0, 1], "num_hidden_layers": 3},
        **{"floor_scale": 4, "attn_scale": 0.5, "moe_layers": [0, 1], "intermediate_size_mlp": 96},
        **{"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 1, "router_aux_loss_coef": 0.0},
    },
    # Sparse attention
    **({} if OLDEST else SPARSE),
    # Recent families of the usual design
    "glm4_moe": {**MOE, "n_routed_experts": 4, "head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": {**MLA_MOE, "mlp_layer_types": ["dense", "sparse", "sparse"]},
    "minimax_m2": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1},
    "olmo3": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "ministral3": {"head_dim": 16, "rope_parameters": QUERIES_BY_POSITION},
    "mistral4": {**MLA_MOE, "rope_parameters": QUERIES_BY_POSITION | {"partial_rotary_factor": 1 / 3}},
}
# The families whose stock loss has a balance term.
BALANCED = ("qwen3_moe", "mixtral", "gpt_oss", "granitemoehybrid", "jamba", "qwen3_next", "deepseek_v4", "minimax_m2")
# Rounding flips a near tie between experts, and that moves the loss of a few dozen tokens by percents, in stock
# transformers too. A model that picks every expert shows the rounding alone.
EVERY_EXPERT = {"qwen3_moe": {"num_experts_per_tok": 8}, "deepseek_v3": {"num_experts_per_tok": 8, "topk_group": 2}}


def tokenizer(**options):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(special + alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>", **{"chat_template": CHATML} | options
    )


def build(family, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **copy.deepcopy(COMMON | FAMILIES.get(family, {}) | changes))
    return roughened(plain.auto_class(config).from_config(config))


def roughened(model):
    with torch.no_grad():  # ones and zeros would hide a weight that is ignored or misplaced
        for name, tensor in model.state_dict().items():
            if (tensor.ndim == 1 and tensor.is_floating_point()) or name.endswith(".position_bias"):
                tensor += 0.05 * torch.randn_like(tensor)
            elif name.endswith("tid2eid"):  # the experts of each token, for hash routing
                tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).topk(tensor.shape[1]).indices)
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


LLADA2 = {
    **{"model_type": "llada2_moe", "architectures": ["LLaDA2MoeModelLM"], "auto_map": {"AutoConfig": "remote.Config"}},
    **{"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    **{"intermediate_size": 96, "moe_intermediate_size": 24, "vocab_size": 264, "max_position_embeddings": 1024},
    **{"num_experts": 12, "num_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2},
    **{"routed_scaling_factor": 2.5, "norm_topk_prob": True, "first_k_dense_replace": 1, "rms_norm_eps": 1e-6},
    **{"rope_theta": 600000, "partial_rotary_factor": 0.5, "rotary_dim": 8, "rope_scaling": None, "use_qk_norm": False},
    **{"score_function": "sigmoid", "router_dtype": "fp32", "use_qkv_bias": False, "hidden_act": "silu"},
    **{"pad_token_id": 2, "tie_word_embeddings": False, "torch_dtype": "bfloat16"},
}


def save_llada2(folder):
    """Written out by LLaDA2's own names. Its code must never run."""
    shapes = {"model.word_embeddings.weight": (264, 64), "model.norm.weight": (64,), "lm_head.weight": (264, 64)}
    for layer, mlps in enumerate(
        [{"mlp": 96}, {f"mlp.{e}": 24 for e in ["shared_experts", *(f"experts.{e}" for e in range(12))]}]
    ):
        own = {"input_layernorm": (64,), "post_attention_layernorm": (64,), "attention.dense": (64, 64)}
        own |= {
            "attention.query_key_value": (128, 64),
            "attention.query_layernorm": (16,),
            "attention.key_layernorm": (16,),
        }
        for mlp, width in mlps.items():
            own |= {f"{mlp}.gate_proj": (width, 64), f"{mlp}.up_proj": (width, 64), f"{mlp}.down_proj": (64, width)}
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in own.items()}
    shapes["model.layers.1.mlp.gate.weight"] = (12, 64)
    torch.manual_seed(0)
    tensors = {name: (0.1 * torch.randn(shape) + (len(shape) == 1)).bfloat16() for name, shape in shapes.items()}
    tensors["model.layers.1.mlp.gate.expert_bias"] = 0.05 * torch.randn(12)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(LLADA2))
    (folder / "remote.py").write_text("raise SystemExit('the code that came with the model has run')\n")
    words = tokenizer()
    words.add_tokens(["<|mask|>"], special_tokens=True)
    words.save_pretrained(folder)
    return folder


def token_rows(count, seed=0):
    """Of uneven length, with uneven numbers of targets."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        ids = [draw.randrange(3, VOCABULARY) for _ in range(draw.randint(5, 30))]
        prompt = draw.randint(1, len(ids) - 1)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
