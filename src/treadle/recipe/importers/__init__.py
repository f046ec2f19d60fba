"""Translates other trainers' recipes into treadle's. For a treadle recipe, only this file is loaded."""

from collections.abc import Mapping
from typing import Any, Literal

Tool = Literal["LLaMA-Factory", "LLaMA-Factory v1", "axolotl", "VeOmni"]


def tool_of(tree: Mapping[str, Any]) -> Tool | None:
    """Return the trainer that a recipe was written for, or None if it is treadle."""

    def has(section: str, *names: str) -> bool:
        return isinstance(tree.get(section), Mapping) and any(name in tree[section] for name in names)

    if has("model", "name") or has("data", "train"):
        return None
    if tree.keys() & {"model_name_or_path", "do_train", "finetuning_type"}:
        return "LLaMA-Factory"
    if tree.keys() & {"base_model", "sequence_len"}:
        return "axolotl"
    if has("model", "model_path", "config_path") or has("data", "train_path"):
        return "VeOmni"
    if isinstance(tree.get("model"), str) and tree.keys() & {"train_dataset", "model_class", "peft_config"}:
        return "LLaMA-Factory v1"
    return None
