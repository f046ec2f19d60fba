"""`Episode`: one rollout of a row, with all that the rewards, the loss and the metrics need of it."""

import asyncio
import hashlib
import math
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

from treadle.data.formats.prompt_rows import Prompt
from treadle.data.messages.conversation import ToolCall
from treadle.rl.episodes.turns import Branch, Context, Turn, branches_of
from treadle.sampling.sampler import Request, Submit

T = TypeVar("T")


@dataclass
class Episode:
    """One rollout: the turns that the model took, which share one reward."""

    prompt: Prompt
    turns: list[Turn] = field(default_factory=list)  # in the order in which they ended
    messages: list[dict[str, Any]] = field(default_factory=list)  # all after the prompt, for rewards and the log
    truncated: bool = False  # it ran into one of the recipe's limits
    environment: Any = None
    own_reward: float = math.nan  # the agent's or the environment's
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(int))  # for the runner's metrics
    error: str | None = None  # why it cannot be scored
    notices: dict[str, str] = field(default_factory=dict)  # by topic. The user is told of each once in a run
    prefill: str = ""  # the opening think tag, if the prompt for the last turn supplied it

    @property
    def branches(self) -> list[Branch]:
        return branches_of(self.turns)

    @property
    def tokens(self) -> list[int]:
        """The tokens of each branch from its first turn on, one branch after another."""
        return [token for branch in self.branches for token in branch.tokens]

    @property
    def sampled(self) -> int:
        """The number of sampled tokens."""
        return sum(len(turn.completion.tokens) for turn in self.turns)

    @property
    def completion(self) -> Any:
        """The completion as rewards get it: text after a raw prompt, and otherwise a list of messages."""
        if self.prompt.is_raw:
            return "".join(message["content"] for message in self.messages)
        return self.messages


class Runner(Protocol):
    """What plays episodes: the recipe's tools, or the user's agent."""

    reward: str | None  # the name of the reward that episodes bring with them

    async def run(self, prompt: Prompt, context: Sequence[int], count: int, seed: int, submit: Submit) -> list[Episode]:
        """Return `count` episodes of a row, whose prompt has the tokens `context`. Pass on the sampler's errors."""

    def describe(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Return its own metrics of some episodes."""

    def close(self) -> None: ...


def request_for(context: Context, request: Request) -> Request:
    """Return the request with the context as its prompt. Every turn of every episode is asked for through this."""
    return replace(request, prompt=context.ids, media=context.media, routes_from=context.routes_from)


async def all_or_none(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Await them together. If one fails, cancel the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def logged_message(role: str, content: str, calls: Sequence[ToolCall] = ()) -> dict[str, Any]:
    """Return a message as rewards get it."""
    message: dict[str, Any] = {"role": role, "content": content}
    if calls:
        functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return message


def seed_of(*parts: object) -> int:
    """Return a 62-bit hash of the parts, which is wide enough that two requests' completions never share a seed."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 2
