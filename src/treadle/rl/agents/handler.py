"""What stands behind one episode's address. It decides the tokens and settings of each call, and records its turns."""

import array
import asyncio
import functools
import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from treadle.data.chat.template_messages import MessageFormat
from treadle.data.formats.prompt_rows import plain_messages
from treadle.data.messages.conversation import Conversation, Message
from treadle.data.rows import BadRow
from treadle.recipe.sections.rl import RolloutSettings
from treadle.rl.episodes.continuation import ContextEncoder
from treadle.rl.episodes.episode import Episode, logged_message, request_for, seed_of
from treadle.rl.episodes.turns import Context, Turn
from treadle.runtime.errors import InputError
from treadle.sampling.sampler import Completion, Request, SamplingParams, Submit
from treadle.serving.calls import Call
from treadle.serving.errors import ApiError, invalid
from treadle.serving.handler import Handler
from treadle.serving.served_model import ServedModel


@dataclass(frozen=True)
class AgentPolicy:
    """What all episodes' handlers share."""

    model: ServedModel
    contexts: ContextEncoder
    settings: RolloutSettings
    takes_media: bool  # the sampler does


class EpisodeHandler(Handler):
    """Answers one episode's calls with the recipe's sampling settings, within the recipe's limits."""

    def __init__(self, policy: AgentPolicy, episode: Episode, seed: int, group: str, submit: Submit) -> None:
        """`group` is the same for episodes whose prompts begin alike."""
        super().__init__(policy.model, self._sample)
        self.fault: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()  # the sampler's
        self._policy = policy
        self._episode = episode
        self._seed = seed
        self._group = group
        self._submit_to_sampler = submit
        self._contexts: dict[Call, Context] = {}
        self._asked: Counter[bytes] = Counter()  # how often each prompt has come, by its digest
        self._sampling: set[asyncio.Future[list[Completion]]] = set()
        self._closed = False

    @property
    def is_waiting(self) -> bool:
        """Whether the sampler has one of the episode's calls."""
        return bool(self._sampling)

    def close(self) -> None:
        """End the episode. Calls that are under way are dropped, since the reward cannot depend on their answers."""
        self._closed = True
        for future in self._sampling:
            future.cancel()

    async def prepare(self, call: Call) -> Request:
        settings = self._policy.settings
        self._note_ignored_settings(call)
        if self._episode.counts["calls"] + call.count > settings.agent_max_calls:
            self._episode.truncated = True
            message = f"An episode may have {settings.agent_max_calls} completions, which is objective.agent_max_calls"
            raise ApiError(400, message, code="episode_call_limit")
        self._episode.counts["calls"] += call.count
        try:
            context = await asyncio.to_thread(self._context_of, call, list(self._episode.turns))
            # With a limit of one token, this refuses only a prompt that leaves no room at all.
            request = self.model.request(replace(call, max_tokens=1), context.ids, context.media)
        except ApiError as refusal:
            self._episode.truncated |= refusal.code == "context_length_exceeded"
            raise
        if call_start := request.prompt[len(context) :]:  # `tool_choice` has begun the answer, and that is not trained
            context = context.extended(call_start)
        self._contexts[call] = context

        max_tokens = min(settings.max_completion_length, self.model.max_length - len(context))
        if call.max_tokens is not None:
            max_tokens = min(max_tokens, call.max_tokens)
        request = replace(
            request_for(context, request),
            max_tokens=max_tokens,
            params=SamplingParams.from_settings(settings),
            score_prompt=request.score_prompt or not max_tokens,
            episode=self._group,
        )
        return replace(request, seed=self._seed_for(request))

    def record(
        self, call: Call, request: Request, completions: Sequence[Completion], messages: Sequence[Message]
    ) -> None:
        context = self._contexts.pop(call)
        episode = self._episode
        if self._closed or not request.max_tokens:
            return
        if episode.turns:
            episode.messages += self._new_messages(call, context)
        elif episode.prompt.for_rewards is None:
            whole = _logged(call.prompt.messages) if isinstance(call.prompt, Conversation) else call.prompt
            episode.prompt = replace(episode.prompt, for_rewards=whole)
        episode.messages += _logged(messages)
        for completion, message in zip(completions, messages, strict=True):
            episode.turns.append(Turn(context, completion, message))
            episode.truncated |= completion.truncated and request.max_tokens != call.max_tokens

    def _context_of(self, call: Call, turns: Sequence[Turn]) -> Context:
        if isinstance(call.prompt, Conversation) and call.prompt.media and not self._policy.takes_media:
            raise invalid(call.prompt_key, "it has media, and a server at sampler.url is sent tokens only")
        encode = functools.partial(self.model.encode, call.prompt, call.prompt_key)
        try:
            return self._policy.contexts.context_of(call.prompt, turns, encode)
        except (BadRow, RecursionError) as problem:
            raise invalid(call.prompt_key, str(problem)) from None

    def _seed_for(self, request: Request) -> int:
        """Return a seed from the prompt and how often it has come, so that the order of other calls does not matter."""
        media = "".join(item.digest for item in request.media)
        digest = hashlib.sha256(array.array("i", request.prompt).tobytes() + media.encode()).digest()
        self._asked[digest] += 1
        return seed_of(self._seed, digest, self._asked[digest])

    async def _sample(self, request: Request) -> list[Completion]:
        """Return the sampler's answer. If it fails, that goes to `fault`, whatever the agent makes of its own error."""
        if self._closed:
            raise ApiError(404, "This episode has ended")
        # A stream gets its tokens only at the end. An agent that stopped reading would act on unrecorded ones.
        future = asyncio.ensure_future(self._submit_to_sampler(replace(request, on_tokens=None)))
        self._sampling.add(future)
        try:
            return await future
        except asyncio.CancelledError:
            self._episode.counts["dropped"] += 1
            raise
        except Exception as error:
            if not self.fault.done() and not isinstance(error, InputError):  # a refused call is the agent's own 400
                self.fault.set_result(error)
            raise
        finally:
            self._sampling.discard(future)

    def _note_ignored_settings(self, call: Call) -> None:
        used = SamplingParams.from_settings(self._policy.settings)
        names = [
            one.name
            for one in fields(used)
            if getattr(call.params, one.name) not in (one.default, getattr(used, one.name))
        ]
        if call.seed is not None:
            names.append("seed")
        if names:
            self._episode.notices["settings"] = (
                f"The agent's calls set {' and '.join(names)}. Training needs samples of the policy itself, so they "
                f"are drawn with the recipe's settings instead, at objective.temperature: {used.temperature:g}."
            )

    def _new_messages(self, call: Call, context: Context) -> list[dict[str, Any]]:
        """Return what a call says after the model's last turn in it."""
        if isinstance(call.prompt, Conversation):
            messages = call.prompt.messages
            start = max((index + 1 for index, one in enumerate(messages) if one.role == "assistant"), default=0)
            return _logged(messages[start:])
        return [logged_message("user", self.model.encoder.tokenizer.decode(context.added))]


def _logged(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Return messages as rewards get them, each with its reasoning in a think block."""
    with_reasoning = [replace(message, content=MessageFormat().content(message)) for message in messages]
    pairs = zip(plain_messages(with_reasoning), messages, strict=True)
    return [logged_message(plain["role"], plain["content"], message.calls) for plain, message in pairs]
