"""OpenAI's Harmony, the layout of gpt-oss: an answer is several messages, each on a `channel`."""

from typing import Any

from treadle.data.messages.parts import first, read_content
from treadle.data.messages.vendors.turns import (
    CHATS,
    CONTINUES,
    PREAMBLE,
    UNFINISHED,
    call,
    list_of,
    object_of,
    parsed_list,
    role_of,
    text_part,
    without,
)
from treadle.data.rows import TRANSFORM_ADVICE, BadRow, Row, brief

NAMESPACE = "functions."
# What gpt-oss's chat template writes into its own system message.
SYSTEM_DEFAULTS = {
    "model_identity": "you are chatgpt, a large language model trained by openai.",
    "reasoning_effort": "medium",
}


def row(given: Row) -> Row:
    """Move the tools that a developer message defines to the row's own column."""
    messages = first(given, *CHATS, "prompt", "chosen")
    if isinstance(messages, str) and "developer_content" in messages:
        messages = parsed_list(messages)
    if not isinstance(messages, list) or given.get("tools"):
        return given
    tools = []
    for part in (part for one in messages for part in _parts(one)):
        if part.get("type") == "developer_content":
            for namespace in object_of(part.get("tools") or {}, "tools").values():
                tools += list_of(object_of(namespace, "a namespace").get("tools"), "tools")
    return given | {"tools": tools} if tools else given


def _parts(one: Any) -> list[Row]:
    content = one.get("content") if isinstance(one, dict) else None
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def message(given: Row) -> list[Row]:
    if "author" in given and first(given, "role", "from") is None:
        author = given["author"]
        given = given | (object_of(author, "author") if isinstance(author, dict) else {"role": author})
    if str(given.get("role")).startswith(NAMESPACE):
        given = given | {"role": "tool", "name": given["role"]}
    role = role_of(given)
    if role == "tool" and given.keys() & {"channel", "recipient", "author"} and isinstance(given.get("name"), str):
        return [given | {"name": given["name"].removeprefix(NAMESPACE)}]
    if role == "assistant":
        return [_answer(given)]
    parts = _parts(given)
    if parts and all(part.get("type") == "system_content" for part in parts):
        for part in parts:
            _check_settings(part)
        return []
    return [given]


def _answer(given: Row) -> Row:
    channel = given.get("channel") or "final"
    if channel not in ("analysis", "commentary", "final"):
        raise BadRow(f"its channel is {brief(channel)}; use analysis, commentary or final, or remove the key")
    recipient = given.get("recipient") or "all"
    if not given.get("channel") and not str(recipient).startswith(NAMESPACE):
        return given  # not Harmony's, so its recipient is no tool
    to_user = recipient in ("all", "user")
    if to_user and (channel == "final" or (channel == "commentary" and given.get("tool_calls"))):
        return given
    content = read_content(first(given, "content", "value") or "")
    if content.ranges or any(part.get("channel") not in (None, channel) for part in _parts(given)):
        raise BadRow(f"it is on the channel {channel}, so its parts cannot have weights or channels; remove theirs")
    piece = without(given, "content", "value", "recipient")
    if to_user:
        return piece | {"thinking" if channel == "analysis" else PREAMBLE: content.text, UNFINISHED: True}
    return piece | {"tool_calls": [call(str(recipient).removeprefix(NAMESPACE), content.text)], CONTINUES: True}


def _check_settings(part: Row) -> None:
    """Refuse a system message that says more than the chat template's own will."""
    for key, default in SYSTEM_DEFAULTS.items():
        if str(part.get(key) or default).lower() != default:
            raise BadRow(
                f"its {key} is {brief(part[key])}, which only the chat template can write; "
                f"set data.template_args.{key}, and remove the message in a data.transform"
            )
    if part.get("tools"):
        raise BadRow(f"it asks for built-in tools, which need definitions in the column tools; {TRANSFORM_ADVICE}")


def block(given: Row) -> list[Row] | None:
    if given.get("type") == "developer_content":
        return [text_part(given.get("instructions", ""))]
    channel = given.get("channel") or "final"
    if channel not in ("analysis", "final") or given.get("recipient", "all") not in ("all", "user"):
        raise BadRow("a part's channel can be only analysis or final, with no recipient; give it a message of its own")
    return [text_part(first(given, "text", "value", "content"), "reasoning")] if channel == "analysis" else None
