"""Errors for rows in an unknown format. Each suggests a column mapping, and a transform function to start from."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.data.formats.columns import CONTEXTS, SYSTEMS, columns_of, find_column, listed, spell
from treadle.data.messages import saved_messages
from treadle.data.messages.conversation import read_messages
from treadle.data.messages.vendors.turns import CHATS, parsed_list, role_of
from treadle.data.rows import BadRow, Row, folded
from treadle.recipe.sections.data import JUDGEMENTS
from treadle.recipe.sections.values import Rows
from treadle.runtime.errors import InputError

QUESTIONS = ("instruction", "question", "query", "problem", "prompt", "input", "user")
ANSWERS = ("output", "answer", "response", "solution", "completion", "assistant", "target", "chosen", "chosen_response")
Keys = tuple[str | int, ...]  # the path to a value in a nested row
PAIRS = "the rows hold preference pairs, which are for objective.name: dpo; supervised tuning takes one answer"
LABELLED = "the rows hold answers labelled good or bad, and supervised tuning would learn the bad ones too"

ONLY_GOOD = """\
def transform(row):
    label = row.pop({label})
    return row if str(label).lower() in ("true", "1", "1.0") else None"""

# A stream resumes in the middle of a file, so this transform must not rely on having seen the earlier rows.
FROM_TREE = """\
import treadle

FILES = [{path}]  # every file that is trained or evaluated on
ROWS = {{row.get({own}): row for file in FILES for row in treadle.read_rows(file)}}

def conversation(row):
    role = "assistant" if row["role"] == "assistant" else "user"
    message = {{"role": role, "content": row[{text}]}}
    if not row.get("parent_id"):
        return [message]
    if row["parent_id"] not in ROWS:
        raise LookupError("its parent is in none of FILES; add the file that has it")
    return conversation(ROWS[row["parent_id"]]) + [message]

def transform(row):
    if row["role"] == "assistant" and float(row.get("rank") or 0) == 0:  # only the best reply to each question
        messages = conversation(row)
        return {{"prompt": messages[:-1], "completion": messages[-1:]}}"""


class UnknownLayout(InputError):
    """The objective cannot read these rows as they are. `columns` is a mapping that would work, if one is known."""

    def __init__(self, message: str, columns: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.columns = columns


def format_error(
    where: str, problem: str, rows: list[Row], advice: str, columns: dict[str, str] | None = None
) -> InputError:
    """Return the error for unreadable rows: the problem, the rows' columns, and the advice."""
    have = listed(columns_of(rows)) or "none"
    return UnknownLayout(f"{where}: {problem}. Its columns are: {have}. {advice}", columns)


def unknown_format_error(
    where: str, problem: str, rows: list[Row], reads: Rows, columns: dict[str, str] | None
) -> InputError:
    """Return the error for an unknown format. It suggests `columns` if given, and a transform for these rows."""
    if columns:
        advice = f"To train on them, set data.columns: {spell(columns)}\nOr reshape them with a function."
    else:
        advice = f"Name them in data.columns, as in {spell(EXAMPLES[reads])}, or reshape the rows with a function."
    return format_error(where, problem, rows, f"{advice} {with_code(_starter_transform(rows, reads))}", columns)


EXAMPLES: dict[Rows, dict[str, str]] = {
    "answers": {"user": "A", "assistant": "B"},
    "prompts": {"user": "A"},
    "pairs": {"user": "A", "chosen": "B", "rejected": "C"},
    "labelled": {"user": "A", "assistant": "B", "label": "C"},
}


def preference_mapping_error(mapping: dict[str, str], rows: list[Row], where: str) -> InputError:
    """Return the error for supervised fine-tuning on preference rows whose mapping is from a `dataset_info.json`.

    Only a mapping on the path itself overrides that one, so the advice names it.
    """
    columns = {name: column for name, column in mapping.items() if name not in JUDGEMENTS}
    if "chosen" in mapping:
        columns = {"prompt" if name == "messages" else name: column for name, column in columns.items()}
        columns["assistant" if "user" in columns else "completion"] = mapping["chosen"]
    set_columns = f"set columns: {spell(columns)} beside the path in data.train"
    if "label" in mapping:
        return format_error(where, LABELLED, rows, _for_labelled(mapping["label"], f", and {set_columns}"))
    return format_error(where, PAIRS, rows, f"To train on the chosen one, {set_columns}")


