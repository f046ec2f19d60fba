"""How a model was prompted in training. A run records it, so that `generate` prompts it in the same way."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import ValidationError

from treadle import hub
from treadle.data.formats.answer_rows import formatted_prompt
from treadle.data.formats.row_parser import with_system
from treadle.data.messages.conversation import Conversation
from treadle.data.rows import BadRow
from treadle.recipe.sections.data import Columns, DataFile, DataSettings, MessageKeys, PromptFormat
from treadle.recipe.sections.values import Section
from treadle.runtime.errors import InputError


@dataclass(frozen=True)
class Question:
    """A prompt, before the model's own system message, template or prompt format is applied."""

    conversation: Conversation
    where: str = "The prompt"  # for errors
    input: str = ""  # Alpaca's input. The last message ends with it, but a prompt format puts it in its own place


class Prompting(Section):
    """The settings that turn a question into a prompt. They have the same names as in the recipe's `data`."""

    system: str | None = None
    system_withheld: bool = False  # there was a system message, which this record leaves out
    system_role: Literal["keep", "fold", "drop"] = "keep"
    control_tokens: Literal["text", "keep"] = "text"
    prompt_format: Literal["alpaca"] | PromptFormat | None = None
    raw: bool = False  # prompts were continued as plain text
    columns: Columns | None = None
    keys: MessageKeys | None = None

    @classmethod
    def of(cls, data: DataSettings, file: DataFile | None = None, raw: bool = False) -> Self:
        """Return the prompting of one of the training paths, by default the first."""
        file = file or next(iter(data.train), None)
        return cls(
            system=None if raw else data.system,
            system_role=data.system_role,
            control_tokens=data.control_tokens,
            prompt_format=file.prompt_format if file else None,
            raw=raw,
            columns=(file and file.columns) or data.columns,
            keys=file.keys if file else None,
        )

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return what a run or an export has recorded, or None for a model that has no such record."""
        file = folder / hub.PROMPTING
        if not file.is_file():
            return None
        try:
            return cls.model_validate(hub.read_object(file))
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            raise InputError(f"{file}: {key}: {problem['msg']}; correct it, or delete the file") from None

    def write(self, folder: Path) -> None:
        text = self.model_dump_json(indent=2, exclude_defaults=True)
        (folder / hub.PROMPTING).write_text(text + "\n", encoding="utf-8")

    def shared(self) -> Self:
        """Return the record for an export, which may be published: without the system message and column names."""
        needed = self.model_dump(include={"system_role", "control_tokens", "prompt_format", "raw"})
        return self.model_validate(needed | {"system_withheld": bool(self.system)})

    @property
    def templated(self) -> bool:
        """Whether prompts go through the chat template."""
        return not (self.raw or self.prompt_format)

    def apply(self, question: Question) -> Conversation | str:
        """Return the conversation for the chat template, or the text to continue. Raise BadRow if neither fits."""
        if self.templated:
            return with_system(question.conversation, self.system, self.system_role)
        if question.conversation.media:
            raise BadRow("media need a chat template, and none is in use")
        *earlier, last = question.conversation.messages
        has_system = [message.role for message in earlier] == ["system"]
        if self.prompt_format and (has_system or not earlier):
            system = earlier[0].content if has_system else self.system or ""
            instruction = last.content
            if question.input:
                instruction = instruction.removesuffix(question.input).removesuffix("\n")
            return formatted_prompt(self.prompt_format, instruction, question.input, system)
        if earlier:
            raise BadRow("it has several messages, which need a chat template; if the model has one, give --no-raw")
        return last.content
