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
from treadle.verification.exports.reference import WeightReader
from treadle.verification.exports.update_share import update_share
from treadle.verification.exports.weights import FLOAT_ROUNDING, TensorError, block_rounding, relative_error

ROTATING_NEIGHBOURS = ("llama", "granite", "granitemoe", "mistral3")  # transformers rotates a head's two halves
# GGUF has no key for these families' scale of the attention scores, so it may be in the queries' weights.
SCALED_QUERIES = {"gemma2": "attn_q.", "gemma3": "attn_q_norm.", "qwen3": "attn_q_norm.", "qwen3moe": "attn_q_norm."}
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


def gguf_errors(file: Path, adapter: Path | None, weights: WeightReader) -> list[TensorError]:
    """Return each tensor's error. A trained weight that the file lacks, or one too many, has an infinite one."""
    reader = gguf.GGUFReader(file)
    architecture = reader.fields["general.architecture"].contents()
    model = weights.skeleton
    decoder = language_model_of(model)
    names = {id(weight): name for name, weight in model.named_parameters()}
    unseen = {id(weight) for weight in [*decoder.parameters(), model.get_output_embeddings().weight]}
    errors = []
    for stored in _tensors_of(reader, adapter):
        if stored.name.startswith(f"blk.{len(decoder.layers)}.") and not stored.values.any():
            continue  # a last layer of zeros changes nothing
        try:
            weight, half = _trained_weight(model, stored.name, architecture)
        except (KeyError, AttributeError, IndexError):
            errors.append(TensorError(stored.name, "", stored.kind, 1, torch.inf, "the model has no such weight"))
            continue
        unseen.discard(id(weight))
        errors.append(_compare(stored, weights, names[id(weight)], half, architecture))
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


def _compare(stored: _Stored, weights: WeightReader, path: str, half: int | None, architecture: str) -> TensorError:
    """Return a tensor's error, and what the cause is if it would be right in another layout."""
    trained = _part(weights.trained(path), half)
    start = _part(weights.start(path), half)
    found = stored.values.squeeze()
    described = (stored.name, path, stored.kind, stored.rounding)
    if found.shape != trained.shape:
        cause = f"its shape is {list(found.shape)}, and the trained one's {list(trained.shape)}"
        return TensorError(*described, torch.inf, cause)

    expected = trained
    mistakes = {}
    if re.search(r"attn_[qk]\.", stored.name):
        head_size = language_model_of(weights.skeleton).layers[0].self_attn.head_dim
        permuted = _permuted(trained, head_size)
        if architecture in ROTATING_NEIGHBOURS:
            expected = permuted
            start = _permuted(start, head_size)
            mistakes["the q and k rows are not permuted, and llama.cpp rotates neighbouring rows"] = trained
        else:
            mistakes[f"the q and k rows are permuted, which {architecture}'s must not be"] = permuted
    elif architecture.startswith("gemma") and stored.name.endswith("norm.weight"):
        expected = trained + 1
        mistakes["Gemma's norms must have 1 added"] = trained
    if architecture in SCALED_QUERIES and SCALED_QUERIES[architecture] in stored.name:
        found = found * (expected.norm() / found.norm())  # `answers` checks the scale

    error = relative_error(found, expected)
    cause = next((cause for cause, wrong in mistakes.items() if relative_error(found, wrong) < error / 2), "")
    update = update_share(found, expected, start, stored.rounding)
    return TensorError(*described, error, cause, trained.numel(), update)


def _part(weight: Tensor, half: int | None) -> Tensor:
    """Return a weight, or one half of a fused stack."""
    return (weight if half is None else weight.chunk(2, dim=-2)[half]).squeeze()


def _permuted(rows: Tensor, head_size: int) -> Tensor:
    """Interleave the two halves of each head's rows."""
    return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(rows.shape)
