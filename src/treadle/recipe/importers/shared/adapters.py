"""Imports the keys that all these tools take from PEFT: LoRA's targets, quantised bases and earlier adapters."""

import re
from pathlib import Path

from treadle.recipe.importers.key_tracker import KeyTracker
from treadle.recipe.importers.value_types import anything, commas, number, texts
from treadle.recipe.parse import read_mapping
from treadle.runtime.file_names import ADAPTER_CONFIG

# A pattern is tried on these names, since there is no model to try it on.
DECODER_PREFIXES = ("model", "model.language_model", "language_model.model", "model.text_model", "thinker.model")
LINEARS = (*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down")))
ADAPTER_CONFIG_KEYS = {
    "r": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "use_rslora": "rslora",
    "use_dora": "dora",
}
WITH_REFERENCE = ("asft", "dpo", "ipo", "kto")
WITHOUT_DROPOUT = ("dpo", "ipo", "simpo", "orpo", "kto", "grpo")


def targets(tracker: KeyTracker, key: str) -> list[str]:
    """Return `lora.targets` for PEFT's `target_modules`, which is endings of names or one regular expression."""
    given = tracker.take(key, "lora.targets", anything)
    if not isinstance(given, str) or re.fullmatch(r"[\w,. -]+", given):
        return ["all-linear" if name == "all" else name for name in tracker.take(key, "lora.targets", commas, [])]
    try:
        matched = [_matching_linears(given, layer) for layer in range(100)]
    except (re.error, RecursionError, OverflowError) as error:
        tracker.refuse(key, f"is not a regular expression: {error}")
        return []
    if not matched[0] or any(names != matched[0] for names in matched):
        tracker.refuse(key, "treadle adapts the same modules in every layer; list them, as in lora.targets=[q_proj]")
    if re.search("language_model|text_model|thinker", given):
        tracker.settings["towers.freeze"] = True  # their layers have the same endings
    tracker.approximate(key, "the pattern was tried on the usual names of layers; lora.targets has what it matched")
    return [name for name in LINEARS if name in matched[0]]


def _matching_linears(pattern: str, layer: int) -> set[str]:
    return {
        name
        for prefix in DECODER_PREFIXES
        for name in LINEARS
        if re.fullmatch(pattern, f"{prefix}.layers.{layer}.{name}")
    }


def experts(tracker: KeyTracker, key: str) -> list[str]:
    """Return `lora.targets` for PEFT's `target_parameters`."""
    if not (names := tracker.take(key, "lora.targets", texts)):
        return []
    if not all(re.search("experts|^(gate_up|down)_proj$", name) for name in names):
        tracker.refuse(key, "of bare parameters, treadle can adapt only stacked experts")
    tracker.approximate(key, "every matrix of every layer's experts is adapted")
    return ["experts"]


def dropout(tracker: KeyTracker, key: str, default: float = 0) -> None:
    """Import LoRA's dropout, or switch it off for an objective that runs without dropout."""
    if tracker.copy(key, "lora.dropout", number, default) and tracker.settings["objective.name"] in WITHOUT_DROPOUT:
        tracker.settings["lora.dropout"] = 0
        tracker.approximate(key, f"{tracker.settings['objective.name']} runs without dropout")


def quantise(tracker: KeyTracker, key: str, bits: int) -> None:
    """Import the quantisation of the base model to `bits` bits."""
    if bits == 4:
        tracker.settings["lora.quantize"] = "nf4"
        tracker.approximate(key, "nf4 with 16-bit scales in place of double quantisation, and for stacked experts too")
    elif bits == 8:
        tracker.approximate(key, "the base is not quantised, which takes more memory; lora.quantize=nf4 takes less")
    else:
        tracker.refuse(key, "treadle quantises only to 4 bits")


def reference_without_adapter(tracker: KeyTracker) -> None:
    """Make the reference the model with its adapter switched off, even an adapter from an earlier stage."""
    if "lora.rank" in tracker.settings and tracker.settings["objective.name"] in WITH_REFERENCE:
        tracker.settings["objective.reference"] = "base"


def init_from(tracker: KeyTracker, key: str) -> None:
    """Import an adapter to go on training. In these tools its own config wins over the recipe's keys."""
    if not (folders := tracker.take(key, "lora.init", commas)):
        return
    if folders[1:]:
        tracker.refuse(key, "treadle goes on from one adapter; merge the others into the model first")
    tracker.settings["lora.init"] = tracker.find(folders[0]) or folders[0]
    if not (found := tracker.find(f"{folders[0]}/{ADAPTER_CONFIG}")):
        tracker.approximate(key, f"its {ADAPTER_CONFIG} is not here, so the recipe's LoRA keys must describe it")
        return
    saved = read_mapping(Path(found))
    if tracker.settings["objective.name"] in WITHOUT_DROPOUT:
        saved.pop("lora_dropout", None)
    tracker.settings |= {
        f"lora.{ours}": saved[theirs] for theirs, ours in ADAPTER_CONFIG_KEYS.items() if theirs in saved
    }
    if isinstance(modules := saved.get("target_modules"), list):
        tracker.settings["lora.targets"] = [*modules, "experts"] if saved.get("target_parameters") else modules
    if saved.get("modules_to_save"):
        tracker.settings["lora.modules_to_save"] = saved["modules_to_save"]
