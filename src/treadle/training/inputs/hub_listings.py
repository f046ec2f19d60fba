"""Listing a run's models and data sets on the hub: rank 0 does it, and tells the others."""

from contextlib import AbstractContextManager, nullcontext, suppress

from treadle import hub
from treadle.data.readers.files import find
from treadle.data.readers.hub_files import hub_file_system
from treadle.parallel.mesh import Mesh
from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError
from treadle.runtime.hub_answers import Answers, remembering


def shared_hub_listings(recipe: Recipe, mesh: Mesh) -> AbstractContextManager[None]:
    """Return a context in which no rank lists the recipe's repositories again. All ranks call it."""
    return remembering(mesh.on_rank0(lambda: _ask_hub(recipe))) if mesh.world > 1 else nullcontext()


def _ask_hub(recipe: Recipe) -> Answers:
    answers: Answers = {}
    # Reading the inputs meets any problem again, and then reports it with its key and advice.
    with remembering(answers), suppress(InputError, OSError):
        for model in (recipe.model, recipe.objective.reference_model):
            if isinstance(model, ModelSettings):
                hub.fetch(model, weights=False)
        for file in recipe.data.eval or ():
            find(file, "data.eval", download=False)
        for file in recipe.data.train:
            for found in find(file, "data.train", download=False):
                for path in found.paths:
                    if recipe.data.stream and path.startswith("hf://"):
                        hub_file_system(path)  # a stream's files are read where they are
    return answers
