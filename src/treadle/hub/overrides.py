"""Checks `model.config`, and writes it into the JSON of a model's config.

transformers stores any key that it is given and ignores most, so a misspelt one would silently change nothing.
"""

import difflib
import json
import typing
from collections.abc import Collection, Mapping
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from treadle.hub.llada2 import is_llada2
from treadle.runtime.errors import InputError

KEY = "model.config"
PROTECTED = {
    **dict.fromkeys(["model_type", "architectures", "auto_map"], "name another model in model.name"),
    **dict.fromkeys(["dtype", "torch_dtype"], "set train.precision or output.dtype"),
    **dict.fromkeys(["attn_implementation", "_attn_implementation"], "set kernels.attention"),
    "quantization_config": "set lora.quantize",
}
LANGUAGE_MODEL = ("thinker_config", "text_config")  # where a model with towers keeps its decoder's keys
# Older configs spell `rope_parameters` as the other three.
ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
# The RoPE parameters that do not belong to one type of scaling.
ROPE_BASICS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved", "interleaved")
# Those that transformers reads and does not declare, each with a value of its type.
ROPE_EXTRAS = {"mscale": 1.0, "mscale_all_dim": 1.0, "truncate": True}
TYPE_NAMES = {bool: "true or false", int: "a number", float: "a number", str: "text"}


def overridden(stored: Mapping[str, Any], config: Any, overrides: Mapping[str, Any], path: str = KEY) -> dict[str, Any]:
    """Return `stored`, the JSON from which `config` was built, with the overrides in it."""
    changed = dict(stored)
    rope = getattr(config, "rope_parameters", None)
    for key, value in _nested(config, overrides).items():
        where = f"{path}.{key}"
        if key in PROTECTED:
            raise InputError(f"{where} cannot be overridden; {PROTECTED[key]}")
        if is_llada2(config):
            _check_known(key, stored, where)
            changed[key] = _check_type(value, stored[key], where)
        elif isinstance(getattr(config, key, None), PreTrainedConfig):
            inner = _check_mapping(value, where)
            changed[key] = overridden(_stored_part(changed, config, key), getattr(config, key), inner, where)
        elif key in ROPE_KEYS and rope:
            rope = _changed_rope(rope, key, value, path)
            changed = _with_rope(changed, rope)
        else:
            _check_known(key, _keys(config), where)
            name = config.attribute_map.get(key, key)
            changed[name] = _check_type(value, getattr(config, name, None), where)
            if key in changed:  # stored under both spellings
                changed[key] = changed[name]
    return changed


def check_in_effect(config: Any, overrides: Mapping[str, Any], path: str = KEY) -> None:
    """Refuse an override that the config's class has replaced, such as a window that another key turns off."""
    for key, value in _nested(config, overrides).items():
        found = getattr(config, key, None)
        if isinstance(found, PreTrainedConfig):
            check_in_effect(found, value, f"{path}.{key}")
        elif key in ROPE_KEYS and isinstance(value, Mapping):
            _check_original_length(config, value, path, key)
        elif key not in ROPE_KEYS and type(value) in TYPE_NAMES and found != value:
            switch = f"; set {path}.use_{key}: true as well" if hasattr(config, f"use_{key}") else "; remove it"
            raise InputError(f"{path}.{key} has no effect: {type(config).__name__} makes it {found}{switch}")


def _check_original_length(config: Any, rope: Mapping[str, Any], path: str, key: str) -> None:
    """Refuse an original length in the RoPE parameters if a key of that name beside them overrules it, as in Phi-3."""
    name = "original_max_position_embeddings"
    found = getattr(config, name, None)
    if name in rope and found not in (None, rope[name]):
        raise InputError(
            f"{path}.{key}.{name} has no effect: {type(config).__name__} makes it {found}; "
            f"set {path}.{name}: {rope[name]} as well"
        )


def _keys(config: Any) -> set[str]:
    return {*config.to_dict(), *config.attribute_map}


