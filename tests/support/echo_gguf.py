"""A GGUF model that repeats the last token of its prompt, so that a test can make a program write any token."""

import gguf
import numpy as np

WIDTH = 64
NORMS = {
    "llama": [],
    "qwen3": ["attn_q_norm", "attn_k_norm"],
    "gemma3": ["attn_q_norm", "attn_k_norm", "post_attention_norm", "post_ffw_norm"],
}


def write(path, vocabulary, architecture="llama", name="echo"):
    """Its one layer adds nothing, and its head is its embedding, whose rows have equal length."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(vocabulary.model_name(name))
    writer.add_block_count(1)
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_key_length(WIDTH)
    writer.add_value_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(10000.0)
    if architecture == "gemma3":
        writer.add_sliding_window(512)
    vocabulary.write(writer)

    rows = len(vocabulary.keys["tokenizer.ggml.tokens"])
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), (rows, WIDTH))
    writer.add_tensor("token_embd.weight", signs)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for norm in ("attn_norm", "ffn_norm", *NORMS[architecture]):
        writer.add_tensor(f"blk.0.{norm}.weight", np.ones(WIDTH, np.float32))
    for matrix in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{matrix}.weight", np.zeros((WIDTH, WIDTH), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
