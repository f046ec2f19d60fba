"""What the vendors' layouts share: the names of roles, and how calls, results and pieces of answers become messages."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from treadle.data.messages.literals import structured
from treadle.data.messages.parts import KINDS, WEIGHT_KEYS, first, weight_keys, weight_of
from treadle.data.rows import TRANSFORM_ADVICE, BadRow, Row, brief

CALLER = "function_call"  # ShareGPT's role for a turn whose text is a call
ROLES = {
    "system": "system",
    "developer": "developer",
    CALLER: CALLER,
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", "chatgpt", "bing", "bard"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
CHATS = ("messages", "conversations", "conversation")

# Some layouts give one answer as several messages. A message's own keys are in lower case, so these are free.
UNFINISHED = "UNFINISHED"  # it is only reasoning or a preamble, and its answer is the next message
PREAMBLE = "PREAMBLE"  # text that announces a call
CONTINUES = "CONTINUES"  # it is only calls, which belong to an answer just before it

# From a vendor's content block to parts of ours, calls and tool messages. None for a block that is not the vendor's.
BlockReader = Callable[[Row], list[Row] | None]


def role_of(message: Any) -> str | None:
    """Return our name for a message's role, or None if this is not a message with a known role."""
    if not isinstance(message, dict):
        return None
    return ROLES.get(str(first(message, "role", "from")).strip().lower())


def object_of(value: Any, what: str) -> Row:
    """Return an object without its null members, parsing it first if it is text."""
    value = structured(value, what)
    if not isinstance(value, dict):
        raise BadRow(f"{what} should be an object, not {brief(value)}")
    return {key: member for key, member in value.items() if member is not None}


def list_of(value: Any, what: str) -> list[Any]:
    """Return a list, parsing it first if it is text. Null and an empty text are an empty list."""
    items = [] if value in (None, "") else structured(value, what)
    if not isinstance(items, list):
        raise BadRow(f"{what} should be a list, not {brief(items)}")
    return items


def parsed_list(value: Any) -> list[Any]:
    """Return the list that a column holds, or an empty one if it holds something else."""
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return []
    try:
        return list_of(value, "")
    except BadRow:
        return []


def without(row: Row, *keys: str) -> Row:
    return {key: value for key, value in row.items() if key not in keys}


def as_text(value: Any) -> str:
    """Return a tool's result as text, in JSON unless it is text already."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise BadRow(f"a tool's result should be text or JSON, not {brief(value)}") from None


def text_part(text: Any, kind: str = "text") -> Row:
    return {"type": kind, "text": text}


def media_part(kind: str, address: Any = None, data: Any = None) -> Row:
    """Return the part for an image, video or sound that is given by its address, or as bytes or base64."""
    if kind not in KINDS:
        raise BadRow(
            f"holds a file of type {brief(kind)}, and models take only images, video and sound; {TRANSFORM_ADVICE}"
        )
    if address is None and data is None:
        raise BadRow(f"holds {kind} with neither data nor an address; give one of them")
    return {"type": kind, "base64": data} if isinstance(data, str) else {"type": kind, "value": address or data}


def call(name: Any, arguments: Any, call_id: Any = None) -> Row:
    """Return a tool call in OpenAI's layout."""
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def result(content: Any, call_id: Any = None, name: Any = None) -> Row:
    """Return a tool's result as a message in OpenAI's layout."""
    return {"role": "tool", "content": content, "tool_call_id": call_id, "name": name}


def with_blocks(message: Row, readers: Sequence[BlockReader]) -> list[Row]:
    """Turn a message's content blocks into parts. Calls move to `tool_calls`, and each result becomes a message."""
    key = "content" if "content" in message else "value"
    if not isinstance(message.get(key), list):
        return [message]
    parts: list[Any] = []
    calls: list[Row] = []
    results: list[Row] = []
    for block in message[key]:
        converted = _read_block(block, readers)
        if converted is None:
            parts.append(block)
            continue
        own_weight = weight_keys(block)
        for item in converted:
            if "role" in item:
                results += with_blocks(item | own_weight, readers)
            elif "function" in item:
                calls.append(item | own_weight)
            else:
                parts.append(item | own_weight)
    rest = message | {key: parts}
    if calls:
        rest["tool_calls"] = [*list_of(message.get("tool_calls"), "tool_calls"), *calls]
    if results and role_of(message) == "assistant":
        raise BadRow(f"an answer holds a tool's result, which belongs in a message of its own; {TRANSFORM_ADVICE}")
    weights = weight_keys(message)
    results = [weights | one for one in results]
    return [*results, rest] if parts or calls or not results else results


def _read_block(block: Any, readers: Sequence[BlockReader]) -> list[Row] | None:
    if not isinstance(block, dict):
        return None
    block = object_of(block, "a part")
    for read in readers:
        converted = read(block)
        if converted is not None:
            return converted
    return None


def belongs_with(previous: Row, message: Row) -> bool:
    """Return whether a message is a further piece of the answer before it."""
    answers = role_of(previous) == role_of(message) == "assistant"
    return answers and (UNFINISHED in previous or CONTINUES in message)


def joined(previous: Row, message: Row) -> Row:
    """Join two pieces of one answer: reasoning and what follows it, or an answer and a further call."""
    before = weight_of(previous)
    after = weight_of(message)
    if before is None and UNFINISHED in previous:
        before = after  # reasoning is trained if its answer is
    if after is None and previous.get("tool_calls"):
        after = before  # ms-swift reads the weight of several calls from the first
    before = 1.0 if before is None else before
    after = 1.0 if after is None else after

    content = first(message if UNFINISHED in previous else previous, "content", "value")
    if before != after:
        if UNFINISHED in previous or previous.get("tool_calls") or not isinstance(content, str):
            raise BadRow("it is one answer with the message before, but their weights differ; give both the same")
        content = [text_part(content) | {"weight": before}]
    whole = without(previous, UNFINISHED, *WEIGHT_KEYS) | without(message, CONTINUES, *WEIGHT_KEYS)
    whole |= {"content": content, "weight": after}
    whole["tool_calls"] = list_of(previous.get("tool_calls"), "calls") + list_of(message.get("tool_calls"), "calls")
    for key in ("thinking", PREAMBLE):
        if UNFINISHED in previous and previous.get(key) and message.get(key):
            whole[key] = f"{previous[key]}\n\n{message[key]}"
    if UNFINISHED not in whole:
        return _with_preamble(whole)
    if weight_of(previous) is None and weight_of(message) is None:
        del whole["weight"]
    return whole


def _with_preamble(answer: Row) -> Row:
    """Make a preamble the text before the answer's calls. Chat templates have no other place for one."""
    if not answer.get(PREAMBLE):
        return answer
    if answer["content"] or not answer["tool_calls"]:
        raise BadRow(
            "a preamble on the channel commentary comes before it, and chat templates can show one only before a call; "
            "move the preamble to the channel analysis, or remove it"
        )
    return without(answer, PREAMBLE) | {"content": answer[PREAMBLE]}
