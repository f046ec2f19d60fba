"""Writes the table of keys in docs/recipe.md, from the settings' types."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from treadle import Recipe
from treadle.recipe.load import keys, sections_of


def words(annotation):
    if get_origin(annotation) is Literal:
        return [f"`{word}`" for word in get_args(annotation)]
    return []


def table():
    """The common keys, and then each objective's."""
    common = [
        pair for pair in keys(Recipe) if not pair[0].startswith(("data.eval.", "data.train.columns.", "objective."))
    ]
    parts = [rows(common)]
    for section in sections_of(Recipe.model_fields["objective"].annotation):
        name, own = (
            section.model_fields["name"],
            [pair for pair in keys(section, "objective.") if pair[0] != "objective.name"],
        )
        parts += [f"### {', '.join(words(name.annotation))}\n\n{name.description}", *([rows(own)] if own else [])]
    return "\n\n".join(parts)


def rows(fields):
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in fields:
        if field.description:
            default = "required" if field.is_required() else f"`{json.dumps(field.default).replace(chr(34), '')}`"
            choices = words(field.annotation)
            meaning = field.description + (f" One of {', '.join(choices)}." if len(choices) > 1 else "")
            lines.append(f"| `{key}` | {default} | {meaning} |")
    return "\n".join(lines)


if __name__ == "__main__":
    page = Path(__file__).parents[1] / "docs" / "recipe.md"
    page.write_text(f"{page.read_text().partition('## Keys')[0]}## Keys\n\n{table()}\n")
