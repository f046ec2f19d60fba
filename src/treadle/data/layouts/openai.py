"""OpenAI's other layouts: the older `functions` and `function_call`, preference rows, and the Responses API's items."""

from treadle.data.layouts.turns import CHATS, CONTINUES, as_text, call, list_of, object_of, result, role_of, without
from treadle.data.rows import Row


def row(given: Row) -> Row:
    if "preferred_output" in given and "non_preferred_output" in given:
        given = _pair(given)
    if "functions" in given and not given.get("tools") and given.keys() & {*CHATS, "chosen"}:
        given = without(given, "functions") | {"tools": given["functions"]}
    return given


def _pair(given: Row) -> Row:
    pair = without(given, "input", "preferred_output", "non_preferred_output")
    pair |= {"chosen": given["preferred_output"], "rejected": given["non_preferred_output"]}
    if "input" in given:
        request = object_of(given["input"], "input")
        pair["prompt"] = list_of(request.get("messages"), "input.messages")
        pair |= {key: request[key] for key in ("tools", "functions") if key in request}
    return pair


def message(given: Row) -> list[Row]:
    if "role" not in given and given.get("type") == "function_call":
        calls = [call(given.get("name"), given.get("arguments"), given.get("call_id"))]
        return [without(given, "name") | {"role": "assistant", "tool_calls": calls, CONTINUES: True}]
    if "role" not in given and given.get("type") == "function_call_output":
        return [given | result(given.get("output"), given.get("call_id"))]
    if given.get("function_call") and role_of(given) == "assistant":
        calls = list_of(given.get("tool_calls"), "tool_calls") or [object_of(given["function_call"], "function_call")]
        return [without(given, "function_call") | {"tool_calls": calls}]
    if given.get("refusal") and not given.get("content"):
        return [given | {"content": given["refusal"]}]
    if isinstance(given.get("content"), dict | int | float) and role_of(given) == "tool":
        return [given | {"content": as_text(given["content"])}]
    return [given]


def tool(given: Row) -> list[Row]:
    """The Responses API writes a function's keys beside `type`."""
    flat = given.get("type") == "function" and "function" not in given
    return [without(given, "type") if flat else given]
