"""The oracle for Muon and QK-clip: the formulas, one matrix at a time, in float64. It shares no code with treadle."""

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from plain import ADAM

TUNED = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def orth(matrix):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / (values.norm() + 1e-7)
    for a, b, c in TUNED:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def blocks(name, tensor, config):
    """Indices of the matrices in a tensor."""
    family, rows, everything = config.model_type, torch.arange(tensor.shape[-2]), slice(None)
    parts = [(everything, everything)]
    if "gate_up_proj" in name and family == "gpt_oss":
        parts = [(everything, slice(first, None, 2)) for first in (0, 1)]
    elif "gate_up_proj" in name and family == "llama4_text":
        parts = [(everything, half) for half in torch.arange(tensor.shape[-1]).chunk(2)]
    elif "gate_up_proj" in name:
        parts = [(half, everything) for half in rows.chunk(2)]
    elif "qkv_proj" in name:
        keys = (len(rows) - config.hidden_size) // 2
        parts = [(part, everything) for part in rows.split([config.hidden_size, keys, keys])]
    elif "query_key_value" in name:
        parts = [(rows.view(config.num_attention_heads, 3, -1)[:, i].flatten(), everything) for i in range(3)]
    elif "c_attn" in name:
        parts = [(everything, third) for third in torch.arange(tensor.shape[-1]).chunk(3)]
    return parts if tensor.ndim == 2 else [(expert, *part) for expert in range(len(tensor)) for part in parts]


def gets_muon(name, weight):
    inside = ".layers." in name or ".h." in name
    return inside and weight.ndim > 1 and not name.endswith(("bias", ".gate.weight", ".router.weight"))


def watch(model):
    """From now on, each attention module's largest logit for each head is kept in the dictionary that is returned."""
    peaks = {}

    def attend(module, q, k, v, mask, scaling=None, softcap=None, s_aux=None, **_):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        logits = q @ k.mT * (scaling or q.shape[-1] ** -0.5)
        allowed = mask == 0
        allowed = allowed & allowed.diagonal(dim1=2, dim2=3)[..., None]  # a query of padding does not see itself
        peaks[module] = logits.detach().masked_fill(~allowed, -torch.inf).amax((0, 2, 3))
        logits = (softcap * torch.tanh(logits / softcap) if softcap else logits) + mask
        if s_aux is not None:
            logits = torch.cat([logits, s_aux.view(-1, 1, 1).expand(*logits.shape[:-1], 1)], -1)
        return (logits.softmax(-1)[..., : k.shape[2]] @ v).transpose(1, 2).contiguous(), None

    AttentionInterface.register("watched", attend)
    AttentionMaskInterface.register("watched", eager_mask)
    model.set_attn_implementation("watched")
    return peaks


@torch.no_grad()
def clip(attention, gamma):
    """For separate projections: MHA, GQA and MLA."""

    def scale(linear, *parts):
        factors = torch.cat([(gamma[:, None] ** power).expand(-1, size) for size, power in parts], 1).flatten()
        for tensor in linear.parameters():
            tensor *= factors.view(-1, *[1] * (tensor.ndim - 1))

    if hasattr(attention, "kv_b_proj"):
        scale(attention.q_b_proj, (attention.qk_nope_head_dim, 0.5), (attention.qk_rope_head_dim, 1))
        scale(attention.kv_b_proj, (attention.qk_nope_head_dim, 0.5), (attention.v_head_dim, 0))
    elif attention.num_key_value_groups > 1:
        scale(attention.q_proj, (attention.head_dim, 1))
    else:
        scale(attention.q_proj, (attention.head_dim, 0.5))
        scale(attention.k_proj, (attention.head_dim, 0.5))


class Muon:
    """With the settings of `plain.ADAM`."""

    def __init__(self, model, threshold=None):
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.model, self.matrices = model, {name: w for name, w in trained.items() if gets_muon(name, w)}
        self.buffers = {name: torch.zeros_like(weight, dtype=torch.float64) for name, weight in self.matrices.items()}
        rest = [
            {"params": [w], "weight_decay": ADAM["weight_decay"] * (w.ndim > 1 and not name.endswith("bias"))}
            for name, w in trained.items()
            if name not in self.matrices
        ]
        self.adamw = rest and torch.optim.AdamW(rest, lr=ADAM["lr"], betas=tuple(ADAM["betas"]), eps=ADAM["eps"])
        self.threshold, self.peaks, self.maxima = threshold, watch(model) if threshold else {}, []

    @torch.no_grad()
    def step(self):
        if self.adamw:
            self.adamw.step()
        for name, weight in self.matrices.items():
            direction = weight.grad + 0.95 * self.buffers[name].mul_(0.95).add_(weight.grad)
            weight *= 1 - ADAM["lr"] * ADAM["weight_decay"]
            for index in blocks(name, weight, self.model.config):
                block = direction[index]
                weight[index] -= (ADAM["lr"] * 0.2 * max(block.shape) ** 0.5 * orth(block)).float()
        self.maxima.append(list(self.peaks.values()))
        for attention, peaks in self.peaks.items():
            if not hasattr(attention, "q_norm"):
                clip(attention, self.threshold / peaks.clamp(min=self.threshold))

    def zero_grad(self):
        self.model.zero_grad()
