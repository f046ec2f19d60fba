"""Where the rows are, and how they are read."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from treadle.recipe.sections.values import Auto, Count, ImportPath, Name, Names, Natural, Positive, Section, listed

PROMPTS = [{"user"}, {"prompt"}]  # columns that give no answer
JUDGEMENTS = {"chosen", "rejected", "label"}
BESIDE = {"system", "tools", "images", "videos", "audios"}  # they go with any kind of conversation
SPLIT = re.compile(r"([\w.-]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
SUFFIXES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".gz"}
OTHER_SUFFIXES = {".zip", ".zst", ".bz2", ".xz", ".tar", ".xls", ".xlsx", ".ods", ".pkl"}
_ENDINGS = "|".join(map(re.escape, sorted(SUFFIXES | OTHER_SUFFIXES)))
HUB_NAME = re.compile(rf"(?i)(?!.*({_ENDINGS})$)\w[\w.-]*/\w[\w.-]*")
Supervise = Literal["answers", "last", "all"]


class Columns(Section):
    """Which column of a file holds what."""

    system: Name | Literal[False] | None = None
    """The column with the system message. One named `system` or `system_prompt` is used unless this is `false`."""
    user: Name | None = None
    """The column with the user's turn. Supervised tuning needs `assistant` too."""
    input: Name | Literal[False] | None = None
    """A column that follows `user` on a new line. Those named `input` and `context` do, unless this is `false`."""
    history: Name | Literal[False] | None = None
    """A column of earlier `[user, assistant]` exchanges. One named `history` is used unless this is `false`."""
    assistant: Name | None = None
    """The column with the answer. Needs `user`."""
    prompt: Name | None = None
    """The column to read as `prompt`. Supervised tuning needs `completion` too."""
    completion: Name | None = None
    """The column to read as `completion`. Needs `prompt`."""
    messages: Name | None = None
    """The column to read as `messages`."""
    text: Name | None = None
    """The column to read as `text`."""
    chosen: Name | None = None
    """In pairs, the column with the better answer."""
    rejected: Name | None = None
    """In pairs, the column with the worse answer."""
    label: Name | None = None
    """With `kto`, the column that says whether the answer is good."""
    tools: Name | Literal[False] | None = None
    """The column with the tools' definitions. One named `tools` is used unless this is `false`."""
    images: Name | Literal[False] | None = None
    """The column with the images, or `false` for none. With no `<image>` they go before the user's first words."""
    videos: Name | Literal[False] | None = None
    """The column with the videos, placed as images are."""
    audios: Name | Literal[False] | None = None
    """The column with the sounds, placed as images are."""

    @property
    def named(self) -> dict[str, str]:
        """The file's column for each of our names that has one."""
        return {name: column for name, column in self if column}

    @property
    def core(self) -> set[str]:
        """The names that decide the format."""
        return set(self.named) - BESIDE - JUDGEMENTS - {"input", "history"}

    @model_validator(mode="after")
    def _one_format(self) -> Self:
        given = self.named
        formats = [{"user", "assistant"}, {"prompt", "completion"}, *PROMPTS, set(), {"messages"}, {"text"}]
        beside_messages = (self.input or self.history) and self.messages
        beside_text = self.text and len(given) > 1
        if not self.model_dump(exclude_none=True) or self.core not in formats or beside_messages or beside_text:
            raise ValueError(
                f"names {', '.join(given) or 'nothing'}; give user and assistant, or messages (either may have "
                "system), or prompt and completion, or text"
            )
        if len(set(given.values())) < len(given):
            raise ValueError("names the same column twice; give each a column of its own")
        return self


def _unless_all_null(value: Any) -> Any:
    """Treat a mapping whose columns are all null as absent, so that removing the last one turns detection on again."""
    all_null = isinstance(value, dict) and all(key in Columns.model_fields and value[key] is None for key in value)
    return None if all_null else value


OptionalColumns = Annotated[Columns | None, BeforeValidator(_unless_all_null)]


class MessageKeys(Section):
    """A file's own keys and role names inside its messages."""

    role: Name | None = None
    """A message's key for its role, if not `role` or `from`."""
    content: Name | None = None
    """A message's key for its text, if not `content` or `value`."""
    weight: Name | None = None
    """A message's key for its weight."""
    train_detail: Name | None = None
    """A message's key for its list of `{begin_offset, end_offset, train}`."""
    reasoning: Name | None = None
    """A message's key for its reasoning."""
    roles: dict[str, Literal["system", "user", "assistant", "tool", "function_call"]] = {}
    """The file's own names for roles, such as `{customer: user}`."""


class PromptFormat(Section):
    """A layout that writes an instruction as raw text."""

    text: Name
    """The prompt, with `{instruction}` and `{input}` in it."""
    without_input: Name | None = None
    """The prompt of a row that has no input, if it differs."""
    system: Name = "{system}"
    """What goes before the prompt of a row that has a system text."""