def not_sft_error(name: str | None, rows: list[Row], selected: list[Row], where: str) -> InputError:
    """Return the error for rows that supervised fine-tuning cannot read. `name` is their format, if it is known."""
    if name == "KTO":
        return format_error(where, LABELLED, rows, _for_labelled("kto_tag" if "kto_tag" in rows[0] else "label"))
    if name == "single messages":
        problem = "each row is a single message of a conversation or a message tree, and not a whole one"
        return format_error(where, problem, rows, _for_single_messages(rows, where.rpartition(", row ")[0]))
    if name == "preference":
        columns = likely_mapping(selected)
        advice = f"To train on the chosen one, set data.columns: {spell(columns or EXAMPLES['answers'])}"
        return format_error(where, PAIRS, rows, advice, columns)
    columns = likely_mapping(rows)
    problem = "the rows hold more than one conversation each" if name else "the rows' format is not known"
    if not columns and "prompt" in selected[0]:
        problem += "; prompts with no answer are for objective.name: grpo"
    return unknown_format_error(where, problem, rows, "answers", columns)


def with_code(code: str) -> str:
    """Return the advice to save `code` as a transform."""
    return f"Start from this one: save it as transform.py, and set data.transform: transform.py:transform\n\n{code}"


def _for_labelled(label: str, also: str = "") -> str:
    """Return the advice for KTO rows in supervised tuning."""
    code = ONLY_GOOD.format(label=json.dumps(label))
    return f"Use objective.name: kto, or keep only the good answers with a function{also}. {with_code(code)}"


def _for_single_messages(rows: list[Row], path: str) -> str:
    """Return the advice for a file with one message in each row, as OpenAssistant's has."""
    names = columns_of(rows)
    text = find_column(names, ("text", "content")) or "text"
    documents = f"To train on each message as a document, set data.columns: {spell({'text': text})}"
    id_column = find_column(names, ("message_id", "id"))
    if not id_column or "parent_id" not in names:
        return f"Group them, so that each row has one conversation in the column messages. {documents}"
    path = path if path.startswith("hf://") else str(Path(path).absolute())
    code = FROM_TREE.format(path=repr(path), text=json.dumps(text), own=json.dumps(id_column))
    return f"{documents}\nTo train on conversations, follow parent_id with a function. {with_code(code)}"


def likely_question(rows: list[Row]) -> dict[str, str] | None:
    """Guess the prompt's mapping: a column that looks like the user's turn, or else messages that end with one."""
    if question := _find(_example_values(rows), QUESTIONS, (str,)):
        return {"user": question}
    for row in rows:
        for name, value in row.items():
            turns = parsed_list(value)
            is_answer = folded(name) in saved_messages.ANSWERS
            if saved_messages.holds_messages(turns) and role_of(turns[-1]) == "user" and not is_answer:
                return {"messages": name}
    return None


def likely_mapping(rows: list[Row]) -> dict[str, str] | None:
    """Guess from the rows' names and values a mapping with which supervised fine-tuning could read them."""
    values = _example_values(rows)
    names = [*filter(None, [find_column(values, (*CHATS, "chosen", "chosen_messages"))]), *values]
    options = [
        {"messages": next((name for name in names if is_answered(values[name], whole=True)), None)},
        {
            "prompt": _find(values, (*QUESTIONS, *CHATS), (list,)),
            "completion": _find(values, ANSWERS, (list, dict, str)),
        },
        {"user": _find(values, QUESTIONS, (str,)), "assistant": _find(values, ANSWERS, (str, int))},
        {"prompt": _find(values, QUESTIONS, (str,)), "completion": _find(values, ANSWERS, (list, dict))},
        {"text": _find(values, ("text", "content", "document", "chosen"), (str,), nested=False)},
    ]
    found = next((option for option in options if all(option.values())), {})
    return {name: column for name, column in found.items() if column} or None


