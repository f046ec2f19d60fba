"""From files to samples, with an account of every row: rows read = rows kept + rows dropped."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise
from pathlib import Path

from treadle.data.conversation import Conversation
from treadle.data.encode import Encoded, Encoder
from treadle.data.files import find_files
from treadle.data.formats import Completion, Document, Layout, Record, detect
from treadle.data.judged import Judged, JudgedLayout
from treadle.data.pretokenised import Tokens
from treadle.data.prompts import Asking, Prompt, PromptLayout
from treadle.data.rows import BadRow, Row, check_text, printable, read_rows
from treadle.data.sample import Sample
from treadle.data.spans import Passage, Span, find_passages
from treadle.errors import InputError
from treadle.recipe.settings import DataFile, DataSettings

AnyLayout = Layout | PromptLayout | JudgedLayout

DETECTION_ROWS = 100
BATCH_ROWS = 512
EXAMPLES = 3

UNREADABLE, MALFORMED, REFUSED, UNKNOWN_ID = "unreadable", "malformed", "refused by the template", "unknown token id"
MASKED = "mask token in the text"
BAD = (UNREADABLE, MALFORMED, REFUSED, UNKNOWN_ID, MASKED)  # these stop the run unless data.bad_rows is drop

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


@dataclass(frozen=True)
class Prepared:
    key: str
    samples: list[Sample]
    origins: list[str]  # the file and row of each sample
    read: int
    kept: int
    dropped: dict[str, int]  # rows, by reason
    notes: dict[str, int]  # kept rows to which something happened
    digests: dict[str, str]
    formats: dict[str, str]
    examples: dict[str, list[str]]  # the first dropped rows, by reason
    warnings: list[str]
    prompts: list[Prompt]  # one for each sample, if they were asked for
    sets: dict[str, slice]  # the samples of each path in the recipe, by a short name

    def summary(self) -> list[str]:
        tokens, trained = sum(map(len, self.samples)), sum(sample.trained for sample in self.samples)
        held = (
            f"prompts, {tokens:,} tokens"
            if self.samples and not trained
            else f"samples, {tokens:,} tokens, {trained:,} supervised"
        )
        lines = [
            f"{self.key}: {self.read:,} rows read, {self.kept:,} kept, {self.read - self.kept:,} dropped; "
            f"{len(self.samples):,} {held}",
            *(f"  {path}: {layout}" for path, layout in self.formats.items()),
        ]
        for reason, count in self.dropped.items():
            lines += [f"  dropped, {reason}: {count:,}", *(f"    {example}" for example in self.examples[reason])]
        lines += [f"  kept, {note}: {count:,}" for note, count in self.notes.items()]
        return [printable(line) for line in lines + [f"  warning: {warning}" for warning in self.warnings]]


@dataclass(slots=True)
class _Work:
    """One row on its way. It ends with samples, or with a reason to drop it."""

    where: str
    row: Row = field(default_factory=dict)
    record: Record | Prompt | Judged | None = None
    passages: list[Passage] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    notes: dict[str, bool] = field(default_factory=dict)
    reason: str = ""
    detail: str = ""

    @property
    def first(self) -> Record | Prompt | None:
        return self.record.answers[0] if isinstance(self.record, Judged) else self.record


def prepare(
    files: tuple[DataFile, ...],
    data: DataSettings,
    encoder: Encoder,
    key: str,
    asking: Asking = Asking(),  # noqa: B008
) -> Prepared:
    """A prompt's sample has no targets. A pair gives two samples, the chosen one first."""
    sets: dict[str, slice] = {}
    samples: list[Sample] = []
    prompts: list[Prompt] = []
    origins: list[str] = []
    examples: dict[str, list[str]] = {}
    digests, formats, read, dropped, notes = {}, {}, 0, Counter[str](), Counter[str]()
    for file, path in [(entry, found) for entry in files for found in find_files(entry.path, key)]:
        name, short = str(path), _short(file, files)
        start = sets[short].start if short in sets else len(samples)
        try:
            raw = path.read_bytes()
        except OSError as error:
            raise InputError(f"{key}: {name}: {error.strerror}") from None
        digests[name] = hashlib.sha256(raw).hexdigest()
        layout, rows = _detected(read_rows(raw, name), file, data, name, asking)
        formats[name] = str(layout or "no readable rows")
        while batch := [_render(f"{name}, row {n}", row, layout, encoder) for n, row in islice(rows, BATCH_ROWS)]:
            for work in _tokenised(batch, data, encoder, asking):
                read += 1
                if not work.reason:
                    samples += work.samples
                    if isinstance(work.record, Prompt):
                        prompts.append(work.record)
                    elif asking.keep:
                        prompts += [Prompt.before(work.first, work.row)] * len(work.samples)
                    origins += [work.where] * len(work.samples)
                    notes.update(note for note, applies in work.notes.items() if applies)
                    continue
                if work.reason in BAD and data.bad_rows == "error":
                    raise InputError(f"{work.where}: {work.detail} (data.bad_rows: drop skips such rows)")
                dropped[work.reason] += 1
                if dropped[work.reason] <= EXAMPLES:
                    examples.setdefault(work.reason, []).append(f"{work.where}: {work.detail}")
        sets[short] = slice(start, len(samples))

    warnings = [WARNINGS[note] for note in notes if note in WARNINGS]
    for variable in data.template_args:
        if not re.search(rf"\b{re.escape(variable)}\b", str(encoder.tokenizer.chat_template)):
            warnings.append(f"the chat template never reads data.template_args.{variable}")
    kept = read - dropped.total()
    prepared = Prepared(
        key,
        samples,
        origins,
        read,
        kept,
        dict(dropped),
        dict(notes),
        digests,
        formats,
        examples,
        warnings,
        prompts,
        sets,
    )
    if not samples:
        raise InputError("\n".join([f"{key}: no sample remains of {read:,} rows", *prepared.summary()[1:]]))
    return prepared


