"""The Triton back end of the recurrences in `kernels/recurrent_step.py`. It reads and writes each state once."""

import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels.triton import launch

TILE = 32  # value dimensions in one program


@triton.jit
def recurrent_step(
    state: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    decay: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    DELTA: tl.constexpr,
) -> None:
    """Update one tile of one head's state. With DELTA that is [KEYS, VALUES], and otherwise [VALUES, KEYS]."""
    head = tl.program_id(0).to(tl.int64)
    rows = tl.arange(0, PADDED)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = (rows[:, None] < KEYS) & (columns[None, :] < VALUES)
    q = tl.load(query + head // GROUP * KEYS + rows, mask=rows < KEYS, other=0.0)
    k = tl.load(key + head // GROUP * KEYS + rows, mask=rows < KEYS, other=0.0)
    change = tl.load(value + head * VALUES + columns, mask=columns < VALUES, other=0.0)
    if DELTA:
        tile = state + head * KEYS * VALUES + rows[:, None] * VALUES + columns[None, :]
        kept = tl.load(decay + head * KEYS + rows, mask=rows < KEYS, other=0.0)
        s = tl.load(tile, mask=inside, other=0.0) * kept[:, None]
        change = tl.load(beta + head) * (change - tl.sum(s * k[:, None], 0))
    else:
        tile = state + head * KEYS * VALUES + rows[:, None] + columns[None, :] * KEYS
        s = tl.load(tile, mask=inside, other=0.0) * tl.load(decay + head)
    s += k[:, None] * change[None, :]
    tl.store(tile, s, mask=inside)
    tl.store(out + head * VALUES + columns, tl.sum(s * q[:, None], 0), mask=columns < VALUES)


def delta_rule(state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    return _launch(state, query, key, value, decay, beta)


def state_space(state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor) -> Tensor:
    return _launch(state, query, key, value, decay, None)


def _launch(state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None) -> Tensor:
    assert state.is_contiguous()
    slots, heads, values = value.shape
    _, key_heads, keys = key.shape
    inputs = [x.float().contiguous() for x in (query, key, value, decay, decay if beta is None else beta)]
    out = state.new_empty(value.shape)
    sizes = heads // key_heads, keys, values, triton.next_power_of_2(keys), TILE
    launch(recurrent_step, (slots * heads, triton.cdiv(values, TILE)), state, *inputs, out, *sizes, beta is not None)
    return out
