"""Decoding any recurrent or convolution mixer with its own code, which keeps its state in a transformers cache."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from treadle.kernels.recurrent_step import RecurrentSteps, fastest_steps
from treadle.models.mixers.packing import mixers_of
from treadle.models.patching import shallow_copy
from treadle.models.stock import Model
from treadle.sampling.engine.mixer_steps import step_functions
from treadle.sampling.engine.passes import Prefill, Step
from treadle.sampling.engine.slot_cache import FixedState

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


def stock_mixers(model: Model) -> Iterator["StockMixer"]:
    states = getattr(model.config.get_text_config(), "number_of_conv_states", 1)
    return (StockMixer(module, states, fastest_steps(model.device)) for module in mixers_of(model))


class StockMixer:
    """A `StatefulModule` that reads each prompt by itself, and steps all slots as a batch of one-token rows."""

    def __init__(self, module: Any, states: int, steps: RecurrentSteps) -> None:
        self.module = module
        self.states = states  # how many of each kind it may keep
        self.read_prompt = type(module).forward
        self.take_step = with_functions(self.read_prompt, step_functions(module, steps))
        parameters = list(inspect.signature(self.read_prompt).parameters)
        self.input_name = parameters[1]
        self.cache_name = next((name for name in CACHE_ARGUMENTS if name in parameters), CACHE_ARGUMENTS[0])

    def prefill(self, prefill: Prefill, /, *args: Any, **kwargs: Any) -> Tensor:
        hidden = args[0] if args else kwargs[self.input_name]
        module = _with_biases_as_weights(self.module)
        outputs = []
        for own, state in zip(hidden.split(prefill.lengths, 1), prefill.fixed_state(), strict=True):
            cache = self._cache({name: tensor[None].clone() for name, tensor in state.items()})
            forward = self.take_step if state and own.shape[1] == 1 else self.read_prompt
            outputs.append(forward(module, own, **{self.cache_name: cache}))
            state |= _state_of(cache.layers[-1])
        return torch.cat(outputs, 1)

    def step(self, step: Step, /, *args: Any, **kwargs: Any) -> Tensor:
        hidden = args[0] if args else kwargs[self.input_name]
        cache = self._cache(step.fixed_state())
        return self.take_step(self.module, hidden.transpose(0, 1), **{self.cache_name: cache}).transpose(0, 1)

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


def with_functions(function: Callable[..., Any], replacements: Mapping[str, Any]) -> Callable[..., Any]:
    """Return a copy of a function, without its decorators, that calls these in place of its module's own."""
    bare = inspect.unwrap(function)
    copy = FunctionType(bare.__code__, bare.__globals__ | replacements, None, bare.__defaults__, bare.__closure__)
    copy.__kwdefaults__ = bare.__kwdefaults__
    return copy


def _with_biases_as_weights(mixer: nn.Module) -> nn.Module:
    """Return the mixer with each convolution's bias in the dtype of its weight, as causal-conv1d needs."""
    convolutions = {
        name: shallow_copy(child, bias=child.bias.to(child.weight.dtype))
        for name, child in mixer.named_children()
        if isinstance(child, nn.Conv1d) and child.bias is not None
    }
    return shallow_copy(mixer, **convolutions)


def _state_of(layer: Any) -> FixedState:
    """Return the state in a cache layer of one row. A recurrence's is widened, so that no step rounds it."""
    windows = {f"conv{index}": x[0] for index, x in layer.conv_states.items() if x is not None}
    recurrent = {
        f"recurrent{index}": x[0].float().contiguous() for index, x in layer.recurrent_states.items() if x is not None
    }
    return windows | recurrent
