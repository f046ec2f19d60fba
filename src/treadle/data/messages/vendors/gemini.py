"""Gemini's API and Vertex AI's tuning rows: `contents` of `parts`. Each key may be in camel case or snake case."""

from typing import Any

from treadle.data.messages.parts import first
from treadle.data.messages.vendors.turns import (
    CHATS,
    as_text,
    call,
    list_of,
    media_part,
    object_of,
    parsed_list,
    result,
    text_part,
    without,
)
from treadle.data.rows import BadRow, Row

SYSTEM = ("systemInstruction", "system_instruction")


def row(given: Row) -> Row:
    system = first(given, *SYSTEM)
    if system is not None and "system" not in given:
        if isinstance(system, str) and system.lstrip().startswith(('{"', "{'")) and "parts" in system:
            system = object_of(system, "systemInstruction")
        if isinstance(system, dict):
            system = system.get("parts", [system])
        given = without(given, *SYSTEM) | {"system": system}
    contents = parsed_list(given.get("contents"))
    if not contents or given.keys() & CHATS or not (isinstance(contents[0], dict) and "parts" in contents[0]):
        return given
    if "completions" in given:
        return without(given, "contents", "completions") | {"prompt": contents} | _pair(given["completions"])
    return without(given, "contents") | {"messages": contents}


def _pair(value: Any) -> Row:
    """Return `chosen` and `rejected` for the two scored completions of a preference row."""
    completions = [object_of(completion, "a completion") for completion in list_of(value, "completions")]
    scores = [completion.get("score") for completion in completions]
    if scores not in ([0, 1], [1, 0]):
        raise BadRow("completions should be two answers, the better with a score of 1 and the other with 0")
    answers = [[{"role": "model"} | object_of(one.get("completion"), "a completion")] for one in completions]
    return {"chosen": answers[scores.index(1)], "rejected": answers[scores.index(0)]}


def message(given: Row) -> list[Row]:
    if "parts" not in given or "content" in given:
        return [given]
    parts = [text_part(part) if isinstance(part, str) else part for part in list_of(given["parts"], "parts")]
    return [{"role": "user"} | without(given, "parts") | {"content": parts}]


def block(given: Row) -> list[Row] | None:
    if "type" in given:
        return None
    if "text" in given:  # Bedrock's text is the same
        return [given | {"type": "reasoning" if given.get("thought") else "text"}]
    if called := first(given, "functionCall", "function_call"):
        called = object_of(called, "functionCall")
        return [call(called.get("name"), called.get("args"), called.get("id"))]
    if answered := first(given, "functionResponse", "function_response"):
        answered = object_of(answered, "functionResponse")
        return [result(as_text(answered.get("response", "")), answered.get("id"), answered.get("name"))]
    if file := first(given, "inlineData", "inline_data", "fileData", "file_data"):
        file = object_of(file, "a file")
        kind = str(first(file, "mimeType", "mime_type")).partition("/")[0]
        return [media_part(kind, first(file, "fileUri", "file_uri"), file.get("data"))]
    return None


def tool(given: Row) -> list[Row]:
    declarations = first(given, "functionDeclarations", "function_declarations")
    if declarations is None:
        return [given]
    return [_function(object_of(one, "a function")) for one in list_of(declarations, "functionDeclarations")]


def _function(declaration: Row) -> Row:
    schemas = ("parameters", "parametersJsonSchema", "parameters_json_schema")
    schema = first(declaration, *schemas)
    return without(declaration, *schemas) | ({} if schema is None else {"parameters": _json_schema(schema)})


def _json_schema(schema: Any) -> Any:
    """Return a schema with its types in lower case. Gemini writes them in capitals, as in `OBJECT`."""
    if isinstance(schema, list):
        return [_json_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = dict(schema)
    if isinstance(schema.get("type"), str):
        converted["type"] = schema["type"].lower()
    if isinstance(schema.get("properties"), dict):
        converted["properties"] = {name: _json_schema(inner) for name, inner in schema["properties"].items()}
    return converted | {key: _json_schema(schema[key]) for key in ("items", "anyOf") if key in schema}
