"""`treadle init`."""

import json
import re
import shlex
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.cli.arguments import Overrides
from treadle.errors import InputError

if TYPE_CHECKING:
    from treadle.recipe.load import Loaded
    from treadle.recipe.settings import Recipe

RATES = {**dict.fromkeys(["dpo", "ipo", "simpo", "kto"], 5e-7), "orpo": 5e-6, "grpo": 1e-6}  # for full tuning
USUAL = ("lora.rank", "lora.alpha", "data.max_length", "optimizer.lr", "batch.rows", "train.epochs", "train.steps")
SUGGESTED = {"data.held_out": 0.05, "train.eval_every": 100, "output.save_every": 100}


def init(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.", show_default=False)],
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder, glob or hub name.", show_default=False)],
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write it.")] = Path("recipe.yaml"),
    lora: Annotated[bool, typer.Option("--lora", help="Train an adapter, not every weight.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a commented recipe for a model and a data file. The rows decide the objective."""
    from treadle.recipe.load import load

    given = overrides or []
    start: dict[str, Any] = {"model": {"name": model}, "data": {"train": data}} | ({"lora": {}} if lora else {})
    plain = load(start, [override for override in given if override.startswith(("model", "data.train", "lora"))]).recipe
    if Path(plain.model.name).is_absolute() and not Path(plain.model.name, "config.json").is_file():
        raise InputError(f"{plain.model.name} has no config.json, so it is not a model's folder")
    start["output"] = {"dir": str(out.parent / "runs" / (Path(plain.data.train[0].path).stem.strip("*?") or "default"))}
    loaded = _fitting(start, given, plain)
    text = _written(loaded.tree, loaded.recipe, out.absolute().parent)
    try:
        with out.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        advice = "; give another --out, or --force to replace it" * isinstance(error, FileExistsError)
        raise InputError(f"{out}: {error.strerror}{advice}") from None
    name = shlex.quote(str(out))
    print(f"Wrote {name}, for {loaded.recipe.objective.name}. Next:\n  treadle preview {name}\n  treadle train {name}")


def _fitting(start: dict[str, Any], overrides: list[str], plain: "Recipe") -> "Loaded":
    """With the objective that is named, or else the first that can read the rows."""
    from treadle.data.files import on_hub
    from treadle.recipe.load import load
    from treadle.recipe.parse import parse

    def attempt(name: str, **data: Any) -> "Loaded":
        rate = float(f"{RATES.get(name, 2e-5) * (10 if plain.lora else 1):g}")
        optimizer = {"lr": rate, "schedule": "cosine", "warmup": 0.03}
        tree = start | {"objective": {"name": name}, "optimizer": optimizer, "data": start["data"] | data}
        loaded = load(tree, overrides)
        if not remote:
            _check_rows(loaded.recipe)
        return loaded

    remote = on_hub(plain.data.train[0].path)
    named = [override.partition("=")[2] for override in overrides if override.startswith("objective.name=")]
    for name in named or (["sft"] if remote else ["dpo", "kto", "sft"]):
        try:
            return attempt(name)
        except InputError as error:
            problem = error
        # The readers never guess at columns, but they advise. In a file, the user can see what was taken.
        if advised := re.search(r"[Ss]et data\.columns: (\{.*\})$", str(problem)):
            with suppress(InputError):
                loaded = attempt(name, columns=parse(advised[1], "data.columns"))
                print(f"The columns are taken to be {advised[1]}. Check them in the preview.")
                return loaded
    raise problem


def _check_rows(recipe: "Recipe") -> None:
    """Refuse a file whose first row the objective cannot read."""
    from treadle.data.files import find
    from treadle.data.prompts import Asking
    from treadle.data.reading import Reading
    from treadle.data.rows import BadRow

    first = find(recipe.data.train[0], "data.train")[0]
    reading = Reading.detect(first.paths[0], first.file, recipe.data, Asking(recipe.objective.reads))
    for number, row in reading.rows():
        try:
            reading.record(reading.ours(row))
            return
        except BadRow as problem:
            if recipe.data.bad_rows == "error":
                raise InputError(f"{reading.path}, row {number}: {problem}") from None
    raise InputError(f"{reading.path} has no rows")


def _written(tree: dict[str, Any], recipe: "Recipe", folder: Path) -> str:
    """The keys that were set and those that people usually change, each below its meaning."""
    lines = ["# Any key can be overridden on the command line, as in optimizer.lr=1e-4. Paths start from this folder."]
    for title, section in recipe:
        block = []
        for name, field in type(section).model_fields.items() if hasattr(type(section), "model_fields") else ():
            key, own = f"{title}.{name}", tree.get(title) or {}
            if name in own or (key in USUAL and getattr(section, name) is not None):
                setting = f"{name}: {_spelt(own.get(name, getattr(section, name)), folder)}"
            elif key in SUGGESTED and not (key == "data.held_out" and recipe.data.eval):
                setting = f"# {name}: {SUGGESTED[key]}"
            else:
                continue
            block += [*(f"  # {line}" for line in textwrap.wrap(field.description or "", 116)), f"  {setting}"]
        lines += ["", f"{title}:", *block] if block else []
    return "\n".join(lines) + "\n"


def _spelt(value: Any, folder: Path) -> str:
    """As YAML on one line. A path inside the recipe's folder is relative, so that the two can move together."""
    import yaml

    if isinstance(value, str) and Path(value).is_relative_to(folder):
        value = f"./{Path(value).relative_to(folder).as_posix()}"
    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=1 << 20).strip()
    return json.dumps(value) if "\n" in text else text[1:-1]
