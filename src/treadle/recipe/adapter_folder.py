"""A PEFT adapter's folder as a model's name. It stands for the adapter's base model, with `adapter` set to it."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from treadle.recipe.adapter_config import largest_rank, read_adapter_config
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG_OVERRIDES,
    EXPORT_STAMP,
    EXTRA_TENSORS,
    PROMPTING,
    QUANTISED,
)
from treadle.runtime.json_files import read_list, read_object

# Beside the rank, the keys of `lora` that decide what an adapter's tensors compute, with their names in PEFT.
PEFT_KEYS = {"alpha": "lora_alpha", "rslora": "use_rslora", "dora": "use_dora"}
IN_LAYER = re.compile(r"[^.]+\.(?P<layer>\d+)\..+")  # the end of a path, from its list of layers on
# The key of an adapter's tensor. Its group is the adapted module's path.
ADAPTED_MODULE = re.compile(r"(.+?)(?:\.base_layer)*\.lora_(?:A\.weight|embedding_A)$")
OTHER_MODELS = ("teacher", "reference")  # keys of `objective`


# Takes a name on the hub and a revision. Returns the downloaded folder if that is an adapter.
DownloadAdapter = Callable[[str, str | None], Path | None]


def with_adapters_resolved(tree: dict[str, Any], download: DownloadAdapter | None) -> dict[str, Any]:
    """Return a recipe's tree in which no model's name is an adapter. Bad values are left to validation."""
    tree = dict(tree)
    if isinstance(model := tree.get("model"), dict):
        tree["model"] = model = _resolved(model, "model", download)
        if isinstance(tree.get("lora"), dict) and isinstance(adapter := model.get("adapter"), str):
            tree["lora"] = _going_on_from(Path(adapter), tree["lora"])
    if isinstance(objective := tree.get("objective"), dict):
        named = [key for key in OTHER_MODELS if objective.get(key) not in (None, "start", "base")]
        tree["objective"] = objective | {key: _resolved(objective[key], f"objective.{key}", download) for key in named}
    return tree


def is_adapter(folder: Path) -> bool:
    """Return whether the folder holds an adapter. One that was merged in place is a whole model."""
    if not os.path.isfile(folder / ADAPTER_CONFIG):  # noqa: PTH113 (never raises)
        return False
    return not any(folder.glob("model*.safetensors")) and not any(folder.glob("pytorch_model*.bin"))


def base_of(folder: Path, moved_to: str | None = None) -> dict[str, Any]:
    """Return the `model` section of an adapter's base model, as it was in training."""
    config = read_adapter_config(folder)
    name = moved_to or config.get("base_model_name_or_path")
    if not name:
        raise InputError(f"{folder / ADAPTER_CONFIG} names no base model; set its base_model_name_or_path")
    if os.path.isabs(name) and not os.path.exists(name):  # noqa: PTH110, PTH117 (never raises)
        raise InputError(
            f"{folder} is an adapter for {name}, and there is no such folder. If it has moved, ask the result of "
            f"`treadle export RUN --model PLACE --out DIR`, or set base_model_name_or_path in a copy's {ADAPTER_CONFIG}"
        )
    return {
        "name": os.path.abspath(name) if os.path.isdir(name) else name,  # noqa: PTH100, PTH112 (as PEFT finds it)
        "revision": None if moved_to else config.get("revision"),
        "config": read_object(folder / CONFIG_OVERRIDES),
        "extra_tensors": unused_tensors_of(folder),
    }


def unused_tensors_of(folder: Path) -> list[str]:
    """Return the `model.extra_tensors` of the run that exported this folder."""
    # A format-1 run ignored every extra tensor, and its exports have no record of their prompting.
    is_format_1 = (folder / EXPORT_STAMP).is_file() and not (folder / PROMPTING).is_file()
    return ["*"] if is_format_1 else read_list(folder / EXTRA_TENSORS)


