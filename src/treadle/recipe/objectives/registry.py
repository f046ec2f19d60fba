"""All the objectives' settings. `objective.name` decides which keys may stand beside it."""

from collections.abc import Mapping
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field

from treadle.recipe.objectives.custom import CustomSettings
from treadle.recipe.objectives.diffusion import DiffusionSettings
from treadle.recipe.objectives.distill import DistillSettings
from treadle.recipe.objectives.grpo import GrpoSettings
from treadle.recipe.objectives.preference import DpoSettings, KtoSettings, OrpoSettings, SimpoSettings
from treadle.recipe.objectives.section import ObjectiveSection
from treadle.recipe.objectives.sft import AsftSettings, SftSettings

AnyObjective = (
    SftSettings
    | AsftSettings
    | DistillSettings
    | DpoSettings
    | SimpoSettings
    | OrpoSettings
    | KtoSettings
    | GrpoSettings
    | DiffusionSettings
    | CustomSettings
)
OBJECTIVES: dict[str, type[ObjectiveSection]] = {
    name: section for section in get_args(AnyObjective) for name in get_args(section.model_fields["name"].annotation)
}


def _with_name(value: Any) -> Any:
    """Fill in the name, and let null remove a key of another objective, so that overrides can switch between them."""
    if not isinstance(value, Mapping):
        return value
    name = "sft" if value.get("name") is None else value["name"]
    own = OBJECTIVES.get(str(name), SftSettings).model_fields
    others = {key for section in OBJECTIVES.values() for key in section.model_fields if key not in own}
    kept = {key: item for key, item in value.items() if item is not None or key not in others}
    return kept | {"name": name}


ObjectiveSettings = Annotated[AnyObjective, Field(discriminator="name"), BeforeValidator(_with_name)]
