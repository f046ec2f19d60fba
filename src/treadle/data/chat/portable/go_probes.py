"""The conversations from which a Go template is learned, and the cutting of their prompts into pieces.

A conversation is a series of steps: each message's reasoning, its text and each of its calls, and at last the prompt
for the answer. A step's piece runs from the last value that an earlier step printed to the last value of its own.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any

from treadle.data.chat.portable.go_slots import (
    MARKER,
    Code,
    Slot,
    exact_slots,
    json_slots,
    padded,
    text_slots,
    tools_slot,
)
from treadle.data.chat.portable.go_syntax import quoted
from treadle.data.messages.conversation import Conversation, Message, ToolCall

Piece = tuple[Code, ...]
Facts = frozenset[str]  # the Go conditions that hold at a step

# A message is a letter: a question, an answer, a later system message, a tool's result, a call, a call with text, two
# calls, or two calls with text. A capital has reasoning too.
ROLES = {"q": "user", "s": "system", "r": "tool"}
CALLS = {"c": 1, "w": 1, "p": 2, "x": 2}
# Each exchange is repeated, so that a template which treats a turn by its number contradicts itself.
EXCHANGES = ("qaqa", "qcra", "qcrcra", "qwrwra", "qprrprra", "qxrra")
USUAL_CHATS = ("aqaq", *(exchange * 2 + "q" for exchange in EXCHANGES))
# Orders of messages that a template may well refuse. The last two are what Ollama leaves of a chat that is too long.
ODD_CHATS = ("qasqaq", "qsq", "qsaq", "qas", "qs", "qcrqaq", "qcqaq", "qcrsq", "qaraq", "craq", "raq")


class Inexpressible(Exception):
    """A prompt holds a probe's value in a form or a place that the Go template cannot give it."""


@dataclass(frozen=True)
class Probe:
    """A request to Ollama."""

    letters: str
    system: str | None = None
    tools: bool = False
    think: bool = True
    odd_chat: str = ""  # the one that it is a part of

    @functools.cached_property
    def uses(self) -> set[str]:
        """What the request needs of a template: keys of `go_template.FEATURES`, and its odd chat."""
        letters = set(self.letters.lower())
        uses = {
            "questions": True,
            "system": self.system is not None,
            "turns": len(self.letters) > 1,
            "greeting": self.letters.lower().startswith("a"),
            "reasoning": not self.letters.islower() or not self.think,
            "tools": self.tools or letters & {"r", *CALLS},
            "text with calls": letters & {"w", "x"},
            "parallel calls": letters & {"p", "x"},
            self.odd_chat: self.odd_chat,
        }
        return {name for name, used in uses.items() if used}

    @property
    def messages(self) -> tuple[Message, ...]:
        """The messages after the first system message."""
        return tuple(_message(letter, index) for index, letter in enumerate(self.letters))

    @property
    def conversation(self) -> Conversation:
        system = () if self.system is None else (Message("system", self.system),)
        # Reasoning is stripped when rows are read.
        messages = (replace(message, reasoning=message.reasoning.strip()) for message in self.messages)
        return Conversation((*system, *messages), (_tool(1), _tool(2)) if self.tools else ())

    @property
    def neighbours(self) -> set[str]:
        """Which kinds of message follow each other in it, such as "user then call"."""
        kinds = ["call" if message.calls else message.role for message in self.messages]
        return {f"{first} then {second}" for first, second in pairwise(["start", *kinds, "end"])}


@dataclass(frozen=True)
class Step:
    """A part of a conversation that a prompt may print."""

    kind: str  # "reasoning", "text", "call" or "end"
    name: str  # what `$previous` is after it
    facts: Facts
    slots: tuple[Slot, ...]


def probes(thinks: bool) -> list[Probe]:
    """Return a request for each point of each chat at which the model answers, under each setting."""
    requests: dict[str, str] = {}
    for chat in (*USUAL_CHATS, *ODD_CHATS):
        ends = [end for end in range(1, len(chat) + 1) if chat[end - 1] in "qr" or end == len(chat)]
        for letters, end in product((chat, chat.translate(str.maketrans("acwpx", "ACWPX"))), ends):
            requests.setdefault(letters[:end], chat if chat in ODD_CHATS else "")
    settings = product((None, padded(f"{MARKER}System"), ""), (False, True), (True, False) if thinks else (True,))
    return [Probe(letters, *setting, odd_chat) for setting in settings for letters, odd_chat in requests.items()]


