"""`treadle init`."""

import json
import shlex
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.cli.arguments import Overrides
from treadle.runtime import terminal
from treadle.runtime.errors import InputError

if TYPE_CHECKING:
    from treadle.recipe.load import Loaded
    from treadle.recipe.settings import Recipe

# The keys that a new recipe spells out even at their defaults, and those that it offers as comments.
USUAL = (
    *("lora.rank", "lora.alpha", "data.max_length", "objective.beta", "optimizer.lr"),
    *("batch.rows", "train.epochs", "train.steps"),
)
SUGGESTED = {"data.held_out": 0.05, "train.eval_every": 100, "output.save_every": 100}


class BadFirstPair(InputError):
    """The file has the columns of preference pairs, but its first row cannot be read."""


def init(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.", show_default=False)],
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder, glob or hub name.", show_default=False)],
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write it.")] = Path("recipe.yaml"),
    lora: Annotated[bool, typer.Option("--lora", help="Train an adapter, not every weight.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a commented recipe for a model and a data file. The rows decide the objective."""
    from treadle.recipe.load import load, require_data

    overrides = overrides or []
    tree: dict[str, Any] = {"model": {"name": model}, "data": {"train": data}}
    if lora:
        tree["lora"] = {}
    # The other overrides may be valid only with an objective, which is not chosen yet.
    input_overrides = [override for override in overrides if override.startswith(("model", "data.train", "lora"))]
    draft = load(tree, input_overrides).recipe
    require_data(draft)
    if Path(draft.model.name).is_absolute() and not Path(draft.model.name, "config.json").is_file():
        raise InputError(f"{draft.model.name} has no config.json, so it is not a model's folder")
    data_path = draft.data.train[0].path
    run_name = Path(data_path).stem.strip("*?") or "default"
    tree["output"] = {"dir": str(out.parent / "runs" / run_name)}
    loaded = _with_objective(tree, overrides, data_path)
    text = _recipe_text(loaded.tree, loaded.recipe, out.absolute().parent)
    try:
        with out.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        advice = "; give another --out, or --force to replace it" if isinstance(error, FileExistsError) else ""
        raise InputError(f"{out}: {error.strerror}{advice}") from None
    name = shlex.quote(str(out))
    terminal.say(f"Wrote {name}, for {loaded.recipe.objective.name}. Next:")
    terminal.say(f"  treadle preview {name}\n  treadle train {name}")


def _with_objective(start: dict[str, Any], overrides: list[str], data_path: str) -> "Loaded":
    """Load the recipe with the objective that is named, or else with the first that can read the rows."""
    from treadle.data.formats.advice import UnknownLayout
    from treadle.data.formats.columns import spell
    from treadle.data.readers.files import on_hub
    from treadle.recipe.load import load

    def attempt(name: str, **data: Any) -> "Loaded":
        optimizer = {"schedule": "cosine", "warmup": 0.03}
        tree = start | {"objective": {"name": name}, "optimizer": optimizer, "data": start["data"] | data}
        loaded = load(tree, overrides)
        if not remote:
            terminal.say(f"The rows are read as {_check_rows(loaded.recipe)}.")
        return loaded

    remote = on_hub(data_path)
    named = [override.partition("=")[2] for override in overrides if override.startswith("objective.name=")]
    candidates = ["sft"] if remote else ["dpo", "kto", "sft"]
    bad_pair = None
    for name in named or candidates:
        try:
            return attempt(name)
        except InputError as error:
            problem = error
        if isinstance(problem, BadFirstPair):
            bad_pair = problem
        # A reader only suggests columns. Here they can be used, since the user sees them in the recipe.
        if isinstance(problem, UnknownLayout) and problem.columns and not bad_pair:
            with suppress(InputError):
                loaded = attempt(name, columns=problem.columns)
                terminal.say(f"The columns are taken to be {spell(problem.columns)}. Check them in the preview.")
                return loaded
    raise bad_pair or problem


def _check_rows(recipe: "Recipe") -> str:
    """Return how the rows are read. Refuses a file whose first row the objective cannot read."""
    from treadle.data.formats.prompt_rows import RowSpec
    from treadle.data.formats.row_parser import RowParser
    from treadle.data.readers.files import find
    from treadle.data.rows import BadRow, LeftOut

    first = find(recipe.data.train[0], "data.train")[0]
    row_format = None
    if recipe.objective.code:  # the user's code may define one; the import takes seconds
        from treadle.objectives.build import objective_of, row_format_of

        row_format = row_format_of(objective_of(recipe.objective), recipe.objective)
    sampling = recipe.objective.sampling
    asking = RowSpec(recipe.objective.reads, row_format=row_format, tasks=bool(sampling and sampling.agent))
    parser = RowParser.detect(first.paths[0], first.file, recipe.data, asking)
    for number, _, row in parser.transformed(parser.rows()):
        try:
            parser.record(parser.normalise(row))
            return str(parser)
        except BadRow as problem:
            if recipe.data.bad_rows == "error" and not isinstance(problem, LeftOut):
                error = BadFirstPair if asking.rows == "pairs" else InputError
                raise error(f"{parser.path}, row {number}: {problem}") from None
    raise InputError(f"{parser.path} has no rows")


def _recipe_text(tree: dict[str, Any], recipe: "Recipe", folder: Path) -> str:
    """Return YAML with the keys that were set and those that people usually change, each below its meaning."""
    lines = ["# Any key can be overridden on the command line, as in optimizer.lr=1e-4. Paths start from this folder."]
    for title, section in recipe:
        given = tree.get(title) or {}
        block = []
        for name, field in getattr(type(section), "model_fields", {}).items():
            key = f"{title}.{name}"
            value = getattr(section, name)
            if name in given or (key in USUAL and value is not None):
                setting = f"{name}: {_inline_yaml(given.get(name, value), folder)}"
            elif key in SUGGESTED and not (key == "data.held_out" and recipe.data.eval):
                setting = f"# {name}: {SUGGESTED[key]}"
            else:
                continue
            block += [f"  # {line}" for line in textwrap.wrap(field.description or "", 116)]
            block.append(f"  {setting}")
        if block:
            lines += ["", f"{title}:", *block]
    return "\n".join(lines) + "\n"


def _inline_yaml(value: Any, folder: Path) -> str:
    """Return a value as one line of YAML. A path in the recipe's folder is relative, so both can move together."""
    import yaml

    if isinstance(value, str) and Path(value).is_relative_to(folder):
        value = f"./{Path(value).relative_to(folder).as_posix()}"
    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=1 << 20).strip()
    return json.dumps(value) if "\n" in text else text[1:-1]
