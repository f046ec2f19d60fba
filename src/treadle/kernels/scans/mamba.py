"""The selective scans of Mamba-1 and Mamba-2, in plain PyTorch. For each head, with a state S of [head size, N]:

    S <- exp(dt A) S + dt x B^T;  output = S C + D x

In Mamba-2 (Dao and Gu 2024) A is one number for each head, so a chunk is a few matmuls. In Mamba-1 a head is one
channel and A has N numbers, so the tokens of a chunk go one by one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans.chunks import Chunks, decay, pairwise_decay


def mamba2_scan(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor, layout: AttentionLayout) -> Tensor:
    """Run Mamba-2's scan. `b` and `c` are [tokens, groups, N], `dt` is [tokens, heads, 1], `a` and `d` [heads, 1]."""
    chunks = Chunks(layout)
    groups = b.shape[1]

    def by_group(tensor: Tensor) -> Tensor:
        """Return [chunks, groups, tokens, heads of each group, size]."""
        return chunks.cut(tensor).unflatten(2, (groups, -1)).transpose(1, 2)

    inputs = by_group(x) * by_group(dt)
    cumulative = by_group(dt * a).cumsum(2)
    b = by_group(b).squeeze(3)
    c = by_group(c).squeeze(3)

    weights = (c @ b.mT)[:, :, None] * pairwise_decay(cumulative.squeeze(4).mT)
    within = (weights @ inputs.transpose(2, 3)).transpose(2, 3)

    total = cumulative[:, :, -1:]
    at_end = inputs * decay(total - cumulative)
    from_state = chunks.carry(_mamba2_step, (b, c, at_end, decay(total)), (groups, b.shape[3], *inputs.shape[3:]))

    output = torch.addcmul(within, from_state, decay(cumulative))
    output = chunks.join(output.transpose(1, 2)).flatten(1, 2)
    return torch.addcmul(output, x, d).to(x.dtype)


def _mamba2_step(states: Tensor, b: Tensor, c: Tensor, at_end: Tensor, chunk_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Read the chunks' first states and advance them. They are [chunks, groups, N, heads of each group, size]."""
    output = (c @ states.flatten(3)).view(at_end.shape)
    added = (b.mT @ at_end.flatten(3)).view(states.shape)
    return output, torch.addcmul(added, states, chunk_decay)


def mamba1_scan(
    x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor, dt_bias: Tensor, layout: AttentionLayout
) -> Tensor:
    """Run Mamba-1's scan, with steps of softplus(dt + dt_bias).

    `x` and `dt` are [tokens, channels, 1], `b` and `c` [tokens, 1, N], and `a` is [channels, N].
    """
    chunks = Chunks(layout)
    steps = F.softplus(dt.float() + dt_bias)
    rates = a.T.contiguous()

    def step(states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return _Mamba1Chunks.apply(states, rates, *inputs)

    inputs = [chunks.cut(tensor.flatten(1)) for tensor in (steps * x, steps, b, c)]
    output = chunks.join(chunks.carry(step, inputs, rates.shape))
    return torch.addcmul(output[..., None], x, d).to(x.dtype)


class _Mamba1Chunks(torch.autograd.Function):
    """Mamba-1 on a batch of chunks. The states after each token, N times the input's size, are never saved."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, a: Tensor, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        """`first` is [chunks, N, channels], `a` is [N, channels], and the rest [chunks, tokens, channels or N]."""
        ctx.save_for_backward(first, a, x, dt, b, c)
        output = torch.empty_like(x)
        last = torch.empty_like(first)
        for rows in _row_groups(x, a):
            states, _ = _mamba1_states(first[rows], a, x[rows], dt[rows], b[rows])
            output[rows] = (c[rows, :, None] @ states).squeeze(2)
            last[rows] = states[:, -1]
        return output, last

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_last: Tensor) -> tuple[Tensor, ...]:
        first, a, x, dt, b, c = ctx.saved_tensors
        grad_first, grad_a, grad_x, grad_dt, grad_b, grad_c = map(torch.zeros_like, (first, a, x, dt, b, c))
        for rows in _row_groups(x, a):
            states, decays = _mamba1_states(first[rows], a, x[rows], dt[rows], b[rows])
            grad_c[rows] = (states @ grad_output[rows, :, :, None]).squeeze(3)

            grad_states = c[rows, :, :, None] * grad_output[rows, :, None]
            grad_states[:, -1] += grad_last[rows]
            _accumulate(grad_states, decays, backwards=True)
            grad_x[rows] = (b[rows, :, None] @ grad_states).squeeze(2)
            grad_b[rows] = (grad_states @ x[rows, :, :, None]).squeeze(3)

            grad_logs = grad_states.mul_(decays)  # so far, the gradient of the state before each token
            grad_first[rows] = grad_logs[:, 0]
            grad_logs[:, 0] *= first[rows]
            grad_logs[:, 1:] *= states[:, :-1]
            grad_dt[rows] = torch.mul(grad_logs, a, out=states).sum(2)
            grad_a += grad_logs.mul_(dt[rows, :, None]).sum((0, 1))
        return grad_first, grad_a, grad_x, grad_dt, grad_b, grad_c


def _row_groups(x: Tensor, a: Tensor) -> list[slice]:
    """Cut a batch of chunks into groups whose states fit a CPU's cache, or keep an accelerator busy."""
    most_elements = 2**21 if x.device.type == "cpu" else 2**26
    rows = max(1, most_elements // (x.shape[1] * a.numel()))
    return [slice(start, start + rows) for start in range(0, len(x), rows)]


def _mamba1_states(first: Tensor, a: Tensor, x: Tensor, dt: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the state after each token, and the decay that led to it. Both are [chunks, tokens, N, channels]."""
    decays = decay(dt[:, :, None] * a)
    states = b[..., None] * x[:, :, None]
    states[:, 0].addcmul_(decays[:, 0], first)
    _accumulate(states, decays, backwards=False)
    return states, decays


@torch.library.custom_op("treadle::accumulate_with_decay", mutates_args=["sums"])
def _accumulate(sums: Tensor, decays: Tensor, backwards: bool) -> None:
    """Run `sums[:, t] += decays[:, t] * sums[:, t - 1]` over the tokens, or its transpose.

    It is an operator, so that a memory trace and selective checkpointing see one call, and not one for each token.
    """
    rows = sums.unbind(1)
    links = list(zip(rows[:-1], rows[1:], decays.unbind(1)[1:], strict=True))
    if backwards:
        for earlier, later, factor in reversed(links):
            earlier.addcmul_(factor, later)
    else:
        for earlier, later, factor in links:
            later.addcmul_(factor, earlier)
