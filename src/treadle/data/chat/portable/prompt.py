"""`PortablePrompt`: a model's prompting as a GGUF file and a Modelfile hold it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from treadle.data.chat.encoder import Encoder
from treadle.data.chat.portable.go_probes import Probe
from treadle.data.chat.portable.go_template import FEATURES, GoTemplate
from treadle.data.chat.portable.jinja_template import fixed_variables, self_contained, without_template
from treadle.data.chat.reasoning import CLOSE, OPEN
from treadle.data.chat.template import ANSWER, FOLLOW_UP, QUESTION, THINKING, ChatTemplate
from treadle.data.formats.prompting import Prompting, Question
from treadle.data.messages.conversation import Conversation, Message
from treadle.data.rows import BadRow

TOOLS_NOTE = (
    "llama.cpp and Ollama keep only a tool's name, description and parameters, so they drop `strict` and `return`, "
    "and fill in what is missing. Where that changes a tool, the prompt differs from that of training."
)


@dataclass(frozen=True)
class PortablePrompt:
    """The templates with which llama.cpp and Ollama build treadle's prompt."""

    jinja: str
    go: GoTemplate
    system: str | None  # the default system message. `jinja` holds it already, and `go` does not
    # Whether the program puts BOS before each prompt. llama.cpp then removes the one that `jinja` writes. Ollama
    # removes nothing, so `go` writes none.
    adds_bos: bool
    notes: list[str]  # for the user: where a program's prompt may differ

    @classmethod
    def of(cls, encoder: Encoder, prompting: Prompting) -> Self:
        """Build the templates for an encoder from `Encoder.for_inference`."""
        template = encoder.template if prompting.templated else None
        if isinstance(template, ChatTemplate):
            jinja = self_contained(template, prompting)
            think_tags = _think_tags(template)
        else:
            jinja = without_template(prompting, _start_text(encoder))
            think_tags = None
        adds_bos = _adds_bos(encoder, prompting)
        bos = encoder.tokenizer.bos_token if adds_bos else ""
        render = functools.partial(_render, encoder, prompting.model_copy(update={"system": None}), bos)
        go = GoTemplate.learn(render, think_tags)
        ignores_system = prompting.system_role == "drop" if prompting.templated else not prompting.prompt_format
        system = None if ignores_system else prompting.system
        notes = _template_notes(template, system) if isinstance(template, ChatTemplate) else _format_notes(prompting)
        tool_notes = [TOOLS_NOTE] if prompting.templated and encoder.prints_calls else []
        return cls(jinja, go, system, adds_bos, [*notes, *tool_notes, *_ollama_notes(go)])


def _start_text(encoder: Encoder) -> str:
    """Return what the tokenizer puts before raw text."""
    return "".join(encoder.tokenizer.convert_ids_to_tokens(encoder.start_ids))


def _adds_bos(encoder: Encoder, prompting: Prompting) -> bool:
    """Return whether the tokenizer adds BOS to raw text, and a prompt starts with it too."""
    bos = [encoder.tokenizer.bos_token_id]
    prompt = encoder.prompt_ids(prompting.apply(Question(Conversation((QUESTION,)))))
    return encoder.start_ids[:1] == bos and prompt[:1] == bos


def _render(encoder: Encoder, prompting: Prompting, bos: str, probe: Probe) -> str:
    """Return treadle's prompt for a probe, without the BOS that the program adds."""
    conversation = probe.conversation
    if isinstance(encoder.template, ChatTemplate) and not probe.think:
        conversation = replace(conversation, variables=dict.fromkeys(encoder.template.thinking_flags, False))
    if not prompting.templated:  # as in `without_template`
        system = conversation.messages[:1] if prompting.prompt_format and probe.system is not None else ()
        if conversation.messages[-1].role != "user":
            raise BadRow("there is no question to answer")
        conversation = Conversation((*system, conversation.messages[-1]))
    prompt = prompting.apply(Question(conversation))
    text = _start_text(encoder) + prompt if isinstance(prompt, str) else encoder.prompt_passage(prompt).text
    return text.removeprefix(bos)


def _think_tags(template: ChatTemplate) -> tuple[str, str] | None:
    """Return what the model writes around its reasoning, or None if its prompt does not ask for any.

    Ollama asks for reasoning by default wherever it finds these tags.
    """

    def prompt(**flags: bool) -> str:
        return replace(template, variables={**template.variables, **flags}).try_render(QUESTION, upto=1)

    knows_reasoning = template.message_format.reasoning_key or template.drops_reasoning
    turned_off = prompt() != prompt(**dict.fromkeys(template.thinking_flags, True))
    if not knows_reasoning or turned_off or prompt().rstrip().endswith(CLOSE):
        return None
    return template.reasoning.opening.strip(), template.reasoning.closing


def _template_notes(template: ChatTemplate, system: str | None) -> Iterator[str]:
    if "enable_thinking" in fixed_variables(template):
        yield "Thinking is off, as in training. llama.cpp and Ollama cannot turn it on for this export."
    if _rewrites_think_blocks(template):
        yield (
            f"Send Ollama an earlier answer's reasoning in `thinking`. It may leave a {OPEN} block in the answer's "
            "text, where training did not."
        )
    if template.message_format.short_ids:
        yield "This model's tool calls had ids of nine letters or digits. Give llama.cpp and Ollama such ids."
    message = Conversation((Message("system", system or ""),))
    if template.controls.escape(message) != message:
        yield (
            "The system message holds one of the chat template's special tokens. It was plain text in training, "
            "but llama.cpp and Ollama read it as the token."
        )


def _rewrites_think_blocks(template: ChatTemplate) -> bool:
    """Return whether a prompt lacks an earlier answer's think block as it was written."""
    answer = replace(ANSWER, content=f"{OPEN}{THINKING.reasoning}{CLOSE}{ANSWER.content}")
    try:
        prompt = template.render(template.adapt(Conversation((QUESTION, answer, FOLLOW_UP))), upto=3)
    except BadRow:
        return False
    return ANSWER.content in prompt and answer.content not in prompt


def _format_notes(prompting: Prompting) -> Iterator[str]:
    how = "in its prompt format" if prompting.prompt_format else "as plain text"
    yield f"The model is prompted without a chat template, so it is shown only a chat's last question, {how}."


def _ollama_notes(go: GoTemplate) -> Iterator[str]:
    if "questions" not in go.features:
        yield (
            "Ollama's templates cannot write this model's prompt, so Ollama refuses every chat. Use llama.cpp, or "
            "write the Modelfile's TEMPLATE yourself."
        )
        return
    for name in go.inexpressible:
        effect = "leaves it out" if name == "greeting" else "refuses such requests"  # see `SKIP_LEFTOVER`
        yield (
            f"Ollama's templates cannot write {FEATURES[name].words} as this model's does, so Ollama {effect}. "
            "For those, use llama.cpp."
        )
    if "tools" in go.features:
        yield (
            "Ollama also sorts a tool's parameters and a call's arguments by name, and drops schema keys such as "
            "`default`."
        )
    if "tools" in go.features and not go.prints_calls:
        yield "The chat template does not show how a tool call is written, so Ollama may return one as text."
