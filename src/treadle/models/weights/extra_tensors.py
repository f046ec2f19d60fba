"""Stored tensors that the model's class has no place for. Known kinds pass, and any other means a wrong config."""

import json
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from treadle.models.families.names import MULTI_TOKEN_LAYER_KEYS, TOWER_TENSOR_PATTERN, UNUSED_TENSOR_PATTERNS
from treadle.models.stock import Model
from treadle.models.weights.storage import TensorEntry
from treadle.runtime.errors import ModelSettingError
from treadle.runtime.file_names import EXTRA_TENSORS
from treadle.runtime.json_files import read_list


def check_extras(model: Model, spare: Sequence[TensorEntry], allowed: Sequence[str], folder: Path) -> None:
    """Refuse the spare tensors that are neither of a known kind nor match one of the `allowed` patterns."""
    known = re.compile("|".join(f"({pattern})" for pattern in _known_patterns(model)))
    allowed = [*allowed, *read_list(folder / EXTRA_TENSORS)]
    unknown = [
        entry.key
        for entry in spare
        if entry.dtype.is_floating_point  # the rest are counters and masks
        and not known.search(entry.key)
        and not any(fnmatchcase(entry.key, pattern) for pattern in allowed)
    ]
    if unknown:
        more = f" and {len(unknown) - 3:,} more" if unknown[3:] else ""
        patterns = json.dumps(_patterns_for(unknown))
        raise ModelSettingError.of(
            f"{folder} has tensors that its config has no place for: {', '.join(unknown[:3])}{more}.",
            "Correct its config.json, or override keys with model.config. If the model is meant to run without "
            f"them, set model.extra_tensors: {patterns}",
            without_recipe="Correct its config.json. If the model is meant to run without them, write this into a "
            f"file extra_tensors.json in that folder: {patterns}",
        )


def _known_patterns(model: Model) -> list[str]:
    patterns = [*UNUSED_TENSOR_PATTERNS, *(model._keys_to_ignore_on_load_unexpected or ())]
    text = model.config.get_text_config()
    if text is model.config:
        patterns.append(TOWER_TENSOR_PATTERN)
    for key in MULTI_TOKEN_LAYER_KEYS:
        for layer in range(getattr(text, key, None) or 0):
            patterns.append(rf"(^|\.)layers\.{text.num_hidden_layers + layer}\.")
    return patterns


def _patterns_for(keys: Sequence[str]) -> list[str]:
    """Return a short list of patterns that covers the keys: their names, or else their common start and end."""
    if len(keys) <= 3:
        return list(keys)
    parts = [key.split(".") for key in keys]
    start = _common_start(parts)
    end = _common_start([own[len(start) :][::-1] for own in parts])[::-1]
    return [".".join([*start, "*", *end])]


def _common_start(lists: list[list[str]]) -> list[str]:
    """Return the items with which all lists begin, leaving each list at least one more."""
    shortest = min(lists, key=len)
    count = 0
    while count < len(shortest) - 1 and all(own[count] == shortest[count] for own in lists):
        count += 1
    return shortest[:count]
