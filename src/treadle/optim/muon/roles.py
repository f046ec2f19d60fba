"""Which weights get Muon and which AdamW. The module that owns a weight decides, never its number of dimensions."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from treadle.optim.adamw import decays
from treadle.optim.muon.blocks import MatrixBlocks

BY_DEFAULT = ("projections", "experts")
HEADS = {"lm_head", "embed_out", "score", "classifier", "head", "v_head", "value_head", "reward_head"}
WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|base_layer)\.|(?<=\.lora_[AB]\.)default\.")


def _in_turn(attention: Any, weight: Tensor) -> MatrixBlocks:
    keys = attention.num_key_value_heads * attention.head_dim
    return MatrixBlocks((len(weight) - 2 * keys, keys, keys))


def _by_head(attention: Any, weight: Tensor) -> MatrixBlocks:
    return MatrixBlocks((getattr(attention, "head_size", None) or attention.head_dim,) * 3)


# Fused query, key and value projections, by the attention's class and the weight's name in it. Others stay whole.
FUSED: dict[tuple[str, str], Callable[[Any, Tensor], MatrixBlocks]] = {
    ("Phi3Attention", "qkv_proj.weight"): _in_turn,
    ("Phi4MultimodalAttention", "qkv_proj.weight"): _in_turn,
    ("GPTNeoXAttention", "query_key_value.weight"): _by_head,
    ("BloomAttention", "query_key_value.weight"): _by_head,
    ("PersimmonAttention", "query_key_value.weight"): _by_head,
    ("GPT2Attention", "c_attn.weight"): lambda _, w: MatrixBlocks((len(w),) * (w.shape[1] // len(w)), columns=True),
    ("MultiheadAttention", "in_proj_weight"): lambda _, w: MatrixBlocks((len(w) // 3,) * 3),
}


@dataclass(frozen=True)
class Role:
    kind: str
    blocks: MatrixBlocks | None  # None: AdamW

    def __str__(self) -> str:
        return "adamw" if self.blocks is None else f"muon, {self.blocks}"


def plain_name(path: str) -> str:
    """Without the names that compilation, recomputation and PEFT put in."""
    return WRAPPERS.sub("", path)


def assign(
    model: nn.Module, include: Sequence[str] = (), exclude: Sequence[str] = (), split_fused: bool = True
) -> dict[str, Role]:
    """A role for each trained weight. `include` and `exclude` hold kinds and name patterns; `exclude` wins."""
    head = getattr(getattr(model, "get_output_embeddings", lambda: None)(), "weight", None)
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    words = {len(table) for table in tables}
    roles = {}
    used = set()
    for path, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        name = plain_name(path)
        kind = "embeddings" if weight in tables else "heads" if weight is head else _kind(model, path, weight, words)
        hits = {word for word in (*include, *exclude) if word == kind or _matches(name, word)}
        possible = kind != "vectors" and (weight.ndim == 2 or kind in ("experts", "convolutions"))
        used |= hits if possible else hits & set(exclude)
        wanted = possible and (kind in BY_DEFAULT or hits & set(include)) and not hits & set(exclude)
        blocks = (
            blocks_of(model, path)
            if split_fused and kind in BY_DEFAULT
            else MatrixBlocks(flatten=kind == "convolutions")
        )
        roles[name] = Role(kind, blocks if wanted else None)
    kinds = ", ".join(sorted({role.kind for role in roles.values()} - {"vectors"}))
    for key, given in (("include", include), ("exclude", exclude)):
        if unused := [word for word in given if word not in used]:
            raise ValueError(f"{key}: {unused[0]} matches no trained matrix; the kinds here are {kinds}")
    if all(role.blocks is None for role in roles.values()):
        raise ValueError(
            f"include: no trained weight would get Muon; name one of the kinds here ({kinds}) or use AdamW"
        )
    return roles


def summary(roles: Mapping[str, Role], muon: bool) -> str:
    counts = Counter(role.kind for role in roles.values() if (role.blocks is not None) == muon)
    return ", ".join(f"{kind} {count}" for kind, count in counts.items()) or "nothing"


def blocks_of(model: nn.Module, path: str) -> MatrixBlocks:
    weight = model.get_parameter(path)
    (*parents, leaf) = path.split(".")
    if weight.ndim == 3:
        stack: Any = model.get_submodule(".".join(parents))
        if leaf != "gate_up_proj":
            return MatrixBlocks()
        columns = getattr(stack, "is_transposed", _is(stack, "Llama4TextExperts"))
        half = weight.shape[2 if columns else 1] // 2 if getattr(stack, "is_concatenated", True) else 1
        return MatrixBlocks((half, half), columns)
    if path.endswith(".gate_up_proj.weight"):
        return MatrixBlocks((len(weight) // 2,) * 2)
    for (owner, ending), blocks in FUSED.items():
        if f".{path}".endswith(f".{ending}"):
            attention = model.get_submodule(path.removesuffix(ending).rstrip("."))
            if _is(attention, owner):
                return blocks(attention, weight)
    return MatrixBlocks()


def _kind(model: nn.Module, path: str, weight: Tensor, words: set[int]) -> str:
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
    if HEADS & set(parents) or (len(weight) in words and not any(map(str.isdigit, parents))):
        return "heads"
    for depth, part in enumerate(parents):
        if part in ("gate", "router") and hasattr(model.get_submodule(".".join(parents[:depth])), "experts"):
            return "routers"
    if weight.ndim == 3 and "expert" in f"{type(module).__name__.lower()} {path}":
        return "experts"
    return "projections" if _is(module, "Linear", "Conv1D", "MultiheadAttention") and weight.ndim == 2 else "others"


def _is(module: nn.Module, *classes: str) -> bool:
    """By name, so that transformers need not be installed."""
    return any(base.__name__ in classes for base in type(module).__mro__)


def _matches(name: str, pattern: str) -> bool:
    """Whole parts of the name: `q_proj`, `layers.0` or `layers.*.mlp`."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
