"""Decoding any recurrent or convolution mixer with its own code, which keeps its state in a transformers cache."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

from treadle.models.families.gated_deltanet import recurrent_of
from treadle.models.stock import Model
from treadle.sampling.engine.passes import Prefill, Step
from treadle.sampling.engine.slot_cache import FixedState

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


def stock_mixers(model: Model) -> Iterator["StockMixer"]:
    states = getattr(model.config.get_text_config(), "number_of_conv_states", 1)
    return (StockMixer(module, states) for module in recurrent_of(model))


class StockMixer:
    """A `StatefulModule` that reads each prompt by itself, and steps all slots as a batch of one-token rows."""

    def __init__(self, module: Any, states: int) -> None:
        self.module = module
        self.states = states  # how many of each kind it may keep
        parameters = list(inspect.signature(type(module).forward).parameters)
        self.input_name = parameters[1]
        self.cache_name = next((name for name in CACHE_ARGUMENTS if name in parameters), CACHE_ARGUMENTS[0])

    def prefill(self, prefill: Prefill, /, *args: Any, **kwargs: Any) -> Tensor:
        hidden = args[0] if args else kwargs[self.input_name]
        outputs = []
        for own, state in zip(hidden.split(prefill.lengths, 1), prefill.fixed_state(), strict=True):
            layer = self._cache_layer({name: tensor[None].clone() for name, tensor in state.items()})
            outputs.append(self._run(own, layer))
            state |= _state_of(layer)
        return torch.cat(outputs, 1)

    def step(self, step: Step, /, *args: Any, **kwargs: Any) -> Tensor:
        hidden = args[0] if args else kwargs[self.input_name]
        return self._run(hidden.transpose(0, 1), self._cache_layer(step.fixed_state())).transpose(0, 1)

    def _run(self, hidden: Tensor, layer: Any) -> Tensor:
        cache = Cache(layers=[layer] * (self.module.layer_idx + 1))
        return type(self.module).forward(self.module, hidden, **{self.cache_name: cache})

    def _cache_layer(self, state: FixedState) -> Any:
        """Return a layer of a transformers cache that updates these tensors of [rows, ...] in place."""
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
        return layer


def _state_of(layer: Any) -> FixedState:
    """Return the state in a cache layer of one row. A recurrence's is widened, so that no step rounds it."""
    windows = {f"conv{index}": x[0] for index, x in layer.conv_states.items() if x is not None}
    recurrent = {f"recurrent{index}": x[0].float() for index, x in layer.recurrent_states.items() if x is not None}
    return windows | recurrent