class DataFile(Section):
    """One path of `data.train` or `data.eval`."""

    path: Name
    """A file, folder, glob, `dataset_info.json` or hub name."""
    name: Name | None = None
    """Its name in the metrics, if not the file's."""
    weight: Positive | None = None
    """Its share of each step's rows, against the other paths' weights."""
    subset: Name | None = None
    """A hub data set's configuration, or an entry of a `dataset_info.json`."""
    split: Annotated[Name, Field(pattern=f"^{SPLIT.pattern}$")] | None = None
    """Such as `test` or `train[:5%]`. For `data.train` the default is `train`."""
    revision: Name | None = None
    """A hub data set's branch, tag or commit."""
    files: Names = ()
    """Only these files, or globs, of a hub data set or a folder."""
    rows: Count | None = None
    """Read only this many of the first rows."""
    draw: Count | None = None
    """Draw this many rows at random. Past the whole set, the rest are drawn with replacement."""
    columns: OptionalColumns = None
    """Replaces `data.columns` for this path."""
    transform: ImportPath | None = None
    """Replaces `data.transform` for this path."""
    keys: MessageKeys | None = None
    prompt_format: Literal["alpaca"] | PromptFormat | None = None
    """Write each instruction as raw text in this layout, with no chat template."""
    supervise: Supervise | None = None
    """Replaces `data.supervise` for this path."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value


DataFiles = Annotated[tuple[DataFile, ...], BeforeValidator(listed), Field(min_length=1)]


class DataSettings(Section):
    """The `data` section."""

    train: Annotated[tuple[DataFile, ...], BeforeValidator(listed)] = ()
    """A file, folder, glob or hub name; or a list of these, or of `{path, weight, columns, ...}`. All but
    `treadle.Trainer` require it."""
    eval: DataFiles | None = None
    """Held-out rows, given in the same way."""
    held_out: Positive | None = None
    """In place of `eval`: a number of the training rows or, below 1, a share, drawn with `train.seed`."""
    columns: OptionalColumns = None
    """Which column holds what, where the format cannot be detected. `a.b` is the key `b` of the column `a`."""
    transform: ImportPath | None = None
    """A `file.py:function` that takes each row before it is read, and returns a row, a list of rows or `None`."""
    supervise: Supervise = "answers"
    """What is learned: each answer, only the `last` one, or `all` tokens, the prompt's too."""
    system: Name | None = None
    """The system message of a conversation that has none."""
    system_role: Literal["keep", "fold", "drop"] = "keep"
    """`fold` joins the system message to the user's first turn, for a template that has no such role."""
    reasoning: Literal["keep", "split", "drop"] = "keep"
    """`drop` removes every answer's reasoning. `split` moves it from `<think>`, `<reasoning>` or `<|begin_of_thought|>`
    tags to the template's field for reasoning, and removes it if the template has none."""
    max_length: Annotated[Count, Field(ge=2)] | Auto = "auto"
    """The most tokens in a sample. `auto` is 4,096, or the model's own limit if that is lower."""
    overlong: Literal["auto", "turns", "truncate", "keep_end", "drop", "error"] = "auto"
    """What becomes of a longer row. `turns` keeps the whole turns that fit, or drops the row. `auto` does the same,
    but stops before training if that loses over a quarter of the data. `truncate` and `keep_end` cut anywhere. Plain
    text is always cut into pieces."""
    control_tokens: Literal["text", "keep"] = "text"
    """How the template's control tokens are read where a message spells them out: as `text`, or `keep` them."""
    bad_rows: Literal["error", "drop"] = "error"
    """Stop at a row that cannot be read or rendered, or drop and count it."""
    shuffle: bool = True
    """A new order in each epoch, fixed by `train.seed`."""
    stream: bool = False
    """Read and tokenise `data.train` as the run goes, and store nothing. It needs `train.steps`."""
    buffer: Count = 10_000
    """The rows of a stream that are shuffled together."""
    cache: Name | None = None
    """The folder for tokens and downloaded media. `~/.cache/treadle` if absent."""
    workers: Natural | Auto = "auto"
    """Processes on each rank that tokenise large files and decode media. With 0, threads do it."""
    chat_template: Name | None = None
    """`chatml`, a Jinja file or Jinja text, in place of the model's own template."""
    fallback_template: Name | None = None
    """A template, given like `chat_template`, for use only if the model has none."""
    template_args: dict[str, bool | int | float | str] = {}
    """Variables for the template, such as `{enable_thinking: false}`."""
    stop_tokens: Names = ()
    """Tokens that end an answer, beyond those that the model names."""
    add_tokens: Names = ()
    """New tokens for the model. Those written like `<|this|>` are special."""

    @property
    def evaluates(self) -> bool:
        """Whether there are held-out rows."""
        return bool(self.eval or self.held_out)

    @property
    def files(self) -> list[DataFile]:
        """The training paths, and then the held-out ones."""
        return [*self.train, *(self.eval or ())]

    @property
    def supervises_prompts(self) -> bool:
        """Whether `supervise: all` is set, here or for any path."""
        return "all" in {self.supervise, *(file.supervise for file in self.files)}

    @property
    def code(self) -> list[tuple[str, str]]:
        """The transforms that the recipe names, each after its key within `data`."""
        named = [("transform", self.transform)]
        named += [("train.transform", file.transform) for file in self.train]
        named += [("eval.transform", file.transform) for file in self.eval or ()]
        return [(key, path) for key, path in named if path]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.eval and self.held_out:
            raise ValueError(
                "data.eval and data.held_out contradict each other; remove one. "
                "To measure a run on another file: treadle eval RECIPE data.eval=FILE"
            )
        if self.held_out and self.held_out > 1 and self.held_out % 1:
            raise ValueError("data.held_out should be a whole number of rows, or a share below 1")
        if len({file.weight is None for file in self.train}) > 1:
            raise ValueError("data.train: give each path a weight, or none of them")
        if any(file.weight for file in self.eval or ()):
            raise ValueError("data.eval.weight has no effect: each held-out row counts once; remove it")
        partial = any(file.draw or file.rows or "[" in (file.split or "") for file in self.train)
        if self.stream and (self.held_out or partial):
            raise ValueError(
                "data.stream reads whole files: it cannot have data.held_out, rows, draw or a slice; "
                "remove that key, or data.stream"
            )
        if self.changed("buffer") and not self.stream:
            raise ValueError("data.buffer has no effect without data.stream: true")
        return self


def is_jinja(template: str) -> bool:
    """Return whether a value of `chat_template` is Jinja text, and not a name or a path."""
    return "{{" in template or "{%" in template
