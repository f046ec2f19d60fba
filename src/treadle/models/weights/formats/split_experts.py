"""Stacks of experts that a quantiser has split into linear layers, under names that transformers has no rule for.

llm-compressor does so for Llama 4 and Qwen3-VL, and Unsloth for gpt-oss. They are joined under the stock model's keys,
which an export then has.
"""

import re
from collections import defaultdict
from dataclasses import replace

from treadle.models.stock import Model
from treadle.models.weights.formats.encoding import Assembled
from treadle.models.weights.formats.layers import Layer, layers_in
from treadle.models.weights.formats.stored_tensors import check_shape, damaged, swapped
from treadle.models.weights.storage import Piece, TensorEntry, extent

EXPERT_KEYS = (
    re.compile(r"(?P<stack>.*\.experts)\.(?P<expert>\d+)\.(?P<part>gate|up|gate_up|down)_proj\.(?P<kind>weight|bias)"),
    re.compile(r"(?P<stack>.*\.experts)\.(?P<part>gate_up|down)_projs\.(?P<expert>\d+)\.(?P<kind>weight|bias)"),
)
WRAPPED_ROUTER = ".router.linear."  # Unsloth's gpt-oss

Experts = dict[int, TensorEntry]


def with_stacked_experts(entries: list[TensorEntry], model: Model) -> list[TensorEntry]:
    """Return the entries with one for each stack in place of its experts' own."""
    stack = next(layer for layer in layers_in(model) if layer.is_stack)
    concatenated = getattr(model.get_submodule(stack.weight.rpartition(".")[0]), "is_concatenated", True)
    parts: dict[str, dict[str, Experts]] = defaultdict(lambda: defaultdict(dict))  # by the stack's key and the part
    others = []
    for entry in entries:
        match = next(filter(None, (pattern.fullmatch(entry.key) for pattern in EXPERT_KEYS)), None)
        if match is None or (match["part"] in ("gate", "up") and not concatenated):
            others.append(_with_stock_router(entry))
            continue
        name = "down_proj" if match["part"] == "down" else "gate_up_proj"
        suffix = "_bias" if match["kind"] == "bias" else ""
        parts[f"{match['stack']}.{name}{suffix}"][match["part"]][int(match["expert"])] = entry
    return others + [_stacked(key, own, stack) for key, own in parts.items()]


def _with_stock_router(entry: TensorEntry) -> TensorEntry:
    if WRAPPED_ROUTER not in entry.key:
        return entry
    encoding = Assembled([Piece(entry, (0,) * len(entry.shape))])
    return replace(entry, key=entry.key.replace(WRAPPED_ROUTER, ".router."), encoding=encoding)


def _stacked(key: str, parts: dict[str, Experts], stack: Layer) -> TensorEntry:
    """Return the entry of a stack, in which each expert's gate comes before its up projection."""
    first = next(entry for experts in parts.values() for entry in experts.values())
    count = max(max(experts) for experts in parts.values()) + 1
    pieces = []
    for half, part in enumerate(sorted(parts)):
        for expert in range(count):
            if expert not in parts[part]:
                raise damaged(f"expert {expert} of {key} is missing")
            entry = parts[part][expert]
            check_shape(entry, first.shape)
            pieces.append(Piece(entry, (expert, half * entry.shape[0], *(0 for _ in entry.shape[1:]))))
    whole = replace(first, key=key, shape=extent(pieces), encoding=Assembled(pieces))
    return swapped(whole) if stack.input_dim == -2 and len(whole.shape) == 3 else whole
