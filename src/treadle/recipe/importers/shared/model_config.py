"""Imports other tools' changes to a model's config as `model.config`."""

import json
import math
from pathlib import Path
from typing import Any

from treadle.recipe.importers.key_tracker import KeyTracker
from treadle.recipe.importers.value_types import one_of
from treadle.runtime.errors import first_line

ROPE_TYPES = one_of("linear", "dynamic", "yarn", "llama3", none=None, false=None)
# These name a model's code and its files. They are no setting of the model.
BOOKKEEPING = {
    "architectures",
    "auto_map",
    "model_type",
    "transformers_version",
    "dtype",
    "torch_dtype",
    "_name_or_path",
}


def overrides(tracker: KeyTracker, key: str) -> dict[str, Any]:
    """Copy a mapping of overrides to `model.config`, and return it."""
    if config := tracker.take_mapping(key, "model.config"):
        tracker.settings["model.config"] = tracker.settings.get("model.config", {}) | config
    return config


def rope_scaling(tracker: KeyTracker, key: str) -> None:
    """Scale RoPE as LLaMA-Factory does: by the least whole factor that covers `data.max_length`."""
    if not (rope_type := tracker.take(key, "model.config", ROPE_TYPES)):
        return
    try:
        config = read_config(tracker.settings["model.name"], tracker.settings.get("model.revision"))
        current = config.get("rope_parameters") or config.get("rope_scaling") or {}
        original = int(current.get("original_max_position_embeddings") or config["max_position_embeddings"])
        factor = float(math.ceil(tracker.settings["data.max_length"] / original))
    except Exception as error:  # the hub client's errors share no base class
        tracker.refuse(
            key,
            f"its factor needs max_position_embeddings from the model's config.json ({first_line(error)}); "
            f"give the scaling, as in 'model.config={{rope_scaling: {{rope_type: {rope_type}, factor: 4.0}}}}'",
        )
        return
    if factor <= 1:
        tracker.drop(key, f"cutoff_len is within the model's {original:,} positions, so LLaMA-Factory does not scale")
        return
    scaling = {"rope_type": rope_type, "factor": factor}
    if rope_type != "linear":
        scaling["original_max_position_embeddings"] = original
    if rope_type == "llama3":
        scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    tracker.settings["model.config"] = {"rope_scaling": scaling, "max_position_embeddings": int(original * factor)}


def separate_config(tracker: KeyTracker, key: str, path: str) -> None:
    """Import a config that is kept apart from the weights, as its differences from theirs."""
    model = tracker.settings["model.name"]
    try:
        wanted = read_config(path)
        stored = read_config(model)
    except Exception as error:  # the hub client's errors share no base class
        tracker.approximate(
            key, f"the config beside the weights is used: the two cannot be compared ({first_line(error)})"
        )
        return
    changed = {name: value for name, value in wanted.items() if name not in BOOKKEEPING and value != stored.get(name)}
    if changed:
        tracker.take(key, "model.config", tracker.path)
        tracker.settings["model.config"] = changed


def read_config(model: str, revision: str | None = None) -> dict[str, Any]:
    """Read a JSON file, or the `config.json` of a folder or a hub model. No code of the model's is run."""
    path = Path(model)
    if path.is_dir():
        path /= "config.json"
    elif not path.is_absolute():
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(model, "config.json", revision=revision))
    return dict(json.loads(path.read_bytes()))
