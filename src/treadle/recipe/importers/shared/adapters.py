"""LoRA's targets, quantised bases and earlier adapters, which all these tools have from PEFT."""

import re
from pathlib import Path

from treadle.recipe.importers.key_tracker import KeyTracker
from treadle.recipe.importers.value_types import anything, commas, number, texts
from treadle.recipe.parse import read_mapping

# A pattern is tried on these names, since there is no model to try it on.
TRUNKS = ("model", "model.language_model", "language_model.model", "model.text_model", "thinker.model")
LINEARS = (*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down")))
SAVED = {"r": "rank", "lora_alpha": "alpha", "lora_dropout": "dropout", "use_rslora": "rslora", "use_dora": "dora"}
WITH_REFERENCE = ("asft", "dpo", "ipo", "kto")
WITHOUT_DROPOUT = ("dpo", "ipo", "simpo", "orpo", "kto", "grpo")


def targets(ledger: KeyTracker, key: str) -> list[str]:
    """PEFT's `target_modules`: endings of names, or one regular expression."""
    given = ledger.take(key, "lora.targets", anything)
    if not isinstance(given, str) or re.fullmatch(r"[\w,. -]+", given):
        return ["all-linear" if name == "all" else name for name in ledger.take(key, "lora.targets", commas, [])]
    try:
        matched = [
            {name for trunk in TRUNKS for name in LINEARS if re.fullmatch(given, f"{trunk}.layers.{layer}.{name}")}
            for layer in range(100)
        ]
    except (re.error, RecursionError, OverflowError) as error:
        ledger.refuse(key, f"is not a regular expression: {error}")
        return []
    if not matched[0] or any(names != matched[0] for names in matched):
        ledger.refuse(key, "treadle adapts the same modules in every layer; list them, as in lora.targets=[q_proj]")
    if re.search("language_model|text_model|thinker", given):
        ledger.settings["towers.freeze"] = True  # their layers have the same endings
    ledger.approximate(key, "the pattern was tried on the usual names of layers; lora.targets has what it matched")
    return [name for name in LINEARS if name in matched[0]]


def experts(ledger: KeyTracker, key: str) -> list[str]:
    """PEFT's `target_parameters`."""
    if not (names := ledger.take(key, "lora.targets", texts)):
        return []
    if not all(re.search("experts|^(gate_up|down)_proj$", name) for name in names):
        ledger.refuse(key, "of bare parameters, treadle can adapt only stacked experts")
    ledger.approximate(key, "every matrix of every layer's experts is adapted")
    return ["experts"]


def dropout(ledger: KeyTracker, key: str, default: float = 0) -> None:
    if ledger.copy(key, "lora.dropout", number, default) and ledger.settings["objective.name"] in WITHOUT_DROPOUT:
        ledger.settings["lora.dropout"] = 0
        ledger.approximate(key, f"{ledger.settings['objective.name']} runs without dropout")


def quantise(ledger: KeyTracker, key: str, bits: int) -> None:
    if bits == 4:
        ledger.settings["lora.quantize"] = "nf4"
        ledger.approximate(key, "nf4 without double quantisation, which differs only in rounding")
    elif bits == 8:
        ledger.approximate(key, "the base is not quantised, which takes more memory; lora.quantize=nf4 takes less")
    else:
        ledger.refuse(key, "treadle quantises only to 4 bits")


def reference_without_adapter(ledger: KeyTracker) -> None:
    """For the tools whose reference is the model with its adapter switched off, even an adapter of an earlier stage."""
    if "lora.rank" in ledger.settings and ledger.settings["objective.name"] in WITH_REFERENCE:
        ledger.settings["objective.reference"] = "base"


def go_on_from(ledger: KeyTracker, key: str) -> None:
    """An adapter's own config wins over the recipe's keys, in these tools."""
    if not (folders := ledger.take(key, "lora.init", commas)):
        return
    if folders[1:]:
        ledger.refuse(key, "treadle goes on from one adapter; merge the others into the model first")
    ledger.settings["lora.init"] = ledger.find(folders[0]) or folders[0]
    if not (found := ledger.find(f"{folders[0]}/adapter_config.json")):
        ledger.approximate(key, "its adapter_config.json is not here, so the recipe's LoRA keys must describe it")
        return
    saved = read_mapping(Path(found))
    if ledger.settings["objective.name"] in WITHOUT_DROPOUT:
        saved.pop("lora_dropout", None)
    ledger.settings |= {f"lora.{ours}": saved[theirs] for theirs, ours in SAVED.items() if theirs in saved}
    if isinstance(modules := saved.get("target_modules"), list):
        ledger.settings["lora.targets"] = modules + ["experts"] * bool(saved.get("target_parameters"))
    if saved.get("modules_to_save"):
        ledger.settings["lora.modules_to_save"] = saved["modules_to_save"]
