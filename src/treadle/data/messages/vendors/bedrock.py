"""Amazon Bedrock's Converse API and fine-tuning rows: each content block is an object with one key and no `type`."""

from typing import Any

from treadle.data.messages.parts import KINDS
from treadle.data.messages.vendors.turns import (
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


def row(given: Row) -> Row:
    if "toolConfig" in given and "tools" not in given:
        tools = object_of(given["toolConfig"], "toolConfig").get("tools", [])
        given = without(given, "toolConfig") | {"tools": tools}
    messages = given.get("messages")
    if isinstance(messages, str) and "candidates" in messages:
        messages = parsed_list(messages)
    if isinstance(messages, list) and messages and isinstance(messages[-1], dict) and messages[-1].get("candidates"):
        return without(given, "messages") | {"prompt": messages[:-1]} | _pair(messages[-1]["candidates"])
    return given


def _pair(value: Any) -> Row:
    """Return `chosen` and `rejected` for the two candidates of a preference row's last turn."""
    candidates = [object_of(candidate, "a candidate") for candidate in list_of(value, "candidates")]
    answers = {str(one.get("preferenceLabel")).lower(): [one | {"role": "assistant"}] for one in candidates}
    if len(candidates) != 2 or answers.keys() != {"preferred", "non-preferred"}:
        raise BadRow("candidates should be two answers, whose preferenceLabel is preferred and non-preferred")
    return {"chosen": answers["preferred"], "rejected": answers["non-preferred"]}


def block(given: Row) -> list[Row] | None:
    if "type" in given:
        return None
    if "toolUse" in given:
        use = object_of(given["toolUse"], "toolUse")
        return [call(use.get("name"), use.get("input"), use.get("toolUseId"))]
    if "toolResult" in given:
        outcome = object_of(given["toolResult"], "toolResult")
        return [result(outcome.get("content", ""), outcome.get("toolUseId"))]
    if "reasoningContent" in given:
        reasoning = object_of(given["reasoningContent"], "reasoningContent").get("reasoningText")
        return [text_part(object_of(reasoning, "reasoningText").get("text"), "reasoning")] if reasoning else []
    if "json" in given:
        return [text_part(as_text(given["json"]))]
    if "cachePoint" in given:
        return []
    if kind := next((kind for kind in (*KINDS, "document") if isinstance(given.get(kind), dict)), None):
        source = object_of(given[kind].get("source"), f"the source of the {kind}")
        address = object_of(source.get("s3Location", {}), "s3Location").get("uri")
        return [media_part(kind, address, source.get("bytes"))]
    return None


def tool(given: Row) -> list[Row]:
    if "cachePoint" in given:
        return []
    if "toolSpec" not in given:
        return [given]
    spec = object_of(given["toolSpec"], "toolSpec")
    schema = object_of(spec.get("inputSchema", {}), "inputSchema")
    return [without(spec, "inputSchema") | ({"parameters": schema.get("json", schema)} if schema else {})]
