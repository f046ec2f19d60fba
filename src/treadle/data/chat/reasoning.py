"""Think blocks: finding them in an answer's text, and reading them from sampled tokens."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.data.chat.control_tokens import escape_content
from treadle.data.messages.conversation import Message
from treadle.data.messages.passage import any_of
from treadle.data.rows import BadRow

OPEN = "<think>"
CLOSE = "</think>"
# Matches where a closing tag without an opening one ends the reasoning. Anywhere else, the answer only mentions the
# tag.
BLOCK_END = re.compile(
    r"""(?<![^.!?][ ]) </think> [ \t\r]* (?:\n|\Z|<answer>)  # it ends a line, and not as a word of a sentence
    | (?<=[\n.!?\u3002]) </think> [\w<]  # no space parts it from two sentences, as DeepSeek V3.1 writes it
    """,
    re.VERBOSE,
)
CODE_FENCE = re.compile(r"^[ \t]*(?:```|~~~)", re.MULTILINE)


def split_think(text: str, calls_follow: bool = False) -> tuple[str, str] | None:
    """Return the inside of a leading think block and the text after it, or None if the text has no such block."""
    if CLOSE not in text:
        return None
    before, _, after = text.partition(CLOSE)
    if before.lstrip().startswith(OPEN):
        return before.lstrip().removeprefix(OPEN), after
    # The opening tag is often missing, because the prompt supplied it. But an answer may also just mention the tag.
    in_code = len(CODE_FENCE.findall(before)) % 2
    answered = after.strip() or calls_follow
    if OPEN in before or in_code or not answered or not BLOCK_END.match(text, len(before)):
        return None
    return "\n" + before.lstrip(), after


def has_reasoning(message: Message) -> bool:
    """Return whether a message has reasoning, in its own field or in a think block."""
    if message.reasoning:
        return True
    block = split_think(message.content, bool(message.calls)) if message.role == "assistant" else None
    return bool(block and block[0].strip())


def open_block(prompt: str) -> str:
    """Return the opening tag that a prompt ends with and the whitespace after it, or "" if it has none."""
    return prompt[prompt.rindex(OPEN) :] if prompt.rstrip().endswith(OPEN) else ""


def with_think_block(answer: Message, as_field: bool) -> Message:
    """Prepare an answer for a template that knows about reasoning.

    A leading think block moves to `reasoning` if the template has a field for that, and otherwise stays as written.
    Any other closing tag is escaped, since such templates cut the answer there.
    """
    text = answer.content
    block = split_think(text, bool(answer.calls))
    if block is None and answer.supervised and text.lstrip().startswith(OPEN):
        raise BadRow(f"the answer opens {OPEN} and never closes it; end its reasoning with {CLOSE}")
    start = 0
    if block:
        thought, rest = block
        if answer.reasoning and thought.strip() not in ("", answer.reasoning.strip()):
            raise BadRow(f"the answer has one reasoning in a {OPEN} block and another under its own key; keep one")
        if as_field or answer.reasoning:
            answer = _replace_start(answer, len(text) - len(rest.lstrip()))
            answer = replace(answer, content=rest.strip(), reasoning=thought.strip() or answer.reasoning)
        else:
            answer = _replace_start(answer, len(text) - len(rest), OPEN + thought + CLOSE)
            start = len(answer.content) - len(rest)
    return escape_content(answer, [start + tag.start() for tag in re.finditer(CLOSE, answer.content[start:])])


def with_words_as_reasoning(message: Message) -> Message:
    """Move the text before a call to the end of the call's reasoning, if it has both."""
    if not (message.calls and message.reasoning and message.content) or message.ranges or message.media:
        return message
    return replace(message, content="", reasoning=f"{message.reasoning}\n\n{message.content}".rstrip())


def _replace_start(answer: Message, start: int, head: str = "") -> Message:
    """Replace the content before `start` with `head`. The message's weighted parts move with their text."""
    if answer.content[:start] == head:
        return answer
    if any(low < start and weight != answer.weight for low, _, weight in answer.ranges):
        raise BadRow(
            f"a weighted part holds the {OPEN} block, which this chat template writes in its own way; "
            "move the reasoning to the key reasoning_content"
        )
    shift = len(head) - start
    ranges = tuple((max(low, start) + shift, max(high, start) + shift, w) for low, high, w in answer.ranges)
    return replace(answer, content=head + answer.content[start:], ranges=ranges)


@dataclass(frozen=True)
class ReasoningMarks:
    """What a model writes around its reasoning. gpt-oss has channels where most have think tags."""

    tokenizer: Any
    opening: str = OPEN
    closing: str = CLOSE
    plain: str = ""  # what comes before an answer that has no reasoning

    def prefill(self, prompt: Sequence[int]) -> str:
        """Return the start of a think block that the prompt has opened for the model, or ""."""
        return open_block(self.tokenizer.decode(list(prompt[-64:])).replace(self.opening, OPEN))

    def decode(self, tokens: Sequence[int]) -> str:
        """Return an answer's text without special tokens, and with its reasoning between think tags."""
        special = [self.special[token] for token in set(tokens) if token in self.special]
        if not any(token in self.opening + self.closing + self.plain for token in special):
            return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True))
        replacements = dict.fromkeys(filter(None, [*special, self.plain]), "") | {
            self.opening: OPEN,
            self.closing: CLOSE,
        }
        return any_of(replacements).sub(lambda mark: replacements[mark[0]], self.tokenizer.decode(list(tokens)))

    @functools.cached_property
    def special(self) -> dict[int, str]:
        """The text of each special token, by its id."""
        return {number: token.content for number, token in self.tokenizer.added_tokens_decoder.items() if token.special}
