"""Parses one file's rows into records, by its detected format, its message keys and the recipe's system prompt."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from treadle.data.formats import advice, pretokenised
from treadle.data.formats.answer_rows import KNOWN, AnswerLayout, Record
from treadle.data.formats.columns import ColumnSelection, columns_of, listed
from treadle.data.formats.preference_rows import PreferenceLayout, PreferenceRow
from treadle.data.formats.prompt_rows import ASKED, Prompt, PromptLayout, RowSpec, TaskLayout
from treadle.data.messages.conversation import Conversation, Message, with_usual_keys
from treadle.data.messages.reasoning_field import split_reasoning, without_reasoning
from treadle.data.messages.vendors.turns import without
from treadle.data.readers.reader import Numbered, Reader
from treadle.data.readers.transform import Transformed, transformed
from treadle.data.rows import BadRow, LeftOut, Row, with_wanted_names
from treadle.data.sample import Sample
from treadle.recipe.sections.data import Columns, DataFile, DataSettings
from treadle.runtime.user_imports import source_digest

DETECTION_ROWS = 100  # how many of a file's first rows decide its format
MAX_COLUMNS = 50  # the most columns that are checked for being unused

Layout = AnswerLayout | PromptLayout | TaskLayout | PreferenceLayout


@dataclass(frozen=True)
class RowParser:
    """Parses the rows of one file. Build it with `detect`."""

    path: str
    file: DataFile
    data: DataSettings
    row_spec: RowSpec
    layout: Layout | None = None  # None if no row is readable
    remark: str = ""
    has_media: bool = False  # whether its first rows have any
    unused: tuple[str, ...] = ()  # the columns that make no difference to its first rows

    @classmethod
    def detect(
        cls,
        path: str,
        file: DataFile,
        data: DataSettings,
        row_spec: RowSpec,
        prints_calls: bool = True,
        given: Iterable[Numbered] | None = None,
    ) -> "RowParser":
        """Find a file's layout from its first rows. `prints_calls` is whether the chat template prints tool calls.

        If rows are `given`, they are used in place of the file, and `path` only names them in messages.
        """
        self = cls(path, file, data, row_spec)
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
                yield number, self.normalise(row)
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

    def _layout(self, rows: list[Row], where: str, prints_calls: bool) -> Layout:
        """Detect the layout for the kind of row that the objective reads."""
        if self.row_spec.tasks:
            return TaskLayout()
        kind = self.row_spec.rows
        is_preference = kind in ("pairs", "labelled")
        selection = ColumnSelection.detect(rows, self.columns, where, is_preference, prints_calls)
        if is_preference:
            return PreferenceLayout.detect(rows, selection, where, paired=kind == "pairs")
        if kind == "prompts":
            return PromptLayout.detect(rows, selection, where, self.row_spec)
        layout = AnswerLayout.detect(rows, selection, where)
        if self.file.prompt_format and layout.format not in ("Alpaca", "user/assistant"):
            problem = f"prompt_format is for instructions, but the rows' format is {layout.format}"
            raise advice.format_error(
                where, problem, rows, "Remove prompt_format, or name user and assistant in columns."
            )
        return replace(layout, prompt_format=self.file.prompt_format, system=self.data.system or "")

    def _unused(self, rows: list[Row]) -> tuple[str, ...]:
        """Return the columns without which the rows would parse the same. Beside a prompt, rewards get every column."""
        if self.layout is None or isinstance(self.layout, PromptLayout | TaskLayout):
            return ()
        if isinstance(self.layout, AnswerLayout) and self.layout.format == "pre-tokenised":
            return tuple(column for column in columns_of(rows) if column not in pretokenised.COLUMNS)
        unused = []
        for column in columns_of(rows)[:MAX_COLUMNS]:
            values = {repr(row[column])[:100]: row for row in rows if row.get(column) not in (None, "", [], "[]")}
            examples = list(values.values())[:3]
            if examples and all(self._parses_same_without(row, column) for row in examples):
                unused.append(column)
        return tuple(unused)

    def _parses_same_without(self, row: Row, column: str) -> bool:
        record = self._try_record(row)
        return record is not None and record == self._try_record(without(row, column))

    def _try_record(self, row: Row) -> Record | Prompt | PreferenceRow | None:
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
        """The columns that are recognised by name, whatever their case or spelling in the file."""
        named = self.columns.named.values() if self.columns else ()
        return (ASKED if self.row_spec.rows == "prompts" else KNOWN).union(named)

    def rows(self, start: list[int] | None = None) -> Reader:
        """Open the file, at its beginning or at a reader's mark."""
        return Reader(self.path, self.wanted | {"question", "answer", "response", "context"}, start)

    def transformed(self, rows: Iterable[Numbered]) -> Iterator[Transformed]:
        """Pass the file's rows through the recipe's transform and then the objective's row format, if there are any."""
        results = transformed(rows, self.transform)
        return self.row_spec.row_format.apply(results) if self.row_spec.row_format else results

    def normalise(self, row: Row | BadRow, wanted: frozenset[str] | None = None) -> Row:
        """Return a row with its columns and message keys under their usual names. If it is a `BadRow`, raise it."""
        if isinstance(row, BadRow):
            raise row
        if self.row_spec.tasks:
            return row
        row = with_wanted_names(row, wanted or self.wanted)
        return with_usual_keys(row, self.file.keys) if self.file.keys else row

    def record(self, row: Row) -> Record | Prompt | PreferenceRow:
        """Parse a normalised row. Raise BadRow if it does not fit the file's layout."""
        if self.layout is None:
            raise BadRow("no format is known, since none of the file's first rows is readable")
        record = self.layout.read(row)
        if isinstance(record, PreferenceRow):
            return replace(
                record,
                answers=tuple(self._apply_settings(a) if isinstance(a, Conversation) else a for a in record.answers),
            )
        if isinstance(record, Prompt) and isinstance(record.content, Conversation):
            return replace(record, content=self._apply_settings(record.content))
        return self._apply_settings(record) if isinstance(record, Conversation) else record

    def _has_media(self, row: Row) -> bool:
        record = self._try_record(row)
        if record is None:
            return False
        answer = first_answer(record)
        content = answer.content if isinstance(answer, Prompt) else answer
        return isinstance(content, Conversation) and bool(content.media)

    def _apply_settings(self, conversation: Conversation) -> Conversation:
        """Apply the recipe's settings for reasoning and for the system prompt."""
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
        messages = _fold_system(messages[0], messages[1:]) if system_role == "fold" else messages[1:]
    return conversation if messages is conversation.messages else replace(conversation, messages=messages)


def _fold_system(system: Message, messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Join a system message to the user's first turn. If the assistant speaks first, it becomes a user turn."""
    user = messages[0]
    if user.role != "user":
        return (replace(system, role="user"), *messages)
    lead = f"{system.content}\n\n"
    ranges = tuple((start + len(lead), end + len(lead), weight) for start, end, weight in user.ranges)
    user = replace(user, content=lead + user.content, media=system.media + user.media, ranges=ranges)
    return (user, *messages[1:])


def first_answer(record: Record | Prompt | PreferenceRow) -> Record | Prompt:
    """Return a preference row's first answer, or any other record itself."""
    return record.answers[0] if isinstance(record, PreferenceRow) else record


def prompt_of(parser: RowParser, row: Row | BadRow, sample: Sample) -> Prompt:
    """Return the prompt of a row that was kept."""
    row = parser.normalise(row)
    record = first_answer(parser.record(row))
    prompt = record if isinstance(record, Prompt) else Prompt.before(record, row)
    return prompt.with_files(sample.media)
