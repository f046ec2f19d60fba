"""An export's model card. It names files without their folders, since it may be published."""

import re
from importlib import metadata
from pathlib import PurePath
from typing import Any

import yaml

from treadle.recipe.settings import Recipe
from treadle.training.checkpoint import Checkpoint
from treadle.training.folder import RunFolder

MATHS = {"model", "lora", "towers", "data", "media", "objective", "moe", "optimizer", "batch", "train"}
USES = {
    "model": 'from transformers import {kind}\n\nmodel = {kind}.from_pretrained("PATH")',
    "adapter": (
        "from peft import PeftModel\nfrom transformers import {kind}\n\n"
        'model = PeftModel.from_pretrained({kind}.from_pretrained({base!r}), "PATH")'
    ),
}


def model_card(folder: RunFolder, checkpoint: Checkpoint, recipe: Recipe, kind: str | None, merged: bool) -> str:
    """`kind` is the transformers class that loads it, if there is one."""
    inputs, step, adapter = checkpoint.state.inputs, checkpoint.state.step, bool(recipe.lora) and not merged
    base, name = _bare(recipe.model.name), recipe.objective.name
    on_hub = inputs.commit is not None
    header = {
        "library_name": "peft" if adapter else "transformers",
        **({"base_model": base, "base_model_relation": "adapter" if adapter else "finetune"} if on_hub else {}),
        "tags": ["treadle", name, *(["lora"] if recipe.lora else [])],
    }
    rows = [row for row in folder.metrics() if row["step"] <= step]
    measured = next((row for row in reversed(rows) if {"eval/loss", "eval/reward"} & row.keys()), {})
    last = rows[-1] if rows else {}
    start = "random weights in the shape of " * (recipe.model.init_seed is not None) + _code(base)
    facts = {
        "Started from": start + (f", at commit {_code(str(inputs.commit))}" if on_hub else ""),
        "Objective": name,
        "Trained": "all weights that the recipe does not freeze"
        if not recipe.lora
        else f"a LoRA adapter of rank {recipe.lora.rank}{', now merged' * merged}"
        + ", on the base model in 4 bits" * recipe.quantised,
        "Data": ", ".join(_code(_bare(file.path)) for file in recipe.data.train),
        "Steps": f"{step:,} of {inputs.total:,}",
        **({"Tokens": f"{sum(row.get('tokens', 0) for row in rows):,}"} if len(rows) == step else {}),
        **{f"Last {key}": f"{last[key]:.4g}" for key in ("loss", "reward") if last.get(key) is not None},
        **{
            f"Held-out {_code(key.removeprefix('eval/'))} at step {measured['step']:,}": f"{value:.4g}"
            for key, value in measured.items()
            if key.startswith("eval/") and value is not None
        },
        "Exported with": ", ".join(f"{each} {_version(each)}" for each in ("treadle", "torch", "transformers")),
    }
    settings = _bare(recipe.model_dump(mode="json", include=MATHS, exclude_defaults=True))
    use = USES["adapter" if adapter else "model"].format(kind=kind, base=base)
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_code(folder.path.name)}",
        f"{'An adapter' if adapter else 'A model'} trained with treadle. Its base model's and data's licences apply.",
        "\n".join(["| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in facts.items())]),
        "## Use",
        _block("sh", 'treadle generate PATH --prompt "Hello"'),
        *([_block("python", use)] if kind else []),
        "## Recipe",
        "The settings that differ from the defaults.",
        _block("yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).rstrip()),
    ]
    return "\n\n".join(parts) + "\n"


def _bare(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _bare(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_bare, value))
    return PurePath(value).name if isinstance(value, str) and re.fullmatch(r"/.*/.*", value) else value


def _code(text: str) -> str:
    """In a table's cell, and as text whatever it holds."""
    return "`" + re.sub(r"[`\s]+", " ", text).replace("|", r"\|") + "`"


def _block(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"
