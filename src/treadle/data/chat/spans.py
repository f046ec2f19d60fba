"""Finds the supervised spans of a rendered conversation: the characters that the model must write itself.

Templates rewrite history, so a prefix of a conversation need not render as a prefix of its text. Instead, the
conversation is rendered a second time with markers around everything that the assistant did not say. Each answer lies
in a gap between markers: it starts where the generation prompt ends, and ends with a stop token.
"""

import functools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

from treadle.data.chat.reasoning import OPEN
from treadle.data.chat.template import SYSTEM_ROLES, ChatTemplate
from treadle.data.messages.conversation import Conversation, Message
from treadle.data.messages.parts import MEDIA_MARKER
from treadle.data.messages.passage import Passage, Span
from treadle.data.rows import BadRow

# Rendering the history once for each answer takes quadratic time. Beyond this many answers, shortcuts are taken.
FEW = 32


def find_passages(conversation: Conversation, template: ChatTemplate, limit: int | None = None) -> list[Passage]:
    """Return the passages that train a conversation's supervised turns.

    The first is the whole conversation. Some templates show a turn in full, with its reasoning for example, only when
    it is the last. Each such turn gets a shorter passage that ends with it.

    With a `limit`, shorter passages whose answer starts after that many tokens may be left out, except the longest.
    """
    passages = []
    turns = [index for index, message in enumerate(conversation.messages) if message.supervised]
    while turns:
        rendering = _Rendering(conversation, template)
        passage, turns = rendering.passage(set(turns))
        if passage.spans:
            passages.append(passage)
        if limit and len(turns) > FEW:
            turns = rendering.within(turns, limit)
            limit = None
        if turns:
            conversation = replace(conversation, messages=conversation.messages[: turns[-1] + 1])
    return passages


