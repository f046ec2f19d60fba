"""A plain forward pass over a GGUF file, which reads its keys and tensors as llama.cpp does.

It stands in for llama.cpp in CI. tests/programs/test_gguf_logits.py gives the same files to the real one.
"""

import math

import gguf
import torch
import torch.nn.functional as F


def read(path):
    """Return a file's keys, without the architecture's prefix, and its decoded tensors."""
    reader = gguf.GGUFReader(path)
    prefix = reader.fields["general.architecture"].contents() + "."
    keys = {name.removeprefix(prefix): field.contents() for name, field in reader.fields.items()}
    return keys, {each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors}


class Model:
    def __init__(self, path, context, adapter=None):
        self.keys, self.tensors = read(path)
        self.context = context
        self.architecture = self.keys["general.architecture"]
        self.is_gemma = self.architecture.startswith("gemma")
        self.head = "output" if "output.weight" in self.tensors else "token_embd"
        if adapter:
            self._add_adapter(*read(adapter))

    def _add_adapter(self, keys, tensors):
        assert (keys["general.type"], keys["adapter.type"]) == ("adapter", "lora")
        assert keys["general.architecture"] == self.architecture
        for name in {name.rpartition(".")[0] for name in tensors}:
            a, b = tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"]
            delta = a @ b.T if name == "token_embd.weight" else b @ a
            self.tensors[name] += delta * keys["adapter.lora.alpha"] / b.shape[-1]

    def logits(self, tokens):
        keys = self.keys
        x = self.tensors["token_embd.weight"][tokens]
        x = x * (keys["embedding_length"] ** 0.5 if self.is_gemma else keys.get("embedding_scale", 1))
        for layer in range(keys["block_count"]):
            block = f"blk.{layer}."
            attended = self.attention(self.norm(x, block + "attn_norm"), layer)
            x = x + keys.get("residual_scale", 1) * self.norm(attended, block + "post_attention_norm")
            fed = self.feed_forward(self.norm(x, block + "ffn_norm"), block)
            x = x + keys.get("residual_scale", 1) * self.norm(fed, block + "post_ffw_norm")
        logits = self.linear(self.norm(x, "output_norm"), self.head) / keys.get("logit_scale", 1)
        return self.capped(logits, "final_logit_softcapping", default=30)

    def linear(self, x, name):
        weight = torch.atleast_2d(self.tensors[f"{name}.weight"])  # llama-quantize stores a single row as a vector
        return F.linear(x, weight, self.tensors.get(f"{name}.bias"))

    def norm(self, x, name):
        weight = self.tensors.get(f"{name}.weight")
        epsilon = self.keys["attention.layer_norm_rms_epsilon"]
        return x if weight is None else F.rms_norm(x, x.shape[-1:], weight, epsilon)

    def capped(self, x, key, default):
        cap = self.keys.get(key, default if self.architecture == "gemma2" else None)
        return torch.tanh(x / cap) * cap if cap else x

    def attention(self, x, layer):
        keys = self.keys
        block = f"blk.{layer}."
        heads = keys["attention.head_count"]
        kv_heads = keys["attention.head_count_kv"]
        width = keys["attention.key_length"]
        names = ["attn_qkv"] if self.architecture == "phi3" else ["attn_q", "attn_k", "attn_v"]
        qkv = torch.cat([self.linear(x, block + name) for name in names], -1)
        q, k, v = qkv.unflatten(-1, (-1, width)).transpose(0, 1).split([heads, kv_heads, kv_heads])

        period = keys.get("attention.sliding_window_pattern", {"gemma2": 2, "gemma3": 6}.get(self.architecture, 1))
        slides = (layer + 1) % period > 0
        q = self.rotated(self.norm(q, block + "attn_q_norm"), slides)
        k = self.rotated(self.norm(k, block + "attn_k_norm"), slides)
        if (self.architecture, keys["block_count"]) in (("gemma2", 46), ("gemma3", 62)):
            width = keys["embedding_length"] // heads
        scores = q @ k.repeat_interleave(heads // kv_heads, 0).mT * keys.get("attention.scale", width**-0.5)
        scores = self.capped(scores, "attn_logit_softcapping", default=50)
        back = torch.arange(len(x))[:, None] - torch.arange(len(x))
        hidden = (back < 0) | (back >= (keys["attention.sliding_window"] if slides else math.inf))
        mixed = scores.masked_fill(hidden, -math.inf).softmax(-1) @ v.repeat_interleave(heads // kv_heads, 0)
        return self.linear(mixed.transpose(0, 1).flatten(1), block + "attn_output")

    def rotated(self, x, slides):
        keys = self.keys
        size = keys["rope.dimension_count"]
        is_local = slides and self.architecture == "gemma3"
        base = keys["rope.freq_base_swa" if is_local else "rope.freq_base"]
        factor = 1 if is_local else keys.get("rope.scaling.factor", 1)
        original = keys.get("rope.scaling.original_context_length", keys["context_length"])
        table = "rope_factors_long" if self.context > original else "rope_factors_short"
        divisors = self.tensors.get("rope_freqs.weight", self.tensors.get(f"{table}.weight", 1))
        pairs = torch.arange(size // 2)
        frequencies = base ** (-2 * pairs / size) / divisors
        magnitude = keys.get("rope.scaling.attn_factor", 1)
        interpolated = 1
        if keys.get("rope.scaling.type") == "yarn":
            low, high = (size * math.log(original / (turns * 2 * math.pi), base) / 2 for turns in (32, 1))
            low, high = max(0, math.floor(low)), min(size - 1, math.ceil(high))
            interpolated = ((pairs - low) / (high - low)).clamp(0, 1)
            magnitude *= 1 + 0.1 * math.log(factor)
        angles = torch.arange(x.shape[1])[:, None] * frequencies * (interpolated / factor + 1 - interpolated)

        neighbours = self.architecture in ("llama", "granite", "granitemoe")
        first, second = (2 * pairs, 2 * pairs + 1) if neighbours else (pairs, pairs + size // 2)
        turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles) * magnitude
        x = x.clone()
        x[..., first] = turned.real
        x[..., second] = turned.imag
        return x

    def feed_forward(self, x, block):
        if self.architecture == "phi3":
            gate, up = self.linear(x, block + "ffn_up").chunk(2, -1)
            return self.linear(F.silu(gate) * up, block + "ffn_down")
        if "expert_count" not in self.keys:
            return self.gated(x, block + "ffn_{}")
        shares, chosen = self.linear(x, block + "ffn_gate_inp").softmax(-1).topk(self.keys["expert_used_count"])
        gate, up, down = (self.tensors[f"{block}ffn_{name}_exps.weight"][chosen] for name in ("gate", "up", "down"))
        column = x[:, None, :, None]
        mixed = (down @ (F.silu(gate @ column) * (up @ column)) * shares[..., None, None]).sum((1, 3))
        if self.architecture != "qwen2moe":
            return mixed / shares.sum(-1, keepdim=True)
        return mixed + self.gated(x, block + "ffn_{}_shexp") * self.linear(x, block + "ffn_gate_inp_shexp").sigmoid()

    def gated(self, x, name):
        gate = self.linear(x, name.format("gate"))
        active = F.gelu(gate, approximate="tanh") if self.is_gemma else F.silu(gate)
        return self.linear(active * self.linear(x, name.format("up")), name.format("down"))
