"""`treadle train`."""

from typing import Annotated

import typer

from treadle.cli.arguments import Overrides, RecipeFile


def train(
    recipe: RecipeFile,
    overrides: Overrides = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again: delete what an earlier run wrote in output.dir.")
    ] = False,
) -> None:
    """Train a model. The same command again resumes the run."""
    import treadle

    treadle.train(recipe, overrides or (), overwrite=overwrite)
