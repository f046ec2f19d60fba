"""Reads a GGUF file's tensors back, and compares each with the trained model's.

The names and layouts here are those that llama.cpp's graphs read. They are written apart from the exporter's tables,
so that a fault in those shows.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import torch
from torch import Tensor

from treadle.models.stock import Model, language_model_of
from treadle.verification.exports.weights import FLOAT_ROUNDING, TensorError, block_rounding, relative_error

ROTATING_NEIGHBOURS = ("llama", "granite", "granitemoe", "mistral3")  # transformers rotates a head's two halves
DERIVED = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight")  # from the config, not trained

# For each tensor of a block: the module of a transformers layer that holds it, and which half of a fused one it is.
BLOCK: dict[str, tuple[str, int | None]] = {
    "attn_norm": ("input_layernorm", None),
    "attn_q": ("self_attn.q_proj", None),
    "attn_k": ("self_attn.k_proj", None),
    "attn_v": ("self_attn.v_proj", None),
    "attn_qkv": ("self_attn.qkv_proj", None),
    "attn_output": ("self_attn.o_proj", None),
    "attn_q_norm": ("self_attn.q_norm", None),
    "attn_k_norm": ("self_attn.k_norm", None),
    "ffn_norm": ("post_attention_layernorm", None),
    "ffn_gate": ("mlp.gate_proj", None),
    "ffn_up": ("mlp.up_proj", None),
    "ffn_down": ("mlp.down_proj", None),
    "ffn_gate_inp": ("mlp.gate", None),
    "ffn_gate_exps": ("mlp.experts.gate_up_proj", 0),
    "ffn_up_exps": ("mlp.experts.gate_up_proj", 1),
    "ffn_down_exps": ("mlp.experts.down_proj", None),
    "ffn_gate_inp_shexp": ("mlp.shared_expert_gate", None),
    "ffn_gate_shexp": ("mlp.shared_expert.gate_proj", None),
    "ffn_up_shexp": ("mlp.shared_expert.up_proj", None),
    "ffn_down_shexp": ("mlp.shared_expert.down_proj", None),
}
GEMMA_BLOCK = BLOCK | {
    "post_attention_norm": ("post_attention_layernorm", None),
    "ffn_norm": ("pre_feedforward_layernorm", None),
    "post_ffw_norm": ("post_feedforward_layernorm", None),
}
BLOCKS = {
    "gemma2": GEMMA_BLOCK,
    "gemma3": GEMMA_BLOCK,
    "phi3": BLOCK | {"ffn_up": ("mlp.gate_up_proj", None)},
    "granitemoe": BLOCK
    | {
        "ffn_gate_inp": ("block_sparse_moe.router", None),
        "ffn_gate_exps": ("block_sparse_moe.experts.gate_up_proj", 0),
        "ffn_up_exps": ("block_sparse_moe.experts.gate_up_proj", 1),
        "ffn_down_exps": ("block_sparse_moe.experts.down_proj", None),
    },
}


@dataclass(frozen=True)
class _Stored:
    """A tensor of the file, decoded, with its adapter added."""

    name: str
    values: Tensor
    kind: str
    rounding: float


def gguf_errors(file: Path, adapter: Path | None, reference: Model) -> list[TensorError]:
    """Return each tensor's error. A trained weight that the file lacks, or one too many, has an infinite one."""
    reader = gguf.GGUFReader(file)
    architecture = reader.fields["general.architecture"].contents()
    decoder = language_model_of(reference)
    names = {id(weight): name for name, weight in reference.named_parameters()}
    unseen = {id(weight) for weight in [*decoder.parameters(), reference.get_output_embeddings().weight]}
    errors = []
    for stored in _tensors_of(reader, adapter):
        try:
            weight, half = _trained_weight(reference, stored.name, architecture)
        except (KeyError, AttributeError, IndexError):
            errors.append(TensorError(stored.name, "", stored.kind, 1, torch.inf, "the model has no such weight"))
            continue
        unseen.discard(id(weight))
        expected = weight if half is None else weight.chunk(2, dim=-2)[half]
        error, cause = _compare(stored, expected, architecture, decoder)
        size = expected.numel()
        errors.append(TensorError(stored.name, names[id(weight)], stored.kind, stored.rounding, error, cause, size))
    missing = [name for key, name in names.items() if key in unseen]
    return errors + [TensorError(name, name, "F32", 1, torch.inf, "the file lacks it") for name in missing]


def _tensors_of(reader: gguf.GGUFReader, adapter: Path | None) -> Iterator[_Stored]:
    lora = gguf.GGUFReader(adapter) if adapter else None
    halves = {tensor.name: tensor for tensor in lora.tensors} if lora else {}
    for tensor in reader.tensors:
        if DERIVED.fullmatch(tensor.name):
            continue
        values = _decoded(tensor)
        rounding = _rounding_of(tensor)
        if lora and f"{tensor.name}.lora_a" in halves:
            a = halves[f"{tensor.name}.lora_a"]
            b = _decoded(halves[f"{tensor.name}.lora_b"])
            alpha = lora.fields["adapter.lora.alpha"].contents()
            delta = _decoded(a) @ b.T if tensor.name == "token_embd.weight" else b @ _decoded(a)
            values += delta * (alpha / b.shape[-1] if alpha else 1)
            rounding = max(rounding, _rounding_of(a))
        yield _Stored(tensor.name, values, tensor.tensor_type.name, rounding)


def _decoded(tensor: gguf.ReaderTensor) -> Tensor:
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def _rounding_of(tensor: gguf.ReaderTensor) -> float:
    return FLOAT_ROUNDING.get(tensor.tensor_type.name) or block_rounding(8 * tensor.n_bytes / tensor.n_elements)


def _trained_weight(model: Model, name: str, architecture: str) -> tuple[Tensor, int | None]:
    """Return the parameter that a GGUF tensor is, or is one half of."""
    decoder = language_model_of(model)
    *path, suffix = name.split(".")
    if path[0] != "blk":
        ends = {"token_embd": model.get_input_embeddings(), "output": model.get_output_embeddings()}
        return (ends | {"output_norm": decoder.norm})[path[0]].get_parameter(suffix), None
    _, layer, role = path
    module, half = BLOCKS.get(architecture, BLOCK)[role]
    return decoder.layers[int(layer)].get_parameter(module if "_exps" in role else f"{module}.{suffix}"), half


def _compare(stored: _Stored, trained: Tensor, architecture: str, decoder: Model) -> tuple[float, str]:
    """Return a tensor's error, and what the cause is if it would be right in another layout."""
    found = stored.values.squeeze()
    trained = trained.squeeze()
    if found.shape != trained.shape:
        return torch.inf, f"its shape is {list(found.shape)}, and the trained one's {list(trained.shape)}"
    expected = trained
    mistakes = {}
    if re.search(r"attn_[qk]\.", stored.name):
        head_size = decoder.layers[0].self_attn.head_dim
        permuted = trained.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(trained.shape)
        if architecture in ROTATING_NEIGHBOURS:
            expected = permuted
            mistakes["the q and k rows are not permuted, and llama.cpp rotates neighbouring rows"] = trained
        else:
            mistakes[f"the q and k rows are permuted, which {architecture}'s must not be"] = permuted
    elif architecture.startswith("gemma") and stored.name.endswith("norm.weight"):
        expected = trained + 1
        mistakes["Gemma's norms must have 1 added"] = trained
    error = relative_error(found, expected)
    return error, next((cause for cause, wrong in mistakes.items() if relative_error(found, wrong) < error / 2), "")
