"""The prompts on which an export is checked: the run's own, and probes of what often goes wrong."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import AddedToken

from treadle.data.chat.control_tokens import ESCAPE
from treadle.data.chat.template import ChatTemplate
from treadle.data.formats.prompting import Prompting, Question
from treadle.data.formats.questions import read_questions
from treadle.data.formats.row_parser import with_system
from treadle.data.messages.conversation import Conversation, Message, ToolCall
from treadle.data.rows import BadRow
from treadle.recipe.adapter_folder import is_adapter
from treadle.runtime.errors import InputError
from treadle.verification.exports.context import longrope_limit
from treadle.verification.exports.export import Export, Trained
from treadle.verification.exports.programs.program import Case
from treadle.verification.exports.run_rows import Rows, rows_of_run

ANSWER_TOKENS = 32
PROBE_ANSWER_TOKENS = 8
LONGEST_PROMPT = 4000  # tokens. With its answer it fits in the context that Ollama has by default
SPARE_ROWS = 4  # rows read for each one wanted, since some are left out, and a preference pair has its prompt twice
LAST_ADDED_TOKENS = 8  # a run's tokens have the highest ids, so these are probed even where the run is not known
ADDED_TOKENS_PROBE = "the probe with added tokens"

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city's name."}},
            "required": ["city"],
        },
    },
}
ASK_WEATHER = Message("user", "What is the weather in Paris?")
CALL_WEATHER = Message("assistant", "", calls=(ToolCall("call00001", "get_weather", {"city": "Paris"}),))
WEATHER_RESULT = Message("tool", "Sunny, 21 degrees.", name="get_weather", call_id="call00001")


def _asking(text: str) -> Conversation:
    return Conversation((Message("user", text),))


PROBES = {
    "a system message": Conversation((Message("system", "Answer in one word."), Message("user", "Name a colour."))),
    "several turns": Conversation(
        (Message("user", "Name a fruit."), Message("assistant", "A pear."), Message("user", "Name another."))
    ),
    "digits": _asking("I'd add 1234567 to 89.50,  then 2026-01-31.\n\nWhat's 7*8?"),
    "accents": _asking("Translate: un café à Besançon, Größe, año, 日本語."),
    "emoji": _asking("What do 🧶 and 👍🏽 mean?"),
}
TOOL_PROBES = {
    "tools": Conversation((ASK_WEATHER,), (WEATHER,)),
    "a tool's result": Conversation((ASK_WEATHER, CALL_WEATHER, WEATHER_RESULT), (WEATHER,)),
}


@dataclass(frozen=True)
class Cases:
    """The prompts of one check of an export."""

    rows: list[Case]
    probes: list[Case]
    rows_from: str  # what the rows are, such as "held-out prompts"
    remarks: list[str]  # on rows and probes that could not be used
    answer_tokens: frozenset[int]  # those that the run's answers to the rows hold

    @property
    def all(self) -> list[Case]:
        return [*self.rows, *self.probes]


def cases_of(export: Export, trained: Trained, data: Path | None, rows: int) -> Cases:
    """Return up to `rows` prompts from `data` or else from the run, and each probe that the model takes."""
    remarks = []
    read = Rows([])
    if data:
        read = Rows(_questions_in(data, trained))
        rows_from = f"prompts of {data.name}"
    else:
        rows_from = "held-out prompts" if trained.recipe and trained.recipe.data.evaluates else "training prompts"
        try:
            if trained.recipe and rows:
                read = rows_of_run(trained.recipe, SPARE_ROWS * rows)
        except InputError as error:
            remarks.append(f"the run's rows cannot be read ({error}), so give some with --data")

    found: dict[str, Case] = {}
    left_out: Counter[str] = Counter()
    for question in read.questions:
        if len(found) == rows:
            break
        try:
            case = _case(export, trained, question, is_probe=False)
            found.setdefault(case.text, case)
        except BadRow as problem:
            left_out[str(problem)] += 1
    remarks += [f"{count} left out ({reason})" for reason, count in left_out.items()]
    probes, probe_remarks = _probes(export, trained)
    return Cases(list(found.values()), probes, rows_from, [*remarks, *probe_remarks], read.answer_tokens)


def _questions_in(data: Path, trained: Trained) -> list[Question]:
    try:
        questions = read_questions(data, trained.prompting)
    except InputError as error:  # its advice is for `generate`, which has that option
        raise InputError(str(error).replace("Name one with --column", "Put them in a column named prompt")) from None
    if not questions:
        raise InputError(f"--data: {data} has no prompts")
    return questions


def _probes(export: Export, trained: Trained) -> tuple[list[Case], list[str]]:
    """Return the probes that the model takes, and a remark on each of the others."""
    conversations = PROBES | (TOOL_PROBES if trained.encoder.prints_calls else {})
    questions = [Question(conversation, f"the probe with {name}") for name, conversation in conversations.items()]
    if added := _added_tokens(export, trained):
        questions.append(Question(_asking(" ".join(map(_sentence_with, added))), ADDED_TOKENS_PROBE))
    cases = []
    remarks = []
    for question in questions:
        try:
            cases.append(_case(export, trained, question, is_probe=True))
        except BadRow as problem:  # the model was not made for it, as one without a system role
            remarks.append(f"{question.where} is left out ({problem})")
    return cases, remarks


def _sentence_with(token: AddedToken) -> str:
    """Return a sentence in which any tokenizer finds the token. No space follows it, which Phi-3's would strip."""
    needs_space = token.single_word or token.normalized
    return f"Say {token.content}." if needs_space else f"Say {token.content}, or{token.content}."


