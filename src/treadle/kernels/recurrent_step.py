"""One token of a recurrence or of a short convolution, for each slot of a sampler. States are updated in place.

Decoding a hybrid is bound by its passes over the recurrent states, which for a few dozen slots outweigh the weights.
Queries and keys are [slots, key heads, key size], and values and outputs [slots, heads, value size]. Consecutive heads
share a query and a key. States and outputs are fp32.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.kernels.attention import repeat_kv
from treadle.kernels.cpu import recurrent_step as native
from treadle.kernels.self_test import disagreement
from treadle.kernels.slots import UnsupportedReason, choose, missing_requirement


def delta_rule(state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """Take a step of the gated delta rule. The state S is [slots, heads, key size, value size].

        S <- diag(decay) S;  S <- S + beta k (v - S^T k)^T;  output = S^T q

    `decay` is [slots, heads, key size], and `beta` [slots, heads].
    """
    query, key = (repeat_kv(x.float(), value.shape[1])[:, :, None] for x in (query, key))
    state *= decay[..., None]
    change = beta[..., None, None] * (value[:, :, None] - key @ state)
    state.addcmul_(key.mT, change)
    return (query @ state).squeeze(2)


def state_space(state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor) -> Tensor:
    """Take a step of Mamba-2, whose C and B are the query and the key. S is [slots, heads, value size, key size].

        S <- decay S + v k^T;  output = S q

    `decay` is [slots, heads].
    """
    query, key = (repeat_kv(x.float(), value.shape[1])[:, :, None] for x in (query, key))
    state *= decay[..., None, None]
    state.addcmul_(value.float()[..., None], key)
    return (query @ state.mT).squeeze(2)


def convolution(window: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Push `x`, [slots, channels], into a window of the latest inputs, and return their depthwise convolution.

    `window` is [slots, channels, width], of any dtype, and `weight` [channels, width].
    """
    window.copy_(torch.cat([window[..., 1:], x[..., None].to(window.dtype)], -1))
    return (window * weight.float()).sum(-1)


@dataclass(frozen=True)
class RecurrentSteps:
    """A back end. The defaults are the reference."""

    delta_rule: Callable[..., Tensor] = delta_rule
    state_space: Callable[..., Tensor] = state_space
    convolution: Callable[..., Tensor] = convolution


def backend_of(name: str) -> RecurrentSteps:
    if name == "native":
        return RecurrentSteps(native.delta_rule, native.state_space, _native_convolution)
    if name == "triton":
        from treadle.kernels.triton import recurrent_step

        return RecurrentSteps(recurrent_step.delta_rule, recurrent_step.state_space)
    return RecurrentSteps()


def _native_convolution(window: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return (native.convolution if window.dtype == torch.float32 else convolution)(window, x, weight)


@functools.cache
def fastest_steps(device: torch.device) -> RecurrentSteps:
    """Return the fastest back end that passes its self-test on this device."""
    reasons: dict[str, UnsupportedReason] = {
        name: missing_requirement(name, device) or functools.partial(self_test, name, device)
        for name in ("triton", "native")
    }
    return backend_of(choose("recurrent_step", "auto", reasons | {"reference": None}))


def self_test(name: str, device: torch.device) -> str | None:
    """Compare a back end's outputs and new states with the reference's, in sizes that leave partial tiles."""
    vectors = [(3, 2, 24), (3, 2, 24), (3, 4, 40)]
    cases = {
        "delta_rule": [(3, 4, 24, 40), *vectors, (3, 4, 24), (3, 4)],
        "state_space": [(3, 4, 40, 24), *vectors, (3, 4)],
        "convolution": [(3, 37, 4), (3, 37), (37, 4)],
    }

    def run(backend: str, step: str, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return getattr(backend_of(backend), step)(state, *inputs), state

    failures = []
    for step, shapes in cases.items():
        tested, expected = (functools.partial(run, backend, step) for backend in (name, "reference"))
        failures.append(disagreement(tested, expected, shapes, device, torch.float32, backward=False))
    return next(filter(None, failures), None)
