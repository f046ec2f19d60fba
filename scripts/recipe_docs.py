"""Prints the table of keys in docs/recipe.md, from the settings' types."""

import json
from typing import Literal, get_args, get_origin

from treadle import Recipe
from treadle.recipe.load import keys


def words(annotation):
    if get_origin(annotation) is Literal:
        return [f"`{word}`" for word in get_args(annotation)]
    return []


def table():
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in keys(Recipe):
        if field.description and not key.startswith(("data.eval.", "data.train.columns.")):
            default = "required" if field.is_required() else f"`{json.dumps(field.default).replace(chr(34), '')}`"
            choices = words(field.annotation)
            meaning = field.description + (f" One of {', '.join(choices)}." if len(choices) > 1 else "")
            lines.append(f"| `{key}` | {default} | {meaning} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
