"""The files that tell an export how to prompt the model: its tokenizer, template, stop tokens and processor."""

import copy
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from treadle import hub
from treadle.data.chat.encoder import Encoder
from treadle.data.chat.template import ChatTemplate
from treadle.data.formats.answer_rows import PromptCompletion
from treadle.data.formats.prompt_rows import Prompt, Task
from treadle.data.formats.prompting import Prompting
from treadle.data.formats.row_parser import DETECTION_ROWS, RowParser, first_answer
from treadle.data.messages.conversation import Conversation
from treadle.data.readers.reader import Numbered
from treadle.data.rows import BadRow
from treadle.recipe.sections.data import DataFile, DataSettings
from treadle.training.inputs.run_inputs import RunInputs

Asked = Conversation | str  # a conversation, with its answers if it has any, or a raw prompt


def save_tokenizer(inputs: RunInputs, out: Path, given: tuple[RowParser, Iterable[Numbered]] | None = None) -> None:
    """Write the tokenizer files, as they were used in training, into the folder `out`.

    How the model was prompted is taken from the first training rows: those that are `given`, or else the recipe's.
    """
    encoder = inputs.data.encoder
    encoder.tokenizer.save_pretrained(out)
    encoder.processor.save(out)
    _save_stop_tokens(inputs, out)
    for name, content in inputs.data.objective.export_files(encoder).items():
        (out / name).write_text(json.dumps(content, indent=2) + "\n")

    data = DataSettings.model_validate(inputs.record.recipe["data"])
    file, examples = (given[0].file, list(_prompts(*given))) if given else _first_prompts(inputs.data.train.parsers)
    raw = not (file and file.prompt_format) and _mostly_raw(examples, encoder)
    Prompting.of(data, file, raw).write(out)
    variables = _implied_variables(examples, encoder) | data.template_args
    (out / hub.TEMPLATE_ARGS).write_text(json.dumps(variables) + "\n")


def _save_stop_tokens(inputs: RunInputs, out: Path) -> None:
    generation = copy.copy(hub.read_generation_config(inputs.model.folder, inputs.model.config))
    stops = inputs.data.encoder.stop_ids
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None
    generation._from_model_config = False  # or transformers would go back to the config's stop token
    generation.to_json_file(out / "generation_config.json")


def _first_prompts(parsers: list[RowParser]) -> tuple[DataFile | None, list[Asked]]:
    """Return the first training path that has prompts, and its first ones. Documents and token ids have none."""
    seen = set()
    for parser in parsers:
        if parser.file.path not in seen:  # one shard of each path tells
            seen.add(parser.file.path)
            if examples := list(_prompts(parser, parser.rows())):
                return parser.file, examples
    return (parsers[0].file if parsers else None), []


def _prompts(parser: RowParser, rows: Iterable[Numbered]) -> Iterator[Asked]:
    for _, _, row in islice(parser.transformed(rows), DETECTION_ROWS):
        with suppress(BadRow):
            match first_answer(parser.record(parser.normalise(row))):
                case Task():  # the agent's prompts are not known
                    continue
                case Prompt(content=asked) | PromptCompletion(prompt=asked) | (Conversation() as asked):
                    yield asked


def _mostly_raw(examples: list[Asked], encoder: Encoder) -> bool:
    """Return whether most prompts are plain text. One with special tokens is a chat that was rendered beforehand."""
    raw = [asked for asked in examples if isinstance(asked, str) and not encoder.special.search(asked)]
    return 2 * len(raw) > len(examples)


def _implied_variables(examples: list[Asked], encoder: Encoder) -> dict[str, Any]:
    """Return the template variables that most rows were rendered with, such as the flag that reasoning turns on."""
    template = encoder.template
    if not isinstance(template, ChatTemplate):
        return {}
    found = [template.variables_for(asked) for asked in examples if isinstance(asked, Conversation)]
    return max(found, key=found.count, default={})
