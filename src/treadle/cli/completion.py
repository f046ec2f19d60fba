"""What the shell offers for `key=value`."""

import json
from typing import Any, Literal, get_args, get_origin

import typer

LISTS = ("data.train.", "data.eval.", "objective.rewards.", "eval.scorers.")  # these are overridden whole


def complete_override(ctx: typer.Context, incomplete: str) -> list[str]:
    from treadle.recipe.load import keys, sections_of

    values: dict[str, list[str]] = {}
    for key, field in keys():
        if not key.startswith(LISTS) and (not sections_of(field.annotation) or f"{key}." in LISTS):
            usual = [json.dumps(field.default)] if isinstance(field.default, int | float) else []
            values.setdefault(key, []).extend(_words(field.annotation) or usual)
    before = list(ctx.params.get("overrides") or ctx.args)[-2:]
    if before[1:] == ["="]:  # bash splits words there. With nothing to offer, it completes a file's name
        return list(dict.fromkeys(values.get(before[0], [])))
    matching = [key for key in values if f"{key}=".startswith(incomplete) or incomplete.startswith(f"{key}=")]
    if len(matching) != 1:
        return [f"{key}=" for key in matching]
    # After a lone offer the shell would add a space.
    return [f"{matching[0]}={value}" for value in dict.fromkeys(["", *(values[matching[0]] or ["null"])])]


def _words(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [str(word) for word in get_args(annotation)]
    return ["true", "false"] if annotation is bool else [word for part in get_args(annotation) for word in _words(part)]
