"""Which characters of a rendered conversation the model must write itself.

Templates rewrite history, so a prefix of a conversation need not render as a prefix of its text. Instead, the
conversation is rendered once more with markers around all that the assistant did not say. Each answer lies in a gap
between markers: it starts where the generation prompt ends, and ends with a stop token.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from treadle.data.conversation import Conversation, Message
from treadle.data.parts import SPOT, Given
from treadle.data.rows import BadRow
from treadle.data.template import Template, any_of


@dataclass(frozen=True, slots=True)
class Span:
    start: int
    end: int
    weight: float = 1


@dataclass(frozen=True, slots=True)
class Passage:
    """The text of one sequence, and the parts of it that are supervised."""

    text: str
    spans: tuple[Span, ...]
    media: tuple[Given, ...] = ()


def find_passages(conversation: Conversation, template: Template) -> list[Passage]:
    """The whole conversation, then shorter ones for turns that the template shows in full only in last place."""
    passages = []
    turns = [index for index, message in enumerate(conversation.messages) if message.supervised]
    while turns:
        passage, turns = _passage(conversation, turns, template)
        if passage.spans:
            passages.append(passage)
        if turns:
            conversation = replace(conversation, messages=conversation.messages[: turns[-1] + 1])
    return passages


def _passage(conversation: Conversation, turns: list[int], template: Template) -> tuple[Passage, list[int]]:
    """The conversation with spans for the given turns, and those of them that need a sequence of their own."""
    messages = conversation.messages
    text = template.render(conversation)
    stem = "Zq7Mark"
    while stem in text:
        stem += "X"
    marked = replace(conversation, messages=tuple(_mark(messages, index, stem) for index in range(len(messages))))
    places = _places(template.render(marked), text, stem)
    for index, message in enumerate(marked.messages):
        if message is not messages[index] and not {(index, "a"), (index, "z")} <= places.keys():
            raise BadRow(f"the chat template leaves out message {index + 1}, of role {message.role}")

    spans, postponed = [], []
    for index, message in enumerate(messages):
        if message.role != "assistant":
            if index in turns and message.content.strip():
                spans += _weighted(text, places[index, "a"], places[index, "z"], message)
            continue
        last = index == len(messages) - 1
        low = places.get((index - 1, "z"), 0)
        # The nearest marker, which need not be the next message's: Mistral moves the system text to the last turn.
        high = min((at for (i, _), at in places.items() if at > low or (at == low and i > index)), default=len(text))
        if marked.messages[index] is not message:  # another answer follows, and shares its gap
            postponed += [index] * (index in turns)
        elif index not in turns:
            if not _holds_calls(text[low:high], message):
                raise BadRow(f"the chat template leaves out a tool call of message {index + 1}")
        elif not last and _missing(text[low:high], message):
            postponed.append(index)
        elif (index - 1, "z") not in places:
            raise BadRow(f"message {index + 1} is an answer with no text before it; add some, or give it weight 0")
        else:
            _, marker, prompt = template.render(marked, upto=index).rpartition(f"{stem}{index - 1}z")
            if not marker:
                raise BadRow(f"the chat template leaves message {index} out of the prompt for the next")
            start = low + _start(text[low:high], prompt, message, template.stops)
            end = _end(text, start, high, template.stops)
            if end is None and last and (stop := template.after_call if message.calls else template.after_answer):
                text += stop  # the template would write it only as the next message's header
                end = len(text)
            if missing := _missing(text[start : end or high], message):
                raise BadRow(f"the chat template leaves out or changes {missing} of message {index + 1}")
            if end is None:
                raise BadRow(
                    f"the chat template writes no stop token after message {index + 1}, so the model would not "
                    "learn to stop; if it has one of its own, name it in data.stop_tokens"
                )
            spans += _weighted(text, start, end, message)
    return Passage(text, tuple(spans), conversation.media), postponed


def _weighted(text: str, start: int, end: int, message: Message) -> list[Span]:
    """A message's span, cut where parts of it have their own weights."""
    if not message.stretches:
        return [Span(start, end, message.weight)]
    core = message.content.strip()
    if (found := text.rfind(core, start, end)) < 0:
        raise BadRow("parts of a message have weights, but the chat template does not show its text in one piece")
    weights, shift = [message.weight] * (end - start), found - start - message.content.index(core)
    for low, high, weight in message.stretches:
        low, high = max(low + shift, found - start), min(high + shift, found - start + len(core))
        weights[low:high] = [weight] * (high - low)
    edges = [0, *(at for at in range(1, len(weights)) if weights[at] != weights[at - 1]), len(weights)]
    return [Span(start + low, start + high, weights[low]) for low, high in pairwise(edges) if weights[low]]


