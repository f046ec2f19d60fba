"""Converts rows to samples. Each row ends with its samples, or with a reason to drop it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

from treadle.data.chat.control_tokens import ESCAPE
from treadle.data.chat.encoder import Encoder
from treadle.data.chat.outcome import (
    BAD_MEDIA,
    LEFT_OUT,
    MALFORMED,
    MASKED,
    NO_DIFFERENCE,
    NOTHING_LEFT,
    REFUSED,
    SHORTENED,
    TOO_LONG,
    TRUNCATED,
    UNKNOWN_ID,
    UNREADABLE,
    RowOutcome,
)
from treadle.data.chat.overlong import UncutSample, pieces, truncated, whole_stretches, whole_turns
from treadle.data.chat.tokenising import EncodedPassage, TokensNeeded
from treadle.data.formats.answer_rows import Document, PromptCompletion, Record, Segments
from treadle.data.formats.preference_rows import PreferenceLayout, PreferenceRow
from treadle.data.formats.pretokenised import Pretokenised
from treadle.data.formats.prompt_rows import Prompt
from treadle.data.formats.reading import RowParser, first_answer
from treadle.data.formats.row_format import ValuedRow
from treadle.data.media.processor import ExpandedPassage
from treadle.data.messages.conversation import Conversation
from treadle.data.messages.passage import Passage, Span
from treadle.data.messages.reasoning_field import without_reasoning
from treadle.data.readers.transform import Transformed
from treadle.data.rows import BadRow, LeftOut, Row, check_text
from treadle.data.sample import Sample
from treadle.runtime.errors import InputError

# Notes on a kept row that also cause a warning.
UNTEMPLATED = "prompt without the chat template"
RAW_PROMPT = "asked without the chat template"
RAW_PAIR = "pair without the chat template"
TOOLS_UNSHOWN = "tools that the template does not show"
BEYOND_CONTEXT = "longer than the model's context"
WARNINGS = {
    RAW_PROMPT: "string prompts are continued as raw text, though this is a chat model; to ask each as the user's "
    "turn, set data.columns: {user: prompt}",
    UNTEMPLATED: "string prompts are trained as raw text, though this is a chat model; to make each row a chat, set "
    "data.columns: {user: prompt, assistant: completion}",
    RAW_PAIR: "pairs of whole texts are trained as raw text, though this is a chat model; to use its template, make "
    "chosen and rejected lists of messages in a data.transform",
    TOOLS_UNSHOWN: "the chat template does not print the rows' tools, so the model will not see their definitions",
    BEYOND_CONTEXT: "data.max_length lets samples be longer than the model was made for",
}


class _Dropped(Exception):
    """Raised to drop a row. Its arguments are the reason and the detail."""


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
        stage = UNREADABLE  # the reason to drop the row, if the next statement fails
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
        try:
            self.outcome.samples = self._fit(list(self._uncut_sequences(self.passages, encodings)))
        except BadRow as problem:
            self._drop(BAD_MEDIA, str(problem))
        except _Dropped as dropped:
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
            turns = tuple(index for index, _ in expanded.passage.turns)
            yield UncutSample(
                replace(sample, media=placed) if placed else sample, encoded.omitted, turns, encoded.turn_ends
            )

    def _fit(self, sequences: list[UncutSample]) -> list[Sample]:
        """Check the row's sequences against the model, and fit them to the length limit.

        Raise `_Dropped` if it fails.
        """
        record = self.record
        if isinstance(record, Prompt):
            return self._fit_prompt(sequences[0])
        sequences = [uncut for uncut in sequences if uncut.sample.trained or uncut.omitted]
        if not sequences:
            raise _Dropped("no supervised token", "nothing in it is supervised")
        samples = [uncut.sample for uncut in sequences]
        self._check_ids(samples)
        if max(map(len, sequences)) > self.encoder.max_length:
            samples = self._shorten(sequences)
        self._check_positions(max(map(len, samples)))
        if not isinstance(record, PreferenceRow):
            return samples
        if len(samples) < len(record.answers):
            raise _Dropped(NOTHING_LEFT, "nothing is left of one of its answers")
        if len(samples) == 2 and samples[0].input_bytes == samples[1].input_bytes:
            if self._keeps_whole_turns:
                raise _Dropped(NO_DIFFERENCE, "the chosen and the rejected answer have the same tokens")
            self.outcome.notes.add(NO_DIFFERENCE)
        return record.marked(samples)

    @property
    def _keeps_whole_turns(self) -> bool:
        return self.parser.data.overlong in ("auto", "turns")

    def _fit_prompt(self, prompt: UncutSample) -> list[Sample]:
        """Return the prompt if it leaves room for a completion. A prompt is never cut."""
        if not len(prompt):
            raise _Dropped("empty prompt", "it has no tokens")
        self._check_ids([prompt.sample])
        room = self.parser.row_spec.room
        limit = min(self.encoder.max_length, self.encoder.positions or self.encoder.max_length)
        if len(prompt) + room > limit:
            self.outcome.lost = 1
            self.outcome.length = len(prompt) + room
            lengths = f"{len(prompt):,} tokens and objective.max_completion_length of {room:,}"
            raise _Dropped(TOO_LONG, f"{lengths}, but data.max_length and the model allow {limit:,}")
        return [prompt.sample]

    def _shorten(self, sequences: list[UncutSample]) -> list[Sample]:
        """Apply `data.overlong` to a row that has a sequence over the limit."""
        limit = self.encoder.max_length
        overlong = self.parser.data.overlong
        longest = max(map(len, sequences))
        # Pre-tokenised rows in which every token is supervised are split like documents.
        all_supervised = isinstance(self.record, Pretokenised) and all(
            u.sample.trained == len(u) - 1 for u in sequences
        )
        if isinstance(self.record, Document) or (all_supervised and self._keeps_whole_turns):
            self.outcome.notes.add("split")
            return [piece for uncut in sequences for piece in pieces(uncut.sample, limit) if piece.trained]
        detail = f"{longest:,} tokens, and data.max_length is {limit:,}"
        if self._keeps_whole_turns:
            samples, self.outcome.lost = self._whole_answers(sequences)
            self.outcome.length = longest
            if not samples:
                raise _Dropped(TOO_LONG, detail)
            if self.outcome.lost:
                self.outcome.notes.add(SHORTENED)
            return samples
        keeps_start = isinstance(self.record, PreferenceRow) or any(expanded.measured for expanded in self.passages)
        if overlong in ("drop", "error") or (overlong == "keep_end" and keeps_start):
            raise _Dropped(TOO_LONG, detail)
        cut = [truncated(uncut.sample, limit, overlong == "keep_end") for uncut in sequences]
        samples = [sample for sample in cut if sample.trained]
        if not samples:
            raise _Dropped(NOTHING_LEFT, detail)
        self.outcome.notes.add(TRUNCATED)
        return samples

    def _whole_answers(self, sequences: list[UncutSample]) -> tuple[list[Sample], float]:
        """Return the samples with only the answers that end within the limit, and the fraction of answers lost."""
        limit = self.encoder.max_length
        conversation = self.conversation
        if conversation is None:
            samples = [sample for uncut in sequences if (sample := whole_stretches(uncut.sample, limit))]
            total = sum(uncut.sample.trained + uncut.omitted for uncut in sequences)
            lost = 1 - sum(sample.trained for sample in samples) / total
        elif isinstance(self.record, PreferenceRow):
            if any(end > limit for uncut in sequences for end in uncut.turn_ends.values()):
                return [], 1
            return [truncated(uncut.sample, limit) for uncut in sequences], 0
        else:
            kept = [item for uncut in sequences for item in whole_turns(conversation, uncut, limit, self._encode_again)]
            samples = [item.sample for item in kept if item.sample.trained]
            answers = {index for index, message in enumerate(conversation.messages) if message.supervised}
            lost = len(answers.difference(*(item.turns for item in kept))) / len(answers)
        return ([], 1) if lost and isinstance(self.record, PreferenceRow) else (samples, lost)

    def _encode_again(self, conversation: Conversation) -> list[UncutSample]:
        """Render and tokenise a shortened conversation."""
        try:
            passages = self._chat_passages(conversation)
        except BadRow as problem:
            raise _Dropped(REFUSED, str(problem)) from None
        expanded = [self._expand_media(passage) for passage in passages]
        encodings = self.encoder.encode((item.passage, self.needed(item)) for item in expanded)
        return list(self._uncut_sequences(expanded, list(encodings)))

    def _check_ids(self, samples: list[Sample]) -> None:
        encoder = self.encoder
        max_id = max(sample.tokens.max() for sample in samples)
        if isinstance(self.record, Pretokenised):
            max_id = max(max_id, *(sample.targets.max() for sample in samples))
        if max_id >= encoder.vocabulary:
            raise _Dropped(
                UNKNOWN_ID, f"the token id {max_id} is outside the model's vocabulary of {encoder.vocabulary:,}"
            )
        if encoder.mask is not None and any(encoder.mask in sample.tokens for sample in samples):
            raise _Dropped(
                MASKED, f"it holds {encoder.tokenizer.decode([encoder.mask])}, which is objective.mask_token"
            )

    def _check_positions(self, longest: int) -> None:
        positions = self.encoder.positions
        if not positions or longest <= positions:
            return
        if self.encoder.position_table:
            raise InputError(
                f"{self.parser.path}, row {self.outcome.number}: {longest:,} tokens, but the model has only "
                f"{positions:,} positions; set data.max_length to {positions} or less"
            )
        self.outcome.notes.add(BEYOND_CONTEXT)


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
