"""Translates a foreign recipe into a tree of treadle's keys, with a report on each of its own."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.recipe.importers import Tool
from treadle.recipe.importers.axolotl.recipe import translate_axolotl
from treadle.recipe.importers.key_report import KeyReport
from treadle.recipe.importers.key_tracker import REPLACED, KeyTracker
from treadle.recipe.importers.llamafactory.recipe import translate_llamafactory
from treadle.recipe.importers.llamafactory.v1 import translate_llamafactory_v1
from treadle.recipe.importers.shared.trackers import translate_report_to
from treadle.recipe.importers.veomni import translate_veomni
from treadle.recipe.parse import assign
from treadle.runtime.errors import InputError

TRANSLATORS: dict[Tool, Callable[[KeyTracker], None]] = {
    "LLaMA-Factory": translate_llamafactory,
    "LLaMA-Factory v1": translate_llamafactory_v1,
    "axolotl": translate_axolotl,
    "VeOmni": translate_veomni,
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
    """Return the tree, the overrides that are still to be applied, and the report. `settings` has treadle's keys."""
    ours = {key: value for key, value in overrides.items() if _is_ours(key, value, given, settings)}
    for key in [key for key in overrides if key not in ours]:
        assign(given, key, overrides[key])

    tracker = KeyTracker(tool, given, folder)
    tracker.settings["moe.balance_loss"] = 0  # none of them asks a model for its router's loss by default
    translate_report_to(tracker)
    TRANSLATORS[tool](tracker)
    tracker.refuse_remaining(settings if ours.keys() != overrides.keys() else ())

    replaced = set(ours)
    for key, value in ours.items():
        if value is not None:
            replaced.update(DISPLACED.get(key, ()))
    if ours.get("train.precision") in ("fp32", "fp16"):  # neither can compute on bf16 weights
        replaced.add("train.weights")
    replaced |= {key for key in settings if key.rpartition(".")[0] in ours}
    for key, entry in tracker.entries.items():
        if (entry.ours and set(entry.ours) <= replaced) or replaced.intersection(entry.unless):
            tracker.entries[key] = replace(entry, status="dropped", note=REPLACED)
    entries = {key: tracker.entries[key] for key in [*tracker.written, *tracker.entries]}  # in the file's order
    report = KeyReport(tracker.tool, entries, frozenset(entries.keys() - tracker.written))
    if refusal := report.refusal():
        raise InputError(refusal)

    tree: dict[str, Any] = {}
    order = {key: position for position, key in enumerate(settings)}
    for key in sorted(tracker.settings.keys() - replaced, key=lambda key: (order.get(key, len(order)), key)):
        assign(tree, key, tracker.settings[key])
    return tree, ours, report


def _is_ours(key: str, value: Any, given: Mapping[str, Any], settings: Collection[str]) -> bool:
    """Return whether an override names a treadle key. axolotl has an `optimizer` too, and VeOmni a `train`."""
    section, *inside = key.split(".")
    if section not in settings:
        return False
    if not inside:
        return isinstance(value, dict) or (value is None and section not in given)
    return f"{section}.{inside[0]}" in settings or not isinstance(given.get(section, {}), Mapping)
