"""Which of a recipe's keys hold paths, and where relative ones start."""

import os
from pathlib import Path
from typing import Any

from treadle.recipe.sections.data import HUB_NAME, is_jinja


def anchored(tree: dict[str, Any], base: Path) -> dict[str, Any]:
    """Make the tree's paths absolute. Values of the wrong type are left for validation to name."""

    def path(value: Any) -> Any:
        if isinstance(value, str | Path) and value:
            return os.path.normpath(base / os.path.expanduser(value))  # noqa: PTH111 (never raises)
        return value

    def rows(value: Any) -> Any:
        """Anchor the paths of `data.train` or `data.eval`, and leave hub names as they are."""
        if isinstance(value, list | tuple):
            return [rows(item) for item in value]
        if isinstance(value, dict) and "path" in value:
            entry = {**value, "path": rows(value["path"])}
            if "transform" in entry:
                entry["transform"] = code(entry["transform"])
            return entry
        # Where the first part is a folder, the second is more likely misspelt than on the hub.
        hub = isinstance(value, str) and HUB_NAME.fullmatch(value) and not os.path.isdir(base / value.split("/")[0])  # noqa: PTH112
        return value if hub else path(value)

    def template(value: Any) -> Any:
        return value if value == "chatml" or is_jinja(str(value)) else path(value)

    def model(value: Any) -> Any:
        """Anchor a model's folder, and leave a hub name as it is."""
        if isinstance(value, dict) and "name" in value:
            adapter = {"adapter": path(value["adapter"])} if "adapter" in value else {}
            return {**value, "name": model(value["name"]), **adapter}
        local = isinstance(value, Path) or str(value).startswith((".", "~", "/")) or os.path.isdir(base / str(value))  # noqa: PTH112
        return path(value) if local else value

    def reference(value: Any) -> Any:
        return value if value in ("start", "base") else model(value)

    def code(value: Any) -> Any:
        """Anchor the file of `file.py:name`, and leave `package.module:name` as it is."""
        if isinstance(value, list | tuple):
            return [code(item) for item in value]
        if isinstance(value, dict) and "function" in value:
            return {**value, "function": code(value["function"])}
        file, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
        return f"{path(file)}:{name}" if file.endswith(".py") else value

    rules = {
        **{("objective", key): code for key in ("rewards", "tools", "environment_factory", "agent", "path")},
        ("objective", "teacher"): model,
        ("objective", "reference"): reference,
        ("eval", "scorers"): code,
        ("data", "transform"): code,
        ("lora", "init"): path,
        ("sampler", "weights_dir"): path,
        ("model", "name"): model,
        ("model", "adapter"): path,
        ("data", "train"): rows,
        ("data", "eval"): rows,
        ("data", "cache"): path,
        ("data", "chat_template"): template,
        ("data", "fallback_template"): template,
        ("media", "dir"): path,
        ("output", "dir"): path,
    }
    for (section, key), rule in rules.items():
        if isinstance(tree.get(section), dict) and tree[section].get(key) is not None:
            tree[section] = {**tree[section], key: rule(tree[section][key])}
    return tree
