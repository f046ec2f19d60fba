"""The settings of a user's own objective."""

from typing import Literal

from pydantic import JsonValue

from treadle.recipe.objectives.section import ReferenceSettings
from treadle.recipe.sections.values import ImportPath, Rows


class CustomSettings(ReferenceSettings):
    name: Literal["custom"]
    """Your own. See [objectives.md](objectives.md)."""
    path: ImportPath
    """A subclass of `treadle.Objective`, as `file.py:Class` or `package.module:Class`."""
    args: dict[str, JsonValue] = {}
    """Keyword arguments for its constructor."""
    rows: Literal["answers", "pairs", "labelled"] = "answers"
    """What the rows hold."""

    @property
    def code(self) -> list[tuple[str, str]]:
        return [("path", self.path)]

    @property
    def reads(self) -> Rows:
        return self.rows
