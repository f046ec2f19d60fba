"""The native back end of the one-token steps in `kernels/recurrent_step.py`."""

import torch
from torch import Tensor

from treadle.kernels.cpu import call, library


def delta_rule(state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    return _launch("delta_rule", state, query, key, value, decay, beta)


def state_space(state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor) -> Tensor:
    return _launch("state_space", state, query, key, value, decay)


def _launch(name: str, state: Tensor, query: Tensor, key: Tensor, value: Tensor, *gates: Tensor) -> Tensor:
    slots, heads, values = value.shape
    _, key_heads, keys = key.shape
    assert state.is_contiguous() and state.dtype == torch.float32 and state.numel() == value.numel() * keys
    inputs = [x.float().contiguous() for x in (query, key, value, *gates)]
    out = state.new_empty(value.shape)
    call(getattr(library("recurrent_step"), name), state, *inputs, out, slots * heads, heads // key_heads, keys, values)
    return out


def convolution(window: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    assert window.is_contiguous() and window.dtype == torch.float32 and window.shape == (len(x), *weight.shape)
    out = window.new_empty(x.shape)
    function = library("convolution_step", f"WIDTH={weight.shape[1]}").convolution
    call(function, window, x.float().contiguous(), weight.float().contiguous(), out, *x.shape)
    return out
