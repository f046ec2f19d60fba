"""Shell completion of `key=value` overrides."""

import json
from typing import Any, Literal, get_args, get_origin

import typer

LISTS = ("data.train.", "data.eval.", "objective.rewards.", "eval.scorers.")  # these are overridden whole


def complete_override(ctx: typer.Context, incomplete: str) -> list[str]:
    """Return the completions of a partly typed override: keys, and once the key is clear its values."""
    values = _values_by_key()
    previous_words = list(ctx.params.get("overrides") or ctx.args)[-2:]
    if previous_words[1:] == ["="]:  # bash splits words at "=". With nothing to offer, it completes a file's name
        return list(dict.fromkeys(values.get(previous_words[0], [])))
    matching = [key for key in values if f"{key}=".startswith(incomplete) or incomplete.startswith(f"{key}=")]
    if len(matching) != 1:
        return [f"{key}=" for key in matching]
    [key] = matching
    # Always offer at least two, since the shell would add a space after a lone one.
    offers = ["", *(values[key] or ["null"])]
    return [f"{key}={value}" for value in dict.fromkeys(offers)]


def _values_by_key() -> dict[str, list[str]]:
    """Return each key that can be overridden, with its choices or else its numeric default."""
    from treadle.recipe.load import keys, sections_of

    values: dict[str, list[str]] = {}
    for key, field in keys():
        is_section = sections_of(field.annotation) and f"{key}." not in LISTS
        if is_section or key.startswith(LISTS):
            continue
        default = [json.dumps(field.default)] if isinstance(field.default, int | float) else []
        values.setdefault(key, []).extend(_choices(field.annotation) or default)
    return values


def _choices(annotation: Any) -> list[str]:
    """Return the literals and flags that a type allows."""
    if get_origin(annotation) is Literal:
        return [str(choice) for choice in get_args(annotation)]
    if annotation is bool:
        return ["true", "false"]
    return [choice for member in get_args(annotation) for choice in _choices(member)]
