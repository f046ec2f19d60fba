"""From the prompts that a user's own loop passes to `Trainer.sample` to tokens, by the same path as training's rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from treadle.data.chat.convert import convert
from treadle.data.chat.encoder import Encoder
from treadle.data.chat.outcome import TOO_LONG
from treadle.data.formats.prompt_rows import RowSpec
from treadle.data.formats.questions import ANSWER_KEYS
from treadle.data.formats.row_parser import RowParser
from treadle.data.readers.python_rows import numbered_rows
from treadle.data.readers.reader import Numbered
from treadle.data.sample import Sample
from treadle.recipe.sections.data import Columns, DataFile, DataSettings
from treadle.runtime.errors import InputError

Prompts = Iterable[str | Sequence[Mapping[str, Any]] | Mapping[str, Any]]

NAME = "prompts"  # stands for a file's path, so errors say "prompts, row 3"


def encode_prompts(prompts: Prompts, encoder: Encoder, data: DataSettings) -> list[Sample]:
    """Return each prompt's tokens and media. No prompt is dropped or cut: a bad one raises InputError."""
    if isinstance(prompts, Mapping | str | bytes) or not isinstance(prompts, Iterable):
        raise InputError(f"{NAME}: give a list, also for a single prompt, not {prompts!r:.60}")
    prompts = list(prompts)
    if not (data.columns or data.transform) and any(map(_is_message, prompts)):
        raise InputError(f"{NAME}: these are messages. A conversation is one prompt, so give it in a list: [messages]")
    # `data.columns` and `data.transform` describe the user's own rows, and not those that are made here.
    for_rows = data.model_copy(update={"columns": _without_answers(data.columns)})
    for_others = data.model_copy(update={"columns": None, "transform": None})
    rows = numbered_rows([_as_row(prompt, number, encoder) for number, prompt in enumerate(prompts, 1)], NAME)
    return [
        _encode(row, encoder, for_rows if isinstance(prompt, Mapping) else for_others)
        for prompt, row in zip(prompts, rows, strict=True)
    ]


def _is_message(prompt: object) -> bool:
    return isinstance(prompt, Mapping) and prompt.keys() == {"role", "content"}


def _without_answers(columns: Columns | None) -> Columns | None:
    mapping = columns.model_dump(exclude_none=True, exclude=ANSWER_KEYS) if columns else {}
    return Columns.model_validate(mapping) if mapping else None


def _as_row(prompt: object, number: int, encoder: Encoder) -> Mapping[str, Any]:
    """Return a prompt as a row. A string is the user's turn, or raw text if the model has no chat template."""
    if isinstance(prompt, Mapping):
        return prompt
    if isinstance(prompt, str):
        has_template = not isinstance(encoder.template, str)
        return {"prompt": [{"role": "user", "content": prompt}] if has_template else prompt}
    if isinstance(prompt, list | tuple):
        return {"messages": prompt}
    raise InputError(f"{NAME}, row {number}: a prompt is a string, a list of messages or a mapping, not {prompt!r:.60}")


def _encode(row: Numbered, encoder: Encoder, data: DataSettings) -> Sample:
    """Encode one row. Each has its format detected alone, so a call may mix formats."""
    where = f"{NAME}, row {row[0]}"
    parser = RowParser.detect(NAME, DataFile(path=NAME), data, RowSpec("prompts", room=1), encoder.prints_calls, [row])
    outcomes = convert(encoder, parser, list(parser.transformed([row])))
    if len(outcomes) != 1:
        raise InputError(f"{where}: data.transform makes {len(outcomes)} rows of it, and a prompt must stay one")
    (outcome,) = outcomes
    if outcome.reason == TOO_LONG:
        raise InputError(
            f"{where}: its {outcome.length - 1:,} tokens leave no room for an answer within data.max_length and the "
            "model's length; shorten it, or raise data.max_length"
        )
    if outcome.reason:
        raise InputError(f"{where}: {outcome.detail or outcome.reason}")
    return outcome.samples[0]