def _short(file: DataFile, files: tuple[DataFile, ...]) -> str:
    stem, place = Path(file.path).stem, next(place for place, other in enumerate(files, 1) if other is file)
    return stem if [Path(other.path).stem for other in files].count(stem) == 1 else f"{stem}-{place}"


def _detected(
    rows: Iterator[tuple[int, Row | BadRow]], file: DataFile, data: DataSettings, name: str, asking: Asking
) -> tuple[AnyLayout | None, Iterator[tuple[int, Row | BadRow]]]:
    """The file's layout, and all its rows again."""
    seen, readable = [], {}
    for number, row in rows:
        seen.append((number, row))
        if isinstance(row, dict):
            readable[number] = row
        if len(readable) == DETECTION_ROWS or (data.bad_rows == "error" and not readable):
            break
    where = f"{name}, row {min(readable, default=1)}"
    if not readable:
        return None, iter(seen)
    given = list(readable.values()), file.columns or data.columns, where
    if asking.rows in ("pairs", "labelled"):
        return JudgedLayout.detect(*given, asking.rows == "pairs"), chain(seen, rows)
    return PromptLayout.detect(*given, asking) if asking.rows == "prompts" else detect(*given), chain(seen, rows)


def _render(where: str, row: Row | BadRow, layout: AnyLayout | None, encoder: Encoder) -> _Work:
    """A row as text with spans."""
    work, stage = _Work(where), UNREADABLE
    try:
        if isinstance(row, BadRow) or layout is None:
            raise BadRow(row)
        stage = MALFORMED
        work.row, work.record = row, layout.read(row)
        stage = REFUSED
        for record in (records := work.record.answers if isinstance(work.record, Judged) else [work.record]):
            _add(work, record, encoder)
        if isinstance(work.record, Judged) and len(work.passages) != len(records):
            raise BadRow("an answer has no supervised turn, or the chat template cannot show all its turns at once")
        stage = MALFORMED
        for passage in work.passages:
            check_text(passage.text)
    except BadRow as problem:
        return _Work(where, reason=stage, detail=str(problem))
    return work


def _add(work: _Work, record: Record | Prompt, encoder: Encoder) -> None:
    notes, chat_model = {}, not isinstance(encoder.template, str)
    match record:
        case Conversation(messages, tools):
            if isinstance(encoder.template, str):
                raise InputError(f"{work.where}: this is a conversation, but {encoder.template}")
            passages = find_passages(record if encoder.mask is None else _last_answer(record), encoder.template)
            shown = "".join(passage.text for passage in passages[:1])
            work.passages += passages
            notes = {
                "extra sequence": len(passages) > 1,
                "empty answer": any(m.weight and not (m.content.strip() or m.calls) for m in messages),
                TOOLS_UNSHOWN: any(_unshown(tool["function"], shown) for tool in tools),
                SPECIAL_TEXT: any(encoder.special.search(message.content) for message in messages),
            }
        case Completion(prompt, completion):
            work.passages.append(Passage(prompt + completion, (Span(len(prompt), len(prompt + completion)),)))
            notes = {
                "empty answer": not completion.strip(),
                RAW_PROMPT if isinstance(work.record, Judged) else UNTEMPLATED: chat_model
                and not encoder.special.search(prompt),
            }
        case Document(text) if text.strip():
            work.passages.append(Passage(text, (Span(0, len(text)),)))
        case Prompt(asked):
            ids = encoder.prompt_ids(asked)
            work.samples = [Sample.from_labels(ids, [0] * len(ids))] if ids else []
            if isinstance(asked, str):
                notes = {RAW_PROMPT: chat_model and not encoder.special.search(asked)}
            elif asked.tools:
                notes = {TOOLS_UNSHOWN: _unshown(asked.tools[0]["function"], encoder.tokenizer.decode(ids))}
        case Tokens(samples):
            work.samples, notes = list(samples), {"unpacked": len(samples) > 1}
    work.notes |= {note: True for note, applies in notes.items() if applies}


