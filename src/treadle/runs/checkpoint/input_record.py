"""What a checkpoint records of a run's inputs, so that a resume can tell whether they have changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class InputRecord:
    """What a run was given, as digests."""

    recipe: dict[str, Any]
    total: int  # steps
    model: str
    commit: str | None  # of a model from the hub
    files: list[tuple[str, str]]  # each training file's path and digest
    tokens: str
    new_tokens: Sequence[int] = ()  # added to the model
    teacher: str | None = None
    frozen: Sequence[str] = ()  # parts of the towers
    digests: Mapping[str, str] = field(default_factory=dict)  # of the contents that these keys of the recipe name
    adaptation: Mapping[str, Any] = field(default_factory=dict)  # an `Adaptation`, as JSON
    context: int = 0  # the most positions that a sample can use; 0 if that was not recorded
