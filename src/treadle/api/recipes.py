"""Loading the recipe of a command, with the checks that need no heavy import."""

from pathlib import Path

from treadle.api.objects import Objects
from treadle.data.readers.files import check_files
from treadle.parallel.launch.cluster import find_place
from treadle.recipe.load import Overrides, RecipeLike
from treadle.recipe.settings import Recipe
from treadle.runs.checkpoint.format1 import recorded_defaults
from treadle.runtime.user_imports import check_exists
from treadle.training.inputs.hub_adapters import download_adapter, names_hub_adapter


def load_checked(
    recipe: RecipeLike, overrides: Overrides, objects: Objects | None = None, overwrite: bool = False
) -> Recipe:
    """Load a recipe, with all the checks that need no heavy import. Its Python functions are left in `objects`.

    Where a default has changed since the run in `output.dir` began, the key gets the value that the run recorded.
    """
    objects = objects or Objects()
    loaded = objects.load(recipe, overrides)
    recorded = None if overwrite else recorded_defaults(Path(loaded.output.dir), loaded.objective.name)
    if recorded:
        loaded = objects.load(recipe, overrides, recorded)
    if find_place().world == 1:  # ranks look once they have met, or the others would wait for one that has left
        check_files(loaded.data.train, "data.train")
        check_files(loaded.data.eval or (), "data.eval")
        for key, path in loaded.data.code:
            check_exists(path, f"data.{key}")
        for key, path in loaded.objective.code:
            check_exists(path, f"objective.{key}")
    if names_hub_adapter(loaded):  # last, as it may ask the hub
        loaded = objects.load(recipe, overrides, recorded, download_adapter)
    return loaded
