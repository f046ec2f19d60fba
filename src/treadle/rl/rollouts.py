"""Sampling a prompt's episodes. Each is one growing list of token ids: sampled text is never tokenised again."""

import asyncio
import copy
import hashlib
import itertools
import math
import traceback
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.data.chat.encoder import Encoder
from treadle.data.chat.tool_calls import Dialect
from treadle.data.formats.prompt_rows import Prompt
from treadle.data.messages.conversation import ToolCall
from treadle.data.rows import BadRow, mended
from treadle.recipe.sections.rl import RolloutSettings
from treadle.rl.tools import Function, Toolbox
from treadle.runtime.errors import first_line
from treadle.runtime.user_calls import call
from treadle.sampling.sampler import Completion, Request, SamplingParams

Submit = Callable[[Request], Awaitable[list[Completion]]]


@dataclass
class Episode:
    prompt: Prompt
    context: Sequence[int]  # the prompt's tokens
    tokens: list[int] = field(default_factory=list)  # all that follows them
    sampled: list[bool] = field(default_factory=list)  # for each of these. The others are tools' results
    log_probs: list[float] = field(default_factory=list)  # of the sampled ones
    truncated: bool = False
    messages: list[dict[str, Any]] = field(default_factory=list)
    environment: Any = None
    own_reward: float = math.nan  # the environment's
    calls: int = 0
    failed_calls: int = 0
    error: str | None = None  # why it cannot be scored
    prefill: str = ""  # the opening think tag, if the prompt for the last turn supplied it

    @property
    def completion(self) -> Any:
        """As rewards get it."""
        return "".join(m["content"] for m in self.messages) if isinstance(self.prompt.asked, str) else self.messages


def seed_of(*parts: object) -> int:
    """Wide enough that the seeds of two requests' completions never meet."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 2


class RolloutRunner:
    def __init__(self, settings: RolloutSettings, encoder: Encoder, toolbox: Toolbox, length: int) -> None:
        """`length` is the most tokens in a prompt and its completion."""
        self.settings = settings
        self.encoder = encoder
        self.toolbox = toolbox
        self.length = length
        self.params = SamplingParams.from_settings(settings)
        self.dialect = Dialect.of(encoder, toolbox.asking.tools) if toolbox.asking.tools else None

    async def play(
        self, prompt: Prompt, context: Sequence[int], count: int, seed: int, submit: Submit
    ) -> list[Episode]:
        """Without an environment, the request is submitted before anything is awaited."""
        episodes = [Episode(prompt, context) for _ in range(count)]
        if self.toolbox.factory:
            await asyncio.gather(*map(self._reset, episodes))
        ready = [episode for episode in episodes if not episode.error]
        turns = []
        for shared, run in itertools.groupby(enumerate(ready), key=lambda pair: pair[1].context):
            indices = [index for index, _ in run]
            request = Request(
                shared,
                max_tokens=self.settings.max_completion_length,
                seed=seed + indices[0],
                count=len(indices),
                params=self.params,
                stop_ids=self.encoder.stop_ids,
                media=prompt.media,
                keep_cache=bool(self.dialect),
            )
            turns.append(submit(request))
        firsts = itertools.chain(*await asyncio.gather(*turns))
        rest = [
            asyncio.ensure_future(self._go_on(episode, first, seed + index, submit))
            for index, (episode, first) in enumerate(zip(ready, firsts, strict=True))
        ]
        try:
            await asyncio.gather(*rest)
        finally:
            for task in rest:
                task.cancel()
        return episodes

    async def _reset(self, episode: Episode) -> None:
        assert self.toolbox.factory
        try:
            episode.environment = await call(self.toolbox.factory, {}, self.settings.tool_timeout)
            row = copy.deepcopy({**episode.prompt.row, "prompt": episode.prompt.shown})  # it may change them
            if more := await call(episode.environment.reset, row, self.settings.tool_timeout):
                episode.prompt = episode.prompt.extended(more)
                context = self.encoder.prompt_ids(episode.prompt.asked)
                if len(context) + self.settings.max_completion_length > self.length:
                    raise BadRow(
                        "with the text from reset, data.max_length leaves no room for the completion; raise it"
                    )
                episode.context = context
        except Exception:
            episode.error = f"The environment could not be reset:\n{traceback.format_exc().rstrip()}"

    async def _go_on(self, episode: Episode, turn: Completion, seed: int, submit: Submit) -> None:
        limit = self.settings.max_completion_length
        tools = self.toolbox.of(episode.environment)
        for rounds in itertools.count():
            prompt = [*episode.context, *episode.tokens]
            episode.prefill = self.encoder.reasoning.prefill(prompt)
            said = self.encoder.reasoning.decode(turn.tokens)
            calls: tuple[ToolCall, ...] = ()
            if self.dialect and not turn.truncated:
                said, calls = self.dialect.read(turn.tokens, prompt)
            episode.tokens += turn.tokens
            episode.sampled += [True] * len(turn.tokens)
            episode.log_probs += turn.log_probs
            spelt = [{"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
            episode.messages.append({"role": "assistant", "content": said, **({"tool_calls": spelt} if calls else {})})
            episode.truncated = turn.truncated or bool(calls)  # until another turn has ended
            if not self.dialect or not calls or rounds == self.settings.max_tool_calling_iterations:
                break
            results = [await self._use(tools, one, episode) for one in calls]  # in order, since they may have effects
            try:
                tokens = self.dialect.results(calls, results)
            except BadRow:  # a template may refuse two calls in one turn
                break
            if (room := limit - len(episode.tokens) - len(tokens)) < 1:
                break
            known = len(episode.context) + len(episode.tokens)
            episode.tokens += tokens
            episode.sampled += [False] * len(tokens)
            episode.messages += [
                {"role": "tool", "name": c.name, "content": r} for c, r in zip(calls, results, strict=True)
            ]
            request = Request(
                [*episode.context, *episode.tokens],
                max_tokens=room,
                seed=seed_of(seed, rounds),
                params=self.params,
                stop_ids=self.encoder.stop_ids,
                media=episode.prompt.media,
                keep_cache=True,
                cached_prefix=known,
            )
            (turn,) = await submit(request)
        if self.toolbox.reward:
            try:
                reward = await call(episode.environment.get_reward, {}, self.settings.reward_timeout)
                if reward is not None and math.isinf(float(reward)):
                    raise ValueError("the reward is infinite")
                episode.own_reward = math.nan if reward is None else float(reward)
            except Exception:
                episode.error = f"{self.toolbox.reward}.get_reward failed:\n{traceback.format_exc().rstrip()}"

    async def _use(self, tools: dict[str, Function], one: ToolCall, episode: Episode) -> str:
        episode.calls += 1
        try:
            if one.name not in tools:
                raise LookupError(f"there is no tool {one.name}; there are {', '.join(tools)}")
            result = str(await call(tools[one.name], one.arguments, self.settings.tool_timeout))
        except Exception as error:
            episode.failed_calls += 1
            result = f"{type(error).__name__}: {first_line(error)}"
        return mended(result)
