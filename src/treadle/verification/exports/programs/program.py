"""What `verify` asks of a program that runs an export, and what it gets back."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from treadle.data.chat.template_messages import MessageFormat
from treadle.data.messages.conversation import Conversation
from treadle.verification.exports.programs.connection import Refused

TOP_TOKENS = 20  # log-probabilities at each position: the most that OpenAI's protocol and Ollama give
OPENAI_FORMAT = MessageFormat(text_arguments=True, reasoning_key="reasoning_content")


@dataclass(frozen=True, eq=False)
class Case:
    """One prompt: what the program is sent, and what treadle makes of it."""

    name: str
    sent: Conversation | str
    prompt: Conversation | str  # with the run's system message and prompt format
    text: str
    ids: list[int]
    answer_tokens: int
    is_probe: bool  # it is built in, and not one of the user's rows

    @property
    def has_tools(self) -> bool:
        if isinstance(self.sent, str):
            return False
        return bool(self.sent.tools) or any(message.calls for message in self.sent.messages)

    @property
    def tools(self) -> tuple[dict[str, Any], ...]:
        return () if isinstance(self.sent, str) else tuple(self.sent.tools)


@dataclass(frozen=True)
class SeenPrompt:
    """What a program made of a prompt, as far as it shows that."""

    count: int
    ids: list[int] | None = None
    text: str | None = None  # after its template
    tools: tuple[dict[str, Any], ...] = ()  # as its template gets them, if the program rebuilds them


@dataclass(frozen=True)
class Step:
    """One token of an answer."""

    tokens: tuple[int, ...]  # the chosen one. Where a program gives only text: each that it may be, the likeliest first
    top: dict[int, float] = field(default_factory=dict)  # log-probabilities of the program's likeliest tokens


@dataclass(frozen=True)
class Answer:
    """A greedy answer, as far as its tokens are known."""

    steps: list[Step]
    stopped: bool  # its last step is the token on which the program stopped


class Program(Protocol):
    """A running program with an export loaded. A request that it refuses raises `Refused`."""

    name: str
    rounding: float  # of its arithmetic, as a relative error of the weights that would move the logits as much
    stop_advice: str  # where it takes its stop tokens from
    stop_evidence: str  # how `stops_on` finds out

    def read(self, case: Case) -> SeenPrompt:
        """Return the prompt as the model gets it."""

    def answer(self, case: Case, seen: SeenPrompt) -> Answer | None:
        """Return the greedy answer, or None if the model cannot be run."""

    def stops_on(self, token: int) -> bool | None:
        """Return whether this token ends an answer, or None if there is no way to tell."""

    def stop_strings(self) -> list[str]:
        """Return the texts that end an answer, whatever tokens spell them."""

    def lacks_tools(self, refusal: Refused) -> bool:
        """Return whether this refusal means that it takes no tools for such a model, and not that a file is faulty."""


def chat_body(conversation: Conversation, message_format: MessageFormat = OPENAI_FORMAT) -> dict[str, Any]:
    """Return the `messages` and `tools` of a chat request."""
    body: dict[str, Any] = {"messages": [message_format.message(message) for message in conversation.messages]}
    if conversation.tools:
        body["tools"] = list(conversation.tools)
    return body
