"""How one file's rows become records: its format, its keys and the recipe's system prompt."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from treadle.data.formats import advice, pretokenised
from treadle.data.formats.answer_rows import KNOWN, AnswerLayout, Record
from treadle.data.formats.columns import Selection, columns_of, listed
from treadle.data.formats.preference_rows import PreferenceLayout, PreferenceRow
from treadle.data.formats.prompt_rows import ASKED, Asking, Prompt, PromptLayout
from treadle.data.messages.conversation import Conversation, Message, with_usual_keys
from treadle.data.messages.reasoning_field import split_reasoning, without_reasoning
from treadle.data.messages.vendors.turns import without
from treadle.data.readers.reader import Numbered, Reader
from treadle.data.readers.transform import Transformed, transformed
from treadle.data.rows import BadRow, LeftOut, Row, respelt
from treadle.data.sample import Sample
from treadle.recipe.sections.data import Columns, DataFile, DataSettings
from treadle.runtime.user_imports import source_digest

DETECTION_ROWS = 100
MAX_COLUMNS = 50  # that are tried for whether they are used


@dataclass(frozen=True)
class Reading:
    """How one file's rows are read."""

    path: str
    file: DataFile
    data: DataSettings
    asking: Asking
    layout: AnswerLayout | PromptLayout | PreferenceLayout | None = None  # None if no row is readable
    remark: str = ""
    has_media: bool = False  # in its first rows
    unused: tuple[str, ...] = ()  # columns that change nothing in its first rows

    @classmethod
    def detect(
        cls,
        path: str,
        file: DataFile,
        data: DataSettings,
        asking: Asking,
        prints_calls: bool = True,
        given: Iterable[Numbered] | None = None,
    ) -> "Reading":
        """Find a file's layout from its first rows. `prints_calls` tells whether the chat template shows tool calls.

        Rows that are `given` stand in for the file, and `path` then only names them.
        """
        self = cls(path, file, data, asking)
        reader = self.rows() if given is None else given
        numbered = list(islice(self._readable(reader), DETECTION_ROWS))
        if not numbered:
            return self
        rows = [row for _, row in numbered]
        self = replace(self, layout=self._layout(rows, f"{path}, row {numbered[0][0]}", prints_calls))
        remark = reader.remark if isinstance(reader, Reader) else ""
        has_media = any(map(self._has_media, rows))
        return replace(self, remark=remark, has_media=has_media, unused=self._unused(rows))

    def _readable(self, reader: Iterable[Numbered]) -> Iterator[tuple[int, Row]]:
        """Yield the file's first readable rows. A transform may leave out any number of rows before them."""
        bad = 0
        found = False
        for number, _, row in self.transformed(reader):
            try:
                yield number, self.ours(row)
                found = True
                continue
            except LeftOut:
                bad += found
            except BadRow:
                if self.data.bad_rows == "error" and not found:
                    return
                bad += 1
            if bad >= 100 * DETECTION_ROWS:
                return

    def _layout(
        self, rows: list[Row], where: str, prints_calls: bool
    ) -> AnswerLayout | PromptLayout | PreferenceLayout:
        reads = self.asking.rows
        judged = reads in ("pairs", "labelled")
        selection = Selection.detect(rows, self.columns, where, judged, prints_calls)
        if judged:
            return PreferenceLayout.detect(rows, selection, where, paired=reads == "pairs")
        if reads == "prompts":
            return PromptLayout.detect(rows, selection, where, self.asking)
        layout = AnswerLayout.detect(rows, selection, where)
        if self.file.prompt_format and layout.format not in ("Alpaca", "user/assistant"):
            problem = f"prompt_format is for instructions, but the rows' format is {layout.format}"
            raise advice.refusal(where, problem, rows, "Remove prompt_format, or name user and assistant in columns.")
        return replace(layout, prompt_format=self.file.prompt_format, system=self.data.system or "")

    def _unused(self, rows: list[Row]) -> tuple[str, ...]:
        """Return the columns without which the rows would be read the same. Beside a prompt, rewards get them all."""
        if self.layout is None or isinstance(self.layout, PromptLayout):
            return ()
        if isinstance(self.layout, AnswerLayout) and self.layout.format == "pre-tokenised":
            return tuple(column for column in columns_of(rows) if column not in pretokenised.COLUMNS)
        unused = []
        for column in columns_of(rows)[:MAX_COLUMNS]:
            values = {repr(row[column])[:100]: row for row in rows if row.get(column) not in (None, "", [], "[]")}
            trials = list(values.values())[:3]
            if trials and all(self._try(row) == self._try(without(row, column)) is not None for row in trials):
                unused.append(column)
        return tuple(unused)

    def _try(self, row: Row) -> Record | Prompt | PreferenceRow | None:
        try:
            return self.record(row)
        except BadRow:
            return None

    def __str__(self) -> str:
        unused = f" (not used: {listed(self.unused)})" if self.unused else ""
        return ", ".join(filter(None, [f"{self.layout or 'no readable rows'}{unused}", self.remark]))

    @property
    def columns(self) -> Columns | None:
        return self.file.columns or self.data.columns

    @property
    def wanted(self) -> frozenset[str]:
        """The names of the columns that are known however the file spells them."""
        named = self.columns.named.values() if self.columns else ()
        return (ASKED if self.asking.rows == "prompts" else KNOWN).union(named)

    def rows(self, start: list[int] | None = None) -> Reader:
        return Reader(self.path, self.wanted | {"question", "answer", "response", "context"}, start)

    def transformed(self, rows: Iterable[Numbered]) -> Iterator[Transformed]:
        """Pass the file's rows through the recipe's transform and then the objective's row format, if there are any."""
        results = transformed(rows, self.transform)
        return self.asking.row_format.apply(results) if self.asking.row_format else results

    def ours(self, row: Row | BadRow, wanted: frozenset[str] | None = None) -> Row:
        """Return a row with its columns and message keys spelt as we read them. Raises a row that is bad already."""
        if isinstance(row, BadRow):
            raise row
        row = respelt(row, wanted or self.wanted)
        return with_usual_keys(row, self.file.keys) if self.file.keys else row

    def record(self, row: Row) -> Record | Prompt | PreferenceRow:
        if self.layout is None:
            raise BadRow("no format is known, since none of the file's first rows is readable")
        record = self.layout.read(row)
        if isinstance(record, PreferenceRow):
            return replace(
                record, answers=tuple(self._adjusted(a) if isinstance(a, Conversation) else a for a in record.answers)
            )
        if isinstance(record, Prompt) and isinstance(record.asked, Conversation):
            return replace(record, asked=self._adjusted(record.asked))
        return self._adjusted(record) if isinstance(record, Conversation) else record

    def _has_media(self, row: Row) -> bool:
        if (record := self._try(row)) is None:
            return False
        answer = first_answer(record)
        return bool(getattr(getattr(answer, "asked", answer), "media", ()))

    def _adjusted(self, conversation: Conversation) -> Conversation:
        if self.data.reasoning == "split":
            conversation = split_reasoning(conversation)
        elif self.data.reasoning == "drop":
            conversation = without_reasoning(conversation)
        return with_system(conversation, self.data.system, self.data.system_role)

    @property
    def transform(self) -> str | None:
        return self.file.transform or self.data.transform

    @property
    def transform_digest(self) -> str | None:
        """A digest of the transform's source, for the cache key. None if there is no transform."""
        return source_digest(self.transform, "data.transform") if self.transform else None

    @property
    def supervise(self) -> str:
        return self.file.supervise or self.data.supervise