def is_answered(value: Any, whole: bool = False) -> bool:
    """Return whether a value is messages that end with an answer. With `whole`, a turn must come before that."""
    try:
        messages = read_messages(value, "")
    except BadRow:
        return False
    return messages[-1].role == "assistant" and (len(messages) > 1 or not whole)


def _find(values: Row, wanted: tuple[str, ...], kinds: tuple[type, ...], nested: bool = True) -> str | None:
    """Return the least nested path with the earliest of the `wanted` names, among values of these types."""

    def fits(value: Any) -> bool:
        head = value[0] if isinstance(value, list) and value else value
        return isinstance(value, kinds) and (isinstance(value, str | int) or role_of(head) is not None)

    paths = [path for path in values if fits(values[path]) and folded(path.rpartition(".")[2]) in wanted]
    paths = [path for path in paths if nested or "." not in path]
    return min(paths, key=lambda path: (path.count("."), wanted.index(folded(path.rpartition(".")[2]))), default=None)


def _example_values(rows: list[Row]) -> Row:
    """Return one value for each column, and for each dotted path into its objects."""
    values: Row = {}
    for row in rows:
        for keys, value in _walk(row, ()):
            if all(isinstance(key, str) for key in keys):
                values.setdefault(".".join(map(str, keys)), value)
    return values


def _walk(value: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    """Yield the path and value of everything in a row, three levels deep and in the first two items of each list."""
    if keys and value is not None:
        yield keys, value
    if len(keys) < 3 and isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value[:2]):
            yield from _walk(inner, (*keys, key))


def _starter_transform(rows: list[Row], reads: Rows) -> str:
    """Return the source of a transform that uses the first row's likeliest texts as the question and the answers."""
    texts = {keys: value for keys, value in _walk(rows[0], ()) if isinstance(value, str | int | float)}

    def take(names: tuple[str, ...]) -> str | None:
        """Return the expression for an unused text under one of the names, or their plurals."""
        usable = [keys for keys in texts if not _is_metadata(keys)]
        found = (
            keys for name in names for keys in usable if any(folded(str(key)) in (name, f"{name}s") for key in keys)
        )
        keys = next(found, None)
        return expression(keys) if keys else None

    def take_any() -> str:
        words = (keys for keys in texts if isinstance(texts[keys], str) and not _is_metadata(keys))
        keys = next(words, None)
        return expression(keys) if keys else '"..."'

    def expression(keys: Keys) -> str:
        source = "row" + "".join(f"[{json.dumps(key)}]" for key in keys)
        return source if isinstance(texts.pop(keys), str) else f"str({source})"

    system = take(SYSTEMS)
    context = take(CONTEXTS)
    answer = take(ANSWERS)
    question = take(QUESTIONS) or take_any()
    answer = answer or take_any()
    turns = [("system", system), ("user", f'{question} + "\\n" + {context}' if context else question)]
    lines = ["def transform(row):", "    prompt = ["]
    lines += [f'        {{"role": "{role}", "content": {content}}},' for role, content in turns if content]
    lines += ["    ]"]
    results = {
        "answers": f'{{"messages": prompt + [{{"role": "assistant", "content": {answer}}}]}}',
        "prompts": 'row | {"prompt": prompt}',
        "pairs": f'{{"prompt": prompt, "chosen": {answer}, "rejected": {take_any()}}}',
        "labelled": f'{{"prompt": prompt, "completion": {answer}, "label": True}}  # False for a bad answer',
    }
    return "\n".join([*lines, f"    return {results[reads]}"])


def _is_metadata(keys: Keys) -> bool:
    """Return whether a value is an id, a role or the like, and so not text to train on."""
    return folded(str(keys[-1])).rpartition("_")[2] in ("id", "uuid", "role", "speaker", "type", "source")
