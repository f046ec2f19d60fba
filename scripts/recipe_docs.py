"""Writes the table of keys in docs/recipe.md, from the settings' types."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from treadle import Recipe
from treadle.recipe.load import keys, sections_of
from treadle.recipe.sections.defaults import DEFAULTS


def words(annotation):
    if get_origin(annotation) is Literal:
        return [f"`{word}`" for word in get_args(annotation)]
    return []


def table():
    """Return the common keys, each objective's keys, and the defaults that depend on the objective."""
    repeated = ("data.eval.", "data.train.columns.", "objective.")
    parts = [rows([(key, field) for key, field in keys(Recipe) if not key.startswith(repeated)])]
    for section in sections_of(Recipe.model_fields["objective"].annotation):
        name = section.model_fields["name"]
        parts.append(f"### {', '.join(words(name.annotation))}\n\n{name.description}")
        # Another model's keys are those of `model`.
        own = [(key, field) for key, field in keys(section, "objective.") if key.count(".") == 1 or "rewards." in key]
        if own := [(key, field) for key, field in own if key != "objective.name"]:
            parts.append(rows(own))
    return "\n\n".join([*parts, defaults()])


def defaults():
    def rate(value):
        return f"{value:.0e}".replace("e-0", "e-")

    lines = [
        "## Defaults",
        "",
        "With `lora` the learning rate is ten times as high, as TRL's guide to PEFT advises.",
        "",
        "| Objective | `optimizer.lr` | With `lora` | `objective.beta` | Source |",
        "|---|---|---|---|---|",
    ]
    for name, row in DEFAULTS.items():
        beta = "" if row.beta is None else f"{row.beta:g}"
        lines.append(f"| `{name}` | {rate(row.lr)} | {rate(row.lora_lr)} | {beta} | {row.source} |")
    return "\n".join(lines)


def rows(fields):
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in fields:
        if field.description:
            default = "required" if field.is_required() else f"`{json.dumps(field.default).replace(chr(34), '')}`"
            if key == "optimizer.lr":
                default = "[by objective](#defaults)"
            choices = words(field.annotation)
            meaning = " ".join(field.description.split()) + (
                f" One of {', '.join(choices)}." if len(choices) > 1 else ""
            )
            lines.append(f"| `{key}` | {default} | {meaning} |")
    return "\n".join(lines)


if __name__ == "__main__":
    page = Path(__file__).parents[1] / "docs" / "recipe.md"
    page.write_text(f"{page.read_text().partition('## Keys')[0]}## Keys\n\n{table()}\n")