def with_system(conversation: Conversation, system: str | None, system_role: str) -> Conversation:
    """Apply `data.system` and `data.system_role` to a conversation."""
    messages = conversation.messages
    if system and messages[0].role not in ("system", "developer"):
        messages = (Message("system", system), *messages)
    if system_role != "keep" and len(messages) > 1 and messages[0].role in ("system", "developer"):
        messages = _folded(messages[0], messages[1:]) if system_role == "fold" else messages[1:]
    return conversation if messages is conversation.messages else replace(conversation, messages=messages)


def _folded(system: Message, messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Join a system message to the user's first turn. Before a greeting, it becomes a turn of the user's itself."""
    user = messages[0]
    if user.role != "user":
        return (replace(system, role="user"), *messages)
    lead = f"{system.content}\n\n"
    stretches = tuple((start + len(lead), end + len(lead), weight) for start, end, weight in user.stretches)
    user = replace(user, content=lead + user.content, media=system.media + user.media, stretches=stretches)
    return (user, *messages[1:])


def first_answer(record: Record | Prompt | PreferenceRow) -> Record | Prompt:
    return record.answers[0] if isinstance(record, PreferenceRow) else record


def prompt_of(reading: Reading, row: Row | BadRow, sample: Sample) -> Prompt:
    """Return the prompt of a row that was kept."""
    record = first_answer(reading.record(ours := reading.ours(row)))
    return (record if isinstance(record, Prompt) else Prompt.before(record, ours)).with_files(sample.media)
