"""Glaive's function-calling rows: the conversation is one text in `chat`, and the tools are JSON in `system`."""

import json
import re
from contextlib import suppress

from treadle.data.messages.vendors.turns import CHATS, call, object_of, without
from treadle.data.rows import Row, checked

END = "<|endoftext|>"
ROLES = {"SYSTEM": "system", "USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
SPEAKER = re.compile(rf"(?:^|{re.escape(END)} *+)({'|'.join(ROLES)}):", re.MULTILINE)
# The arguments are JSON between single quotes, with no escapes for those quotes.
QUOTED_CALL = re.compile(r"""\{\s*+"name":\s*+"([^"]++)",\s*+"arguments":\s*+'(.*)'\s*+\}""", re.DOTALL)
DEFINITION = re.compile(r"""\{\s*+"name":""")


def row(given: Row) -> Row:
    chat = given.get("chat")
    if not isinstance(chat, str) or given.keys() & CHATS or not SPEAKER.match(chat.lstrip()):
        return given
    _, *pieces = SPEAKER.split(chat.lstrip())
    messages = [_message(ROLES[speaker], text) for speaker, text in zip(pieces[::2], pieces[1::2], strict=True)]
    system = messages.pop(0)["content"] if messages[0]["role"] == "system" else given.get("system", "")
    converted = without(given, "chat") | {"messages": messages}
    if isinstance(system, str):
        words, tools = _definitions(system.strip().removeprefix("SYSTEM:"))
        converted |= {"system": words, "tools": given.get("tools") or tools}
    return converted


def _message(role: str, text: str) -> Row:
    text = text.strip().removesuffix(END).strip()
    if role != "assistant":
        return {"role": role, "content": text}
    words, *calls = text.split("<functioncall>")
    return {"role": role, "content": words.strip(), "tool_calls": [_call(one) for one in calls]}


def _call(text: str) -> Row:
    text = text.strip().removesuffix("</functioncall>").strip()
    if quoted := QUOTED_CALL.fullmatch(text):
        return call(quoted[1], quoted[2].replace("\\'", "'"))
    return object_of(text, "a functioncall")


def _definitions(system: str) -> tuple[str, list[Row]]:
    """Split a system text into its words and the functions that it defines. What is not valid JSON stays as words."""
    words = ""
    tools = []
    position = 0
    with suppress(ValueError, RecursionError):
        while start := DEFINITION.search(system, position):
            tool, end = json.JSONDecoder().raw_decode(system, start.start())
            if not tool.keys() & {"description", "parameters"}:
                break  # an example of a call
            words += system[position : start.start()].rstrip()
            tools.append(checked(tool))
            position = end
    return (words + system[position:]).strip(), tools