def pieces(probe: Probe, prompt: str) -> Iterator[tuple[str, Facts, Piece]]:
    """Cut a probe's prompt up. Yield each step's kind, the facts that hold there, and its piece."""
    shared = list(text_slots(prompt, probe.system or "", "$system"))
    if probe.tools:
        shared += tools_slot(prompt, probe.conversation.tools)
    has_system = probe.system is not None
    settings = _true(
        {"$hasSystem": has_system, "$system": probe.system, "$.Tools": probe.tools, "$.Think": probe.think}
    )
    previous = "start"
    start = 0
    for step in _steps(probe.messages, prompt):
        facts = step.facts | settings | {f"eq $previous {quoted(previous)}"}
        end = len(prompt) if step.kind == "end" else max((slot.end for slot in step.slots), default=start)
        if any(slot.start < start for slot in step.slots):
            raise Inexpressible
        piece = _piece(prompt, start, end, [*step.slots, *(slot for slot in shared if start <= slot.start < end)])
        if step.slots:
            previous = step.name
            piece += (Code(f"$previous = {'$message.Role' if step.kind == 'text' else quoted(previous)}"),)
        yield step.kind, facts, piece
        start = end


def _piece(prompt: str, start: int, end: int, slots: list[Slot]) -> Piece:
    """Return the code that prints a stretch of the prompt: that of its slots, and the text between them."""
    codes = []
    for slot in [*sorted(slots), None]:
        text = prompt[start : slot.start if slot else end]
        if MARKER.lower() in text.lower():
            raise Inexpressible
        if text:
            codes.append(Code(quoted(text)))
        if slot:
            codes.append(slot.code)
            start = slot.end
    return tuple(codes)


def _steps(messages: tuple[Message, ...], prompt: str) -> Iterator[Step]:
    questions = [index for index, message in enumerate(messages) if message.role == "user"]
    first_question = min(questions, default=-1)
    last_question = max(questions, default=-1)
    for index, message in enumerate(messages):
        facts = _true(
            {
                f"eq $message.Role {quoted(message.role)}": True,
                "$message.Content": message.content,
                "$message.Thinking": message.reasoning,
                "$message.ToolCalls": message.calls,
                'eq $before "call"': index and messages[index - 1].calls,  # a template may print nothing of a call
                "eq $i $firstQuestion": index == first_question,
                "eq $i $lastQuestion": index == last_question,
                "gt $i $lastQuestion": index > last_question,
                "eq $i $last": index == len(messages) - 1,
            }
        )
        if message.reasoning:
            slots = list(text_slots(prompt, message.reasoning, "$message.Thinking"))
            yield Step("reasoning", "reasoning", facts, tuple(slots))
        if message.content:
            slots = list(text_slots(prompt, message.content, "$message.Content"))
            if message.name and message.call_id:
                slots += exact_slots(prompt, message.name, Code("$message.ToolName"))
                slots += exact_slots(prompt, message.call_id, Code("$message.ToolCallID"))
            yield Step("text", message.role, facts, tuple(slots))
        for call in message.calls:
            slots = list(exact_slots(prompt, call.name, Code("$call.Function.Name")))
            slots += json_slots(prompt, call.arguments, "$call.Function.Arguments")
            slots += exact_slots(prompt, call.id, Code("$call.ID"))
            yield Step("call", "call", facts, tuple(slots))
    yield Step("end", "end", frozenset(), ())


def _true(conditions: dict[str, Any]) -> Facts:
    return frozenset(condition for condition, holds in conditions.items() if holds)


@functools.cache
def _message(letter: str, index: int) -> Message:
    """Return a message of which every value is found nowhere else in the conversation."""

    def word(field: str) -> str:
        return f"{MARKER}{field}{index:02}".ljust(9, "x")  # Mistral's ids have nine letters or digits

    kind = letter.lower()
    message = Message(ROLES.get(kind, "assistant"), "" if kind in "cp" else padded(word("Text")))
    if kind == "r":
        return replace(message, name=word("Tool"), call_id=word("For"))
    calls = tuple(
        ToolCall(word(f"Id{number}"), word(f"Fn{number}"), {word(f"Arg{number}"): "é<", "values": [1, {"a": True}]})
        for number in range(CALLS.get(kind, 0))
    )
    return replace(message, calls=calls, reasoning=padded(word("Mind")) if letter.isupper() else "")


def _tool(number: int) -> dict[str, Any]:
    properties = {"key": {"type": "string", "description": f"{MARKER} key"}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    function = {"name": f"{MARKER}Defined{number}", "description": f"{MARKER} é<", "parameters": parameters}
    return {"type": "function", "function": function}
