"""Reads the prompts that `generate` is to answer: the rows of a data file, or the lines of a text file."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from treadle.data.formats import advice
from treadle.data.formats.answer_rows import Document
from treadle.data.formats.columns import ROW_WEIGHTS, columns_of, listed
from treadle.data.formats.prompt_rows import Prompt, PromptLayout, RowSpec
from treadle.data.formats.prompting import Prompting, Question
from treadle.data.formats.row_parser import DETECTION_ROWS, RowParser, first_answer
from treadle.data.messages.conversation import Conversation, Message
from treadle.data.messages.literals import lookup
from treadle.data.messages.saved_messages import ROLE_KEY
from treadle.data.rows import BadRow, Row, folded
from treadle.recipe.sections.data import JUDGEMENTS, SUFFIXES, Columns, DataFile, DataSettings
from treadle.recipe.sections.values import Rows
from treadle.runtime.errors import InputError

ANSWER_KEYS = {"assistant", "completion", *JUDGEMENTS}  # of `data.columns`


def read_questions(path: Path, prompting: Prompting, column: str | None = None) -> list[Question]:
    """Return each row's prompt, without its answer. `column` names the prompts' column, which is otherwise detected."""
    with _as_data_file(path) as readable:
        try:
            parser = _detect(str(readable), prompting, column)
            return [_question(parser, row, f"{path}, row {number}") for number, row in parser.rows()]
        except InputError as error:
            raise InputError(str(error).replace(str(readable), str(path))) from None


@contextmanager
def _as_data_file(path: Path) -> Iterator[Path]:
    """Yield a path that the readers can open. They need to seek and to know the suffix.

    A pipe, or a file with an unknown suffix, is copied to a temporary .txt file.
    """
    if path.suffix.lower() in SUFFIXES and path.is_file():
        yield path
        return
    with tempfile.NamedTemporaryFile(suffix=".txt") as copy:
        try:
            with path.open("rb") as file:
                shutil.copyfileobj(file, copy)
            copy.flush()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        yield Path(copy.name)


def _detect(path: str, prompting: Prompting, column: str | None) -> RowParser:
    """Return the first way of reading the file that finds prompts in it."""
    file = DataFile(path=path, keys=prompting.keys)
    data = DataSettings(train=(file,))
    unknown = RowParser(path, file, data, RowSpec("prompts"))
    rows = [row for _, row in islice(unknown.rows(), DETECTION_ROWS) if not isinstance(row, BadRow)]
    if not rows:
        return unknown  # each row is then refused for its own reason

    for kind, columns in _candidates(rows, prompting, column):
        with suppress(InputError):
            return RowParser.detect(path, file.model_copy(update={"columns": columns}), data, RowSpec(kind))
    problem = f"there is no column {column}" if column else "it is not known which column holds the prompts"
    raise InputError(f"{path}: {problem}. Its columns are: {listed(columns_of(rows))}. Name one with --column")


def _candidates(rows: list[Row], prompting: Prompting, column: str | None) -> Iterator[tuple[Rows, Columns | None]]:
    """Yield each kind of row and column mapping to try, the likeliest first. A given `column` is the only one."""
    if column:
        yield "prompts", _mapping_of(column, rows, prompting.raw)
        return
    if trained := _as_in_training(rows, prompting):
        yield "prompts", trained
    if isinstance(_first(rows, "prompt"), str):
        yield "prompts", _mapping_of("prompt", rows, prompting.raw)
    yield "prompts", None
    if likely := advice.likely_question(rows):
        yield "prompts", Columns.model_validate(likely)
    yield "pairs", None
    names = columns_of(rows)
    if "text" in names:
        yield "answers", Columns(text="text")
    elif len(names) == 1:
        yield "prompts", _mapping_of(names[0], rows, prompting.raw)


def _as_in_training(rows: list[Row], prompting: Prompting) -> Columns | None:
    """Return the training recipe's mapping without the answer's columns, if the rows have the prompt's."""
    trained = prompting.columns.model_dump(exclude_none=True, exclude=ANSWER_KEYS) if prompting.columns else {}
    present = {key: column for key, column in trained.items() if column is False or _first(rows, column) is not None}
    if "prompt" in present:
        column = present.pop("prompt")
        present[_key_for(column, rows, prompting.raw)] = column
    return Columns.model_validate(present) if present.keys() & {"user", "prompt", "messages"} else None


def _first(rows: list[Row], column: str) -> object:
    """Return the first value in a column that is not null."""
    return next((value for row in rows if (value := lookup(row, column)) is not None), None)


def _key_for(column: str, rows: list[Row], raw: bool) -> str:
    """Return how to read a column: as messages, as the user's turn or, for a `raw` model, as plain text."""
    value = _first(rows, column)
    saved_as_text = isinstance(value, str) and value.startswith("[") and ROLE_KEY.search(value)
    if isinstance(value, list) or saved_as_text:
        return "messages"
    return "prompt" if raw else "user"


def _mapping_of(column: str, rows: list[Row], raw: bool) -> Columns:
    return Columns.model_validate({_key_for(column, rows, raw): column})


def _without_settings(problem: str) -> str:
    """Replace the advice that names a recipe's keys, since `generate` takes no recipe."""
    cause, *clauses = problem.split("; ")
    kept = [clause for clause in clauses if not re.search(r"\bdata\.(columns|transform|train)\b", clause)]
    if kept != clauses:
        kept.append("change that in the file, or name the prompts' column with --column")
    return "; ".join([cause, *kept])


def _question(parser: RowParser, raw_row: Row | BadRow, where: str) -> Question:
    """Parse one row, and return its prompt without any answer."""
    try:
        row = {key: value for key, value in parser.normalise(raw_row).items() if folded(key) not in ROW_WEIGHTS}
        record = first_answer(parser.record(row))
    except BadRow as problem:
        raise InputError(f"{where}: {_without_settings(str(problem))}") from None
    if isinstance(record, Document):
        prompt: str | Conversation = record.text
    else:
        prompt = (record if isinstance(record, Prompt) else Prompt.before(record, row)).content
    if isinstance(prompt, str):
        return Question(Conversation((Message("user", prompt),)), where)
    layout = parser.layout
    if isinstance(layout, PromptLayout) and layout.name in ("user", "instruction"):
        return Question(prompt, where, str(layout.selection.apply(row).get("input", "")))
    return Question(prompt, where)