def _last_answer(conversation: Conversation) -> Conversation:
    """Diffusion has one prompt and one response."""
    last = max((index for index, message in enumerate(conversation.messages) if message.weight), default=0)
    *earlier, answer = conversation.messages[: last + 1]
    return replace(conversation, messages=(*(replace(message, weight=0) for message in earlier), answer))


def _unshown(function: Row, text: str) -> bool:
    # The name alone proves nothing, since a call prints it too.
    words = [function["name"], *filter(str.isalnum, str(function.get("description") or "").split())]
    return not all(word in text for word in words if word.isascii())


def _tokenised(batch: list[_Work], data: DataSettings, encoder: Encoder, asking: Asking) -> Iterator[_Work]:
    encodings = encoder.encode([passage for work in batch for passage in work.passages])
    for work in batch:
        for encoded in islice(encodings, len(work.passages)):
            whole = encoded if isinstance(work.first, Conversation) else encoder.enclose(encoded)
            if encoded.merged:
                work.notes["token merged across the boundary"] = True
            cuts = _cuts(whole, encoder.max_length) if isinstance(work.record, Document) else [0, len(whole.ids)]
            work.notes["split"] = len(cuts) > 2
            work.samples += [Sample.from_labels(whole.ids[a:b], whole.weights[a:b]) for a, b in pairwise(cuts)]
        if not work.reason:
            work.reason, work.detail = (
                _fit_prompt(work, encoder, asking) if asking.rows == "prompts" else _fit(work, data, encoder)
            )
        yield work


def _cuts(document: Encoded, limit: int) -> list[int]:
    cuts = [*range(0, len(document.ids), limit), len(document.ids)]
    if len(cuts) > 2 and cuts[-1] - cuts[-2] == 1:
        cuts[-2] -= 1  # alone in a piece, the EOS would not be predicted
    return cuts


def _fit(work: _Work, data: DataSettings, encoder: Encoder) -> tuple[str, str]:
    """Fit a row's samples to the model and the length limit. Returns the reason and detail if the row must go."""
    limit = encoder.max_length
    if not (samples := [sample for sample in work.samples if sample.trained]):
        return "no supervised token", "nothing in it is supervised"
    if (top := max(max(sample.tokens.max(), sample.targets.max()) for sample in samples)) >= encoder.vocabulary:
        return UNKNOWN_ID, f"the token id {top} is outside the model's vocabulary of {encoder.vocabulary:,}"
    if encoder.mask is not None and any(encoder.mask in sample.tokens for sample in samples):
        return MASKED, f"it holds {encoder.tokenizer.decode([encoder.mask])}, which is objective.mask_token"
    if (longest := max(map(len, samples))) > limit:
        detail = f"{longest:,} tokens, and data.max_length is {limit:,}"
        if data.overlong == "drop":
            return "too long", detail
        cut = [_truncated(sample, limit) for sample in samples]
        if not (samples := [sample for sample in cut if sample.trained]):
            return "no supervised token after truncation", detail
        work.notes["truncated"] = True
    if encoder.positions and (longest := max(map(len, samples))) > encoder.positions:
        if encoder.position_table:
            raise InputError(
                f"{work.where}: {longest:,} tokens, but the model has only {encoder.positions:,} positions; "
                f"set data.max_length to {encoder.positions} or less"
            )
        work.notes[BEYOND_CONTEXT] = True
    if isinstance(work.record, Judged) and len(samples) < len(work.record.answers):
        return "no supervised token after truncation", "nothing is left of one of its answers"
    work.samples = work.record.marked(samples) if isinstance(work.record, Judged) else samples
    return "", ""


def _fit_prompt(work: _Work, encoder: Encoder, asking: Asking) -> tuple[str, str]:
    """A prompt is never cut."""
    if not work.samples:
        return "empty prompt", "it has no tokens"
    tokens, limit = work.samples[0].tokens, min(encoder.max_length, encoder.positions or encoder.max_length)
    if tokens.max() >= encoder.vocabulary:
        return UNKNOWN_ID, f"the token id {tokens.max()} is outside the model's vocabulary of {encoder.vocabulary:,}"
    if len(tokens) + asking.room > limit:
        lengths = f"{len(tokens):,} tokens and objective.max_completion_length of {asking.room:,}"
        return "too long", f"{lengths}, but data.max_length and the model allow {limit:,}"
    return "", ""


def _truncated(sample: Sample, limit: int) -> Sample:
    return Sample.from_labels(
        sample.tokens[:limit].copy(), [0, *sample.weights[:-1][: limit - 1]], sample.labels[:limit]
    )
