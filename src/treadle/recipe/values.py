"""The kinds of value that a recipe's keys take."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_boolean)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Names = Annotated[tuple[Name, ...], BeforeValidator(listed)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Round = tuple[Number, Number, Number]
Rows = Literal["answers", "prompts", "pairs", "labelled"]
ExportDtype = Literal["auto", "fp32", "bf16", "fp16"]


class Section(BaseModel):
    # Validators are built on first use, once for the whole recipe, which keeps start-up short.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def changed(self, *names: str) -> list[str]:
        """Those of these keys that do not have their default."""
        return [name for name in names if getattr(self, name) != type(self).model_fields[name].default]


class ObjectiveSection(Section):
    @property
    def code(self) -> list[tuple[str, str]]:
        """The user's own that it names, each with its key."""
        return []

    @property
    def reads(self) -> Rows:
        return "prompts" if self.sampling else "answers"

    @property
    def samples_in_row(self) -> int:
        return 2 if self.reads == "pairs" else 1

    @property
    def sampling(self) -> Any:
        """If it trains on the model's own samples: how they are made, as `GrpoSettings`."""
        return None
