"""Which weights get Muon and which AdamW. It depends on the module that owns a weight, not on its shape alone."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from treadle.models.families.names import FUSED_QKV_LAYOUTS, ROUTERS
from treadle.optim.adamw import decays
from treadle.optim.muon.blocks import MatrixBlocks

MUON_KINDS = ("projections", "experts")  # the kinds of weight that get Muon unless they are excluded
HEAD_NAMES = {"lm_head", "embed_out", "score", "classifier", "head", "v_head", "value_head", "reward_head"}
WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|base_layer)\.|(?<=\.lora_[AB]\.)default\.")


def _concatenated_qkv(attention: Any, weight: Tensor) -> MatrixBlocks:
    """Split all queries, then all keys, then all values."""
    keys = attention.num_key_value_heads * attention.head_dim
    return MatrixBlocks((len(weight) - 2 * keys, keys, keys))


def _interleaved_qkv(attention: Any, weight: Tensor) -> MatrixBlocks:
    """Split a query, a key and a value for each head in turn."""
    return MatrixBlocks((getattr(attention, "head_size", None) or attention.head_dim,) * 3)


def _gpt2_qkv(attention: Any, weight: Tensor) -> MatrixBlocks:
    """Split a weight that is stored as [inputs, outputs] into square blocks."""
    inputs, outputs = weight.shape
    return MatrixBlocks((inputs,) * (outputs // inputs), columns=True)


def _equal_thirds(attention: Any, weight: Tensor) -> MatrixBlocks:
    return MatrixBlocks((len(weight) // 3,) * 3)


# How to split a fused QKV projection, for each value of `FUSED_QKV_LAYOUTS`.
QKV_SPLITS: dict[str, Callable[[Any, Tensor], MatrixBlocks]] = {
    "concatenated": _concatenated_qkv,
    "interleaved": _interleaved_qkv,
    "columns": _gpt2_qkv,
    "thirds": _equal_thirds,
}


@dataclass(frozen=True)
class Role:
    """The kind of a weight, and how it is optimised."""

    kind: str
    blocks: MatrixBlocks | None  # the matrices that Muon finds in it, or None for AdamW

    def __str__(self) -> str:
        return "adamw" if self.blocks is None else f"muon, {self.blocks}"


def plain_name(path: str) -> str:
    """Return a parameter's name without the parts that `torch.compile`, activation checkpointing and PEFT add."""
    return WRAPPERS.sub("", path)


def assign(
    model: nn.Module, include: Sequence[str] = (), exclude: Sequence[str] = (), split_fused: bool = True
) -> dict[str, Role]:
    """Return the role of each trained weight. `include` and `exclude` hold kinds and name patterns; `exclude` wins."""
    get_head = getattr(model, "get_output_embeddings", None)
    head = getattr(get_head(), "weight", None) if get_head else None
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    vocabulary_sizes = {len(table) for table in embeddings}
    roles = {}
    used = set()
    for path, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        name = plain_name(path)
        if weight in embeddings:
            kind = "embeddings"
        elif weight is head:
            kind = "heads"
        else:
            kind = _kind(model, path, weight, vocabulary_sizes)
        included = {pattern for pattern in include if pattern == kind or _matches(name, pattern)}
        excluded = {pattern for pattern in exclude if pattern == kind or _matches(name, pattern)}
        is_matrix = kind != "vectors" and (weight.ndim == 2 or kind in ("experts", "convolutions"))
        used |= excluded
        if is_matrix:
            used |= included
        if not is_matrix or excluded or not (kind in MUON_KINDS or included):
            blocks = None
        elif split_fused and kind in MUON_KINDS:
            blocks = blocks_of(model, path)
        else:
            blocks = MatrixBlocks(flatten=kind == "convolutions")
        roles[name] = Role(kind, blocks)

    kinds = ", ".join(sorted({role.kind for role in roles.values()} - {"vectors"}))
    for key, patterns in (("include", include), ("exclude", exclude)):
        if unused := [pattern for pattern in patterns if pattern not in used]:
            raise ValueError(f"{key}: {unused[0]} matches no trained matrix; the kinds here are {kinds}")
    if all(role.blocks is None for role in roles.values()):
        raise ValueError(
            f"include: no trained weight would get Muon; name one of the kinds here ({kinds}) or use AdamW"
        )
    return roles


def summary(roles: Mapping[str, Role], muon: bool) -> str:
    """Count by kind the weights that get Muon, or with `muon=False` those that get AdamW."""
    counts = Counter(role.kind for role in roles.values() if (role.blocks is not None) == muon)
    return ", ".join(f"{kind} {count}" for kind, count in counts.items()) or "nothing"


def blocks_of(model: nn.Module, path: str) -> MatrixBlocks:
    """Return how the weight at `path` splits: into gate and up, into query, key and value, or not at all."""
    weight = model.get_parameter(path)
    *parents, leaf = path.split(".")
    if weight.ndim == 3:
        stack: Any = model.get_submodule(".".join(parents))
        if leaf != "gate_up_proj":
            return MatrixBlocks()
        columns = getattr(stack, "is_transposed", _is_instance(stack, "Llama4TextExperts"))
        if not getattr(stack, "is_concatenated", True):  # gate and up are interleaved
            return MatrixBlocks((1, 1), columns)
        half = weight.shape[2 if columns else 1] // 2
        return MatrixBlocks((half, half), columns)
    if path.endswith(".gate_up_proj.weight"):
        return MatrixBlocks((len(weight) // 2,) * 2)
    for (class_name, ending), layout in FUSED_QKV_LAYOUTS.items():
        if f".{path}".endswith(f".{ending}"):
            attention = model.get_submodule(path.removesuffix(ending).rstrip("."))
            if _is_instance(attention, class_name):
                return QKV_SPLITS[layout](attention, weight)
    return MatrixBlocks()


def _kind(model: nn.Module, path: str, weight: Tensor, vocabulary_sizes: set[int]) -> str:
    """Return the kind of a weight that is neither an embedding table nor the declared output head."""
    parents = path.split(".")[:-1]
    module = model.get_submodule(".".join(parents))
    if not decays(path, weight.ndim):
        return "vectors"
    if isinstance(module, nn.modules.conv._ConvNd):
        return "convolutions" if len(weight) > 1 else "vectors"
    if min(weight.shape[-2:]) == 1:
        return "vectors"
    if ".lora_" in f".{path}" or "_lora_" in path.rpartition(".")[2]:
        return "lora"
    if "patch_embed" in path:
        return "convolutions"
    in_a_layer = any(part.isdigit() for part in parents)
    if HEAD_NAMES & set(parents) or (len(weight) in vocabulary_sizes and not in_a_layer):
        return "heads"
    for depth, part in enumerate(parents):
        if part in ROUTERS and hasattr(model.get_submodule(".".join(parents[:depth])), "experts"):
            return "routers"
    if weight.ndim == 3 and "expert" in f"{type(module).__name__.lower()} {path}":
        return "experts"
    return (
        "projections"
        if _is_instance(module, "Linear", "Conv1D", "MultiheadAttention") and weight.ndim == 2
        else "others"
    )


def _is_instance(module: nn.Module, *classes: str) -> bool:
    """Return whether a module is of one of these classes.

    It goes by name, so that transformers need not be installed.
    """
    return any(base.__name__ in classes for base in type(module).__mro__)


def _matches(name: str, pattern: str) -> bool:
    """Return whether a pattern, such as `q_proj`, `layers.0` or `layers.*.mlp`, matches whole parts of a name."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
