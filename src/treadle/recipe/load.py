"""From a YAML file or a mapping, and `key=value` overrides, to a checked `Recipe`."""

import copy
import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, get_args

from pydantic import BaseModel, ValidationError

from treadle.recipe.adapter_folder import DownloadAdapter, with_adapters_resolved
from treadle.recipe.importers import tool_of
from treadle.recipe.objectives.registry import OBJECTIVES
from treadle.recipe.parse import assign, parse, read_mapping, with_types
from treadle.recipe.paths import anchored
from treadle.recipe.sections.values import null_is_a_value
from treadle.recipe.settings import Recipe
from treadle.runtime import terminal
from treadle.runtime.errors import InputError
from treadle.runtime.machine import rank_among

if TYPE_CHECKING:
    from treadle.recipe.importers.key_report import KeyReport

RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]
Overrides = Iterable[str] | Mapping[str, Any]
Location = tuple[int | str, ...]  # of an error, as pydantic gives it

NO_DEFAULTS: Mapping[str, Any] = MappingProxyType({})
# Keys whose default depends on other keys, so that the usual value may have been chosen on purpose.
DEPENDENT = ("optimizer.lr", "optimizer.betas", "optimizer.weight_decay", "objective.beta")

# What other trainers call our keys.
SYNONYMS = {
    "lr": "optimizer.lr",
    "learning_rate": "optimizer.lr",
    "lr_scheduler": "optimizer.schedule",
    "warmup_steps": "optimizer.warmup",
    "warmup_ratio": "optimizer.warmup",
    "max_grad_norm": "optimizer.clip",
    "batch_size": "batch.rows",
    "gradient_accumulation_steps": "batch.rows",
    "gradient_checkpointing": "train.recompute",
    "max_steps": "train.steps",
    "num_epochs": "train.epochs",
    "save_steps": "output.save_every",
    "eval_steps": "train.eval_every",
    "r": "lora.rank",
    "target_modules": "lora.targets",
}


@dataclass(frozen=True)
class Loaded:
    """A checked recipe, with what it was made from."""

    recipe: Recipe
    tree: dict[str, Any]  # the keys that were set, with absolute paths
    report: "KeyReport | None"  # of a foreign recipe's keys


def load_recipe(
    source: RecipeLike,
    overrides: Iterable[str] = (),
    defaults: Mapping[str, Any] = NO_DEFAULTS,
    download_adapter: DownloadAdapter | None = None,
) -> Recipe:
    """Read and check a recipe. Its paths start from its folder, and all others from the working directory.

    A recipe of LLaMA-Factory, axolotl, VeOmni or dFactory is translated, and what differs is said on stderr.
    `defaults` has dotted keys, and replaces the usual default of those that the recipe and the overrides leave unset.
    It makes no request, unless it is given a `download_adapter` with which to look up the models' names.
    """
    loaded = load(source, overrides, defaults, download_adapter)
    if loaded.report and rank_among("run") == 0:
        terminal.say(loaded.report.brief(), err=True)
    return loaded.recipe


def load(
    source: RecipeLike,
    overrides: Iterable[str] = (),
    defaults: Mapping[str, Any] = NO_DEFAULTS,
    download_adapter: DownloadAdapter | None = None,
) -> Loaded:
    """Do what `load_recipe` does, silently, and also return the keys that were set."""
    if isinstance(source, Recipe):
        tree = _given(source, [*DEPENDENT, *defaults])
        base = Path.cwd()
    elif isinstance(source, Mapping):
        tree = copy.deepcopy(dict(source))
        base = Path.cwd()
    else:
        tree = read_mapping(Path(source), "a recipe is a YAML mapping with at least model.name and data.train")
        base = Path(source).absolute().parent
    changes = _changes(overrides)
    report = None
    if tool := tool_of(tree):
        from treadle.recipe.importers.translate import translate

        tree, changes, report = translate(tool, tree, base, changes, dict(keys()))
    else:
        tree = anchored(tree, base)
    for key, value in changes.items():
        _override(tree, key, value)
    tree = with_types(anchored(tree, Path.cwd()))
    if isinstance(variables := _lookup(tree, "data.template_args"), dict):  # null leaves one to the template
        assign(tree, "data.template_args", {name: value for name, value in variables.items() if value is not None})
    for key, value in defaults.items():
        if _is_unset(tree, key):
            assign(tree, key, value)
    try:
        return Loaded(Recipe.model_validate(with_adapters_resolved(tree, download_adapter)), tree, report)
    except ValidationError as error:
        raise InputError(report.traced(_explain(error)) if report else _explain(error)) from None


def require_data(recipe: Recipe) -> None:
    """Refuse a recipe without training rows, which only a `Trainer` can use."""
    if not recipe.data.train:
        raise InputError("data.train: is required")


