"""From a YAML file or a mapping, and `key=value` overrides, to a checked `Recipe`."""

import codecs
import copy
import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from treadle.errors import InputError, first_line
from treadle.recipe.data import HUB_NAME, is_jinja
from treadle.recipe.settings import Recipe

RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # a few YAML aliases can stand for billions of values

# What other trainers call our keys.
SYNONYMS = {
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


def load_recipe(source: RecipeLike, overrides: Iterable[str] = ()) -> Recipe:
    """Read and check a recipe. Its paths start from its folder, and all others from the working directory."""
    if isinstance(source, Recipe):
        tree, base = _given(source), Path.cwd()
    elif isinstance(source, Mapping):
        tree, base = copy.deepcopy(dict(source)), Path.cwd()
    else:
        tree, base = _read(Path(source)), Path(source).absolute().parent
    tree = _anchored(tree, base)
    seen = set()
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(f"{override!r} is not an override: write key=value, such as optimizer.lr=1e-4")
        if not text.strip():  # often a shell variable that was not set
            raise InputError(f"{key} has no value; write {key}=null to remove the setting")
        if key in seen:
            raise InputError(f"{key} is given twice on the command line")
        seen.add(key)
        _assign(tree, key, _parse(text, key))
    try:
        return Recipe.model_validate(_anchored(tree, Path.cwd()))
    except ValidationError as error:
        raise InputError(_explain(error)) from None


def keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key with its pydantic field, sections included."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in sections_of(field.annotation):
            yield from keys(inner, f"{prefix}{name}.")


def sections_of(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for part in get_args(annotation) for section in sections_of(part)]


def _given(recipe: Recipe) -> dict[str, Any]:
    """The keys that were set, so that an override can still change the defaults of the others."""
    tree = recipe.model_dump(mode="json", exclude_defaults=True)
    # These have a default that depends on other keys, so their usual one may have been chosen on purpose.
    for name in {"lr", "betas", "weight_decay"} & recipe.optimizer.model_fields_set:
        tree.setdefault("optimizer", {})[name] = getattr(recipe.optimizer, name)
    return tree


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and reads no surprises into plain words: `010`, `1:30` and dates stay text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                if key.value == "lora" and value.value == "":  # as null, it would quietly mean full tuning
                    problem = "lora: is empty; write `lora: {}` for the default adapter, or remove the line"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if re.match(r"[-+]?0\w|.*:", node.value):
            return node.value
        return self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _parse(text: str, where: str) -> Any:
    try:
        tree = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        odd = re.search(r"[^\S \t\r\n]", text)  # from a web page; YAML stumbles only some lines later
        hint = f"; line {len(text[: odd.end()].splitlines())} has U+{ord(odd[0]):04X}, not a plain space" if odd else ""
        raise InputError(f"{where}{line}: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError, ValueError, LookupError, TypeError) as error:  # the last from `!!tags`
        raise InputError(f"{where}: not valid YAML ({first_line(error)})") from None
    waiting, count = [tree], 0
    while waiting:
        if (count := count + 1) > MAX_VALUES:
            raise InputError(f"{where}: its aliases expand to more than {MAX_VALUES:,} values")
        value = waiting.pop()
        waiting.extend(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
    return tree


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: over {MAX_BYTES:,} bytes, too large to be a recipe")
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    tree = _parse(text, str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path}: a recipe is a YAML mapping with at least model.name and data.train")
    return tree


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for depth, name in enumerate(parents):
        child = tree.get(name)
        if not isinstance(child, dict | None):
            raise InputError(f"{key}: {'.'.join(parents[: depth + 1])} has no keys inside it; override it whole")
        tree[name] = dict(child or {})  # a copy, since a YAML alias may share it
        tree = tree[name]
    tree[last] = value


def _anchored(tree: dict[str, Any], base: Path) -> dict[str, Any]:
    """Make the tree's paths absolute. Values of the wrong type are left for validation to name."""

    def path(value: Any) -> Any:
        if isinstance(value, str | Path) and value:
            return os.path.normpath(base / os.path.expanduser(value))  # noqa: PTH111 (never raises)
        return value

    def rows(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [rows(item) for item in value]
        if isinstance(value, dict) and "path" in value:
            return {**value, "path": rows(value["path"])}
        # Where the first part is a folder, the second is more likely misspelt than on the hub.
        hub = isinstance(value, str) and HUB_NAME.fullmatch(value) and not os.path.isdir(base / value.split("/")[0])  # noqa: PTH112
        return value if hub else path(value)

    def template(value: Any) -> Any:
        return value if value == "chatml" or is_jinja(str(value)) else path(value)

    def model(value: Any) -> Any:
        if isinstance(value, dict) and "name" in value:
            return {**value, "name": model(value["name"])}
        local = isinstance(value, Path) or str(value).startswith((".", "~", "/")) or os.path.isdir(base / str(value))  # noqa: PTH112
        return path(value) if local else value

    def code(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [code(item) for item in value]
        if isinstance(value, dict) and "function" in value:
            return {**value, "function": code(value["function"])}
        file, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
        return f"{path(file)}:{name}" if file.endswith(".py") else value

    rules = {
        **{("objective", key): code for key in ("rewards", "tools", "environment_factory", "path")},
        ("objective", "teacher"): model,
        ("eval", "scorers"): code,
        ("lora", "init"): path,
        ("sampler", "weights_dir"): path,
        ("model", "name"): model,
        ("data", "train"): rows,
        ("data", "eval"): rows,
        ("data", "cache"): path,
        ("data", "chat_template"): template,
        ("data", "fallback_template"): template,
        ("media", "dir"): path,
        ("output", "dir"): path,
    }
    for (section, key), rule in rules.items():
        if isinstance(tree.get(section), dict) and key in tree[section]:
            tree[section] = {**tree[section], key: rule(tree[section][key])}
    return tree


def _nearest(key: str, known: list[str]) -> str:
    section, _, name = key.rpartition(".")

    def score(candidate: tuple[str, str]) -> float:
        spelling, target = candidate
        alike = difflib.SequenceMatcher(None, name.lower(), spelling).ratio()
        whole = difflib.SequenceMatcher(None, key.lower(), target).ratio()
        return max(alike + 0.25 * (target.rpartition(".")[0] == section), whole if not section else 0)

    return max([*((k.rpartition(".")[2], k) for k in known), *SYNONYMS.items()], key=score)[1]


def _explain(error: ValidationError) -> str:
    """One line for each bad key. Unknown keys come alone: they are the usual cause of the rest."""
    known = list(dict.fromkeys(key for key, _ in keys()))
    unknown, reasons, values = [], dict[str, list[str]](), {}
    for problem in error.errors():
        key, loc = "", problem["loc"]
        objective = loc[1] if loc[:1] == ("objective",) and len(loc) > 1 else None
        loc = (loc[0], *loc[2:]) if objective else loc
        for part in loc:  # it also holds list positions and the names of union members
            if (longer := f"{key}.{part}".lstrip(".")) in known:
                key = longer
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] in ("extra_forbidden", "invalid_key"):
            *parents, name = loc
            key = ".".join([*(part for part in parents if isinstance(part, str)), str(name)])
            advice = f"write it nested, not as {name!r}" if key in known else f"did you mean {_nearest(key, known)}?"
            if objective and key in known:
                advice = f"objective.name: {objective} does not have it"
            unknown.append(f"{key}: unknown key; {advice}")
            continue
        if problem["type"] == "union_tag_invalid":
            key, message = "objective.name", f"should be one of {problem['ctx']['expected_tags']}"
            problem["input"] = problem["ctx"]["tag"]
        if problem["type"] == "missing" and not isinstance(problem["loc"][-1], int):
            key, message = {"model": "model.name", "data": "data.train"}.get(key, key), "is required"
        elif problem["type"] in ("model_type", "model_attributes_type"):
            inside = [k.rpartition(".")[2] for k in known if k.rpartition(".")[0] == key]
            message = f"should be a mapping with keys such as {', '.join(inside[:3])}"
        elif problem["type"] == "too_short" and any(k == key or k.startswith(f"{key}.") for k in reasons):
            continue
        if problem["type"] not in ("missing", "value_error"):
            values[key] = f", not {problem['input']!r:.80}"
        reasons.setdefault(key, []).append(message)
    lines = [f"{key}: {' or '.join(dict.fromkeys(texts))}{values.get(key, '')}" for key, texts in reasons.items()]
    return "\n".join(unknown or [line.removeprefix(": ") for line in lines])
