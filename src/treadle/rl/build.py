"""Building the source of a run that samples its own data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from treadle import serving
from treadle.data.chat.encoder import Encoder
from treadle.data.formats.prompt_rows import Prompt
from treadle.data.media.loader import MediaLoader
from treadle.data.packing.packer import Packer
from treadle.data.sources.prepare import PreparedData
from treadle.models.probe import ModelTraits
from treadle.models.weights.source_model import SourceModel
from treadle.objectives.objective import Scorer
from treadle.parallel.mesh import Mesh
from treadle.parallel.shard import Shard
from treadle.recipe.sections.rl import RolloutSettings
from treadle.recipe.settings import Recipe
from treadle.rl.agreement import AgreementCheck
from treadle.rl.episodes.episode import Runner
from treadle.rl.producer import Producer
from treadle.rl.rewards.scoring import Rewards
from treadle.rl.rollouts import RolloutRunner
from treadle.rl.source import RlSource
from treadle.rl.tools import RolloutTools
from treadle.sampling.builtin import BuiltinSampler, SamplerConfig
from treadle.sampling.engine.cache.automatic import automatic_size
from treadle.sampling.process import ProcessSampler
from treadle.sampling.sampler import SamplingParams, SyncedSampler
from treadle.sampling.vllm.client import VllmSampler
from treadle.sampling.weight_gather import WeightGatherer


@dataclass(frozen=True)
class RolloutData:
    """The prompts of a run, and what encodes them."""

    train: PreparedData
    held_out: PreparedData | None
    encoder: Encoder
    loader: MediaLoader
    has_media: bool
    max_length: int  # of a prompt with its completion
    total_steps: int


@dataclass(frozen=True)
class RolloutModel:
    """What rollouts need of the model that is trained."""

    source: SourceModel
    traits: ModelTraits
    mesh: Mesh
    dtype: torch.dtype
    memory: int  # the bytes of the device that are this rank's
    changing: Sequence[Shard]  # the weights that the sampler is sent
    frozen: Callable[[], Mapping[str, Tensor]]  # returns those that it may share, once they are loaded
    scorer: Scorer  # with `packer`, for checking a server's log-probabilities
    packer: Packer


def start_runner(recipe: Recipe, encoder: Encoder, prompts: Sequence[Prompt], max_length: int) -> Runner:
    """Return what plays the recipe's episodes. Raise InputError if the user's code does not fit the rows."""
    settings = recipe.objective.sampling
    assert settings
    if settings.agent:
        serving.require_extra("objective.agent")
        from treadle.rl.agents.runner import AgentRunner

        return AgentRunner(recipe, settings, encoder, prompts, max_length)
    return RolloutRunner(settings, encoder, RolloutTools.load(settings), max_length)


class RlSourceBuilder:
    """Builds an `RlSource` in two stages, so that bad rewards or a bad server are refused before any weight is read.

    All ranks make it and call it alike. What it starts lasts as long as `stack`.
    """

    def __init__(
        self, recipe: Recipe, data: RolloutData, model: RolloutModel, run_folder: Path, stack: ExitStack
    ) -> None:
        assert recipe.objective.sampling
        self.recipe = recipe
        self.settings: RolloutSettings = recipe.objective.sampling
        self.params = SamplingParams.from_settings(self.settings)
        self.data = data
        self.model = model
        self.stack = stack
        self.config = self._sampler_config()
        # These three are on rank 0 only.
        self._runner: Runner | None = None
        self._rewards: Rewards | None = None
        self._remote: SyncedSampler | None = None
        model.mesh.on_rank0(lambda: self._start(run_folder))

    def describe(self) -> Iterator[tuple[str, str]]:
        """Yield a topic and a line for each thing that the user is told about the rollouts."""
        if self._rewards and self._rewards.names:
            terms = zip(self._rewards.names, self._rewards.weights, strict=True)
            yield "reward", " + ".join(f"{weight:g} x {name}" for name, weight in terms)
        settings = self.settings
        if settings.agent:
            calls = f"{settings.agent_max_calls:,} calls of {settings.max_completion_length:,} tokens"
            yield "agent", f"{settings.agent_num_workers} episodes at once, each with up to {calls}"
        sampler = self.recipe.sampler
        detail = f"{self.config.slots} completions at once, of up to {self.config.max_length:,} tokens with the prompt"
        if isinstance(self._remote, VllmSampler):
            detail = f"{', '.join(server.name for server in self._remote.servers)}; {self._remote.transfer}"
        yield "sampler", f"{sampler.backend}: {detail}; staleness up to {self.settings.max_staleness}"
        if self.params.filters:
            yield "sampler", f"warning: the bias of {' and '.join(self.params.filters)} is not corrected"

    def build(self, say: Callable[[str], None]) -> RlSource:
        """Return the source. The model must have its weights by now. `say` shows a message to the user."""
        data = self.data
        model = self.model
        mesh = model.mesh
        producer = mesh.on_all_ranks(lambda: self._start_producer(say) if mesh.rank == 0 else None)
        weights = WeightGatherer(model.changing, mesh, model.dtype, self.recipe.sampler.chunk_mb * 2**20)
        return RlSource(
            recipe=self.recipe,
            settings=self.settings,
            total=data.total_steps,
            train=data.train,
            held_out=data.held_out,
            mesh=mesh,
            weights=weights,
            producer=producer,
            agreement=self._agreement_check(),
        )

    def _sampler_config(self) -> SamplerConfig:
        model = self.model
        slots = self.recipe.sampler.rows
        cache_bytes = None
        if slots == "auto":
            whole_batch = (self.recipe.batch.rows or 1) * self.settings.num_generations
            length = self.data.max_length
            slots, cache_bytes = automatic_size(model.traits, model.memory, length, model.dtype, whole_batch)
        return SamplerConfig(
            self.recipe,
            slots,
            self.data.max_length,
            model.dtype,
            new_tokens=model.source.new_tokens,
            frozen=model.source.frozen,
            processor=self.data.encoder.processor if self.data.has_media else None,
            adaptation=model.source.adaptation,
            tokenizer=self.data.encoder.tokenizer,
            cache_bytes=cache_bytes,
        )

    def _start(self, run_folder: Path) -> None:
        """Load the agent or the tools, start the rewards, and start or reach a sampler that is outside this process."""
        data = self.data
        held_out = data.held_out.prompts if data.held_out else ()
        self._runner = start_runner(self.recipe, data.encoder, [*data.train.prompts, *held_out], data.max_length)
        self.stack.callback(self._runner.close)
        self._rewards = Rewards.from_settings(self.settings, data.train.prompts, self._runner.reward, held_out=held_out)
        self.stack.callback(self._rewards.close)
        sampler = self.recipe.sampler
        if sampler.backend == "vllm":
            device = self.model.mesh.device
            self._remote = VllmSampler(self.recipe, self.model.source, run_folder, self.params, data.max_length, device)
        elif sampler.backend == "process":
            self._remote = ProcessSampler(self.config, sampler.device or str(self.model.mesh.device))
        if self._remote:
            self.stack.callback(self._remote.close)

    def _start_producer(self, say: Callable[[str], None]) -> Producer:
        assert self._runner and self._rewards
        model = self.model
        sampler = self._remote
        if sampler is None:
            device = model.mesh.device
            sampler = BuiltinSampler(self.config, model.source, model.traits, device, model.frozen(), self.data.loader)
            self.stack.callback(sampler.close)
        producer = Producer(sampler, self._runner, self._rewards, self.recipe.train.seed, self.data.total_steps, say)
        return self.stack.enter_context(closing(producer))

    def _agreement_check(self) -> AgreementCheck | None:
        if self.recipe.sampler.backend != "vllm":
            return None
        return AgreementCheck(
            self.recipe,
            self.settings,
            prompts=self.data.train.samples,
            stop_ids=self.data.encoder.stop_ids,
            sampler=self._remote if isinstance(self._remote, VllmSampler) else None,
            scorer=self.model.scorer,
            packer=self.model.packer,
            mesh=self.model.mesh,
        )
