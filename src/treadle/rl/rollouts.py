"""Episodes of a row's own prompt: one turn, or as many as the recipe's tools and environment lead to."""

import asyncio
import copy
import functools
import itertools
import math
import traceback
from collections.abc import Sequence
from dataclasses import replace

from treadle.data.chat.encoder import Encoder
from treadle.data.chat.tool_calls import ToolCallParser
from treadle.data.formats.prompt_rows import Prompt
from treadle.data.messages.conversation import Conversation, Message, ToolCall
from treadle.data.rows import BadRow, replace_surrogates
from treadle.recipe.sections.rl import RolloutSettings
from treadle.rl.episodes.continuation import ContextEncoder
from treadle.rl.episodes.episode import Episode, all_or_none, logged_message, request_for, seed_of
from treadle.rl.episodes.turns import Context, Turn
from treadle.rl.tools import Function, RolloutTools
from treadle.runtime.errors import first_line
from treadle.runtime.timed_calls import call
from treadle.sampling.detokenizer import Detokenizer
from treadle.sampling.sampler import Completion, Request, SamplingParams, Submit
from treadle.serving.answers.splitting import Piece, TurnSplitter


class RolloutRunner:
    """Runs episodes: it samples a turn, calls the tools that the turn asks for, and samples again."""

    def __init__(self, settings: RolloutSettings, encoder: Encoder, tools: RolloutTools, max_length: int) -> None:
        """`max_length` is the most tokens in a prompt with its completion."""
        self.settings = settings
        self.encoder = encoder
        self.tools = tools
        self.max_length = max_length
        self.reward = tools.reward
        self.params = SamplingParams.from_settings(settings)
        self.parser = ToolCallParser.of(encoder, tools.row_spec.tools) if tools.row_spec.tools else None
        self.contexts = ContextEncoder(encoder)

    async def run(self, prompt: Prompt, context: Sequence[int], count: int, seed: int, submit: Submit) -> list[Episode]:
        """Return `count` episodes of a prompt. Without an environment, they are submitted before the first `await`."""
        episodes = [Episode(prompt) for _ in range(count)]
        starts: list[Context | None] = [self._first_context(prompt, context)] * count
        if self.tools.factory:
            starts = await asyncio.gather(*map(self._reset, episodes, starts))
        ready = [(episode, start) for episode, start in zip(episodes, starts, strict=True) if start is not None]
        group = f"{seed:x}" if self.parser else None

        # Neighbours with the same prompt share one request, so that it is read once.
        submitted = []
        for _, same in itertools.groupby(range(len(ready)), key=lambda index: ready[index][1].added):
            first, *others = same
            request = self._request(ready[first][1], self.settings.max_completion_length, seed + first, group)
            submitted.append(submit(replace(request, count=1 + len(others))))
        first_turns = itertools.chain(*await all_or_none(submitted))

        await all_or_none(
            self._finish(episode, start, completion, seed + index, group, submit)
            for index, ((episode, start), completion) in enumerate(zip(ready, first_turns, strict=True))
        )
        return episodes

    def describe(self, episodes: Sequence[Episode]) -> dict[str, float]:
        if not self.parser:
            return {}
        calls = sum(episode.counts["calls"] for episode in episodes)
        return {
            "tools/call_frequency": calls / len(episodes),
            "tools/failure_frequency": sum(episode.counts["failed calls"] for episode in episodes) / max(1, calls),
            "tools/branches": sum(len(episode.branches) for episode in episodes) / len(episodes),
        }

    def close(self) -> None:
        pass

    def _first_context(self, prompt: Prompt, ids: Sequence[int]) -> Context:
        if not self.parser:  # nothing will extend it
            return Context(None, ids, prompt.media)
        return self.contexts.context_of(prompt.content, (), lambda: (list(ids), prompt.media))

    def _request(self, context: Context, max_tokens: int, seed: int, group: str | None) -> Request:
        request = Request((), max_tokens, seed, params=self.params, stop_ids=self.encoder.stop_ids, episode=group)
        return request_for(context, request)

    async def _reset(self, episode: Episode, start: Context | None) -> Context | None:
        """Give the episode a new environment, whose `reset` may add text to the prompt. Return None if that fails."""
        assert self.tools.factory
        try:
            episode.environment = await call(self.tools.factory, {}, self.settings.tool_timeout)
            row = copy.deepcopy({**episode.prompt.row, "prompt": episode.prompt.for_rewards})  # it may change them
            observation = await call(episode.environment.reset, row, self.settings.tool_timeout)
            if not observation:
                return start
            episode.prompt = episode.prompt.extended(observation)
            ids = self.encoder.prompt_ids(episode.prompt.content)
            if len(ids) + self.settings.max_completion_length > self.max_length:
                raise BadRow("with the text from reset, data.max_length leaves no room for the completion; raise it")
            return self._first_context(episode.prompt, ids)
        except Exception:
            episode.error = f"The environment could not be reset:\n{traceback.format_exc().rstrip()}"
            return None

    async def _finish(
        self, episode: Episode, start: Context, completion: Completion, seed: int, group: str | None, submit: Submit
    ) -> None:
        """Run an episode from its first turn to its end."""
        functions = self.tools.of(episode.environment)
        conversation = episode.prompt.content
        context = start
        for iteration in itertools.count():
            answer = self._add_turn(episode, context, completion)
            if not answer.calls or iteration == self.settings.max_tool_calling_iterations:
                break
            assert isinstance(conversation, Conversation)
            # In order, since they may have side effects.
            results = [await self._call_tool(functions, tool_call, episode) for tool_call in answer.calls]
            conversation = replace(conversation, messages=(*conversation.messages, answer, *results))
            encode = functools.partial(self.encoder.encode_prompt, conversation)
            try:
                context = await asyncio.to_thread(self.contexts.context_of, conversation, episode.turns, encode)
            except BadRow:  # a template may refuse two calls in one turn
                break
            # A template that drops earlier reasoning makes the context shorter, which must not extend the budget.
            room = self.settings.max_completion_length - max(len(context) - len(start), episode.sampled)
            if room < 1:
                break
            episode.messages += [{"role": "tool", "name": one.name, "content": one.content} for one in results]
            (completion,) = await submit(self._request(context, room, seed_of(seed, iteration), group))
        if self.tools.reward:
            await self._get_reward(episode)

    def _add_turn(self, episode: Episode, context: Context, completion: Completion) -> Message:
        """Add a sampled turn to the episode, and return it as a message."""
        prompt = context.ids
        if self.parser and not completion.truncated:
            content, calls = self.parser.parse(completion.tokens, prompt)
        else:
            content = self.encoder.reasoning.decode(completion.tokens)
            calls = ()
        episode.prefill = self.encoder.reasoning.prefill(prompt)
        answer = self._with_calls(completion, calls, bool(episode.prefill)) if calls else Message("assistant", content)
        episode.turns.append(Turn(context, completion, answer))
        episode.messages.append(logged_message("assistant", content, calls))
        episode.truncated = completion.truncated or bool(calls)  # until another turn has ended
        return answer

    def _with_calls(self, completion: Completion, calls: tuple[ToolCall, ...], opened: bool) -> Message:
        """Return a turn as a server would, with its reasoning apart. `opened` says that the prompt began that."""
        assert self.parser
        splitter = TurnSplitter(self.encoder.reasoning, opened, self.parser.opening)
        detokenizer = Detokenizer(self.encoder.tokenizer)
        for token in completion.before_stop:
            splitter.add(Piece(detokenizer.add(token), self.encoder.reasoning.special.get(token, "")))
        reasoning = splitter.reasoning.take()
        return Message("assistant", splitter.content.take(), reasoning=reasoning, calls=calls)

    async def _call_tool(self, functions: dict[str, Function], tool_call: ToolCall, episode: Episode) -> Message:
        """Return the tool's result or its error, as the message that the model reads."""
        episode.counts["calls"] += 1
        try:
            if tool_call.name not in functions:
                raise LookupError(f"there is no tool {tool_call.name}; there are {', '.join(functions)}")
            result = str(await call(functions[tool_call.name], tool_call.arguments, self.settings.tool_timeout))
        except Exception as error:
            episode.counts["failed calls"] += 1
            result = f"{type(error).__name__}: {first_line(error)}"
        return Message("tool", replace_surrogates(result), name=tool_call.name, call_id=tool_call.id)

    async def _get_reward(self, episode: Episode) -> None:
        try:
            reward = await call(episode.environment.get_reward, {}, self.settings.reward_timeout)
            if reward is not None and math.isinf(float(reward)):
                raise ValueError("the reward is infinite")
            episode.own_reward = math.nan if reward is None else float(reward)
        except Exception:
            episode.error = f"{self.tools.reward}.get_reward failed:\n{traceback.format_exc().rstrip()}"
