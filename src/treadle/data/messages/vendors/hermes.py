"""Hermes: tools, calls and results that are already written out in tags, as a chat template would write them."""

import re
from contextlib import suppress
from typing import Any

from treadle.data.messages.literals import parse_literal
from treadle.data.messages.parts import first
from treadle.data.messages.vendors.turns import CHATS, list_of, parsed_list, role_of, without
from treadle.data.rows import BadRow, Row
from treadle.recipe.sections.values import listed

COLUMNS = (*CHATS, "prompt", "completion", "chosen", "rejected")
TAGGED = r"<{tag}>((?>.*?(?=</?{tag}>)))</{tag}>"  # what lies up to the next such tag, if that is the closing one
TOOLS = re.compile(TAGGED.format(tag="tools"), re.DOTALL)
CALL = re.compile(TAGGED.format(tag="tool_call"), re.DOTALL)
RESULT = re.compile(TAGGED.format(tag="tool_response"), re.DOTALL)
EXAMPLE = re.compile(r"<tool_call>\s*+\{(?>.*?(?=</?tool_call>))</tool_call>\n?", re.DOTALL)
SENTENCE_END = re.compile(r"(?<=[.:]\s)|(?<=\n)")


def row(given: Row) -> Row:
    """Take the tags out of a row in which the chat template would add its own, and so show tools or results twice.

    Any other row is left as it was written: it has no tools for the template, and explains its own tags.
    """
    columns = {name: turns for name in COLUMNS if (turns := _tagged(given, name))}
    system = {"role": "system", "content": given.get("system")}
    if "<tools>" in _text(system):
        columns["system"] = [system]
    if not columns:
        return given
    tools = list(list_of(given.get("tools"), "tools"))
    messages = [message for turns in columns.values() for message in turns]
    if not tools and not any(role_of(message) == "tool" and _results(_text(message)) for message in messages):
        return given
    converted = {}
    for name, turns in columns.items():
        converted[name] = [message for turn in turns for message in _untagged(turn, tools)]
    if "system" in converted:
        given = given | {"system": "".join(map(_text, converted.pop("system")))}
    return given | converted | {"tools": tools}


def _tagged(given: Row, name: str) -> list[Any]:
    """Return a column's messages if any of them has one of the tags."""
    value = given.get(name)
    if value is None or (isinstance(value, str) and "<tool" not in value):
        return []
    turns = [value] if isinstance(value, dict) else parsed_list(value)
    return turns if any("<tool" in _text(message) for message in turns) else []


def _text(message: Any) -> str:
    text = first(message, "content", "value") if isinstance(message, dict) else None
    return text if isinstance(text, str) else ""


def _untagged(message: Any, tools: list[Any]) -> list[Any]:
    """Return one message without its tags. Tools that only it defines are added to `tools`."""
    text = _text(message)
    if "<tool" not in text:
        return [message]
    role = role_of(message)
    bare = without(message, "value")
    if role in ("tool", "user") and (results := _results(text)):
        return [without(bare, "from") | {"role": "tool", "content": result} for result in results]
    if role == "assistant" and not message.get("tool_calls"):
        words, calls = _calls(text)
        return [bare | {"content": words, "tool_calls": calls}] if calls else [message]
    if role == "system":
        words, defined = _definitions(text)
        known = [_name(tool) for tool in tools]
        tools += [tool for tool in defined if _name(tool) not in known]
        return [bare | {"content": words}] if words else []
    return [message]


def _results(text: str) -> list[str]:
    """Return the results in a text that holds nothing else."""
    pieces = RESULT.split(text)
    return [] if "".join(pieces[::2]).strip() else [result.strip() for result in pieces[1::2]]


def _calls(text: str) -> tuple[str, list[Any]]:
    """Split an answer into its words and the calls with which it ends."""
    calls: list[Any] = []
    end = len(text)
    for block in reversed(list(CALL.finditer(text))):
        found = _functions(block[1])
        if text[block.end() : end].strip() or not found:
            break
        calls += reversed(found)
        end = block.start()
    return text[:end].rstrip(), calls[::-1]


def _definitions(text: str) -> tuple[str, list[Any]]:
    """Split a system message into the tools that it defines, and its words less those on the syntax of calls."""
    for block in TOOLS.finditer(text):  # the first pair of tags often only names them
        if defined := _functions(block[1]):
            # The template explains its own syntax, which need not be this one.
            after = EXAMPLE.sub("<tool_call>\n", text[block.end() :])
            sentences = SENTENCE_END.split(f"{text[: block.start()].rstrip()}\n{after.lstrip()}")
            return "".join(sentence for sentence in sentences if "<tool" not in sentence).strip(), defined
    return text, []


def _functions(text: str) -> list[Any]:
    """Parse calls or definitions: one, a list, or one on each line. Returns none if the text is something else."""
    text = text.strip().removeprefix("\\n").removesuffix("\\n")  # some published rows have their line ends escaped
    for source in (text, "[" + ",".join(filter(str.strip, text.split("\n"))) + "]"):
        with suppress(BadRow):
            items = list(listed(parse_literal(source)))
            return items if all(map(_name, items)) else []
    return []


def _name(item: Any) -> Any:
    function = item.get("function", item) if isinstance(item, dict) else None
    return function.get("name") if isinstance(function, dict) else None
