"""Names the models on the hub that a run or an export was made from, which an upload must not replace."""

import re
from contextlib import suppress
from pathlib import Path

from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.runs.export.local_paths import IN_HUB_CACHE, shared_base
from treadle.runs.export.origins import origin_of
from treadle.runs.folder import RunFolder
from treadle.runs.ownership import CARD

BASE_IN_CARD = re.compile(r"^base_model: (\S+)$", re.MULTILINE)


def needed_by_recipe(recipe: Recipe) -> list[str]:
    """Return the run's source model, any teacher or reference, and their adapters, as `NAME` or `NAME@BRANCH`."""
    names = [recipe.lora.init if recipe.lora else None]
    for model in (recipe.model, recipe.objective.reference_model):
        if isinstance(model, ModelSettings):
            names += [model.name, model.adapter, model.revision and f"{model.name}@{model.revision}"]
    return [_hub_name(name) for name in names if name]


def needed_by_folder(folder: Path) -> list[str]:
    """Return the same for a run's folder or an export. An export whose run is gone still names its base."""
    names = [shared_base(folder)]
    with suppress(OSError):
        names += BASE_IN_CARD.findall((folder / CARD).read_text(encoding="utf-8", errors="replace"))
    origin = origin_of(folder)
    if inputs := RunFolder(origin.path if origin else folder).recorded_inputs():
        names += needed_by_recipe(Recipe.model_validate(inputs.recipe))
    return [name for name in names if name]


def _hub_name(name: str) -> str:
    """Return OWNER/NAME for a snapshot in the hub's cache, and any other name unchanged."""
    cached = IN_HUB_CACHE.fullmatch(name)
    return f"{cached['owner']}/{cached['name']}" if cached else name
