"""The objectives' settings. `objective.name` decides which keys may stand beside it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from treadle.recipe.rl import GrpoSettings
from treadle.recipe.values import Section


class SftSettings(Section):
    name: Literal["sft"] = "sft"
    """Cross-entropy on the supervised tokens. It is the default."""

    @property
    def code(self) -> list[tuple[str, str]]:
        return []


def _named(value: Any) -> Any:
    return {"name": "sft", **value} if isinstance(value, Mapping) else value


ObjectiveSettings = Annotated[SftSettings | GrpoSettings, Field(discriminator="name"), BeforeValidator(_named)]
