"""`treadle train`."""

from treadle.cli.arguments import Overrides, RecipeFile


def train(recipe: RecipeFile, overrides: Overrides = None) -> None:
    """Train a model. The same command again resumes the run."""
    from treadle import api

    api.train(recipe, overrides or ())