class _Rendering:
    """A conversation's text, and where its messages lie in it."""

    def __init__(self, conversation: Conversation, template: ChatTemplate) -> None:
        self.template = template
        messages = conversation.messages
        self.messages = messages
        self.text = template.render(conversation)
        self.marker_stem = "Zq7Mark"  # of the markers. It must not occur in the text
        while self.marker_stem in self.text:
            self.marker_stem += "X"
        marked = tuple(_mark(messages, index, self.marker_stem) for index in range(len(messages)))
        self.marked = replace(conversation, messages=marked)
        self.offsets = _marker_offsets(template.render(self.marked), self.text, self.marker_stem)
        self.ordered = sorted((at, index) for (index, _), at in self.offsets.items())
        self.settled = template.settled_from(conversation)
        self.questions = [index for index, message in enumerate(messages) if message.role == "user"]
        self.answers = [index for index, message in enumerate(messages) if message.role == "assistant"]
        self._check_shown()

    def passage(self, turns: set[int]) -> tuple[Passage, list[int]]:
        """Return the text with spans for the given turns, and those of them that need a sequence of their own."""
        spans: list[Span] = []
        ends = []
        postponed = []
        for index, message in enumerate(self.messages):
            if message.role != "assistant":
                if index in turns and message.content.strip() and (index, "a") in self.offsets:
                    start = self.offsets[index, "a"]
                    end = self.offsets[index, "z"]
                    spans += _weighted_spans(self.text, start, start, end, message)
                    ends.append((index, end))
                continue
            low, high = self._gap(index)
            last = index == len(self.messages) - 1
            if self.marked.messages[index] is not message:  # another answer follows, and shares its gap
                if index in turns:
                    postponed.append(index)
            elif index not in turns:
                if not _shows_calls(self.text[low:high], message):
                    raise BadRow(f"the chat template leaves out a tool call of message {index + 1}")
            elif not last and (index < self.settled or _missing_part(self.text[low:high], message)):
                postponed.append(index)
            elif found := self._answer(index, low, high):
                spans += _weighted_spans(self.text, low, *found, message)
                ends.append((index, found[1]))
            else:
                postponed.append(index)
        return Passage(self.text, tuple(spans), self.marked.media, tuple(ends)), postponed

    def within(self, turns: list[int], limit: int) -> list[int]:
        """Return the answers that may start within `limit` tokens, and the one whose sequence is the longest."""
        reach = self.template.text_tokenizer.reach(self.text, limit + FEW)

        def length(index: int) -> int:
            return self._gap(index)[0] + len(self.messages[index].reasoning) + len(self.messages[index].content)

        longest = max(turns, key=length)
        return [index for index in turns if self._gap(index)[0] <= reach or index == longest]

    def _check_shown(self) -> None:
        """Raise BadRow if the template leaves out a message."""
        for index, message in enumerate(self.marked.messages):
            if message is self.messages[index] or {(index, "a"), (index, "z")} <= self.offsets.keys():
                continue
            # At inference too, such a template drops the system text once a tool's result follows the question.
            drops_system = self.template.system_place == "open_question" and self.questions[-1:] < [
                len(self.messages) - 2
            ]
            if not (index == 0 and message.role in SYSTEM_ROLES and drops_system):
                advice = "; set data.system_role: fold" if index == 0 and message.role in SYSTEM_ROLES else ""
                raise BadRow(f"the chat template leaves out message {index + 1}, of role {message.role}{advice}")

    def _gap(self, index: int) -> tuple[int, int]:
        """Return the range of text, between two markers, in which an answer lies.

        It ends at the nearest marker. That need not be the next message's, because a template may move the system text.
        """
        low = self.offsets.get((index - 1, "z"), 0)
        following = bisect_right(self.ordered, (low, index))
        return low, self.ordered[following][0] if following < len(self.ordered) else len(self.text)

    def _answer(self, index: int, low: int, high: int) -> tuple[int, int] | None:
        """Return the span of the answer in this gap, or None if the template shows it in full only in last place.

        A last answer is given its stop token if it lacks one.
        """
        last = index == len(self.messages) - 1
        template = self.template
        message = self.messages[index]
        abridged = FEW < index < self.answers[-1] and self._abridging_is_safe
        prompt = self._prompt(index, abridged=True) if abridged else None
        if prompt is None:
            prompt = self._prompt(index, abridged=False)
        if prompt is None:
            raise BadRow(f"the chat template leaves message {index} out of the prompt for the next")
        start = low + _answer_start(self.text[low:high], prompt, message, template.stop_pattern)
        end = _answer_end(self.text, start, high, template.stop_pattern)
        stop = template.after_call if message.calls else template.after_answer
        if end is None and stop and last:
            self.text += stop  # the template would write it only as the next message's header
            end = len(self.text)
        missing = _missing_part(self.text[start : end or high], message)
        if missing and not last:
            return None
        if missing and _missing_part(self.text[start:high], message):
            advice = "; to train without it, set data.reasoning: drop" if missing == "the reasoning" else ""
            raise BadRow(f"the chat template leaves out or changes {missing} of message {index + 1}{advice}")
        if end is None or missing:  # the rest of it comes after its last stop
            raise BadRow(
                f"the chat template writes no stop token after message {index + 1}, so the model would not "
                "learn to stop; if it has one of its own, name it in data.stop_tokens"
            )
        return start, end

    def _prompt(self, index: int, abridged: bool) -> str | None:
        """Return the text between the previous message and an answer, in the generation prompt for that answer.

        It is None if that prompt lacks the previous message. With `abridged`, only the nearby messages are rendered.
        """
        if not abridged:
            text = self.template.render(self.marked, upto=index)
        else:
            nearby = tuple(self.marked.messages[at] for at in self._nearby(index))
            try:
                text = self.template.render(replace(self.marked, messages=nearby), upto=len(nearby) - 1)
            except BadRow:
                return None
        _, marker, prompt = text.rpartition(f"{self.marker_stem}{index - 1}z")
        return prompt if marker else None

    def _nearby(self, index: int) -> list[int]:
        """Return the indices of the system message, the last question, the last call and its results, and `index`."""
        question = self.questions[max(bisect_left(self.questions, index) - 1, 0)] if self.questions else 0
        previous = self.answers[max(bisect_left(self.answers, index) - 1, 0)]
        system = [0] if self.messages[0].role in SYSTEM_ROLES else []
        return sorted({*system, min(question, index), *range(min(max(question, previous), index - 1), index + 1)})

    @functools.cached_property
    def _abridging_is_safe(self) -> bool:
        """Whether the nearby messages give the same prompt as all do.

        An earlier one may have a switch like /no_think.
        """
        last = self.answers[-1]
        return self._prompt(last, abridged=True) == self._prompt(last, abridged=False)


def _weighted_spans(text: str, low: int, start: int, end: int, message: Message) -> list[Span]:
    """Return a message's span `start:end`, split where its parts have their own weights.

    The message's text is searched for from `low` on.
    """
    if not message.ranges:
        return [Span(start, end, message.weight)]
    core = message.content.strip()
    found = text.rfind(core, low, end)
    if found < 0:
        raise BadRow("parts of a message have weights, but the chat template does not show its text in one piece")
    shift = found - message.content.index(core)

    def placed(character: int) -> int:
        return min(max(character + shift, found, start), found + len(core))

    parts = [(placed(first), placed(last), weight) for first, last, weight in message.ranges]
    edges = sorted({start, end, *(edge for first, last, _ in parts for edge in (first, last))})
    weights = [message.weight] * (len(edges) - 1)
    for first, last, weight in parts:
        for piece in range(bisect_left(edges, first), bisect_left(edges, last)):
            weights[piece] = weight
    spans = []
    for weight, run in groupby(zip(weights, pairwise(edges), strict=True), lambda piece: piece[0]):
        bounds = [piece for _, piece in run]
        if weight:
            spans.append(Span(bounds[0][0], bounds[-1][1], weight))
    return spans