def _nested(config: Any, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
    """Move the language model's keys into its nested config, in a model that has one."""
    part = next((name for name in LANGUAGE_MODEL if isinstance(getattr(config, name, None), PreTrainedConfig)), None)
    if part is None:
        return overrides
    only_outside = _keys(config) - _keys(getattr(config, part)) - set(ROPE_KEYS)
    outer_keys = {*type(config).__dataclass_fields__, *only_outside, *PROTECTED, part}
    kept = {key: value for key, value in overrides.items() if key in outer_keys}
    moved = {key: value for key, value in overrides.items() if key not in outer_keys}
    if moved:
        kept[part] = {**moved, **_check_mapping(kept.get(part, {}), f"{KEY}.{part}")}
    return kept


def _stored_part(stored: Mapping[str, Any], config: Any, name: str) -> Mapping[str, Any]:
    """Return a nested config's JSON. Older files have its keys at the top, or leave them to their defaults."""
    return stored.get(name) or json.loads(getattr(config, name).to_json_string(use_diff=False))


def _check_known(key: str, known: Collection[str], where: str) -> None:
    if key not in known or key.startswith("_"):
        similar = difflib.get_close_matches(key, [name for name in known if name != key], n=1)
        advice = f"did you mean {similar[0]}?" if similar else "see its config.json for the keys"
        raise InputError(f"{where}: the model's config has no such key; {advice}")


def _check_type(value: Any, current: Any, where: str) -> Any:
    """Return the value, if it is of the same kind as the one that it replaces. transformers checks the finer types."""
    wanted = TYPE_NAMES.get(type(current))
    given = TYPE_NAMES.get(type(value))
    if wanted and given and wanted != given:
        raise InputError(f"{where}: should be {wanted}, not {json.dumps(value)}")
    return float(value) if isinstance(current, float) and isinstance(value, int) else value


def _check_mapping(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{where}: should be a mapping of keys, not {json.dumps(value)}")
    return value


def _is_per_layer_type(rope: Mapping[str, Any]) -> bool:
    return any(isinstance(inner, Mapping) for inner in rope.values())


def _changed_rope(rope: Mapping[str, Any], key: str, value: Any, path: str) -> dict[str, Any]:
    """Return the RoPE parameters with one override, in any of its spellings, merged in.

    Handed to transformers as it is, `rope_scaling` would replace them all, and so reset `rope_theta`.
    """
    if key in ROPE_BASICS:
        where = path
        given: Mapping[str, Any] = {key: value}
    else:
        where = f"{path}.{key}"
        given = {"rope_type": "default"} if value is None else _check_mapping(value, where)
    if not _is_per_layer_type(rope):
        return _merged_rope(rope, given, where)

    changed = dict(rope)
    for layer_type, inner in given.items():
        inside = f"{where}.{layer_type}"
        if layer_type not in rope:
            raise InputError(
                f"{inside}: this model has RoPE parameters for each type of layer; "
                f"set them in {path}.rope_parameters, under {' or '.join(rope)}"
            )
        changed[layer_type] = _merged_rope(rope[layer_type] or {}, _check_mapping(inner, inside), inside)
    return changed


def _with_rope(stored: Mapping[str, Any], rope: Mapping[str, Any]) -> dict[str, Any]:
    """Write the RoPE parameters in the spelling that the file has, which older programs may depend on."""
    rest = {name: value for name, value in stored.items() if name != "rope_scaling"}
    outside = {name: value for name, value in rope.items() if name in ROPE_KEYS}
    if "rope_parameters" in stored or _is_per_layer_type(rope):
        copies = {name: value for name, value in outside.items() if name in stored}
        return {**rest, **copies, "rope_parameters": rope}
    scaling = {name: value for name, value in rope.items() if name not in outside}
    return {**rest, **outside, "rope_scaling": None if scaling == {"rope_type": "default"} else scaling}


def _merged_rope(current: Mapping[str, Any], given: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Return the RoPE parameters after a change. A new type of scaling drops the old type's parameters."""
    given = {"rope_type" if name == "type" else name: value for name, value in given.items()}
    examples = dict(current) | _rope_examples()
    for name, value in given.items():
        _check_known(name, examples, f"{where}.{name}")
        if type(examples[name]) in TYPE_NAMES and type(value) not in TYPE_NAMES:
            raise InputError(f"{where}.{name}: should be {TYPE_NAMES[type(examples[name])]}, not {json.dumps(value)}")
    changes = {name: _check_type(value, examples[name], f"{where}.{name}") for name, value in given.items()}

    if changes.get("factor", 1) < 1:  # transformers only logs it
        raise InputError(f"{where}.factor: should be at least 1, as it is the new context over the original one")

    old_type = current.get("rope_type", "default")
    new_type = changes.get("rope_type", old_type)
    if new_type not in (old_type, "default", *ROPE_INIT_FUNCTIONS):
        raise InputError(f"{where}.rope_type: should be one of default, {', '.join(ROPE_INIT_FUNCTIONS)}")
    scaling_keys = [name for name in changes if name not in (*ROPE_BASICS, "rope_type")]
    if new_type == "default" and scaling_keys:
        raise InputError(f"{where}.{scaling_keys[0]} has no effect without a rope_type, such as linear or yarn")
    if new_type != old_type:
        current = {name: value for name, value in current.items() if name in ROPE_BASICS}
    return {**current, **changes}


def _rope_examples() -> dict[str, Any]:
    """Return a value of the right type for each RoPE parameter that transformers declares."""
    hints = typing.get_type_hints(RopeParameters)
    types = {name: next(iter(typing.get_args(hint)), hint) for name, hint in hints.items()}
    return {name: kind() for name, kind in types.items()} | ROPE_EXTRAS
