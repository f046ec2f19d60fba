"""`treadle import`."""

from pathlib import Path
from typing import Annotated

import typer

from treadle.cli.arguments import Overrides
from treadle.runtime.errors import InputError

ForeignFile = Annotated[Path, typer.Argument(metavar="FOREIGN.yaml", help="Another tool's recipe.", show_default=False)]


def import_recipe(recipe: ForeignFile, overrides: Overrides = None) -> None:
    """Print a recipe of LLaMA-Factory, axolotl, VeOmni or dFactory as treadle's, and what became of each key."""
    import yaml

    from treadle.recipe.load import load

    loaded = load(recipe, overrides or ())
    if not loaded.report:
        raise InputError(f"{recipe} is a treadle recipe already")
    settings = yaml.safe_dump(loaded.tree, sort_keys=False, allow_unicode=True, width=120)
    typer.echo(f"{settings}\n{loaded.report.comments()}".encode(), nl=False)  # UTF-8, whatever the console has
