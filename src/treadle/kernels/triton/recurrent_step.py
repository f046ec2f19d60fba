"""The Triton back end of the recurrences in `kernels/recurrent_step.py`. It reads and writes each state once."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels.triton import launch

TILE = 32  # the value dimensions of one head that a program takes


@triton.jit
def delta_rule_step(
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
) -> None:
    """Update some columns of one head's state, [KEYS, VALUES]."""
    head = tl.program_id(0).to(tl.int64)
    rows = tl.arange(0, PADDED)
    columns = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)
    q = tl.load(query + head // GROUP * KEYS + rows, mask=rows < KEYS, other=0.0)
    k = tl.load(key + head // GROUP * KEYS + rows, mask=rows < KEYS, other=0.0)
    v = tl.load(value + head * VALUES + columns, mask=columns < VALUES, other=0.0)
    kept = tl.load(decay + head * KEYS + rows, mask=rows < KEYS, other=0.0)
    tile = state + (head * KEYS + rows[:, None]) * VALUES + columns[None, :]
    inside = (rows[:, None] < KEYS) & (columns[None, :] < VALUES)
    s = tl.load(tile, mask=inside, other=0.0) * kept[:, None]
    change = tl.load(beta + head) * (v - tl.sum(s * k[:, None], 0))
    s += k[:, None] * change[None, :]
    tl.store(tile, s, mask=inside)
    tl.store(out + head * VALUES + columns, tl.sum(s * q[:, None], 0), mask=columns < VALUES)


@triton.jit
def state_space_step(
    state: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    decay: tl.tensor,
    out: tl.tensor,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Update some rows of one head's state, [VALUES, KEYS]."""
    head = tl.program_id(0).to(tl.int64)
    rows = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)
    columns = tl.arange(0, PADDED)
    q = tl.load(query + head // GROUP * KEYS + columns, mask=columns < KEYS, other=0.0)
    k = tl.load(key + head // GROUP * KEYS + columns, mask=columns < KEYS, other=0.0)
    v = tl.load(value + head * VALUES + rows, mask=rows < VALUES, other=0.0)
    tile = state + (head * VALUES + rows[:, None]) * KEYS + columns[None, :]
    inside = (rows[:, None] < VALUES) & (columns[None, :] < KEYS)
    s = tl.load(tile, mask=inside, other=0.0) * tl.load(decay + head) + v[:, None] * k[None, :]
    tl.store(tile, s, mask=inside)
    tl.store(out + head * VALUES + rows, tl.sum(s * q[None, :], 1), mask=rows < VALUES)


def delta_rule(state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    return _run(delta_rule_step, state, query, key, value, decay, beta)


def state_space(state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor) -> Tensor:
    return _run(state_space_step, state, query, key, value, decay)


def _run(kernel: Any, state: Tensor, query: Tensor, key: Tensor, value: Tensor, *gates: Tensor) -> Tensor:
    assert state.is_contiguous()
    slots, heads, values = value.shape
    _, key_heads, keys = key.shape
    inputs = [x.float().contiguous() for x in (query, key, value, *gates)]
    out = state.new_empty(value.shape)
    sizes = heads // key_heads, keys, values, triton.next_power_of_2(keys), TILE
    launch(kernel, (slots * heads, triton.cdiv(values, TILE)), state, *inputs, out, *sizes)
    return out
