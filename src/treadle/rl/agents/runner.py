"""Playing episodes with the user's agent: a process and a private address for each, on one loopback server."""

import asyncio
import secrets
import sys
import time
from collections.abc import Sequence
from typing import Any

from treadle.data.chat.encoder import Encoder
from treadle.data.formats.prompt_rows import Prompt
from treadle.data.formats.prompting import Prompting
from treadle.recipe.sections.rl import RolloutSettings
from treadle.recipe.settings import Recipe
from treadle.rl.agents.handler import AgentPolicy, EpisodeHandler
from treadle.rl.agents.workers import AgentConfig, AgentWorkers, Outcome
from treadle.rl.episodes.continuation import ContextEncoder
from treadle.rl.episodes.episode import Episode, all_or_none, seed_of
from treadle.rl.rewards.functions import name_of
from treadle.runtime import event_loop
from treadle.runtime.workers.worker import WorkerLost
from treadle.sampling.sampler import Submit
from treadle.serving.app import create_app
from treadle.serving.errors import ApiError
from treadle.serving.limits import Limits
from treadle.serving.served_model import ServedModel
from treadle.serving.server import Server, listen

TICK = 0.25  # seconds between two looks at an episode's clock, unless its time-out is so short that it needs more
# A long queue or a training step is no fault of the agent that waits for it, so it gets no 429 and no time-out.
LIMITS = Limits(requests=sys.maxsize, body_bytes=256 << 20, keep_alive_seconds=0.5)
NO_ANSWER = (
    "The agent has ended an episode without an answer from the model, so there is nothing to train in it. "
    "Does its client use base_url, and do its prompts fit in data.max_length?"
)


class AgentRunner:
    """A `Runner` for `objective.agent`."""

    def __init__(
        self, recipe: Recipe, settings: RolloutSettings, encoder: Encoder, rows: Sequence[Prompt], max_length: int
    ) -> None:
        """Raise InputError if the agent cannot be imported, or cannot take these rows."""
        assert settings.agent
        self.settings = settings
        self.reward: str | None = name_of(settings.agent)
        prompting = Prompting.of(recipe.data)
        model = ServedModel(encoder, max_length, prompting=prompting, limits=LIMITS, length_setting="data.max_length")
        self._policy = AgentPolicy(model, ContextEncoder(encoder), settings, takes_media=not recipe.sampler.url)
        self._handlers: dict[str, EpisodeHandler] = {}  # by the secret part of their address
        columns = list(dict.fromkeys(tuple(row.row) for row in rows))
        self._workers = AgentWorkers(AgentConfig(settings.agent, columns), settings.agent_num_workers)
        self._server = event_loop.submit(Server.start(create_app(self._handler_at), listen("127.0.0.1", 0))).result()

    async def run(self, prompt: Prompt, context: Sequence[int], count: int, seed: int, submit: Submit) -> list[Episode]:
        return await all_or_none(
            self._play(Episode(prompt), seed_of(seed, index), f"{seed:x}", submit) for index in range(count)
        )

    def describe(self, episodes: Sequence[Episode]) -> dict[str, float]:
        return {
            "agent/calls": sum(len(episode.turns) for episode in episodes) / len(episodes),
            "agent/branches": sum(len(episode.branches) for episode in episodes) / len(episodes),
            "agent/dropped_calls": sum(episode.counts["dropped"] for episode in episodes),
            "agent/seconds": sum(episode.counts["seconds"] for episode in episodes) / len(episodes),
            "agent/failures": sum(bool(episode.error) for episode in episodes),
            "agent/timeouts": sum(episode.counts["timeouts"] for episode in episodes),
        }

    def close(self) -> None:
        self._workers.close()
        event_loop.submit(self._server.close()).result()

    def _handler_at(self, secret: str) -> EpisodeHandler:
        if secret not in self._handlers:
            message = "No episode is under way at this address. Each has its own base_url, and so needs its own client"
            raise ApiError(404, message, code="model_not_found")
        return self._handlers[secret]

    async def _play(self, episode: Episode, seed: int, group: str, submit: Submit) -> Episode:
        async with self._workers.lease() as worker:
            secret = secrets.token_hex(16)
            handler = self._handlers[secret] = EpisodeHandler(self._policy, episode, seed, group, submit)
            base_url = f"{self._server.url}/{secret}/v1"
            playing = asyncio.wrap_future(worker.call("play", base_url, episode.prompt.row, seed))
            try:
                outcome = await self._outcome(playing, handler, episode)
            finally:
                del self._handlers[secret]
                handler.close()
                if not playing.cancel():
                    playing.exception()  # or asyncio would report it as never retrieved
            if not outcome.error:
                self._workers.keep(worker)
        if not episode.turns and not outcome.error:
            outcome = Outcome(error=NO_ANSWER)
        episode.own_reward = outcome.reward
        episode.error = outcome.error
        return episode

    async def _outcome(self, playing: asyncio.Future[Outcome], handler: EpisodeHandler, episode: Episode) -> Outcome:
        """Wait for the agent. Its clock stands while it waits for the sampler, whose failure is raised."""
        timeout = self.settings.agent_timeout
        tick = min(TICK, timeout / 10)
        endings: list[asyncio.Future[Any]] = [playing, handler.fault]
        while not playing.done():
            if episode.counts["seconds"] >= timeout:
                episode.counts["timeouts"] = 1
                return Outcome(error=self._describe_timeout())
            start = time.monotonic()
            await asyncio.wait(endings, timeout=tick, return_when=asyncio.FIRST_COMPLETED)
            if handler.fault.done():
                raise handler.fault.result()
            if not handler.is_waiting:
                # A tick is longer only if this process was held up, and could not have answered a call.
                episode.counts["seconds"] += min(tick, time.monotonic() - start)
        try:
            return playing.result()
        except WorkerLost as lost:
            return Outcome(error=f"The agent failed: {lost}.")

    def _describe_timeout(self) -> str:
        text = f"The agent had not returned after objective.agent_timeout, {self.settings.agent_timeout:g} seconds."
        if threads := self._workers.missing_threads:
            text += (
                f" Importing it started threads that an episode's process does not have: {', '.join(threads[:3])}."
                " If it waits for one of them, start that from the agent's function instead."
            )
        return text
