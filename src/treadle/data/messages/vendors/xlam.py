"""Salesforce's xLAM rows: a `query`, the calls that are its `answers`, and `tools` whose types are Python's."""

from typing import Any

from treadle.data.messages.vendors.turns import CHATS, list_of, object_of, parsed_list, without
from treadle.data.rows import Row

JSON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    **dict.fromkeys(["list", "tuple", "set"], "array"),
}


def row(given: Row) -> Row:
    if not given.keys() >= {"query", "answers", "tools"} or given.keys() & CHATS:
        return given
    calls = parsed_list(given["answers"])
    if not (calls or given["answers"] in ([], "[]")):
        return given
    if not all(isinstance(one, dict) and "name" in one for one in calls):
        return given
    messages = [{"role": "user", "content": given["query"]}]
    if calls:  # where no tool fits, the row has no reply to train
        messages.append({"role": "assistant", "tool_calls": calls})
    tools = [_function(object_of(tool, "a tool")) for tool in list_of(given["tools"], "tools")]
    return without(given, "query", "answers") | {"messages": messages, "tools": tools}


def _function(tool: Row) -> Row:
    """Turn a table of parameters into a JSON schema, unless it is one already."""
    parameters = tool.get("parameters")
    if not isinstance(parameters, dict) or not all(isinstance(one, dict) for one in parameters.values()):
        return tool
    properties = {}
    required = []
    for name, parameter in parameters.items():
        annotation = str(parameter.get("type", ""))
        properties[name] = _schema(annotation) | without(parameter, "type")
        if "default" not in parameter and not any(word in annotation.lower() for word in ("optional", "default")):
            required.append(name)
    return tool | {"parameters": {"type": "object", "properties": properties, "required": required}}


def _schema(annotation: str, depth: int = 4) -> dict[str, Any]:
    """Return the JSON schema of a type such as `List[int], optional`. A type that JSON lacks keeps its name."""
    outer, _, rest = annotation.partition("[")
    name = outer.partition(",")[0].strip()
    inner = rest.rpartition("]")[0]
    if name == "Optional" and depth:
        return _schema(inner, depth - 1)
    kind = JSON_TYPES.get(name.lower(), f"{name}[{inner}]" if inner else name)
    if name.lower() in ("list", "set") and inner and depth:
        return {"type": kind, "items": _schema(inner, depth - 1)}
    return {"type": kind} if kind else {}
