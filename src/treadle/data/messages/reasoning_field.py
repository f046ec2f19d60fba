"""`data.reasoning`: moving the answers' reasoning out of their text, or removing it."""

from dataclasses import replace

from treadle.data.messages.conversation import Conversation, Message
from treadle.data.rows import BadRow

THINK_TAGS = ("<think>", "</think>")
THOUGHT_TAGS = (THINK_TAGS, ("<reasoning>", "</reasoning>"), ("<|begin_of_thought|>", "<|end_of_thought|>"))
SOLUTION_TAGS = ("<|begin_of_solution|>", "<|end_of_solution|>")


def split_reasoning(conversation: Conversation) -> Conversation:
    """Move each answer's tagged reasoning to its own field. The answer is what follows the closing tag."""
    messages = (_split(message) if message.role == "assistant" else message for message in conversation.messages)
    return replace(conversation, messages=tuple(messages))


def without_reasoning(conversation: Conversation) -> Conversation:
    """Remove each answer's reasoning, both from its own field and from think blocks in its text."""
    messages = (_dropped(message) if message.role == "assistant" else message for message in conversation.messages)
    return replace(conversation, messages=tuple(messages))


def _split(message: Message) -> Message:
    for tags in THOUGHT_TAGS:
        if pieces := _around(message.content, tags):
            _, thought, text = pieces
            if solution := _around(text, SOLUTION_TAGS):
                text = solution[1].strip()
            return _with_text(message, text.lstrip(), thought.strip() or message.reasoning)
    return message


def _dropped(message: Message) -> Message:
    kept = ""
    text = message.content
    while pieces := _around(text, THINK_TAGS):
        before, _, text = pieces
        kept += before
    text = message.content if text == message.content else (kept + text).lstrip()
    return _with_text(message, text, "")


def _around(text: str, tags: tuple[str, str]) -> tuple[str, str, str] | None:
    """Return the text before, between and after the first pair of the tags, or None if it has no such pair."""
    before, _, rest = text.partition(tags[0])
    inside, closed, after = rest.partition(tags[1])
    return (before, inside, after) if closed else None


def _with_text(message: Message, text: str, reasoning: str) -> Message:
    if message.ranges and text != message.content:
        raise BadRow(
            "parts of an answer have weights, so data.reasoning cannot change its text; "
            "give its reasoning in reasoning_content, or set data.reasoning: keep"
        )
    return replace(message, content=text, reasoning=reasoning)
