"""Assembling the source of a run that samples its own data."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any
from urllib.parse import urlsplit

from treadle.parallel.mesh import Mesh
from treadle.recipe.sections.rl import GrpoSettings, SamplingSettings
from treadle.recipe.settings import Recipe
from treadle.reporting.display import Display
from treadle.rl.agreement import AgreementCheck
from treadle.rl.producer import Producer
from treadle.rl.rewards.scoring import Rewards
from treadle.rl.rollouts import Player
from treadle.rl.source import RlSource
from treadle.rl.tools import Toolbox
from treadle.runs.folder import RunFolder
from treadle.sampling.builtin import Builtin, Order
from treadle.sampling.process import Process
from treadle.sampling.sampler import Sampler
from treadle.sampling.vllm.client import Vllm
from treadle.sampling.weight_gather import Gatherer
from treadle.training.inputs.run_inputs import Materials
from treadle.training.trainer import Learner


def start_rewards(settings: GrpoSettings, materials: Materials, stack: ExitStack) -> tuple[Player, Rewards]:
    toolbox = Toolbox.load(settings)
    player = Player(settings, materials.data.encoder, toolbox, materials.longest)
    held_out = materials.data.held_out.prompts if materials.data.held_out else ()
    rewards = Rewards(settings, materials.data.train.prompts, toolbox.reward, held_out=held_out)
    return player, stack.enter_context(closing(rewards))


def open_source(
    recipe: Recipe, materials: Materials, learner: Learner, display: Display, memory: int, stack: ExitStack
) -> Callable[[], RlSource]:
    """All that can be refused is tried now. The result finishes the work, once the learner has its weights."""
    settings, mesh, started = recipe.objective.sampling, learner.model.mesh, list[Any]()
    assert settings
    order = _order(recipe, settings, materials, learner, memory)

    def start() -> None:
        player, rewards = start_rewards(settings, materials, stack)
        remote = _remote(order, materials, mesh)
        started.extend([player, rewards, remote and stack.enter_context(closing(remote))])
        terms = (f"{weight:g} x {name}" for name, weight in zip(rewards.names, rewards.weights, strict=True))
        if rewards.names:
            display.fact("reward", " + ".join(terms))

    def produce() -> Producer:
        player, rewards, remote = started
        kept = learner.frozen_wholes() if not remote else {}
        sampler = remote or stack.enter_context(
            closing(Builtin(order, materials.model, learner.traits, mesh.device, kept, materials.data.loader))
        )
        producer = Producer(sampler, player, rewards, recipe.train.seed, materials.total, display.tell)
        return stack.enter_context(closing(producer))

    def finish() -> RlSource:
        producer = mesh.together(lambda: produce() if mesh.rank == 0 else None)
        weights = Gatherer(learner.changing, mesh, order.dtype, recipe.sampler.chunk_mb * 2**20)
        agreement = None
        if recipe.sampler.backend == "vllm":
            server = producer.sampler if producer and isinstance(producer.sampler, Vllm) else None
            prompts = materials.data.train.samples
            agreement = AgreementCheck(recipe, settings, prompts, server, learner.scoring, learner.packer, mesh)
        return RlSource(
            recipe,
            settings,
            materials.total,
            materials.data.train,
            materials.data.held_out,
            mesh,
            weights,
            producer,
            display.tell,
            agreement,
        )

    mesh.first(start)
    where = f"{order.slots} completions at once, of up to {order.length:,} tokens with the prompt"
    if recipe.sampler.url:
        where = urlsplit(recipe.sampler.url).netloc  # the report shows this line, and a path may hold a key
    display.fact("sampler", f"{recipe.sampler.backend}: {where}; staleness up to {settings.max_staleness}")
    if settings.filters:
        display.fact("sampler", f"warning: the bias of {' and '.join(settings.filters)} is not corrected")
    return finish


def _order(recipe: Recipe, settings: GrpoSettings, materials: Materials, learner: Learner, memory: int) -> Order:
    dtype, slots = learner.model.network.dtype, recipe.sampler.rows
    if slots == "auto":
        slots = min(
            (recipe.batch.rows or 1) * settings.num_generations,
            learner.traits.slots_in(memory, materials.longest, dtype),
        )
    sampling = SamplingSettings(**settings.model_dump(include=set(SamplingSettings.model_fields)))
    encoder, model = materials.data.encoder, materials.model
    processor = encoder.processor if materials.data.kinds else None
    return Order(
        recipe,
        sampling,
        encoder.stop_ids,
        slots,
        materials.longest,
        dtype,
        new_tokens=model.new_tokens,
        frozen=model.frozen,
        processor=processor,
        adaptation=model.adaptation,
    )


def _remote(order: Order, materials: Materials, mesh: Mesh) -> Sampler | None:
    settings = order.recipe.sampler
    if settings.backend == "vllm":
        return Vllm(order, materials.model, RunFolder.of(order.recipe).path)
    return Process(order, settings.device or str(mesh.device)) if settings.backend == "process" else None
