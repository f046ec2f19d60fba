"""Checks a row's tokenised sequences against the model, and applies the length limit as `data.overlong` says."""

from collections.abc import Callable
from dataclasses import dataclass

from treadle.data.chat.encoder import Encoder
from treadle.data.chat.outcome import (
    BEYOND_CONTEXT,
    MASKED,
    NO_DIFFERENCE,
    NOTHING_LEFT,
    PADDED,
    SHORTENED,
    TOO_LONG,
    TRUNCATED,
    UNKNOWN_ID,
    RowOutcome,
)
from treadle.data.chat.overlong import UncutSample, pieces, truncated, whole_stretches, whole_turns
from treadle.data.formats.answer_rows import Document, Record
from treadle.data.formats.preference_rows import PreferenceRow
from treadle.data.formats.pretokenised import Pretokenised
from treadle.data.formats.prompt_rows import Prompt, Task
from treadle.data.formats.row_parser import RowParser
from treadle.data.messages.conversation import Conversation
from treadle.data.sample import Sample
from treadle.runtime.errors import InputError


class RowDropped(Exception):
    """Raised to drop a row. Its arguments are the reason and the detail."""


@dataclass(slots=True)
class RowFitter:
    """Turns one row's sequences into samples that the model can take, and notes what it did in `outcome`."""

    encoder: Encoder
    parser: RowParser
    outcome: RowOutcome
    record: Record | Prompt | PreferenceRow | None
    conversation: Conversation | None  # as it was rendered
    has_media: bool
    encode_again: Callable[[Conversation], list[UncutSample]]  # renders and tokenises a shortened conversation

    def fit(self, sequences: list[UncutSample]) -> list[Sample]:
        """Return the row's samples, or raise `RowDropped`."""
        record = self.record
        if isinstance(record, Task):
            return [truncated(sequences[0].sample, self.encoder.max_length)]
        if isinstance(record, Prompt):
            return self._fit_prompt(sequences[0])
        sequences = [uncut for uncut in sequences if uncut.sample.trained or uncut.omitted]
        if not sequences:
            raise RowDropped("no supervised token", "nothing in it is supervised")
        samples = [uncut.sample for uncut in sequences]
        self._check_ids(samples)
        if max(map(len, sequences)) > self.encoder.max_length:
            samples = self._shorten(sequences)
        self._check_positions(max(map(len, samples)))
        if not isinstance(record, PreferenceRow):
            return samples
        if len(samples) < len(record.answers):
            raise RowDropped(NOTHING_LEFT, "nothing is left of one of its answers")
        if len(samples) == 2 and samples[0].input_bytes == samples[1].input_bytes:
            if self._keeps_whole_turns:
                raise RowDropped(NO_DIFFERENCE, "the chosen and the rejected answer have the same tokens")
            self.outcome.notes.add(NO_DIFFERENCE)
        return record.marked(samples)

    @property
    def _keeps_whole_turns(self) -> bool:
        return self.parser.data.overlong in ("auto", "turns")

    def _fit_prompt(self, prompt: UncutSample) -> list[Sample]:
        """Return the prompt if it leaves room for a completion. A prompt is never cut."""
        if not len(prompt):
            raise RowDropped("empty prompt", "it has no tokens")
        self._check_ids([prompt.sample])
        room = self.parser.row_spec.room
        limit = min(self.encoder.max_length, self.encoder.positions or self.encoder.max_length)
        if len(prompt) + room > limit:
            self.outcome.lost = 1
            self.outcome.length = len(prompt) + room
            lengths = f"{len(prompt):,} tokens and objective.max_completion_length of {room:,}"
            raise RowDropped(TOO_LONG, f"{lengths}, but data.max_length and the model allow {limit:,}")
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
                raise RowDropped(TOO_LONG, detail)
            if self.outcome.lost:
                self.outcome.notes.add(SHORTENED)
            return samples
        keeps_start = isinstance(self.record, PreferenceRow) or self.has_media
        if overlong in ("drop", "error") or (overlong == "keep_end" and keeps_start):
            raise RowDropped(TOO_LONG, detail)
        cut = [truncated(uncut.sample, limit, overlong == "keep_end") for uncut in sequences]
        samples = [sample for sample in cut if sample.trained]
        if not samples:
            raise RowDropped(NOTHING_LEFT, detail)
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
            kept = [item for uncut in sequences for item in whole_turns(conversation, uncut, limit, self.encode_again)]
            samples = [item.sample for item in kept if item.sample.trained]
            answers = {index for index, message in enumerate(conversation.messages) if message.supervised}
            lost = len(answers.difference(*(item.turns for item in kept))) / len(answers)
        return ([], 1) if lost and isinstance(self.record, PreferenceRow) else (samples, lost)

    def _check_ids(self, samples: list[Sample]) -> None:
        encoder = self.encoder
        max_id = max(sample.tokens.max() for sample in samples)
        if isinstance(self.record, Pretokenised):
            max_id = max(max_id, *(sample.targets.max() for sample in samples))
        if max_id >= encoder.vocabulary:
            raise RowDropped(
                UNKNOWN_ID, f"the token id {max_id} is outside the model's vocabulary of {encoder.vocabulary:,}"
            )
        if encoder.mask is not None and any(encoder.mask in sample.tokens for sample in samples):
            raise RowDropped(
                MASKED, f"it holds {encoder.tokenizer.decode([encoder.mask])}, which is objective.mask_token"
            )
        if encoder.uncounted is not None and any(encoder.uncounted in sample.tokens for sample in samples):
            raise RowDropped(PADDED, f"it holds the padding token {encoder.uncounted}, which has no position")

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
