"""From rows to samples. Each row ends with some, or with a reason to drop it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from treadle.data.conversation import Conversation
from treadle.data.encode import Encoded, Encoder
from treadle.data.formats import Completion, Document, Record, Segments
from treadle.data.judged import Judged
from treadle.data.pretokenised import Tokens
from treadle.data.processor import Expanded
from treadle.data.prompts import Prompt
from treadle.data.reading import Reading, first_answer
from treadle.data.rows import BadRow, LeftOut, Row, check_text
from treadle.data.sample import Sample
from treadle.data.spans import Passage, Span
from treadle.data.transform import Transformed
from treadle.errors import InputError

UNREADABLE, MALFORMED, REFUSED, UNKNOWN_ID = "unreadable", "malformed", "refused by the template", "unknown token id"
MASKED, BAD_MEDIA = "mask token in the text", "bad media"
BAD = (UNREADABLE, MALFORMED, REFUSED, UNKNOWN_ID, MASKED, BAD_MEDIA)  # these stop the run, but for data.bad_rows
LEFT_OUT = "left out by data.transform"
TOO_LONG, NOTHING_LEFT = "too long", "no supervised token after truncation"

UNTEMPLATED = "prompt without the chat template"
RAW_PROMPT = "asked without the chat template"
TOOLS_UNSHOWN = "tools that the template does not show"
SPECIAL_TEXT = "special token in a message's text"
BEYOND_CONTEXT = "longer than the model's context"
WARNINGS = {
    RAW_PROMPT: "string prompts are continued as raw text, though this is a chat model; to ask each as the user's "
    "turn, set data.columns: {user: prompt}",
    UNTEMPLATED: "string prompts are trained as raw text, though this is a chat model; to make each row a chat, set "
    "data.columns: {user: prompt, assistant: completion}",
    TOOLS_UNSHOWN: "the chat template does not print the rows' tools, so the model will not see their definitions",
    SPECIAL_TEXT: "some messages spell out a special token, which becomes that token and not plain text",
    BEYOND_CONTEXT: "data.max_length lets samples be longer than the model was made for",
}


@dataclass(slots=True)
class Outcome:
    """What became of one row."""

    number: int
    samples: list[Sample] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)
    reason: str = ""  # to drop it
    detail: str = ""
    looked: list[str] = field(default_factory=list)  # paths at which its media were sought
    part: int = 0  # its place among the rows that data.transform made of one


def convert(encoder: Encoder, reading: Reading, rows: list[Transformed]) -> list[Outcome]:
    wanted = reading.wanted
    rendered = [_render(Outcome(number, part=part), row, reading, wanted, encoder) for number, part, row in rows]
    encodings = encoder.encode([one.passage for _, _, passages in rendered for one in passages])
    for outcome, record, passages in rendered:
        encoded = list(islice(encodings, len(passages)))
        try:
            if record is not None:
                outcome.samples += _samples(outcome, record, list(zip(passages, encoded, strict=True)), encoder)
                outcome.reason, outcome.detail = _fit(outcome, record, reading, encoder)
        except BadRow as problem:
            outcome.reason, outcome.detail = BAD_MEDIA, str(problem)
        if outcome.reason:
            outcome.samples, outcome.notes = [], set()
    return [outcome for outcome, _, _ in rendered]


def _render(
    outcome: Outcome, row: Row | BadRow, reading: Reading, wanted: frozenset[str], encoder: Encoder
) -> tuple[Outcome, Record | Prompt | Judged | None, list[Expanded]]:
    """A row as text with spans."""
    stage = UNREADABLE
    try:
        row, stage = reading.ours(row, wanted), MALFORMED
        record, stage = reading.record(row), REFUSED
        answers = record.answers if isinstance(record, Judged) else [record]
        passages = [passage for one in answers for passage in _passages(outcome, one, reading, encoder)]
        if isinstance(record, Judged) and len(passages) != len(answers):
            raise BadRow("an answer has no supervised turn, or the chat template cannot show all its turns at once")
        stage = MALFORMED
        for passage in passages:
            check_text(passage.text)
        stage, folder = BAD_MEDIA, str(Path(reading.path).parent) if any(p.media for p in passages) else ""
        if folder and encoder.mask is not None:
            raise InputError("objective.name: diffusion takes text only, and the rows have media")
        return outcome, record, [encoder.processor.expand(passage, folder, outcome.looked) for passage in passages]
    except BadRow as problem:
        outcome.reason = LEFT_OUT if isinstance(problem, LeftOut) else stage
        outcome.detail = str(problem)
        return outcome, None, []


def _passages(outcome: Outcome, record: Record | Prompt, reading: Reading, encoder: Encoder) -> list[Passage]:
    notes, passages, chat_model = {}, [], not isinstance(encoder.template, str)
    match record:
        case Conversation(messages, tools):
            if isinstance(encoder.template, str):
                raise InputError(
                    f"{reading.path}, row {outcome.number}: this is a conversation, but {encoder.template}"
                )
            encoder.processor.check(record.media)
            last = encoder.mask is not None or reading.supervise == "last"  # diffusion has one prompt and one response
            passages = encoder.frames.passages(_last_answer(record) if last else record)
            notes = {
                "extra sequence": len(passages) > 1,
                "empty answer": any(m.weight and not (m.content.strip() or m.calls) for m in messages),
                TOOLS_UNSHOWN: any(_unshown(tool["function"], p.text) for tool in tools for p in passages[:1]),
                SPECIAL_TEXT: any(encoder.special.search(message.content) for message in messages),
            }
        case Completion(prompt, completion):
            passages = [Passage(prompt + completion, (Span(len(prompt), len(prompt + completion)),))]
            raw = chat_model and not reading.file.prompt_format and not encoder.special.search(prompt)
            notes = {
                "empty answer": not completion.strip(),
                UNTEMPLATED if reading.asking.rows == "answers" else RAW_PROMPT: raw,
            }
        case Document(text) if text.strip():
            passages = [Passage(text, (Span(0, len(text)),))]
        case Segments(pieces):
            passages = [Passage(text, (Span(0, len(text)),) * supervised) for text, supervised in pieces]
        case Prompt(asked):
            passages = [encoder.prompt_passage(asked)]
            if isinstance(asked, str):
                notes = {RAW_PROMPT: chat_model and not encoder.special.search(asked)}
            elif asked.tools:
                notes = {TOOLS_UNSHOWN: _unshown(asked.tools[0]["function"], passages[0].text)}
        case Tokens(samples):
            outcome.samples, notes = list(samples), {"unpacked": len(samples) > 1}
    outcome.notes.update(note for note, applies in notes.items() if applies)
    if reading.supervise == "all" and isinstance(record, Conversation | Completion):
        return [replace(passage, spans=(Span(0, len(passage.text)),)) for passage in passages[:1]] + passages[1:]
    return passages


def _last_answer(conversation: Conversation) -> Conversation:
    last = max((index for index, message in enumerate(conversation.messages) if message.supervised), default=0)
    *earlier, answer = conversation.messages[: last + 1]
    return replace(conversation, messages=(*(message.as_context() for message in earlier), answer))


def _unshown(function: Row, text: str) -> bool:
    # The name alone proves nothing, since a call prints it too.
    words = [function["name"], *filter(str.isalnum, str(function.get("description") or "").split())]
    return not all(word in text for word in words if word.isascii())


def _samples(
    outcome: Outcome, record: Record | Prompt | Judged, passages: list[tuple[Expanded, Encoded]], encoder: Encoder
) -> Iterator[Sample]:
    record = first_answer(record)
    if isinstance(record, Segments):
        ids = [token for _, encoded in passages for token in encoded.ids]
        yield Sample.from_labels(ids, np.concatenate([[], *(encoded.weights for _, encoded in passages)]))
        return
    for expanded, encoded in passages:
        if encoded.merged:
            outcome.notes.add("token merged across the boundary")
        if isinstance(record, Prompt):
            ids = encoder.started(encoded.ids) if isinstance(record.asked, str) else encoded.ids
            yield replace(Sample.from_labels(ids, np.zeros(len(ids))), media=expanded.placed(ids))
        elif isinstance(record, Conversation):
            for media in (placed := expanded.placed(encoded.ids)):
                encoded.weights[media.start : media.end] = 0
            sample = Sample.from_labels(encoded.ids, encoded.weights)
            yield replace(sample, media=placed) if placed else sample
        else:
            whole = encoder.enclose(encoded)
            cuts = _cuts(whole, encoder.max_length) if isinstance(record, Document) else [0, len(whole.ids)]
            outcome.notes.update(["split"] * (len(cuts) > 2))
            yield from (Sample.from_labels(whole.ids[a:b], whole.weights[a:b]) for a, b in pairwise(cuts))


def _cuts(document: Encoded, limit: int) -> list[int]:
    cuts = [*range(0, len(document.ids), limit), len(document.ids)]
    if len(cuts) > 2 and cuts[-1] - cuts[-2] == 1:
        cuts[-2] -= 1  # alone in a piece, the EOS would not be predicted
    return cuts


def _fit(outcome: Outcome, record: Record | Prompt | Judged, reading: Reading, encoder: Encoder) -> tuple[str, str]:
    """Fit a row's samples to the model and the length limit. Returns the reason and detail if the row must go."""
    limit, asked = encoder.max_length, isinstance(record, Prompt)
    if not (samples := [sample for sample in outcome.samples if (len(sample) if asked else sample.trained)]):
        return ("empty prompt", "it has no tokens") if asked else ("no supervised token", "nothing in it is supervised")
    targets = [sample.targets for sample in samples if isinstance(record, Tokens)]
    if (top := max(ids.max() for ids in (*targets, *(sample.tokens for sample in samples)))) >= encoder.vocabulary:
        return UNKNOWN_ID, f"the token id {top} is outside the model's vocabulary of {encoder.vocabulary:,}"
    if encoder.mask is not None and any(encoder.mask in sample.tokens for sample in samples):
        return MASKED, f"it holds {encoder.tokenizer.decode([encoder.mask])}, which is objective.mask_token"
    longest = max(map(len, samples))
    if asked:  # a prompt is never cut
        room, limit = reading.asking.room, min(limit, encoder.positions or limit)
        lengths = f"{longest:,} tokens and objective.max_completion_length of {room:,}"
        return (
            (TOO_LONG, f"{lengths}, but data.max_length and the model allow {limit:,}")
            if longest + room > limit
            else ("", "")
        )
    if longest > limit:
        detail, overlong = f"{longest:,} tokens, and data.max_length is {limit:,}", reading.data.overlong
        if overlong in ("drop", "error") or (
            overlong == "keep_end" and (samples[0].media or isinstance(record, Judged))
        ):
            return TOO_LONG, detail
        cut = [_truncated(sample, limit, overlong == "keep_end") for sample in samples]
        if not (samples := [sample for sample in cut if sample.trained]):
            return NOTHING_LEFT, detail
        outcome.notes.add("truncated")
    if encoder.positions and (longest := max(map(len, samples))) > encoder.positions:
        if encoder.position_table:
            raise InputError(
                f"{reading.path}, row {outcome.number}: {longest:,} tokens, but the model has only "
                f"{encoder.positions:,} positions; set data.max_length to {encoder.positions} or less"
            )
        outcome.notes.add(BEYOND_CONTEXT)
    if isinstance(record, Judged) and len(samples) < len(record.answers):
        return NOTHING_LEFT, "nothing is left of one of its answers"
    outcome.samples = record.marked(samples) if isinstance(record, Judged) else samples
    return "", ""


def _truncated(sample: Sample, limit: int, keep_end: bool) -> Sample:
    """Never inside a medium's tokens."""
    limit = next((media.start for media in sample.media if media.start < limit < media.end), limit)
    kept = slice(-limit, None) if keep_end else slice(limit)
    cut = Sample.from_labels(sample.tokens[kept].copy(), np.append(0, sample.weights[:-1])[kept], sample.labels[kept])
    return replace(cut, media=tuple(media for media in sample.media if media.end <= limit))
