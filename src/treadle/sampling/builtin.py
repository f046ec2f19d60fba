"""The built-in sampler: the engine, on its own copy of the policy in the compute dtype."""

import gc
import queue
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
from torch import Tensor

from treadle.data.media.processor import Processor
from treadle.data.workers import Loader
from treadle.models.lora.adapters import add_adapters
from treadle.models.network import lower_stream
from treadle.models.probe import ModelTraits
from treadle.models.replacements.kernel_slots import fill_slots
from treadle.models.stock import allocate, lower_frozen, stored_names, tensors_of, tower_weights
from treadle.models.weights.adaptation import Adaptation
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.sections.rl import SamplingSettings
from treadle.recipe.settings import Recipe
from treadle.runtime.background import promise
from treadle.sampling.engine.decoder import decoder_of
from treadle.sampling.engine.scheduler import Engine
from treadle.sampling.sampler import Completion, Request


@dataclass(frozen=True)
class SamplerConfig:
    """What a sampler is set up for."""

    recipe: Recipe
    settings: SamplingSettings
    stops: list[int]
    slots: int
    length: int  # of a prompt with its completion
    dtype: torch.dtype
    new_tokens: tuple[int, ...] = ()
    frozen: tuple[str, ...] = ()  # parts of the towers
    processor: Processor | None = None  # if the prompts have media
    adaptation: Adaptation = field(default_factory=Adaptation)


class BuiltinSampler:
    """It works only when it is lent the main thread, so it never competes with the trainer for their device."""

    def __init__(
        self,
        order: SamplerConfig,
        source: SourceModel,
        traits: ModelTraits,
        device: torch.device,
        frozen: Mapping[str, Tensor],
        loader: Loader | None = None,
    ) -> None:
        """`frozen` has the trainer's own whole tensors that never change. They are used as they are."""
        model = source.skeleton()
        lora = order.recipe.lora
        kernels = fill_slots(model, traits, order.recipe.kernels, device, order.dtype)
        if lora:
            add_adapters(model, lora, source, order.dtype)
        names = stored_names(model)
        sent = {names[path] for path, tensor in tensors_of(model) if tensor.requires_grad}
        held = {name for name, _, _ in tower_weights(model)}
        lower_frozen(model.requires_grad_(False), order.dtype)
        lower_stream(model, order.dtype)
        allocate(
            model, device, device, {t: frozen[names[path]] for path, t in tensors_of(model) if names[path] in frozen}
        )
        self.tensors = {names[path]: tensor for path, tensor in tensors_of(model)}
        unsent = [name for name in self.tensors if (lora or name in held) and name not in frozen and name not in sent]
        source.fill([(name, self.tensors[name], (0,) * self.tensors[name].ndim) for name in unsent])
        decoder = decoder_of(model, kernels.attention, order.dtype, order.slots, order.length, loader)
        self.model = model
        self.engine = Engine(decoder, order.slots, order.settings, order.stops)
        self._inbox: queue.SimpleQueue[tuple[Request, Future[list[Completion]]]] = queue.SimpleQueue()

    def submit(self, request: Request) -> Future[list[Completion]]:
        future = promise()
        self._inbox.put((request, future))
        return future

    def work(self) -> bool:
        while not self._inbox.empty():
            request, future = self._inbox.get()
            self.engine.add(request, future.set_result)
        if busy := self.engine.busy:
            self.engine.step()
        return busy

    @torch.no_grad()
    def load(self, chunks: Iterable[Mapping[str, Tensor]], version: int) -> None:
        for chunk in chunks:
            torch._foreach_copy_([self.tensors[name] for name in chunk], list(chunk.values()))
        self.engine.forget_prompts()

    def close(self) -> None:
        del self.model, self.engine, self.tensors
        gc.collect()  # a model's hooks are cycles
