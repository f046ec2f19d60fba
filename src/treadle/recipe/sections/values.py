"""The kinds of value that a recipe's keys take."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    model_validator,
)
from pydantic.fields import FieldInfo


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def listed(value: Any) -> Any:
    """Wrap a single value in a list, so that a key takes either."""
    return value if isinstance(value, list | tuple) else [value]


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def check_import_path(value: str) -> str:
    """Return the value if it names a function or class in a file or module."""
    where, _, name = value.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"should be file.py:name or package.module:name, not {value!r}")
    return value


Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_boolean)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
ImportPath = Annotated[Name, AfterValidator(check_import_path)]
Names = Annotated[tuple[Name, ...], BeforeValidator(listed)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Round = tuple[Number, Number, Number]  # the coefficients of one round of Muon's iteration
Rows = Literal["answers", "prompts", "pairs", "labelled"]
ExportDtype = Literal["auto", "fp32", "bf16", "fp16"]


def null_is_a_value(field: FieldInfo) -> bool:
    """Return whether null has a meaning of its own for this key, such as "no clipping", and is not the default."""
    return field.default is not None and type(None) in get_args(field.annotation)


class Section(BaseModel):
    """A mapping in a recipe: frozen, without unknown keys, and with null standing for a default."""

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
        """Return those of these keys that do not have their default."""
        return [name for name in names if getattr(self, name) != type(self).model_fields[name].default]
