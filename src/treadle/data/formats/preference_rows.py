"""Preference rows: a pair of a chosen and a rejected answer, or one answer that is labelled good or bad (KTO)."""

import os
import re
import string
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.data.formats import advice
from treadle.data.formats.answer_rows import (
    PromptCompletion,
    alpaca_prompt,
    check_raw_text,
    check_unweighted,
    conversation_of,
)
from treadle.data.formats.columns import ColumnSelection, columns_of, scalar
from treadle.data.messages.conversation import Conversation, Message, read_answer, read_messages
from treadle.data.messages.literals import structured
from treadle.data.messages.parts import first
from treadle.data.messages.vendors.turns import CHATS
from treadle.data.rows import TRANSFORM_ADVICE, BadRow, Row, brief
from treadle.data.sample import GOOD, Sample

# The names that each column may have. The first one that a row has is used.
COLUMN_NAMES = {
    "chosen": ("chosen", "chosen_messages", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_messages", "rejected_response", "response_rejected"),
    "completion": ("completion", "assistant", "output"),
    "label": ("label", "kto_tag"),
}
PROMPTS = ("user", *CHATS, "prompt", "instruction")
# Thai, Lao, Burmese, Khmer, Japanese and Chinese, which put no spaces between words.
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
NO_PROMPT = "it has no prompt; give one in the column prompt, or name its column in data.columns.user"

Turns = list[Message]


@dataclass(frozen=True, slots=True)
class PreferenceRow:
    """One row of preference data: a (chosen, rejected) pair, or one answer with a label."""

    answers: tuple[Conversation | PromptCompletion, ...]  # each with its prompt. Only the answer is scored
    good: bool | None = None

    def marked(self, samples: list[Sample]) -> list[Sample]:
        """Return the row's samples, with its label in their values if it has one."""
        values = {} if self.good is None else {GOOD: np.array([self.good], np.float32)}
        return [replace(sample, values=values) for sample in samples]


@dataclass(frozen=True)
class PreferenceLayout:
    """How a preference objective reads one file."""

    paired: bool
    selection: ColumnSelection
    # Whether the file has a prompt column. If so, a row's prompt is never inferred from its answers.
    prompted: bool = False
    has_chosen: bool = True  # if not, the row's own answer is the chosen one, as in ms-swift

    @classmethod
    def detect(cls, rows: list[Row], selection: ColumnSelection, where: str, paired: bool) -> "PreferenceLayout":
        """Find the layout from a file's first rows. `where` names the file and the first of them, for errors."""
        self = cls(paired, selection)
        selected = [self._with_usual_names(row) for row in selection.readable(rows)]
        if not selected:
            return self  # each row will be refused for its own reason
        names = set(columns_of(selected))
        has_chosen = "chosen" in names or "chosen" in selection.mapping
        answered = "completion" in names or any(advice.is_answered(first(row, *CHATS)) for row in selected)
        if not paired:
            needed = ["label"]
        elif answered and "rejected" in names:
            needed = ["rejected"]
        else:
            needed = ["chosen", "rejected"]
        reads: Any = "pairs" if paired else "labelled"
        if missing := [name for name in needed if name not in names]:
            raise advice.unknown_format_error(where, f"the objective needs a column {missing[0]}", rows, reads, None)
        prompted = not names.isdisjoint(PROMPTS)
        question = advice.likely_question(rows)
        if question and not prompted and not any(advice.is_answered(row.get("chosen"), whole=True) for row in selected):
            columns = selection.mapping | question
            raise advice.unknown_format_error(where, "no column is read as the prompt", rows, reads, columns)
        return replace(self, prompted=prompted, has_chosen=has_chosen)

    def _with_usual_names(self, row: Row) -> Row:
        """Return the row with its answers and its label under their usual names."""
        for name, aliases in COLUMN_NAMES.items():
            mapped = [alias for alias in aliases if alias in self.selection.mapping]
            value = first(row, *(mapped or aliases))
            row = {key: row[key] for key in row if key != name}
            if value is not None:
                row[name] = value
        return row

    def read(self, raw_row: Row) -> PreferenceRow:
        row = self._with_usual_names(self.selection.apply(raw_row))
        check_unweighted(row, "a preference loss")
        context = _context(row)
        if context is None and self.prompted:
            raise BadRow(NO_PROMPT)
        return self._pair(row, context) if self.paired else self._labelled(row, context)

    def _pair(self, row: Row, context: Turns | str | None) -> PreferenceRow:
        if "rejected" not in row:
            raise self.selection.missing("rejected")
        if key := next((key for key in ("rejected_images", "rejected_tools") if row.get(key)), None):
            raise BadRow(f"has {key}, but both answers of a pair share one prompt; {TRANSFORM_ADVICE}")
        chosen = row.get("chosen")
        if not self.has_chosen:
            chosen = row.get("completion", first(row, *CHATS))
            if "completion" not in row and chosen is not None:
                chosen = structured(chosen, "messages")
        if chosen is None:
            raise self.selection.missing("chosen")
        return PreferenceRow(_join_answers(row, context, {"chosen": chosen, "rejected": row["rejected"]}))

    def _labelled(self, row: Row, context: Turns | str | None) -> PreferenceRow:
        label = scalar(row.get("label"))
        if label not in (True, False):
            raise BadRow(f"the label should be true or false, not {brief(row.get('label'))}; {TRANSFORM_ADVICE}")
        if "completion" in row:
            return PreferenceRow(_join_answers(row, context, {"completion": row["completion"]}), bool(label))
        if not isinstance(context, list) or context[-1].role != "assistant":
            raise BadRow(
                "it has no completion, and no conversation that ends with an answer; "
                "name the answer's column in data.columns"
            )
        return PreferenceRow((_join(row, context[:-1], context[-1:]),), bool(label))

    def __str__(self) -> str:
        return f"{'preference pairs' if self.paired else 'labelled answers'}{self.selection}"


def _context(row: Row) -> Turns | str | None:
    """Return the prompt that the row gives beside its answers: messages, raw text, or None."""
    name = next((name for name in PROMPTS if name in row), None)
    if name is None:
        return None
    if name in ("user", "instruction"):
        return alpaca_prompt(row, name)
    value = row[name]
    if isinstance(value, str) and name == "prompt":
        return value
    if isinstance(value, str) and not re.match(r"\s*+\[\s*+\{", value):
        return [Message("user", value)]
    return read_messages(value, name)


def _join_answers(
    row: Row, context: Turns | str | None, raw_answers: Row
) -> tuple[Conversation | PromptCompletion, ...]:
    """Return each of the `raw_answers`, by column name, joined to the prompt that they share."""
    if not isinstance(context, list) and all(isinstance(text, str) for text in raw_answers.values()):
        check_raw_text(row)
        return _join_texts(context, list(raw_answers.values()))
    turns = [read_answer(value, name) for name, value in raw_answers.items()]
    start, answers = _split_shared_start(turns, context)
    if isinstance(context, list):
        prompt = _prompt(row, context, start, answers)
    elif start or any(answer_turns[0].role != "assistant" for answer_turns in turns):
        prompt = start  # a text prompt beside whole conversations only repeats a turn of theirs
    elif context is None:
        raise BadRow(NO_PROMPT)
    else:
        prompt = [Message("user", context)]
    return tuple(_join(row, prompt, answer) for answer in answers)


def _join_texts(prompt: str | None, texts: list[str]) -> tuple[PromptCompletion, ...]:
    """Join raw-text answers to their prompt. An answer that begins by repeating the prompt loses that part."""
    if prompt is None:
        prompt = _shared_prompt(texts) if len(texts) > 1 else ""
        if not prompt:
            raise BadRow(NO_PROMPT)
    elif len(texts) == 1 or not all(text.startswith(prompt) and text != prompt for text in texts):
        return tuple(PromptCompletion(prompt, text) for text in texts)
    return tuple(PromptCompletion(prompt, text[len(prompt) :]) for text in texts)


def _shared_prompt(texts: list[str]) -> str:
    """Return the prompt of two whole texts: their common prefix, without the word in which they first differ."""
    shared = os.path.commonprefix(texts)
    before, _, word = shared.rpartition(" ")  # the space goes with the word, since a token may begin with one
    if before and (before.endswith("Assistant:") or not (UNSPACED.search(word) or "Assistant:" in word)):
        return before
    return shared.rstrip(string.ascii_letters + string.digits)


def _split_shared_start(turns: list[Turns], context: Turns | str | None) -> tuple[Turns, list[Turns]]:
    """Return the start of the conversation, if the answers repeat it, and each answer without that start."""
    whole = [answer_turns for answer_turns in turns if _is_whole(answer_turns, context)]
    if not whole:
        return [], turns
    if len(whole) < len(turns):  # one is a whole conversation, and the other replaces its last answer
        (conversation,) = whole
        several = any(len(answer_turns) > 1 for answer_turns in turns if answer_turns is not conversation)
        roles = ("user",) if several else ("user", "tool")
        count = max((index + 1 for index, message in enumerate(conversation) if message.role in roles), default=0)
        return conversation[:count], [
            answer_turns[count:] if answer_turns is conversation else answer_turns for answer_turns in turns
        ]
    count = 0
    for messages in zip(*(answer_turns[:-1] for answer_turns in turns), strict=False):
        if any(message.as_context() != messages[0].as_context() for message in messages):
            break
        count += 1
    if isinstance(context, list) and not _dialogue(turns[0][:count]):
        return [], [
            answer_turns[-1:] for answer_turns in turns
        ]  # their own prompts differ, so the row's prompt is used
    return turns[0][:count], [answer_turns[count:] for answer_turns in turns]


def _is_whole(turns: Turns, context: Turns | str | None) -> bool:
    """Return whether turns include their prompt. Even those that start with the assistant may: it can speak first."""
    if turns[0].role != "assistant":
        return True
    questions = [message.content for message in turns if message.role == "user"]
    if isinstance(context, list):
        return bool(questions) and _comparison_key(_dialogue(context)[:2]) == _comparison_key(turns[:2])
    return bool(questions) and (context is None or context in questions)


def _prompt(row: Row, context: Turns, start: Turns, answers: list[Turns]) -> Turns:
    """Return the prompt, from the row's own messages and the `start` that its answers repeat.

    Published rows often keep a whole conversation beside the pair, such as the chosen one. Its last answer is not part
    of the prompt.
    """
    for answer in answers:
        if len(context) > len(answer) and _comparison_key(context[-len(answer) :]) == _comparison_key(answer):
            context = context[: -len(answer)]
            break
    else:
        context = _up_to_question(row, context, start)
    if not start:
        return context
    system = _system(context) or _system(start)
    return system + max(_dialogue(context), _dialogue(start), key=len)


def _up_to_question(row: Row, context: Turns, start: Turns) -> Turns:
    """Return `context` so that it ends with the question, if it ends with an answer of its own."""
    if context[-1].role != "assistant":
        return context
    question = _dialogue(start)
    is_chat = "user" not in row and not row.keys().isdisjoint(CHATS)
    if not question and is_chat:
        beside = _context({key: row[key] for key in row if key not in CHATS})
        if beside:
            question = [Message("user", beside)] if isinstance(beside, str) else _dialogue(beside)
    questions = [message.content.strip() for message in context if message.role == "user"]
    opening = next((message.content.strip() for message in question if message.role == "user"), None)
    if opening is not None and opening not in questions:
        return context + question  # the context is the history before the question
    if not is_chat and not start:
        return context  # a column named `prompt` is used in full
    count = max((index + 1 for index, message in enumerate(context) if message.role != "assistant"), default=0)
    return context[:count]


def _comparison_key(turns: Turns) -> list[tuple[str, str, list[Any]]]:
    """Return a key for comparing turns, which ignores their weights, call ids and outer whitespace."""
    return [
        (message.role, message.content.strip(), [(call.name, call.arguments) for call in message.calls])
        for message in turns
    ]


def _system(turns: Turns) -> Turns:
    """Return the leading system message in a list, or []."""
    return turns[:1] if turns and turns[0].role in ("system", "developer") else []


def _dialogue(turns: Turns) -> Turns:
    """Return the turns after the system message."""
    return turns[len(_system(turns)) :]


def _join(row: Row, prompt: Turns, answer: Turns) -> Conversation:
    """Return the conversation of a prompt and an answer, in which only the answer is supervised."""
    if not prompt or not answer or answer[-1].role != "assistant":
        raise BadRow(
            "each answer needs a prompt that it shares with the other, and must end with the assistant's turn; "
            f"{TRANSFORM_ADVICE}"
        )
    weights = {weight for message in answer for weight in (message.weight, *(part[2] for part in message.ranges))}
    if weights - {0, 1}:
        raise BadRow(
            f"an answer has a weight of {max(weights - {0, 1}):g}, and a preference loss can use only 0 and 1; "
            "remove it in a data.transform"
        )
    return conversation_of(row, [*(message.as_context() for message in prompt), *answer])
