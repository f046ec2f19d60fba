"""The built-in sampler: the engine, on its own copy of the policy in the compute dtype."""

import gc
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from treadle.data.media.loader import MediaLoader
from treadle.data.media.processor import MediaProcessor
from treadle.models.build import ModelSpec, build_model
from treadle.models.probe import ModelTraits
from treadle.models.stock import allocate, stored_names, tensors_of, tower_weights
from treadle.models.weights.adaptation import Adaptation
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.settings import Recipe
from treadle.sampling.engine.block_decoder import BlockConfig
from treadle.sampling.engine.build import build_engine
from treadle.sampling.engine.scheduler import Engine
from treadle.sampling.sampler import Completion, Request


@dataclass(frozen=True)
class SamplerConfig:
    """The model that a sampler holds a copy of, and the size of its KV cache."""

    recipe: Recipe
    slots: int  # completions in progress at once
    max_length: int  # of a prompt with its completion
    dtype: torch.dtype
    new_tokens: tuple[int, ...] = ()
    frozen: tuple[str, ...] = ()  # parts of the towers
    processor: MediaProcessor | None = None  # if the prompts have media
    adaptation: Adaptation = field(default_factory=Adaptation)
    blocks: BlockConfig | None = None  # for a block-diffusion model
    tokenizer: Any = None  # if requests have stop strings
    cache_bytes: int | None = None  # if the cache has less room than `max_length` tokens for each slot


class BuiltinSampler:
    """A `SyncedSampler` in the trainer's process. It decodes only in `step`, so they take turns on the device."""

    def __init__(
        self,
        config: SamplerConfig,
        source: SourceModel,
        traits: ModelTraits,
        device: torch.device,
        frozen: Mapping[str, Tensor],
        loader: MediaLoader | None = None,
    ) -> None:
        """`frozen` has the trainer's own whole tensors that never change. They are used as they are."""
        lora = config.recipe.lora
        spec = ModelSpec(source, traits, device, config.dtype, config.recipe.kernels, lora=lora, frozen=True)
        built = build_model(spec)
        model = built.model
        names = stored_names(model)
        borrowed = {tensor: frozen[names[path]] for path, tensor in tensors_of(model) if names[path] in frozen}
        allocate(model, device, device, borrowed)
        self.tensors = {names[path]: tensor for path, tensor in tensors_of(model)}

        # What the trainer neither lends nor sends is read from the source model.
        tower_names = {name for name, _, _ in tower_weights(model)}
        provided = frozen.keys() | built.trained_names
        unsent = [name for name in self.tensors if (lora or name in tower_names) and name not in provided]
        source.fill([(name, self.tensors[name], (0,) * self.tensors[name].ndim) for name in unsent])
        self.engine = build_engine(
            model,
            built.attention.attend,
            config.dtype,
            config.slots,
            config.max_length,
            loader,
            config.blocks,
            config.tokenizer,
            config.cache_bytes,
            routes=traits.routes,
        )

    def submit(self, request: Request) -> Future[list[Completion]]:
        return self.engine.submit(request)

    def step(self) -> bool:
        return self.engine.step()

    @torch.no_grad()
    def load(self, chunks: Iterable[Mapping[str, Tensor]], version: int) -> None:
        for chunk in chunks:
            torch._foreach_copy_([self.tensors[name] for name in chunk], list(chunk.values()))
        if isinstance(self.engine, Engine):
            self.engine.clear_prefix_cache()

    def close(self) -> None:
        del self.engine, self.tensors
        gc.collect()  # a model's hooks are cycles
