"""Faster one-token steps for stock mixers, in place of the functions that transformers' model files share by name.

The stock ones copy a state several times for each token. These update the slots' own tensors, once. They take the stock
functions' arguments, in which an axis of tokens has length 1.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from treadle.kernels.recurrent_step import RecurrentSteps


def step_functions(module: Any, steps: RecurrentSteps) -> dict[str, Callable[..., Any]]:
    """Return the functions for a mixer's `forward`, by the names under which it may call them."""
    return {
        "causal_conv1d_forward": functools.partial(_cached_convolution, steps),
        "causal_conv1d_update": functools.partial(_convolution, steps),
        "torch_recurrent_gated_delta_rule": functools.partial(_delta_rule, steps),
        "recurrent_kimi_delta_attention": functools.partial(_delta_rule, steps),
        "mamba2_scan_forward": functools.partial(_cached_mamba2, steps),
        "mamba2_selective_state_update": functools.partial(_inline_mamba2, steps, module),
    }


def _cached_convolution(
    steps: RecurrentSteps,
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
) -> Tensor:
    window = cache.get_conv_state(layer_idx, state_idx)
    return _convolution(steps, hidden_states, window, conv1d.weight.squeeze(1), conv1d.bias, activation)


def _convolution(
    steps: RecurrentSteps,
    hidden_states: Tensor,  # [slots, channels, 1]
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    output = steps.convolution(conv_state, hidden_states.squeeze(2), weight)
    if bias is not None:
        output += bias
    if activation is not None:
        output = ACT2FN[activation](output)
    return output.to(hidden_states.dtype)[..., None]


def _delta_rule(
    steps: RecurrentSteps,
    query: Tensor,  # [slots, 1, heads, size]
    key: Tensor,
    value: Tensor,
    g: Tensor,  # the logarithm of the decay: one for each head, or in Kimi's for each dimension of its keys
    beta: Tensor,
    initial_state: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    q, k = (x.squeeze(1).float() for x in (query, key))
    if use_qk_l2norm_in_kernel:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    slots, heads, size = initial_state.shape[:3]
    decay = g.float().exp().reshape(slots, heads, -1).expand(-1, -1, size)
    with torch.autocast(value.device.type, enabled=False):
        output = steps.delta_rule(initial_state, q * size**-0.5, k, value.squeeze(1), decay, beta.squeeze(1))
    return output.to(query.dtype)[:, None], initial_state


def _cached_mamba2(
    steps: RecurrentSteps, module: Any, hidden_states: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: Any
) -> Tensor:
    state = cache.get_recurrent_state(module.layer_idx)
    return _mamba2(steps, module, state, hidden_states, b, c, dt.squeeze(1)).view_as(hidden_states)


def _inline_mamba2(
    steps: RecurrentSteps,
    module: Any,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,  # expanded along a head's dimensions
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *_: Any,
    z: Tensor | None = None,
    **__: Any,
) -> Tensor:
    """Take the step of a mixer that reads its cache by itself, as in transformers 5.17."""
    output = _mamba2(steps, module, state, hidden_states, b, c, dt[..., 0])
    return output if z is None else output * F.silu(z)


def _mamba2(steps: RecurrentSteps, module: Any, state: Tensor, x: Tensor, b: Tensor, c: Tensor, dt: Tensor) -> Tensor:
    """Return [slots, heads, head size]. It limits the time step as training does, which the stock step leaves out."""
    slots, heads, head_size, state_size = state.shape
    dt = F.softplus(dt.float() + module.dt_bias).clamp(*module.time_step_limit)
    decay = torch.exp(-module.A_log.float().exp() * dt)
    query, key = (vectors.reshape(slots, -1, state_size) for vectors in (c, b))
    x = x.reshape(slots, heads, head_size)
    with torch.autocast(x.device.type, enabled=False):
        output = steps.state_space(state, query, key, x * dt[..., None], decay)
    return output.addcmul_(x, module.D[:, None]).to(x.dtype)
