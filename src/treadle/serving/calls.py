"""`Call`: one prompt of a request with its settings, checked and free of the protocol's spellings."""

import re
from dataclasses import dataclass, field
from typing import Any

from treadle.data.messages.conversation import Conversation
from treadle.sampling.sampler import SamplingParams

TOOL_NAME = re.compile(r"[\w.-]{1,128}")


@dataclass(frozen=True)
class ToolChoice:
    """What a request allows or demands of an answer's tool calls."""

    allowed: bool = False  # the answer is searched for calls
    required: bool = False
    name: str | None = None  # of the tool that must be called
    parallel: bool = True  # if not, only the first call is returned


@dataclass(frozen=True, eq=False)
class Call:
    """One prompt, and what the client asks of its answers. A request with a list of prompts is several calls."""

    # A conversation has the system message of training, the request's template variables, and its media read. A
    # chat with a model that was trained without its template has text.
    prompt: Conversation | str | list[int]
    chat: bool = True
    max_tokens: int | None = None  # None takes the rest of the context
    seed: int | None = None
    count: int = 1
    params: SamplingParams = field(default_factory=SamplingParams)
    stop_strings: tuple[str, ...] = ()
    stop_ids: tuple[int, ...] = ()  # besides the model's own
    ignore_eos: bool = False  # the model's own stop tokens do not end an answer
    top_log_probs: int | None = None  # None asks for no log-probabilities, and 0 for those of the sampled tokens only
    echo: bool = False
    tool_choice: ToolChoice = ToolChoice()

    @property
    def tools(self) -> tuple[dict[str, Any], ...]:
        return self.prompt.tools if isinstance(self.prompt, Conversation) else ()

    @property
    def prompt_key(self) -> str:
        """The key of the request that holds the prompt, for errors."""
        return "messages" if self.chat else "prompt"