def _changes(overrides: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` overrides into YAML values by dotted key."""
    changes = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(f"{override!r} is not an override: write key=value, such as optimizer.lr=1e-4")
        if not text.strip():  # often a shell variable that was not set
            raise InputError(f"{key} has no value; write {key}=null to remove the setting")
        if key in changes:
            raise InputError(f"{key} is given twice on the command line")
        changes[key] = parse(text, key)
    return changes


def keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every dotted key with its pydantic field, sections included."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in sections_of(field.annotation):
            yield from keys(inner, f"{prefix}{name}.")


def sections_of(annotation: Any) -> list[type[BaseModel]]:
    """Return the section classes that a field's annotation allows."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for part in get_args(annotation) for section in sections_of(part)]


def _given(recipe: Recipe, always: Iterable[str]) -> dict[str, Any]:
    """Return the keys that were set, so that an override can still change the defaults of the others.

    Keys that were set to their default are left out too, except for the dotted keys in `always`.
    """
    tree = recipe.model_dump(mode="json", exclude_unset=True, exclude_defaults=True)
    explicit = recipe.model_dump(mode="json", exclude_unset=True)
    for key in always:
        parent, _, name = key.rpartition(".")
        section = _lookup(explicit, parent)
        if isinstance(section, dict) and name in section:
            assign(tree, key, section[name])
    return tree


def _lookup(tree: Any, key: str) -> Any:
    """Return the value at a dotted key, or None."""
    for name in key.split(".") if key else ():
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def _override(tree: dict[str, Any], key: str, value: Any) -> None:
    """Apply one override. Restoring a default never makes a section: `lora.rank=null` must not turn LoRA on."""
    if value is None and _lookup(tree, key.rpartition(".")[0]) is None:
        field = dict(keys()).get(key)
        if field and not null_is_a_value(field):
            return
    section = key.rpartition(".")[0]
    name = _lookup(tree, section)
    if isinstance(name, str) and f"{section}.name" in dict(keys()):  # a name may stand for its section
        assign(tree, section, {"name": name})
    assign(tree, key, value)


def _is_unset(tree: dict[str, Any], key: str) -> bool:
    """Return whether this recipe has a place for the dotted key, and leaves it at its default."""
    *parents, last = key.split(".")
    section: type[BaseModel] = Recipe
    for name in parents:
        field = section.model_fields.get(name)
        given = tree.get(name)
        if field is None or not isinstance(given, dict | None) or (given is None and field.default is None):
            return False
        tree = given or {}
        if name == "objective":
            section = OBJECTIVES.get(str(tree.get("name")), OBJECTIVES["sft"])
        else:
            section = next(iter(sections_of(field.annotation)), BaseModel)
    if last not in section.model_fields:
        return False
    return last not in tree or (tree[last] is None and not null_is_a_value(section.model_fields[last]))


def _nearest(key: str, known: list[str]) -> str:
    """Return the known key that a misspelt one most likely means."""
    section, _, name = key.rpartition(".")

    def score(candidate: tuple[str, str]) -> float:
        spelling, target = candidate
        alike = difflib.SequenceMatcher(None, name.lower(), spelling).ratio()
        whole = difflib.SequenceMatcher(None, key.lower(), target).ratio()
        return max(alike + 0.25 * (target.rpartition(".")[0] == section), whole if not section else 0)

    return max([*SYNONYMS.items(), *((k.rpartition(".")[2], k) for k in known)], key=score)[1]


def _explain(error: ValidationError) -> str:
    """Return one line for each bad key. Unknown keys come alone: they are the usual cause of the rest."""
    known = list(dict.fromkeys(key for key, _ in keys()))
    unknown = []
    reasons = dict[str, list[str]]()
    values = {}
    for problem in error.errors():
        kind = problem["type"]
        location, objective = _without_objective_name(problem["loc"])
        if kind in ("extra_forbidden", "invalid_key"):
            unknown.append(_unknown_key(location, objective, known))
            continue
        key = _key_at(location, known)
        value = problem["input"]
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if kind == "union_tag_invalid":
            key = "objective.name"
            message = f"should be one of {problem['ctx']['expected_tags']}"
            value = problem["ctx"]["tag"]
        elif kind == "missing" and not isinstance(problem["loc"][-1], int):
            key = "model.name" if key == "model" else key
            message = "is required"
        elif kind in ("model_type", "model_attributes_type"):
            inside = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == key]
            message = f"should be a mapping with keys such as {', '.join(inside[:3])}"
        elif kind == "too_short" and any(other == key or other.startswith(f"{key}.") for other in reasons):
            continue  # the list is short only because its items were refused
        if kind not in ("missing", "value_error"):
            values[key] = f", not {terminal.without_userinfo(repr(value)):.80}"
        reasons.setdefault(key, []).append(message)
    lines = [f"{key}: {' or '.join(dict.fromkeys(texts))}{values.get(key, '')}" for key, texts in reasons.items()]
    return "\n".join(unknown or [line.removeprefix(": ") for line in lines])


def _without_objective_name(location: Location) -> tuple[Location, str | None]:
    """Take the objective's name out of an error's location, where pydantic puts it after `objective`."""
    if location[:1] == ("objective",) and len(location) > 1:
        return (location[0], *location[2:]), str(location[1])
    return location, None


def _key_at(location: Location, known: list[str]) -> str:
    """Return the dotted key of an error's location, which also holds list positions and the names of union members."""
    key = ""
    for part in location:
        longer = f"{key}.{part}".lstrip(".")
        if longer in known:
            key = longer
    return key


def _unknown_key(location: Location, objective: str | None, known: list[str]) -> str:
    """Return the message for an unknown key, with advice."""
    *parents, name = location
    key = ".".join([*(part for part in parents if isinstance(part, str)), str(name)])
    if key not in known:
        advice = f"did you mean {_nearest(key, known)}?"
    elif objective:
        advice = f"objective.name: {objective} does not have it"
    else:
        advice = f"write it nested, not as {name!r}"
    return f"{key}: unknown key; {advice}"
