"""Converts rows to samples. Each row ends with its samples, or with a reason to drop it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

from treadle.data.chat.control_tokens import ESCAPE
from treadle.data.chat.encoder import Encoder
from treadle.data.chat.fitting import RowDropped, RowFitter
from treadle.data.chat.outcome import (
    BAD_MEDIA,
    LEFT_OUT,
    MALFORMED,
    RAW_PAIR,
    RAW_PROMPT,
    REFUSED,
    TOOLS_UNSHOWN,
    UNREADABLE,
    UNTEMPLATED,
    RowOutcome,
)
from treadle.data.chat.overlong import UncutSample
from treadle.data.chat.tokenising import EncodedPassage, TokensNeeded
from treadle.data.formats.answer_rows import Document, PromptCompletion, Record, Segments
from treadle.data.formats.preference_rows import PreferenceLayout, PreferenceRow
from treadle.data.formats.pretokenised import Pretokenised
from treadle.data.formats.prompt_rows import Prompt, Task
from treadle.data.formats.row_format import ValuedRow
from treadle.data.formats.row_parser import RowParser, first_answer
from treadle.data.media.processor import ExpandedPassage
from treadle.data.messages.conversation import Conversation
from treadle.data.messages.passage import Passage, Span
from treadle.data.messages.reasoning_field import without_reasoning
from treadle.data.readers.transform import Transformed
from treadle.data.rows import BadRow, LeftOut, Row, check_text
from treadle.data.sample import Sample
from treadle.runtime.errors import InputError


def convert(encoder: Encoder, parser: RowParser, rows: list[Transformed]) -> list[RowOutcome]:
    """Render each row as text, tokenise all the texts in one batch, and fit each to the length limit."""
    wanted = parser.wanted
    conversions = [_Conversion(encoder, parser, RowOutcome(number, part=part)) for number, part, _ in rows]
    for conversion, (_, _, row) in zip(conversions, rows, strict=True):
        conversion.render(row, wanted)
    passages = ((item.passage, conversion.needed(item)) for conversion in conversions for item in conversion.passages)
    encodings = encoder.encode(passages)
    for conversion, (_, _, row) in zip(conversions, rows, strict=True):
        conversion.finish(list(islice(encodings, len(conversion.passages))))
        if isinstance(row, ValuedRow):
            conversion.outcome.samples = [row.add_values(sample) for sample in conversion.outcome.samples]
    return [conversion.outcome for conversion in conversions]


@dataclass(slots=True)
class _Conversion:
    """The state of one row's conversion: `render` it, tokenise its `passages`, and then `finish` it."""

    encoder: Encoder
    parser: RowParser
    outcome: RowOutcome
    record: Record | Prompt | PreferenceRow | None = None
    conversation: Conversation | None = None  # as it was rendered
    passages: list[ExpandedPassage] = field(default_factory=list)

    def render(self, row: Row | BadRow, wanted: frozenset[str]) -> None:
        """Parse the row, and render it as passages: texts with their supervised spans."""
        stage = UNREADABLE  # the reason to drop the row, if this stage fails
        try:
            row = self.parser.normalise(row, wanted)
            stage = MALFORMED
            record = self.parser.record(row)
            self.record = record
            stage = REFUSED
            answers = record.answers if isinstance(record, PreferenceRow) else [record]
            passages = [passage for item in answers for passage in self._passages(item)]
            if isinstance(record, PreferenceRow) and len(passages) != len(answers):
                raise BadRow("an answer has no supervised turn, or the chat template cannot show all its turns at once")
            stage = MALFORMED
            for passage in passages:
                check_text(passage.text)
            stage = BAD_MEDIA
            self.passages = [self._expand_media(passage) for passage in passages]
        except BadRow as problem:
            self._drop(LEFT_OUT if isinstance(problem, LeftOut) else stage, str(problem))

    def needed(self, expanded: ExpandedPassage) -> TokensNeeded | None:
        """Return which of a passage's tokens might be kept, or None for all of them."""
        if isinstance(self.record, Document):
            return None
        from_end = self.parser.data.overlong == "keep_end" and not expanded.measured
        return TokensNeeded(self.encoder.max_length + expanded.longest_media, from_end)

    def finish(self, encodings: list[EncodedPassage]) -> None:
        """Make the row's samples from its passages' tokens."""
        if self.outcome.reason:
            return
        has_media = any(expanded.measured for expanded in self.passages)
        fitter = RowFitter(
            self.encoder, self.parser, self.outcome, self.record, self.conversation, has_media, self._encode_again
        )
        try:
            self.outcome.samples = fitter.fit(list(self._uncut_sequences(self.passages, encodings)))
        except BadRow as problem:
            self._drop(BAD_MEDIA, str(problem))
        except RowDropped as dropped:
            self._drop(*dropped.args)

    def _drop(self, reason: str, detail: str) -> None:
        self.outcome.reason = reason
        self.outcome.detail = detail
        self.outcome.notes.clear()

    def _passages(self, record: Record | Prompt) -> list[Passage]:
        """Render a record as passages, and add the notes that apply to it."""
        encoder = self.encoder
        parser = self.parser
        chat_model = not isinstance(encoder.template, str)
        notes: dict[str, bool] = {}
        passages = []
        match record:
            case Conversation(messages, tools):
                self.conversation = self._adapt(record)
                passages = self._chat_passages(self.conversation)
                notes = {
                    "extra sequence": len(passages) > 1,
                    "empty answer": any(m.weight and not (m.content.strip() or m.calls) for m in messages),
                    TOOLS_UNSHOWN: any(
                        _tool_is_missing(tool["function"], p.text) for tool in tools for p in passages[:1]
                    ),
                    "control token read as text": any(ESCAPE in passage.text for passage in passages),
                }
            case PromptCompletion(prompt, completion):
                start = 0 if parser.supervise == "all" else len(prompt)
                passages = [Passage(prompt + completion, (Span(start, len(prompt) + len(completion)),))]
                raw = chat_model and not parser.file.prompt_format and not encoder.special.search(prompt)
                notes = {
                    "empty answer": not completion.strip(),
                    _raw_note(parser): raw,
                }
            case Document(text) if text.strip():
                passages = [Passage(text, (Span(0, len(text)),))]
            case Segments(segments):
                passages = [Passage(text, (Span(0, len(text)),) if supervised else ()) for text, supervised in segments]
            case Task(text):
                passages = [encoder.prompt_passage(text)]
            case Prompt(prompt_input):
                if isinstance(prompt_input, Conversation):
                    self._check_media(prompt_input)
                passages = [encoder.prompt_passage(prompt_input)]
                if isinstance(prompt_input, str):
                    notes = {RAW_PROMPT: chat_model and not encoder.special.search(prompt_input)}
                elif prompt_input.tools:
                    notes = {TOOLS_UNSHOWN: _tool_is_missing(prompt_input.tools[0]["function"], passages[0].text)}
            case Pretokenised(samples):
                notes = {"unpacked": len(samples) > 1}
        self.outcome.notes.update(note for note, applies in notes.items() if applies)
        return passages

    def _adapt(self, conversation: Conversation) -> Conversation:
        """Return the conversation as the recipe and the chat template need it."""
        template = self.encoder.template
        if isinstance(template, str):
            raise InputError(f"{self.parser.path}, row {self.outcome.number}: this is a conversation, but {template}")
        self._check_media(conversation)
        if self.encoder.mask is not None or self.parser.supervise == "last":  # diffusion has only one response
            conversation = _last_answer(conversation)
        if self.parser.data.reasoning == "split" and not template.message_format.reasoning_key:
            conversation = without_reasoning(conversation)
        return template.adapt(conversation)

    def _check_media(self, conversation: Conversation) -> None:
        for media in conversation.media:
            try:
                self.encoder.processor.check([media])
            except BadRow as problem:
                advice = f"if that is a column and not for the model, set data.columns.{media.kind}s: false"
                raise BadRow(f"{problem}; {advice}") from None

    def _chat_passages(self, conversation: Conversation) -> list[Passage]:
        limit = None if self.parser.data.overlong == "keep_end" else self.encoder.max_length
        passages = self.encoder.frames.passages(conversation, limit)
        if passages and self.parser.supervise == "all":
            passages[0] = replace(passages[0], spans=(Span(0, len(passages[0].text)),))
        return passages

    def _expand_media(self, passage: Passage) -> ExpandedPassage:
        """Load a passage's media, and expand each placeholder to its tokens."""
        if not passage.media:
            return ExpandedPassage(passage)
        if self.encoder.mask is not None:
            raise InputError("objective.name: diffusion takes text only, and the rows have media")
        return self.encoder.processor.expand(passage, str(Path(self.parser.path).parent), self.outcome.looked)

    def _uncut_sequences(
        self, passages: list[ExpandedPassage], encodings: list[EncodedPassage]
    ) -> Iterator[UncutSample]:
        """Yield the row's sequences before the length limit is applied."""
        assert self.record is not None
        record = first_answer(self.record)
        if isinstance(record, Pretokenised):
            yield from map(UncutSample, record.samples)
            return
        if isinstance(record, Segments):
            ids = np.concatenate([[], *(encoded.ids for encoded in encodings)])
            weights = np.concatenate([[], *(encoded.weights for encoded in encodings)])
            yield UncutSample(Sample.from_labels(ids, weights), sum(encoded.omitted for encoded in encodings))
            return
        for expanded, encoded in zip(passages, encodings, strict=True):
            if encoded.merged:
                self.outcome.notes.add("token merged across the boundary")
            if isinstance(record, PromptCompletion | Document):
                encoded = self.encoder.enclose(encoded)
            elif isinstance(record, Prompt) and isinstance(record.content, str):
                encoded = self.encoder.started(encoded)
            placed = expanded.placed(encoded.ids, whole=not encoded.omitted)
            for media in placed:
                encoded.weights[media.start : media.end] = 0
            sample = Sample.from_labels(encoded.ids, encoded.weights)
            if placed:
                sample = replace(sample, media=placed)
            turns = tuple(index for index, _ in expanded.passage.turns)
            yield UncutSample(sample, encoded.omitted, turns, encoded.turn_ends)

    def _encode_again(self, conversation: Conversation) -> list[UncutSample]:
        """Render and tokenise a shortened conversation."""
        try:
            passages = self._chat_passages(conversation)
        except BadRow as problem:
            raise RowDropped(REFUSED, str(problem)) from None
        expanded = [self._expand_media(passage) for passage in passages]
        encodings = self.encoder.encode((item.passage, self.needed(item)) for item in expanded)
        return list(self._uncut_sequences(expanded, list(encodings)))


def _raw_note(parser: RowParser) -> str:
    """Return the note for text that gets no chat template. Its advice depends on the file's columns."""
    if not isinstance(parser.layout, PreferenceLayout):
        return UNTEMPLATED
    return RAW_PROMPT if parser.layout.prompted else RAW_PAIR


def _last_answer(conversation: Conversation) -> Conversation:
    """Cut a conversation after its last supervised message, and supervise only that one."""
    last = max((index for index, message in enumerate(conversation.messages) if message.supervised), default=0)
    *earlier, answer = conversation.messages[: last + 1]
    return replace(conversation, messages=(*(message.as_context() for message in earlier), answer))


def _tool_is_missing(function: Row, text: str) -> bool:
    """Return whether a tool's definition is missing from the rendered text."""
    # The name alone proves nothing, because a call prints it too.
    words = [function["name"], *filter(str.isalnum, str(function.get("description") or "").split())]
    return not all(word in text for word in words if word.isascii())