def _mark(messages: tuple[Message, ...], index: int, marker_stem: str) -> Message:
    """Return a message with markers around its text. An answer is returned unchanged, unless another follows it.

    The markers go inside the outer whitespace, which templates trim, and inside the outer media: some templates look at
    the first part's kind, and Mistral's count the parts.
    """
    message = messages[index]
    following = messages[index + 1].role if index + 1 < len(messages) else None
    if message.role == "assistant" and following != "assistant":
        return message
    core = (message.content.strip(MEDIA_MARKER) if message.media else message.content).strip()
    if not core and message.role in SYSTEM_ROLES and following != "assistant":
        return message  # it borders no gap, and templates often test whether it is empty
    before, _, after = message.content.rpartition(core) if core else (message.content, "", "")
    return replace(message, content=f"{before}{marker_stem}{index}a{core}{marker_stem}{index}z{after}")


def _marker_offsets(marked: str, text: str, marker_stem: str) -> dict[tuple[int, str], int]:
    """Return {(message index, "a" for its start or "z" for its end): offset in `text`}, from the marked rendering."""
    pieces = re.split(rf"{marker_stem}(\d+)([az])", marked)
    if "".join(pieces[::3]) != text:
        raise BadRow("the chat template's layout depends on the text of a message, so its answers cannot be located")
    offsets = {}
    at = 0
    for piece, index, side in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        at += len(piece)
        offsets[int(index), side] = at
    return offsets


def _answer_start(gap: str, prompt: str, message: Message, stops: re.Pattern[str]) -> int:
    """Return the offset in the gap at which the answer starts: where the gap stops matching the generation prompt."""
    if gap.startswith(prompt):
        return len(prompt)
    # The previous turn may end with one stop token when it is last and with another otherwise, so compare what follows
    # them.
    gap_stop = stops.search(gap)
    prompt_stop = stops.search(prompt)
    if (
        gap_stop
        and prompt_stop
        and not _missing_part(gap[gap_stop.end() :], message)
        and _answer_end(gap, gap_stop.end(), len(gap), stops)
    ):
        rest = gap[gap_stop.end() :].lstrip()
        return len(gap) - len(rest) + _answer_start(rest, prompt[prompt_stop.end() :].lstrip(), message, stops)
    start = next((i for i, (a, b) in enumerate(zip(gap, prompt, strict=False)) if a != b), len(gap))
    # The two may agree a little further by chance, as <think> does with <tool_call> or an answer's first letters.
    opening = message.reasoning.strip() or _own_text(message)
    if opening:
        found = gap.find(opening, max(start - len(opening), 0))
        if 0 <= found < start:
            return found
    tag = re.search(r"<[^<>\s]*\Z", gap[:start])
    return tag.start() if tag else start


def _answer_end(text: str, start: int, high: int, stops: re.Pattern[str]) -> int | None:
    """Return where an answer ends: after the last stop token in `start:high`, since an answer may have several parts.

    Consecutive stop tokens count as the first of them.
    """
    end = previous = None
    for stop in stops.finditer(text, start, high):
        if previous is None or text[previous : stop.start()].strip():
            end = stop.end()
        previous = stop.end()
    return end


def _own_text(message: Message) -> str:
    """Return an answer's text without an opening think tag, which the generation prompt may supply."""
    return message.content.strip().removeprefix(OPEN).lstrip()


def _missing_part(text: str, message: Message) -> str | None:
    """Name the part of an answer that the text lacks, if any."""
    _, found, rest = text.partition(message.reasoning) if message.reasoning else ("", "", text)
    if found != message.reasoning:
        return "the reasoning"
    if _own_text(message) not in rest:
        return "the text"
    return None if _shows_calls(text, message) else "a tool call"


def _shows_calls(text: str, message: Message) -> bool:
    """Return whether the text shows a message's tool calls.

    Each template has its own syntax for a call, but names and plain words pass through all of them unchanged.
    """
    at = 0
    for call in message.calls:
        at = text.find(call.name, at) + 1
        if at == 0 or not _contains_words(text, _words(call.arguments)):
            return False
    return True


def _contains_words(text: str, words: Iterator[str]) -> bool:
    """Return whether the text contains all the words."""
    at = 0
    for word in words:
        # Words mostly keep their order. Searching from the previous one first keeps long arguments linear in time.
        at = text.find(word, at)
        if at < 0:
            at = text.find(word)
        if at < 0:
            return False
    return True


def _words(value: Any) -> Iterator[str]:
    """Yield the alphanumeric words of the strings and integers in a JSON value."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _words(item)
    elif type(value) in (str, int):
        yield from (word[0] for word in re.finditer("[A-Za-z0-9]+", str(value)))
