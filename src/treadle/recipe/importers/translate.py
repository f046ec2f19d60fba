"""From a foreign recipe to a tree of our keys, and the account of its own."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.recipe.importers import Tool, veomni
from treadle.recipe.importers.axolotl import recipe as axolotl
from treadle.recipe.importers.key_report import KeyReport
from treadle.recipe.importers.key_tracker import REPLACED, KeyTracker
from treadle.recipe.importers.llamafactory import recipe as llamafactory
from treadle.recipe.importers.llamafactory import v1 as llamafactory_v1
from treadle.recipe.importers.shared import trackers
from treadle.recipe.parse import assign
from treadle.runtime.errors import InputError

TRANSLATORS: dict[Tool, Callable[[KeyTracker], None]] = {
    "LLaMA-Factory": llamafactory.translate,
    "LLaMA-Factory v1": llamafactory_v1.translate,
    "axolotl": axolotl.translate,
    "VeOmni": veomni.translate,
}
# An override takes the place of these, which the user never wrote and so could not know to remove.
DISPLACED = {
    "train.steps": ("train.epochs",),
    "train.epochs": ("train.steps",),
    "batch.rows": ("batch.tokens", "batch.warmup", "batch.warmup_from"),
    "batch.tokens": ("batch.rows",),
    "data.eval": ("data.held_out",),
    "data.held_out": ("data.eval",),
}


def translate(
    tool: Tool, given: dict[str, Any], folder: Path, overrides: Mapping[str, Any], settings: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any], KeyReport]:
    """Gives the tree, the overrides that are still to be applied, and the account. `settings` has our dotted keys."""
    ours = {key: value for key, value in overrides.items() if _is_ours(key, value, given, settings)}
    for key in [key for key in overrides if key not in ours]:
        assign(given, key, overrides[key])

    ledger = KeyTracker(tool, given, folder)
    ledger.settings["moe.balance_loss"] = 0  # none of them asks a model for its router's loss by default
    trackers.translate(ledger)
    TRANSLATORS[tool](ledger)
    ledger.close(settings if ours.keys() != overrides.keys() else ())

    replaced = {*ours, *(other for key in ours if ours[key] is not None for other in DISPLACED.get(key, ()))}
    replaced |= {key for key in settings if key.rpartition(".")[0] in ours}
    for key, entry in ledger.entries.items():
        if (entry.ours and set(entry.ours) <= replaced) or replaced.intersection(entry.unless):
            ledger.entries[key] = replace(entry, fate="dropped", note=REPLACED)
    entries = {key: ledger.entries[key] for key in [*ledger.written, *ledger.entries]}  # in the file's order
    account = KeyReport(ledger.tool, entries, frozenset(entries.keys() - ledger.written))
    if refusal := account.refusal():
        raise InputError(refusal)

    tree: dict[str, Any] = {}
    order = {key: position for position, key in enumerate(settings)}
    for key in sorted(ledger.settings.keys() - replaced, key=lambda key: (order.get(key, len(order)), key)):
        assign(tree, key, ledger.settings[key])
    return tree, ours, account


def _is_ours(key: str, value: Any, given: Mapping[str, Any], settings: Collection[str]) -> bool:
    """An override may name either tool's key. axolotl has an `optimizer` too, and VeOmni a `train` section."""
    section, *inside = key.split(".")
    if section not in settings:
        return False
    if not inside:
        return isinstance(value, dict) or (value is None and section not in given)
    return f"{section}.{inside[0]}" in settings or not isinstance(given.get(section, {}), Mapping)
