"""Where each stored tensor belongs in the model in memory, by transformers' own conversion rules."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import core_model_loading as rules
from transformers.conversion_mapping import get_model_conversion_mapping

from treadle.models.stock import Model, tensors_of
from treadle.models.weights.storage import Piece, TensorEntry


def place_entries(model: Model, entries: list[TensorEntry]) -> tuple[dict[str, list[Piece]] | None, list[TensorEntry]]:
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
