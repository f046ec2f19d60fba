"""The kinds of value that a recipe's keys take."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ModelWrapValidatorHandler, model_validator
from pydantic.fields import FieldInfo

if TYPE_CHECKING:
    from treadle.recipe.sections.reference import Reference
    from treadle.recipe.sections.rl import RolloutSettings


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


def null_is_a_value(field: FieldInfo) -> bool:
    """Whether null means something of its own for this key, as "no clipping" does, rather than the default."""
    return field.default is not None and type(None) in get_args(field.annotation)


class Section(BaseModel):
    # Validators are built on first use, once for the whole recipe, which keeps start-up short.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that depend on the section's other keys. `given` is not validated yet."""
        return {}

    @model_validator(mode="wrap")
    @classmethod
    def _fill_defaults(cls, value: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Give its default to each key that is absent or null. Such a key stays out of `model_fields_set`."""
        if not isinstance(value, Mapping):
            return validate(value)
        restorable = {name for name, field in cls.model_fields.items() if not null_is_a_value(field)}
        given = {name: item for name, item in value.items() if item is not None or name not in restorable}
        section = validate(cls.implied(given) | given)
        section.model_fields_set.intersection_update(given)
        return section

    def changed(self, *names: str) -> list[str]:
        """Those of these keys that do not have their default."""
        return [name for name in names if getattr(self, name) != type(self).model_fields[name].default]


class ObjectiveSection(Section):
    name: str  # declared here so that it is written first

    @property
    def code(self) -> list[tuple[str, str]]:
        """The user's own that it names, each with its key."""
        return []

    @property
    def reads(self) -> Rows:
        return "prompts" if self.sampling else "answers"

    @property
    def reference_model(self) -> "Reference | None":
        """The frozen model that the loss compares with: `start`, `base`, another model, or None if there is none."""
        return None

    @property
    def samples_in_row(self) -> int:
        return 2 if self.reads == "pairs" else 1

    @property
    def sampling(self) -> "RolloutSettings | None":
        """How the model's own samples are made, or None if the objective trains on the rows as they are."""
        return None
