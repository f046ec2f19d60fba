"""A GGUF model that repeats the last token of its prompt, so that a test can make a program write any token."""

from contextlib import contextmanager

import gguf
import numpy as np

from treadle.verification.exports.programs.servers import OLLAMA_MODEL, llama_server, ollama_server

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


class LlamaCpp:
    def __init__(self, server):
        self.server = server

    def read(self, text):
        """Return the ids of a text, and the length of the prompt, which counts what the program adds."""
        ids = self.server.call("/tokenize", {"content": text})["tokens"]
        return ids, len(self.server.call("/tokenize", {"content": text, "add_special": True})["tokens"])

    def spelled(self, text):
        """Return a text's tokens, decoded as an answer's are. /detokenize would drop the space before a comma."""
        tokens = self.server.call("/tokenize", {"content": text, "with_pieces": True})["tokens"]
        pieces = [token["piece"] for token in tokens]
        return b"".join(piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces).decode()

    def echo(self, text):
        """Return the answer of two tokens to a text, and whether a stop token has ended it."""
        reply = self.server.call("/completion", {"prompt": text, "n_predict": 2, "temperature": 0})
        return reply["content"], reply["stop_type"] == "eos"


class Ollama:
    """The same. It has no route that tokenises, but `context` has the ids of a prompt and its answer."""

    def __init__(self, server):
        self.server = server

    def read(self, text):
        reply = self._generate({"prompt": text}, stop=[""])  # which keeps the answer empty
        return reply["context"], reply["prompt_eval_count"]

    def spelled(self, text):
        reply = self._generate({"prompt": ".", "context": self.read(text)[0], "_debug_render_only": True})
        return reply["_debug_info"]["rendered_template"].removesuffix(".")

    def echo(self, text):
        reply = self._generate({"prompt": text, "raw": True})
        return reply["response"], reply["done_reason"] == "stop"

    def _generate(self, body, **options):
        options |= {"num_predict": 2, "num_thread": 1, "temperature": 0, "repeat_penalty": 1}
        return self.server.call("/api/generate", {"model": OLLAMA_MODEL, "stream": False, "options": options} | body)


@contextmanager
def running(program, path):
    """Yield "llama.cpp" or "ollama" with the file loaded."""
    if program == "llama.cpp":
        with llama_server(path) as server:
            yield LlamaCpp(server)
        return
    modelfile = path.with_name("Modelfile")
    modelfile.write_text(f"FROM ./{path.name}\nTEMPLATE {{{{ .Prompt }}}}\n")
    with ollama_server(modelfile) as server:
        yield Ollama(server)