def lora_of(folder: Path, key: str) -> dict[str, Any]:
    """Return the `lora` section that describes an adapter. `key` is the recipe's key that names its folder."""
    if not (folder / ADAPTER_CONFIG).is_file():
        raise InputError(
            f"{key}: {folder} has no {ADAPTER_CONFIG}. Give the adapter's own folder, which in a run folder is model/"
        )
    config = read_adapter_config(folder)
    if config["peft_type"] != "LORA":
        raise InputError(
            f"{key}: {folder}, whose peft_type is {config['peft_type']!r}, is not a LoRA adapter; "
            "merge it with PEFT's merge_and_unload, and name the result"
        )
    lora = {ours: config[theirs] for ours, theirs in PEFT_KEYS.items() if config.get(theirs) is not None}
    return lora | {
        "rank": largest_rank(config),
        "targets": _adapted_modules(folder, key, some_layers=config.get("layers_to_transform") is not None),
        "modules_to_save": config.get("modules_to_save") or [],
        "quantize": read_object(folder / QUANTISED).get("quantize"),
        "init": str(folder),
    }


def _resolved(model: Any, key: str, download: DownloadAdapter | None) -> Any:
    """Return a model's settings, with its base model as the name if the name is an adapter."""
    given = {"name": model} if isinstance(model, str) else model
    name = given.get("name") if isinstance(given, dict) else None
    if not isinstance(name, str):
        return model
    folder: Path | None = Path(name)
    if not Path(name).is_absolute():
        folder = download(name, given.get("revision")) if download else None
    if folder is None or not is_adapter(folder):
        return model
    if given.get("adapter"):
        raise InputError(f"{key}.name: {name} is an adapter already, and a model takes only one; remove {key}.adapter")
    read_adapter_config(folder)  # the advice below would not mend a bad value
    try:
        base = base_of(folder)
    except InputError as error:
        raise InputError(
            f"{key}.name: {error}. Or give the base as {key}.name, and this folder as {key}.adapter"
        ) from None
    settings = base | {
        own: value for own, value in given.items() if value not in (None, [], ()) and own not in ("name", "revision")
    }
    if isinstance(settings["config"], dict):
        settings["config"] = base["config"] | settings["config"]
    return settings | {"adapter": str(folder)}


def _going_on_from(folder: Path, lora: dict[str, Any]) -> dict[str, Any]:
    """Return the `lora` section that trains an adapter further: its own settings, and what the recipe adds to them."""
    if lora.get("init") not in (None, str(folder)):
        raise InputError(f"lora.init: the model has the adapter {folder} already, which is trained further; remove it")
    own = lora_of(folder, "model.name")
    settings = own | {key: value for key, value in lora.items() if value is not None or key == "quantize"}
    for key in ("targets", "modules_to_save"):
        names = [settings[key]] if isinstance(settings[key], str) else settings[key]
        if isinstance(names, list | tuple):
            settings[key] = [*names, *(name for name in own[key] if name not in names)]
    return settings


def _adapted_modules(folder: Path, key: str, some_layers: bool) -> list[str]:
    """Return the targets that an adapter has tensors for, since its `target_modules` may be a pattern.

    They are kinds of module, such as `q_proj`. One that skips layers is named for each, as in `layers.3.mlp.up_proj`.
    """
    file = folder / ADAPTER_WEIGHTS
    if not file.is_file() and file.with_suffix(".bin").is_file():
        raise InputError(f"{key}: {file.with_suffix('.bin')} is a pickle; load it with PEFT, and save it again")
    try:
        with safe_open(file, "np") as tensors:
            paths = [match[1] for match in map(ADAPTED_MODULE.match, tensors.keys()) if match]
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{key}: cannot read {file} ({first_line(error)}). Save the adapter again with PEFT's save_pretrained"
        ) from None
    paths_by_kind = defaultdict(list)
    for path in paths:
        paths_by_kind[path.rpartition(".")[2]].append(path)
    targets: set[str] = set()
    for kind, own in paths_by_kind.items():
        in_layers = [match for match in map(IN_LAYER.search, own) if match]
        layers = {int(match["layer"]) for match in in_layers}
        skips_layers = some_layers or layers != set(range(len(layers)))
        targets |= {match[0] for match in in_layers} if skips_layers and len(in_layers) == len(own) else {kind}
    return sorted(targets)
