"""A recipe's JSON Schema: pydantic's, with the short forms that validators accept and that it cannot see."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from treadle.recipe.sections.data import DataFile
from treadle.recipe.sections.optimizer import OptimizerSettings
from treadle.recipe.sections.rl import Reward
from treadle.recipe.settings import Recipe

TEXT = {"type": "string"}
FLAG = {"type": "boolean"}
NULL = {"type": "null"}
BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


class _WithShortForms(GenerateJsonSchema):
    """Adds the short forms, such as a single path in place of a list."""

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        full = super().function_before_schema(schema)
        forms: dict[str, list[Any]] = {
            "listed": [full.get("items")],
            "_parts": [full.get("items"), FLAG],
            "_from_name": [TEXT] if "$ref" in full else [],  # a field's validator, not a section's
            "_seconds": [TEXT],
        }
        short = forms.get(schema["function"]["function"].__name__)
        return {"anyOf": [full, *short]} if short else full

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        full = super().model_schema(schema)
        if schema["cls"] is OptimizerSettings:
            full["properties"]["qk_clip"]["anyOf"].append(FLAG)
        for name, field in schema["cls"].model_fields.items():
            if not field.is_required() and name not in ("name", "lora"):
                full["properties"][name] = _or_null(full["properties"][name])
        return {"anyOf": [full, TEXT]} if schema["cls"] in (DataFile, Reward) else full

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _or_null(key: JsonSchemaValue) -> JsonSchemaValue:
    """Also allow null, which restores the key's default. What an editor shows of the key stays at the top."""
    if NULL in key.get("anyOf", ()):
        return key
    shown = {name: key[name] for name in ("default", "description") if name in key}
    return shown | {"anyOf": [{name: part for name, part in key.items() if name not in shown}, NULL]}


def json_schema() -> dict[str, Any]:
    """Return the schema that editors use to complete and check a recipe."""
    schema = Recipe.model_json_schema(schema_generator=_WithShortForms)
    return {"$schema": _WithShortForms.schema_dialect, **_standard(schema)}


def _standard(part: Any) -> Any:
    """Rename pydantic's bounds, such as `ge`, which keep its own names when they are put on top of a validator."""
    if isinstance(part, dict):
        return {BOUNDS.get(key, key): _standard(value) for key, value in part.items()}
    return [_standard(item) for item in part] if isinstance(part, list) else part
