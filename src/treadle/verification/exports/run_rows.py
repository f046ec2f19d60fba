"""Reads a run's own prompts again, through the recipe's columns and transform."""

from dataclasses import dataclass, replace

from treadle.data.chat.encoder import Encoder
from treadle.data.formats.answer_rows import AnswerLayout
from treadle.data.formats.prompting import Question
from treadle.data.formats.row_parser import RowParser
from treadle.data.messages.conversation import Conversation, Message
from treadle.data.sources.prepare import PreparedData, prepare
from treadle.data.workers import DataWorkers
from treadle.objectives.build import objective_of
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError
from treadle.training.inputs.run_data import row_spec_of

DOCUMENT_START = 48  # tokens of a row that has no prompt, such as plain text, which then stand for one


@dataclass(frozen=True)
class Rows:
    """The first rows of a run or a file."""

    questions: list[Question]
    answer_tokens: frozenset[int] = frozenset()  # those that the run's answers to them hold


def rows_of_run(recipe: Recipe, count: int) -> Rows:
    """Return up to `count` of the held-out rows, or of the training rows if the run holds none out."""
    data = recipe.data
    if not (data.train or data.eval):
        raise InputError("its rows were given to a Trainer")
    row_spec = row_spec_of(recipe, objective_of(recipe.objective))
    if row_spec.tasks:
        raise InputError("its agent wrote the prompts")
    encoder = Encoder.load(recipe.model, data, recipe.media)
    workers = DataWorkers(encoder, 0)
    seed = recipe.train.seed
    if data.eval:
        rows = prepare(data.eval, data, workers, "data.eval", row_spec, seed)
    elif data.held_out:
        _, rows = prepare(data.train, data, workers, "data.train", row_spec, seed).split(data.held_out, seed)
    else:
        rows = prepare(data.train, data, workers, "data.train", row_spec, seed, first_rows=count)
    return _first_rows(rows, encoder, count)


def _first_rows(rows: PreparedData, encoder: Encoder, count: int) -> Rows:
    samples = replace(rows.samples, picks=rows.samples.picks[:count])
    prompts = replace(rows, samples=samples, parsers=[_plain(parser) for parser in rows.parsers]).with_prompts().prompts
    questions = []
    for number, (sample, prompt) in enumerate(zip(samples, prompts, strict=True), 1):
        content = prompt.content
        if not content:
            start = sample.tokens[: min(DOCUMENT_START, len(sample.tokens) // 2 + 1)]
            content = encoder.tokenizer.decode(start.tolist(), skip_special_tokens=True)
        if isinstance(content, str):
            content = Conversation((Message("user", content),))
        questions.append(Question(content, f"{rows.key}, prompt {number}"))
    answers = (sample.targets[sample.weights != 0].tolist() for sample in samples)
    return Rows(questions, frozenset().union(*answers))


def _plain(parser: RowParser) -> RowParser:
    """Return a parser that leaves out the system message and the prompt format, which an export applies itself."""
    data = parser.data.model_copy(update={"system": None, "system_role": "keep"})
    layout = parser.layout
    if isinstance(layout, AnswerLayout):
        layout = replace(layout, prompt_format=None)
    return replace(parser, data=data, layout=layout)
