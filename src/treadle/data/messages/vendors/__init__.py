"""Turns each vendor's and trainer's layout into OpenAI's, which is the one that the rest of treadle reads.

A layout has a module, and a line in each table below that concerns it. Each function knows its own layout by its
keys, and leaves anything else alone. `row` converts a whole row, `message` one item of a conversation, `block` one
part of a message's content, and `tool` one tool's definition. Only `hermes.row` is called apart, since it depends on
the chat template.
"""

from typing import Any

from treadle.data.messages.parts import usual_key
from treadle.data.messages.vendors import anthropic, bedrock, gemini, glaive, harmony, openai, swift, xlam
from treadle.data.messages.vendors.turns import object_of, with_blocks
from treadle.data.rows import Row

ROWS = (openai.row, gemini.row, bedrock.row, harmony.row, glaive.row, xlam.row, swift.row)
MESSAGES = (openai.message, gemini.message, harmony.message, swift.message)
BLOCKS = (harmony.block, anthropic.block, bedrock.block, gemini.block)
TOOLS = (openai.tool, anthropic.tool, bedrock.tool, gemini.tool)


def standard_row(row: Row) -> Row:
    """Return a row with a vendor's columns replaced by ours. The row has no null columns."""
    for convert in ROWS:
        row = convert(row)
    return row


def standard_messages(item: Any) -> list[Row]:
    """Return the messages that one item of a conversation stands for, such as one for each tool result in it."""
    given = object_of(item, "it")
    messages = [{usual_key(key): value for key, value in given.items()}]  # or a `lossScale: 0` would be passed over
    for convert in MESSAGES:
        messages = [converted for message in messages for converted in convert(message)]
    return [converted for message in messages for converted in with_blocks(message, BLOCKS)]


def standard_tools(item: Any) -> list[Row]:
    """Return the function definitions that one item of a list of tools stands for."""
    tools = [item if isinstance(item, dict) else object_of(item, "a tool")]
    for convert in TOOLS:
        tools = [converted for tool in tools for converted in convert(tool)]
    return tools
