"""Adapters that were made on another class of the same model, in which its modules have other paths.

That is the decoder's own class for a model with towers, or the layout of an earlier version of transformers.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from transformers import core_model_loading as rules
from transformers.conversion_mapping import get_model_conversion_mapping

from treadle.models.lora.adapter_files import PEFT
from treadle.models.stock import Model, language_model_of
from treadle.runtime.errors import InputError

AFTER_MODULE = re.compile(r"\.(base_layer\.|lora_|token_adapter\.|weight$|bias$).*")  # in the key of a tensor


def key_mapping(model: Model, keys: Iterable[str]) -> dict[str, str]:
    """Return the patterns and replacements that turn an adapter's paths into the model's, as PEFT takes them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    paths = {module: path for path, module in modules.items()}
    decoder = paths[language_model_of(model)]
    head = paths[model.get_output_embeddings()]
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, rules.WeightRenaming)]
    mapping = {}
    for old in sorted(set(map(module_of, keys)) - modules.keys()):
        renamed = rules.rename_source_key(f"{old}.weight", renamings, [])[0].removesuffix(".weight")
        with_towers = head if old == "lm_head" else re.sub(r"^model(?=\.)", decoder, old)
        if new := next((path for path in (renamed, with_towers) if path in modules), None):
            old_start, new_start = _without_common_end(old, new)
            mapping[f"^{re.escape(old_start)}"] = new_start
    return dict(sorted(mapping.items(), key=lambda pair: -len(pair[0])))


def check_alpha_pattern(config: Mapping[str, Any], mapping: Mapping[str, str], folder: Path) -> None:
    """Refuse an `alpha_pattern` that has a path of the other class. It would match nothing, and so go unused."""
    for path in config.get("alpha_pattern") or ():
        if any(re.match(pattern, path) for pattern in mapping):
            raise InputError(
                f"{folder} was made on another class of the model, so {path} in its alpha_pattern matches no layer; "
                "shorten such paths to their ends, as in layers.0.mlp.up_proj"
            )


def mapped(key: str, mapping: Mapping[str, str]) -> str:
    """Return a key with the first pattern of a `key_mapping` that matches it applied."""
    name = key.removeprefix(PEFT)
    pattern = next((pattern for pattern in mapping if re.match(pattern, name)), None)
    return key if pattern is None else PEFT + re.sub(pattern, mapping[pattern], name)


def module_of(key: str) -> str:
    """Return the path of the module that a tensor in an adapter's file belongs to."""
    return AFTER_MODULE.sub("", key.removeprefix(PEFT))


def _without_common_end(old: str, new: str) -> tuple[str, str]:
    """Return the starts of two paths, up to and with the first part of the end that they share."""
    old_parts = old.split(".")
    new_parts = new.split(".")
    while min(len(old_parts), len(new_parts)) > 1 and old_parts[-2:] == new_parts[-2:]:
        old_parts.pop()
        new_parts.pop()
    return ".".join(old_parts) + ".", ".".join(new_parts) + "."