def _added_tokens(export: Export, trained: Trained) -> list[AddedToken]:
    """Return the added tokens that a message may hold. The template's own are in every prompt, or in those of tools."""
    encoder = trained.encoder
    added = encoder.tokenizer.added_tokens_decoder
    tokens = trained.added_tokens if trained.recipe else sorted(added)[-LAST_ADDED_TOKENS:]
    rows = _embedding_rows(export, trained)
    reserved = {*encoder.tokenizer.special_tokens_map.values()}
    if isinstance(encoder.template, ChatTemplate):
        reserved.update(encoder.template.controls.tokens)
    return [
        added[token] for token in tokens if token in added and token < rows and added[token].content not in reserved
    ]


def _embedding_rows(export: Export, trained: Trained) -> int:
    """Return how many tokens the model can read. PEFT gives an adapter's base a row for each of the tokenizer's."""
    tokens = len(trained.encoder.tokenizer)
    rows = getattr(trained.source.config.get_text_config(), "vocab_size", None) or tokens
    return max(rows, tokens) if is_adapter(export.folder) else rows


def _case(export: Export, trained: Trained, question: Question, is_probe: bool) -> Case:
    """Return a question as a user would send it, with the tokens that `treadle generate` makes of it."""
    encoder = trained.encoder
    if question.conversation.media:
        raise BadRow("media are not compared")
    question = replace(question, input="")  # a chat client has one field for an instruction and its input
    prompt = trained.prompting.apply(question)
    text = encoder.prompt_passage(prompt).text
    if ESCAPE in text:
        raise BadRow("the text spells a control token, which only treadle keeps as text")
    ids = encoder.prompt_ids(prompt)
    positions = longrope_limit(export, trained) or encoder.positions or LONGEST_PROMPT
    longest = min(LONGEST_PROMPT, positions - ANSWER_TOKENS - 2)
    if not 0 < len(ids) <= longest:
        raise BadRow(f"empty, or over {longest:,} tokens")
    if max(ids) >= _embedding_rows(export, trained):
        raise BadRow(f"the model has no embedding for {trained.spelt(max(ids))}")

    sent = prompt
    if export.has_settings_built_in:
        exported = Prompting.read(export.prompting_folder) or Prompting()
        withheld = None if exported.system else trained.prompting.system  # a user sends that with each request
        sent = with_system(question.conversation, withheld, "keep")
    answer_tokens = PROBE_ANSWER_TOKENS if is_probe else ANSWER_TOKENS
    return Case(question.where, sent, prompt, text, ids, answer_tokens, is_probe)
