"""The sampler's recurrence: the gated delta rule or Mamba-2, token by token, on states that are updated in place.

For each head, with a state S of [key size, value size]:

    S <- diag(decay) S;  S <- S + k u^T;  output = S^T q

u is the value v, or under the delta rule beta (v - S^T k). Decoding a hybrid is bound by its passes over these states,
which for a few dozen sequences outweigh the weights. The fast back ends read and write each state once.
"""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from treadle.kernels import cpu
from treadle.kernels.attention import repeat_kv
from treadle.kernels.self_test import disagreement
from treadle.kernels.slots import UnsupportedReason, choose, missing_requirement

Recurrence = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor], Tensor]


def reference(
    states: Tensor,  # [sequences, heads, key size, value size], dense fp32
    query: Tensor,  # [tokens, key heads, key size], shared by neighbouring heads
    key: Tensor,
    value: Tensor,  # [tokens, heads, value size]
    decay: Tensor,  # [tokens, heads, 1 or key size]
    beta: Tensor | None,  # [tokens, heads, 1], for the delta rule
    bounds: Tensor,  # [sequences + 1], int32, the cumulative number of tokens. Each sequence has at least one
) -> Tensor:
    """Advance each sequence's state through its tokens, and return their outputs in fp32."""
    query, key = (repeat_kv(x.float(), value.shape[1])[:, :, None] for x in (query, key))

    def advance(state: Tensor, tokens: slice) -> Tensor:
        state *= decay[tokens, :, :, None]
        change = value[tokens, :, None].float()
        if beta is not None:
            change = beta[tokens, :, :, None] * (change - key[tokens] @ state)
        state.addcmul_(key[tokens].mT, change)
        return (query[tokens] @ state).squeeze(2)

    if len(value) == len(states):
        return advance(states, slice(None))
    spans = zip(states.split(1), itertools.pairwise(bounds.tolist()), strict=True)
    return torch.cat([advance(state, slice(token, token + 1)) for state, span in spans for token in range(*span)])


def native(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, bounds: Tensor
) -> Tensor:
    sequences, heads, keys, values = states.shape
    assert states.is_contiguous() and states.dtype == torch.float32 and bounds.dtype == torch.int32
    assert value.shape[1:] == (heads, values) and key.shape[2] == keys and len(bounds) == sequences + 1
    inputs = [0 if x is None else x.float().contiguous() for x in (query, key, value, decay, beta)]  # 0 is null
    out = states.new_empty(value.shape)
    sizes = sequences, heads, heads // key.shape[1], keys, decay.shape[2]
    cpu.call(cpu.library("recurrence", f"VALUES={values}").recurrence, states, *inputs, out, bounds, *sizes)
    return out


def with_triton(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, bounds: Tensor
) -> Tensor:
    from treadle.kernels.triton.recurrence import recurrence

    return recurrence(states, query, key, value, decay, beta, bounds)


BACKENDS: dict[str, Recurrence] = {"triton": with_triton, "native": native, "reference": reference}


@functools.cache
def fastest_backend(device: torch.device) -> str:
    """Return the name of the fastest back end that passes its self-test on this device."""
    reasons: dict[str, UnsupportedReason] = {
        name: missing_requirement(name, device) or functools.partial(self_test, name, device)
        for name in ("triton", "native")
    }
    return choose("recurrence", "auto", reasons | {"reference": None})


def self_test(backend: str, device: torch.device) -> str | None:
    """Compare a back end's outputs and last states with the reference's, in sizes that leave partial tiles."""
    bounds = torch.tensor([0, 3, 4, 6], dtype=torch.int32, device=device)

    def run(name: str, states: Tensor, q: Tensor, k: Tensor, v: Tensor, *gates: Tensor) -> tuple[Tensor, Tensor]:
        decay, *beta = (gate.sigmoid() for gate in gates)
        return BACKENDS[name](states, q, 0.2 * k, v, decay, beta[0] if beta else None, bounds), states

    tested = functools.partial(run, backend)
    expected = functools.partial(run, "reference")
    shapes = [(3, 4, 24, 40), (6, 2, 24), (6, 2, 24), (6, 4, 40)]
    for gates in ([(6, 4, 24), (6, 4, 1)], [(6, 4, 1), (6, 4, 1)], [(6, 4, 1)]):  # Kimi's, Gated DeltaNet and Mamba-2
        if failure := disagreement(tested, expected, shapes + gates, device, torch.float32, backward=False):
            return failure
    return None
