"""What llama.cpp and Ollama leave of a tool's definition, which each parses and writes again."""

from collections.abc import Iterator, Sequence
from typing import Any

Tool = dict[str, Any]
OLLAMA_PROPERTY_KEYS = ("anyOf", "type", "items", "description", "enum", "properties", "required")


def llama_cpp_tool(tool: Tool) -> Tool:
    """Return a tool as llama.cpp gives it to the chat template."""
    function = tool.get("function", {})
    kept = {key: function.get(key, empty) for key, empty in (("name", ""), ("description", ""), ("parameters", {}))}
    return {"type": "function", "function": kept}


def ollama_tool(tool: Tool) -> Tool:
    """Return a tool as the Modelfile's template can write it from what Ollama keeps."""
    function = llama_cpp_tool(tool)["function"]
    schema = function["parameters"] or {}
    parameters = {"type": schema.get("type", ""), "properties": _ollama_properties(schema.get("properties") or {})}
    if schema.get("required") is not None:
        parameters["required"] = schema["required"]
    if schema.get("$defs"):
        parameters["$defs"] = schema["$defs"]
    return {"type": "function", "function": function | {"parameters": parameters}}


def _ollama_properties(properties: Any) -> Any:
    if not isinstance(properties, dict):
        return properties
    return {name: _ollama_property(schema) for name, schema in properties.items()}


def _ollama_property(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    kept = {key: schema[key] for key in OLLAMA_PROPERTY_KEYS if schema.get(key) not in (None, "", [])}
    if "anyOf" in kept:
        kept["anyOf"] = list(map(_ollama_property, kept["anyOf"]))
    if "properties" in kept:
        kept["properties"] = _ollama_properties(kept["properties"])
    if isinstance(kept.get("type"), list) and len(kept["type"]) == 1:
        kept["type"] = kept["type"][0]
    return kept


def changes_between(sent: Sequence[Tool], rebuilt: Sequence[Tool]) -> str:
    """Say which keys differ, as in "drops `strict`, adds `description`"."""
    return ", ".join(dict.fromkeys(_changes(list(sent), list(rebuilt), "tools")))


def _changes(sent: Any, rebuilt: Any, name: str) -> Iterator[str]:
    if isinstance(sent, dict) and isinstance(rebuilt, dict):
        yield from (f"adds `{key}`" for key in rebuilt if key not in sent)
        for key, value in sent.items():
            yield from _changes(value, rebuilt[key], key) if key in rebuilt else [f"drops `{key}`"]
    elif isinstance(sent, list) and isinstance(rebuilt, list):
        for pair in zip(sent, rebuilt, strict=True):
            yield from _changes(*pair, name)
    elif sent != rebuilt:
        yield f"changes `{name}`"
