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
from treadle.data.chat.tool_calls import ToolCallParser
from treadle.data.formats.prompt_rows import Prompt
from treadle.data.messages.conversation import ToolCall
from treadle.data.rows import BadRow, replace_surrogates
from treadle.recipe.sections.rl import RolloutSettings
from treadle.rl.tools import Function, RolloutTools
from treadle.runtime.errors import first_line
from treadle.runtime.timed_calls import call
from treadle.sampling.sampler import Completion, Request, SamplingParams

Submit = Callable[[Request], Awaitable[list[Completion]]]


@dataclass
class Episode:
    """One rollout of a prompt: the model's turns, and the results of the tools that it called between them."""

    prompt: Prompt
    context: Sequence[int]  # the prompt's tokens
    tokens: list[int] = field(default_factory=list)  # all that follows them
    sampled: list[bool] = field(default_factory=list)  # for each of these; the others are tools' results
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
        """The completion as rewards get it: text after a raw prompt, and otherwise a list of messages."""
        if isinstance(self.prompt.content, str):
            return "".join(message["content"] for message in self.messages)
        return self.messages


def seed_of(*parts: object) -> int:
    """Return a 62-bit hash of the parts, which is wide enough that two requests' completions never share a seed."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 2


class RolloutRunner:
    """Runs episodes: it samples a turn, calls the tools that the turn asks for, and samples again."""

    def __init__(self, settings: RolloutSettings, encoder: Encoder, tools: RolloutTools, max_length: int) -> None:
        """`max_length` is the most tokens in a prompt with its completion."""
        self.settings = settings
        self.encoder = encoder
        self.tools = tools
        self.max_length = max_length
        self.params = SamplingParams.from_settings(settings)
        self.parser = ToolCallParser.of(encoder, tools.row_spec.tools) if tools.row_spec.tools else None

    async def run(self, prompt: Prompt, context: Sequence[int], count: int, seed: int, submit: Submit) -> list[Episode]:
        """Return `count` episodes of a prompt. Without an environment, they are submitted before the first `await`."""
        episodes = [Episode(prompt, context) for _ in range(count)]
        if self.tools.factory:
            await asyncio.gather(*map(self._reset, episodes))
        ready = [episode for episode in episodes if not episode.error]

        # Neighbours with the same prompt share one request, so that it is read once.
        submitted = []
        for shared_context, group in itertools.groupby(enumerate(ready), key=lambda pair: pair[1].context):
            indices = [index for index, _ in group]
            request = Request(
                shared_context,
                max_tokens=self.settings.max_completion_length,
                seed=seed + indices[0],
                count=len(indices),
                params=self.params,
                stop_ids=self.encoder.stop_ids,
                media=prompt.media,
                keep_cache=bool(self.parser),
            )
            submitted.append(submit(request))
        first_turns = itertools.chain(*await asyncio.gather(*submitted))

        tasks = [
            asyncio.ensure_future(self._finish(episode, turn, seed + index, submit))
            for index, (episode, turn) in enumerate(zip(ready, first_turns, strict=True))
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return episodes

    async def _reset(self, episode: Episode) -> None:
        """Give the episode a new environment, whose `reset` may add text to the prompt."""
        assert self.tools.factory
        try:
            episode.environment = await call(self.tools.factory, {}, self.settings.tool_timeout)
            row = copy.deepcopy({**episode.prompt.row, "prompt": episode.prompt.for_rewards})  # it may change them
            observation = await call(episode.environment.reset, row, self.settings.tool_timeout)
            if observation:
                episode.prompt = episode.prompt.extended(observation)
                context = self.encoder.prompt_ids(episode.prompt.content)
                if len(context) + self.settings.max_completion_length > self.max_length:
                    raise BadRow(
                        "with the text from reset, data.max_length leaves no room for the completion; raise it"
                    )
                episode.context = context
        except Exception:
            episode.error = f"The environment could not be reset:\n{traceback.format_exc().rstrip()}"

    async def _finish(self, episode: Episode, turn: Completion, seed: int, submit: Submit) -> None:
        """Run an episode from its first turn to its end."""
        functions = self.tools.of(episode.environment)
        for iteration in itertools.count():
            calls = self._add_turn(episode, turn)
            if not self.parser or not calls or iteration == self.settings.max_tool_calling_iterations:
                break
            # In order, since they may have side effects.
            results = [await self._call_tool(functions, tool_call, episode) for tool_call in calls]
            try:
                tokens = self.parser.encode_results(calls, results)
            except BadRow:  # a template may refuse two calls in one turn
                break
            room = self.settings.max_completion_length - len(episode.tokens) - len(tokens)
            if room < 1:
                break
            cached_prefix = len(episode.context) + len(episode.tokens)
            episode.tokens += tokens
            episode.sampled += [False] * len(tokens)
            for tool_call, result in zip(calls, results, strict=True):
                episode.messages.append({"role": "tool", "name": tool_call.name, "content": result})
            request = Request(
                [*episode.context, *episode.tokens],
                max_tokens=room,
                seed=seed_of(seed, iteration),
                params=self.params,
                stop_ids=self.encoder.stop_ids,
                media=episode.prompt.media,
                keep_cache=True,
                cached_prefix=cached_prefix,
            )
            (turn,) = await submit(request)
        if self.tools.reward:
            await self._get_reward(episode)

    def _add_turn(self, episode: Episode, turn: Completion) -> tuple[ToolCall, ...]:
        """Append a sampled turn to the episode, and return its tool calls."""
        prompt = [*episode.context, *episode.tokens]
        if self.parser and not turn.truncated:
            content, calls = self.parser.parse(turn.tokens, prompt)
        else:
            content = self.encoder.reasoning.decode(turn.tokens)
            calls = ()
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if calls:
            functions = [{"name": tool_call.name, "arguments": tool_call.arguments} for tool_call in calls]
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        episode.messages.append(message)
        episode.prefill = self.encoder.reasoning.prefill(prompt)
        episode.tokens += turn.tokens
        episode.sampled += [True] * len(turn.tokens)
        episode.log_probs += turn.log_probs
        episode.truncated = turn.truncated or bool(calls)  # until another turn has ended
        return calls

    async def _call_tool(self, functions: dict[str, Function], tool_call: ToolCall, episode: Episode) -> str:
        """Return the tool's result or its error, as the text that the model reads."""
        episode.calls += 1
        try:
            if tool_call.name not in functions:
                raise LookupError(f"there is no tool {tool_call.name}; there are {', '.join(functions)}")
            result = str(await call(functions[tool_call.name], tool_call.arguments, self.settings.tool_timeout))
        except Exception as error:
            episode.failed_calls += 1
            result = f"{type(error).__name__}: {first_line(error)}"
        return replace_surrogates(result)

    async def _get_reward(self, episode: Episode) -> None:
        try:
            reward = await call(episode.environment.get_reward, {}, self.settings.reward_timeout)
            if reward is not None and math.isinf(float(reward)):
                raise ValueError("the reward is infinite")
            episode.own_reward = math.nan if reward is None else float(reward)
        except Exception:
            episode.error = f"{self.tools.reward}.get_reward failed:\n{traceback.format_exc().rstrip()}"
