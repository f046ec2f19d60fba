"""Where each tensor of the stock class lies in a LLaDA2 folder. The one table serves loading and saving."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from treadle.models.stock import Model, stored_names, tensors_of
from treadle.models.weights.storage import Piece, Shape, TensorEntry
from treadle.runtime.errors import InputError

RENAMED = {
    "model.embed_tokens.": "model.word_embeddings.",
    **dict.fromkeys(["self_attn.q_proj.", "self_attn.k_proj.", "self_attn.v_proj."], "attention.query_key_value."),
    "self_attn.q_norm.": "attention.query_layernorm.",
    "self_attn.k_norm.": "attention.key_layernorm.",
    "self_attn.o_proj.": "attention.dense.",
    "e_score_correction_bias": "expert_bias",
}
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class _Place:
    """A part of a tensor of the stock class, and the stored rows that hold it."""

    name: str  # in the stock class
    offset: Shape
    key: str  # in the files
    start: int  # the first of its rows there
    shape: Shape


def _places(model: Model, merged: bool) -> Iterator[_Place]:
    """Yield the place of every tensor. With `merged` a layer's experts are stored as one stack, else one by one."""
    rows: dict[str, int] = {}
    names = stored_names(model)
    for name, tensor in tensors_of(model):
        stack, _, leaf = name.rpartition(".")
        if names[name] != name:
            continue
        if not stack.endswith(".mlp.experts"):
            key = next((name.replace(ours, theirs) for ours, theirs in RENAMED.items() if ours in name), name)
            yield _Place(name, (0,) * tensor.ndim, key, rows.get(key, 0), tuple(tensor.shape))
            rows[key] = rows.get(key, 0) + len(tensor)
            continue
        experts = len(tensor)
        height = tensor.shape[1] // len(STACKS[leaf])
        width = tensor.shape[2]
        for half, part in enumerate(STACKS[leaf]):
            if merged:
                yield _Place(name, (0, half * height, 0), f"{stack}.{part}", 0, (experts, height, width))
                continue
            for expert in range(experts):
                yield _Place(name, (expert, half * height, 0), f"{stack}.{expert}.{part}.weight", 0, (height, width))


def place(model: Model, entries: list[TensorEntry], folder: Path) -> dict[str, list[Piece]]:
    """Return the stored pieces of each tensor. The keys tell the experts' layout. None may be missing or left over."""
    stored = {entry.key: entry for entry in entries}
    places = list(_places(model, merged=any(key.endswith(".experts.down_proj") for key in stored)))
    shapes = {place.key: (place.start + place.shape[0], *place.shape[1:]) for place in places}
    if missing := shapes.keys() - stored.keys():
        raise InputError(f"model.name: {folder} has no tensor {min(missing)}")
    if unknown := stored.keys() - shapes.keys():
        raise InputError(f"model.name: {folder} has an unknown tensor {min(unknown)}")
    for key, shape in shapes.items():
        if stored[key].shape != shape:
            raise InputError(f"model.name: {key} is {stored[key].shape}, but its config says {shape}")
    return _pieces(places, lambda place: stored[place.key])


def arranged(model: Model, pieces: dict[str, list[Piece]], merged: bool) -> dict[str, list[Piece]]:
    """Return the pieces of a folder to be written in this layout. Each tensor keeps its file and its dtype."""
    return _pieces(list(_places(model, merged)), lambda place: pieces[place.name][0].entry)


def _pieces(places: list[_Place], like: Callable[[_Place], TensorEntry]) -> dict[str, list[Piece]]:
    pieces: dict[str, list[Piece]] = {}
    for place in places:
        entry = replace(like(place), key=place.key, shape=place.shape, start=place.start)
        pieces.setdefault(place.name, []).append(Piece(entry, place.offset))
    return pieces
