"""How one file's rows become records: its format, its keys and the recipe's system prompt."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from treadle.data.containers import Numbered, Reader
from treadle.data.conversation import Conversation, Message, with_usual_keys
from treadle.data.formats import KNOWN, Layout, Record, detect
from treadle.data.judged import Judged, JudgedLayout
from treadle.data.prompts import ASKED, Asking, Prompt, PromptLayout
from treadle.data.rows import BadRow, Row, respelt
from treadle.data.sample import Sample
from treadle.data.transform import Transformed, transformed
from treadle.imports import source_digest
from treadle.recipe.data import DataFile, DataSettings

DETECTION_ROWS = 100


@dataclass(frozen=True)
class Reading:
    """How one file's rows are read."""

    path: str
    file: DataFile
    data: DataSettings
    asking: Asking
    layout: Layout | PromptLayout | JudgedLayout | None = None  # None if no row is readable
    remark: str = ""
    has_media: bool = False  # in its first rows

    @classmethod
    def detect(cls, path: str, file: DataFile, data: DataSettings, asking: Asking) -> "Reading":
        self, readable = cls(path, file, data, asking), {}
        reader = self.rows()
        for number, _, row in self.transformed(islice(reader, 100 * DETECTION_ROWS)):
            try:
                readable[number] = self.ours(row)
            except BadRow:
                if data.bad_rows == "error" and not readable:
                    break
            if len(readable) == DETECTION_ROWS:
                break
        if not readable:
            return self
        given = list(readable.values()), file.columns or data.columns, f"{path}, row {min(readable)}"
        if asking.rows == "answers":
            self = replace(self, layout=detect(*given, file.prompt_format))
        elif asking.rows == "prompts":
            self = replace(self, layout=PromptLayout.detect(*given, asking))
        else:
            self = replace(self, layout=JudgedLayout.detect(*given, asking.rows == "pairs"))
        return replace(self, remark=reader.remark, has_media=any(map(self._has_media, readable.values())))

    def __str__(self) -> str:
        return ", ".join(filter(None, [str(self.layout or "no readable rows"), self.remark]))

    @property
    def wanted(self) -> frozenset[str]:
        named = columns.named.values() if (columns := self.file.columns or self.data.columns) else ()
        return (ASKED if self.asking.rows == "prompts" else KNOWN).union(named)

    def rows(self, start: list[int] | None = None) -> Reader:
        return Reader(self.path, self.wanted | {"question", "answer"}, start)

    def transformed(self, rows: Iterable[Numbered]) -> Iterator[Transformed]:
        """Pass the file's rows through the recipe's transform, if it has one."""
        return transformed(rows, self.transform)

    def ours(self, row: Row | BadRow, wanted: frozenset[str] | None = None) -> Row:
        if isinstance(row, BadRow):
            raise row
        row = respelt(row, wanted or self.wanted)
        return with_usual_keys(row, self.file.keys) if self.file.keys else row

    def record(self, row: Row) -> Record | Prompt | Judged:
        if self.layout is None:
            raise BadRow("no format is known, since none of the file's first rows is readable")
        record = self.layout.read(row)
        if isinstance(record, Judged):
            return replace(
                record, answers=tuple(self._adjusted(a) if isinstance(a, Conversation) else a for a in record.answers)
            )
        if isinstance(record, Prompt) and isinstance(record.asked, Conversation):
            return replace(record, asked=self._adjusted(record.asked))
        return self._adjusted(record) if isinstance(record, Conversation) else record

    def _has_media(self, row: Row) -> bool:
        try:
            record = first_answer(self.record(row))
        except BadRow:
            return False
        return bool(getattr(getattr(record, "asked", record), "media", ()))

    def _adjusted(self, conversation: Conversation) -> Conversation:
        data, messages = self.data, conversation.messages
        if data.system and messages[0].role not in ("system", "developer"):
            messages = (Message("system", data.system), *messages)
        if data.system_role != "keep" and len(messages) > 1 and messages[0].role in ("system", "developer"):
            system, after, *rest = messages
            if data.system_role == "fold":
                shift, text = len(system.content) + 2, f"{system.content}\n\n{after.content}"
                stretches = tuple((start + shift, end + shift, weight) for start, end, weight in after.stretches)
                if after.role != "user":
                    raise BadRow("data.system_role is fold, but no turn of the user follows the system message")
                after = replace(after, content=text, media=system.media + after.media, stretches=stretches)
            messages = (after, *rest)
        return conversation if messages is conversation.messages else replace(conversation, messages=messages)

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


def first_answer(record: Record | Prompt | Judged) -> Record | Prompt:
    return record.answers[0] if isinstance(record, Judged) else record


def prompt_of(reading: Reading, row: Row | BadRow, sample: Sample) -> Prompt:
    """Of a row that was kept."""
    record = first_answer(reading.record(ours := reading.ours(row)))
    return (record if isinstance(record, Prompt) else Prompt.before(record, ours)).with_files(sample.media)
