"""Assembling the source of a run that samples its own data."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any
from urllib.parse import urlsplit

from treadle.parallel.mesh import Mesh
from treadle.recipe.sections.rl import RolloutSettings
from treadle.recipe.settings import Recipe
from treadle.reporting.display import Display
from treadle.rl.agreement import AgreementCheck
from treadle.rl.producer import Producer
from treadle.rl.rewards.scoring import Rewards
from treadle.rl.rollouts import RolloutRunner
from treadle.rl.source import RlSource
from treadle.rl.tools import Toolbox
from treadle.runs.folder import RunFolder
from treadle.sampling.builtin import BuiltinSampler, SamplerConfig
from treadle.sampling.process import ProcessSampler
from treadle.sampling.sampler import SamplingParams, SyncedSampler
from treadle.sampling.vllm.client import VllmSampler
from treadle.sampling.weight_gather import WeightGatherer
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.policy import Policy


def start_rewards(settings: RolloutSettings, inputs: RunInputs, stack: ExitStack) -> tuple[RolloutRunner, Rewards]:
    toolbox = Toolbox.load(settings)
    runner = RolloutRunner(settings, inputs.data.encoder, toolbox, inputs.longest)
    held_out = inputs.data.held_out.prompts if inputs.data.held_out else ()
    rewards = Rewards.from_settings(settings, inputs.data.train.prompts, toolbox.reward, held_out=held_out)
    return runner, stack.enter_context(closing(rewards))


def open_source(
    recipe: Recipe, inputs: RunInputs, policy: Policy, display: Display, memory: int, stack: ExitStack
) -> Callable[[], RlSource]:
    """All that can be refused is tried now. The result finishes the work, once the learner has its weights."""
    settings = recipe.objective.sampling
    mesh = policy.model.mesh
    started = list[Any]()
    assert settings
    order = _order(recipe, settings, inputs, policy, memory)

    def start() -> None:
        runner, rewards = start_rewards(settings, inputs, stack)
        remote = _remote(order, SamplingParams.from_settings(settings), inputs, mesh)
        started.extend([runner, rewards, remote and stack.enter_context(closing(remote))])
        terms = (f"{weight:g} x {name}" for name, weight in zip(rewards.names, rewards.weights, strict=True))
        if rewards.names:
            display.fact("reward", " + ".join(terms))

    def produce() -> Producer:
        runner, rewards, remote = started
        kept = policy.frozen_wholes() if not remote else {}
        sampler = remote or stack.enter_context(
            closing(BuiltinSampler(order, inputs.model, policy.traits, mesh.device, kept, inputs.data.loader))
        )
        producer = Producer(sampler, runner, rewards, recipe.train.seed, inputs.total, display.tell)
        return stack.enter_context(closing(producer))

    def finish() -> RlSource:
        producer = mesh.on_all_ranks(lambda: produce() if mesh.rank == 0 else None)
        weights = WeightGatherer(policy.changing, mesh, order.dtype, recipe.sampler.chunk_mb * 2**20)
        agreement = None
        if recipe.sampler.backend == "vllm":
            server = producer.sampler if producer and isinstance(producer.sampler, VllmSampler) else None
            prompts = inputs.data.train.samples
            agreement = AgreementCheck(
                recipe, settings, prompts, inputs.data.encoder.stop_ids, server, policy.scorer, policy.packer, mesh
            )
        return RlSource(
            recipe,
            settings,
            inputs.total,
            inputs.data.train,
            inputs.data.held_out,
            mesh,
            weights,
            producer,
            display.tell,
            agreement,
        )

    mesh.on_rank0(start)
    where = f"{order.slots} completions at once, of up to {order.max_length:,} tokens with the prompt"
    if recipe.sampler.url:
        where = urlsplit(recipe.sampler.url).netloc  # the report shows this line, and a path may hold a key
    display.fact("sampler", f"{recipe.sampler.backend}: {where}; staleness up to {settings.max_staleness}")
    if settings.filters:
        display.fact("sampler", f"warning: the bias of {' and '.join(settings.filters)} is not corrected")
    return finish


def _order(recipe: Recipe, settings: RolloutSettings, inputs: RunInputs, policy: Policy, memory: int) -> SamplerConfig:
    dtype = policy.model.network.dtype
    slots = recipe.sampler.rows
    if slots == "auto":
        slots = min(
            (recipe.batch.rows or 1) * settings.num_generations,
            policy.traits.slots_in(memory, inputs.longest, dtype),
        )
    encoder = inputs.data.encoder
    model = inputs.model
    processor = encoder.processor if inputs.data.kinds else None
    return SamplerConfig(
        recipe,
        slots,
        inputs.longest,
        dtype,
        new_tokens=model.new_tokens,
        frozen=model.frozen,
        processor=processor,
        adaptation=model.adaptation,
    )


def _remote(order: SamplerConfig, params: SamplingParams, inputs: RunInputs, mesh: Mesh) -> SyncedSampler | None:
    settings = order.recipe.sampler
    if settings.backend == "vllm":
        return VllmSampler(order.recipe, inputs.model, RunFolder.of(order.recipe).path, params, order.max_length)
    return ProcessSampler(order, settings.device or str(mesh.device)) if settings.backend == "process" else None
