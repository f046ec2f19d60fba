"""OpenAI's other layouts: the older `functions` and `function_call`, preference rows, and the Responses API's items."""

from treadle.data.messages.parts import first, text_of
from treadle.data.messages.vendors.turns import (
    CHATS,
    CONTINUES,
    UNFINISHED,
    as_text,
    call,
    list_of,
    object_of,
    parsed_list,
    result,
    role_of,
    without,
)
from treadle.data.rows import Row

ITEM_TYPES = ("message", "reasoning", "function_call")


def row(given: Row) -> Row:
    if "preferred_output" in given and "non_preferred_output" in given:
        given = _pair(given)
    if "functions" in given and not given.get("tools") and given.keys() & {*CHATS, "chosen"}:
        given = without(given, "functions") | {"tools": given["functions"]}
    if "instructions" in given and "system" not in given and _has_items(given):
        given = without(given, "instructions") | {"system": given["instructions"]}
    return given


def _has_items(given: Row) -> bool:
    """Return whether a row's conversation is in the Responses API's form."""
    return any(isinstance(one, dict) and one.get("type") in ITEM_TYPES for one in parsed_list(first(given, *CHATS)))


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
    if "role" not in given and given.get("type") == "reasoning":
        return _reasoning(given)
    if given.get("function_call") and role_of(given) == "assistant":
        calls = list_of(given.get("tool_calls"), "tool_calls") or [object_of(given["function_call"], "function_call")]
        return [without(given, "function_call") | {"tool_calls": calls}]
    if given.get("refusal") and not given.get("content"):
        return [given | {"content": given["refusal"]}]
    if isinstance(given.get("content"), dict | int | float) and role_of(given) == "tool":
        return [given | {"content": as_text(given["content"])}]
    return [given]


def _reasoning(item: Row) -> list[Row]:
    """Read a reasoning item's own text, or else its summary. One that is only encrypted has no text to learn."""
    parts = list_of(item.get("content"), "content") or list_of(item.get("summary"), "summary")
    text = "\n\n".join(text_of(object_of(part, "a part").get("text"), "a part's text") for part in parts)
    return [without(item, "content") | {"role": "assistant", "thinking": text, UNFINISHED: True}] if text else []


def tool(given: Row) -> list[Row]:
    """Remove the `type` that the Responses API writes beside a function's keys."""
    flat = given.get("type") == "function" and "function" not in given
    return [without(given, "type") if flat else given]
