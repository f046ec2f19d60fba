"""The recurrence of `kernels/recurrence.py` in Triton. A tile of a state stays in registers for all of its tokens."""

import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels.triton import launch

TILE = 32  # the value dimensions of one head that a program takes


@triton.jit
def recurrence_kernel(
    states: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    decay: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
    DECAYS: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    DELTA: tl.constexpr,
) -> None:
    """Advance some columns of one head's state, [KEYS, VALUES], through one sequence. Only DELTA reads `beta`."""
    index = tl.program_id(0).to(tl.int64)
    sequence = index // HEADS
    rows = tl.arange(0, PADDED)
    columns = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)
    tile = states + (index * KEYS + rows[:, None]) * VALUES + columns[None, :]
    inside = (rows[:, None] < KEYS) & (columns[None, :] < VALUES)
    state = tl.load(tile, mask=inside, other=0.0)
    first = tl.load(bounds + sequence).to(tl.int64)
    end = tl.load(bounds + sequence + 1).to(tl.int64)
    for token in range(first, end):
        at = token * HEADS + index % HEADS
        q = tl.load(query + at // GROUP * KEYS + rows, mask=rows < KEYS, other=0.0)
        k = tl.load(key + at // GROUP * KEYS + rows, mask=rows < KEYS, other=0.0)
        change = tl.load(value + at * VALUES + columns, mask=columns < VALUES, other=0.0)
        state *= tl.load(decay + at * DECAYS + rows % DECAYS)[:, None]
        if DELTA:
            change = tl.load(beta + at) * (change - tl.sum(state * k[:, None], 0))
        state += k[:, None] * change[None, :]
        tl.store(out + at * VALUES + columns, tl.sum(state * q[:, None], 0), mask=columns < VALUES)
    tl.store(tile, state, mask=inside)


def recurrence(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, bounds: Tensor
) -> Tensor:
    assert states.is_contiguous()
    sequences, heads, keys, values = states.shape
    inputs = [x.float().contiguous() for x in (query, key, value, decay, decay if beta is None else beta)]
    out = states.new_empty(value.shape)
    grid = sequences * heads, triton.cdiv(values, TILE)
    sizes = heads, heads // key.shape[1], keys, decay.shape[2], values, triton.next_power_of_2(keys), TILE
    launch(recurrence_kernel, grid, states, *inputs, out, bounds, *sizes, beta is not None)
    return out
