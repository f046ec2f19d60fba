"""Where each stored tensor belongs in the model in memory, by transformers' own conversion rules."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as rules
from transformers.conversion_mapping import get_model_conversion_mapping

from treadle.hub.llada2 import is_llada2
from treadle.models.stock import Model, stored_names, tensors_of
from treadle.models.weights import llada2
from treadle.models.weights.formats.layers import layers_in
from treadle.models.weights.formats.split_experts import with_stacked_experts
from treadle.models.weights.formats.stored_model import ACTIVATION_SCALES
from treadle.models.weights.storage import Piece, TensorEntry, extent
from treadle.runtime.errors import InputError, ModelSettingError

Placed = dict[str, list[Piece]]


def place(
    model: Model, entries: list[TensorEntry], folder: Path, quantised: bool
) -> tuple[Placed | None, list[TensorEntry]]:
    """Return what `place_entries` does, also for the layouts that transformers has no rules for."""
    if is_llada2(model.config):
        return llada2.place(model, entries, folder), []
    placed, spare = place_entries(model, entries)
    if not quantised:
        return placed, spare
    if placed is not None and any(layer.is_stack and layer.weight not in placed for layer in layers_in(model)):
        placed, spare = place_entries(model, with_stacked_experts(entries, model))
    return placed, [entry for entry in spare if not ACTIVATION_SCALES.search(entry.key)]


def by_stored_name(model: Model, placed: Placed, folder: Path) -> Placed:
    """Return the pieces by stored name, in which tied weights are one. Check that every weight has all of its own."""
    pieces: Placed = defaultdict(list)
    for path, name in stored_names(model).items():
        pieces[name] += placed.get(path, [])
    for name, weight in model.named_parameters():
        if not pieces[name]:
            raise InputError(
                f"model.name: {folder} has no tensor for {name}. Check that its files are whole, and that its "
                "config.json and any model.config describe them"
            )
        for entry in (piece.entry for piece in pieces[name]):
            if weight.is_floating_point() and not entry.dtype.is_floating_point:
                raise InputError(
                    f"model.name: {entry.key} is {entry.dtype}, and nothing in {folder} says how to decode it. "
                    "Check that its files are whole, and that its config.json has its quantization_config"
                )
        if extent(pieces[name]) != weight.shape:
            raise ModelSettingError.of(
                f"{name} is {extent(pieces[name])}, but its config says {(*weight.shape,)}.",
                "Correct its config.json, or override keys with model.config",
                without_recipe="Correct its config.json",
            )
    return {name: own for name, own in pieces.items() if own}


def stored_untied(model: Model, placed: Placed) -> bool:
    """Return whether weights that the config ties are stored with different values. As in transformers, those win."""
    pairs = [(path, name) for path, name in stored_names(model).items() if path != name]
    rows = (slice(0, 1024),)
    return any(
        not torch.equal(placed[path][0].entry.read(rows), placed[name][0].entry.read(rows))
        for path, name in pairs
        if path in placed and name in placed
    )


def place_entries(model: Model, entries: list[TensorEntry]) -> tuple[Placed | None, list[TensorEntry]]:
    """Return the pieces of each of the model's tensors, by path, and the entries that the model has no place for.

    The pieces are None if a tensor needs a conversion that pieces cannot express.
    """
    transforms = get_model_conversion_mapping(model)
    renamings = [rule for rule in transforms if isinstance(rule, rules.WeightRenaming)]
    converters = [rule for rule in transforms if isinstance(rule, rules.WeightConverter)]
    tensors = dict(tensors_of(model))
    placed: dict[str, list[Piece]] = {}
    spare = []
    to_convert: dict[str, dict[str, list[TensorEntry]]] = defaultdict(lambda: defaultdict(list))  # by path and pattern
    for entry in sorted(entries, key=lambda entry: rules.dot_natural_key(entry.key)):
        path, pattern = rules.rename_source_key(entry.key, renamings, converters, model.base_model_prefix, tensors)
        if path not in tensors and entry.key in tensors:
            path = entry.key
            pattern = None
        if path not in tensors:
            spare.append(entry)
        elif pattern is None:
            placed[path] = [Piece(entry, (0,) * len(entry.shape))]
        else:
            to_convert[path][pattern].append(entry)
    for path, groups in to_convert.items():
        converter = next(rule for rule in converters if set(groups) <= set(rule.source_patterns))
        pieces = _converted(converter, groups, tensors[path])
        if pieces is None:
            return None, spare
        placed[path] = pieces
    return placed, spare


def _converted(converter: Any, groups: dict[str, list[TensorEntry]], target: Tensor) -> list[Piece] | None:
    """Express a converter as pieces, if it stacks experts or transposes one stack."""
    operations = converter.operations
    kinds = [type(operation).__name__ for operation in operations]
    if kinds in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]) and not operations[0].dim:
        ordered = [groups[pattern] for pattern in converter.source_patterns if pattern in groups]
        return _stacked(ordered, operations[-1].dim)
    entry, *others = (entry for group in groups.values() for entry in group)
    one_stack = not others and len(entry.shape) == 3
    if kinds == ["Transpose"] and one_stack and getattr(operations[0], "check_dims", False):
        # Qwen3-VL's experts. As transformers does, take the stack for transposed unless its shape is right.
        if entry.shape != target.shape:
            experts, rows, columns = entry.shape
            entry = replace(entry, shape=(experts, columns, rows), stored_transposed=True)
        return [Piece(entry, (0, 0, 0))]
    return None


def _stacked(groups: list[list[TensorEntry]], dim: int) -> list[Piece]:
    """Stack each group along a new first dimension, and lay the groups side by side along `dim`."""
    pieces = []
    start = 0
    for group in groups:
        for index, entry in enumerate(group):
            offset = [index] + [0] * len(entry.shape)
            offset[dim] += start
            pieces.append(Piece(entry, tuple(offset)))
        start += pieces[-1].size[dim]
    return pieces