def _mark(messages: tuple[Message, ...], index: int, stem: str) -> Message:
    """Markers go inside the outer whitespace, which templates trim, and after leading media, which some look for."""
    message = messages[index]
    following = messages[index + 1].role if index + 1 < len(messages) else None
    if message.role == "assistant" and following != "assistant":
        return message
    core = (message.content.lstrip(SPOT) if message.media else message.content).strip()
    if not core and message.role in ("system", "developer") and following != "assistant":
        return message  # it borders no gap, and templates often test whether it is empty
    before, _, after = message.content.rpartition(core) if core else (message.content, "", "")
    return replace(message, content=f"{before}{stem}{index}a{core}{stem}{index}z{after}")


def _places(marked: str, text: str, stem: str) -> dict[tuple[int, str], int]:
    """Where in the text each message starts (a) and ends (z)."""
    pieces = re.split(rf"{stem}(\d+)([az])", marked)
    if "".join(pieces[::3]) != text:
        raise BadRow("the chat template's layout depends on the text of a message, so its answers cannot be located")
    places, at = {}, 0
    for piece, index, side in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        places[int(index), side] = at = at + len(piece)
    return places


def _start(gap: str, prompt: str, message: Message, stops: tuple[str, ...]) -> int:
    """Where the gap stops following the generation prompt."""
    if gap.startswith(prompt):
        return len(prompt)
    # The turn before may close with one stop in last place and another elsewhere, so compare what follows them.
    ours, theirs = any_of(stops).search(gap), any_of(stops).search(prompt)
    if ours and theirs and not _missing(gap[ours.end() :], message) and _end(gap, ours.end(), len(gap), stops):
        rest = gap[ours.end() :].lstrip()
        return len(gap) - len(rest) + _start(rest, prompt[theirs.end() :].lstrip(), message, stops)
    start = next((i for i, (a, b) in enumerate(zip(gap, prompt, strict=False)) if a != b), len(gap))
    # The two may agree a little further by chance, as <think> does with <tool_call> or an answer's first letters.
    opening = (message.reasoning or message.content).strip()
    if opening and 0 <= (found := gap.find(opening, max(start - len(opening), 0))) < start:
        return found
    tag = re.search(r"<[^<>\s]*\Z", gap[:start])
    return tag.start() if tag else start


def _end(text: str, start: int, high: int, stops: tuple[str, ...]) -> int | None:
    """After the last stop, as an answer may have several parts; but a run of stops counts as its first."""
    end = previous = None
    for stop in any_of(stops).finditer(text, start, high):
        if previous is None or text[previous : stop.start()].strip():
            end = stop.end()
        previous = stop.end()
    return end


def _missing(text: str, message: Message) -> str | None:
    _, found, rest = text.partition(message.reasoning) if message.reasoning else ("", "", text)
    if found != message.reasoning:
        return "the reasoning"
    if message.content.strip() not in rest:
        return "the text"
    return None if _holds_calls(text, message) else "a tool call"


def _holds_calls(text: str, message: Message) -> bool:
    """Each template has its own syntax for a call, but names and plain words pass through all of them."""
    at = 0
    for call in message.calls:
        if (at := text.find(call.name, at) + 1) == 0 or not all(word in text for word in _words(call.arguments)):
            return False
    return True


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _words(item)
    elif type(value) in (str, int):
        yield from re.findall("[A-Za-z0-9]+", str(value))
