"""Decoding any other mixer with its own code, which keeps its state in a layer of a transformers cache."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from treadle.models.mixers.packing import Arguments, Mixer, mixers_of
from treadle.models.mixers.per_sample import PerTokenTensors
from treadle.models.patching import shallow_copy
from treadle.models.stock import Model
from treadle.sampling.engine.cache.storage import FixedState
from treadle.sampling.engine.layers.passes import Prefill, Step
from treadle.sampling.engine.layers.scan_mixer import has_known_scans

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


def stock_mixers(model: Model) -> Iterator["StockMixer"]:
    states = getattr(model.config.get_text_config(), "number_of_conv_states", 1)
    return (
        StockMixer(module, mixer, states) for module, mixer in mixers_of(model).items() if not has_known_scans(mixer)
    )


class StockMixer:
    """A `StatefulModule` that reads each prompt by itself, and steps all slots as a batch of one-token rows."""

    def __init__(self, module: Any, mixer: Mixer, states: int) -> None:
        self.module = module
        self.places = mixer.traits.places
        self.states = states  # how many of each kind it may keep
        self.parameters = list(inspect.signature(type(module).forward).parameters)[1:]
        self.cache_name = next((name for name in CACHE_ARGUMENTS if name in self.parameters), CACHE_ARGUMENTS[0])

    def prefill(self, prefill: Prefill, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._inputs(args, kwargs)
        prompts = zip(*(x.split(prefill.lengths) for x in inputs.tensors), strict=True)
        results = []
        for tensors, state in zip(prompts, prefill.fixed_state(), strict=True):
            cache = self._cache({name: tensor[None].clone() for name, tensor in state.items()})
            results.append(self._run(inputs.replaced(list(tensors)), cache))
            state |= _state_of(cache.layers[-1])
        by_output = zip(*(result.tensors for result in results), strict=True)
        return results[0].replaced([torch.cat(parts) for parts in by_output])

    def step(self, step: Step, /, *args: Any, **kwargs: Any) -> Any:
        # A per-token tensor comes as [tokens, batch, ...], and here those two trade places.
        inputs = self._inputs(args, kwargs)
        rows = inputs.replaced([x.transpose(0, 1) for x in inputs.tensors])
        result = self._run(rows, self._cache(step.fixed_state()))
        return result.replaced([y.transpose(0, 1) for y in result.tensors])

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PerTokenTensors:
        if isinstance(kwargs.get("attention_mask"), Tensor):
            kwargs = kwargs | {"attention_mask": None}  # there is no padding to mask
        return PerTokenTensors((args, kwargs), self.places.arguments)

    def _run(self, call: Arguments, cache: Cache) -> PerTokenTensors:
        args, kwargs = call
        others = {name: value for name, value in kwargs.items() if name not in CACHE_ARGUMENTS}
        arguments = dict(zip(self.parameters, args, strict=False)) | others | {self.cache_name: cache}
        return PerTokenTensors(_with_biases_as_weights(self.module).forward(**arguments), self.places.result)

    def _cache(self, state: FixedState) -> Cache:
        """Return a transformers cache in which the module's layer updates these tensors of [rows, ...] in place."""
        layer: Any = LinearAttentionLayer(number_of_states=self.states)
        for index in range(self.states):
            if (window := state.get(f"conv{index}")) is not None:
                layer.conv_states[index] = window
                layer.conv_kernel_size[index] = window.shape[-1]
                layer.is_conv_states_initialized[index] = True
            if (recurrent := state.get(f"recurrent{index}")) is not None:
                layer.recurrent_states[index] = recurrent
                layer.is_recurrent_states_initialized[index] = True
            layer.has_previous_state[index] = window is not None or recurrent is not None
        return Cache(layers=[layer] * (self.module.layer_idx + 1))


def _with_biases_as_weights(mixer: nn.Module) -> nn.Module:
    """Return a stock copy of the mixer. Each convolution's bias has its weight's dtype, as causal-conv1d needs."""
    convolutions = {
        name: shallow_copy(child, bias=child.bias.to(child.weight.dtype))
        for name, child in mixer.named_children()
        if isinstance(child, nn.Conv1d) and child.bias is not None
    }
    return shallow_copy(mixer, **convolutions)


def _state_of(layer: Any) -> FixedState:
    """Return the state in a cache layer of one row. A recurrence's is widened, so that no step rounds it."""
    windows = {f"conv{index}": x[0] for index, x in layer.conv_states.items() if x is not None}
    recurrent = {f"recurrent{index}": x[0].float() for index, x in layer.recurrent_states.items() if x is not None}
    return windows | recurrent
