"""The `grouped` back end of an MoE layer: tokens are sorted by expert, and one grouped matmul runs all experts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.keep import keep
from treadle.kernels.self_test import disagreement

# The major CUDA compute capabilities for which torch has a grouped matmul kernel. It takes only bf16.
KERNEL_GENERATIONS = (9, 10)

_known_sizes: ContextVar[list[int] | None] = ContextVar("known_sizes", default=None)


@dataclass(frozen=True)
class ExpertGroups:
    """Which expert each row goes to, when the rows are sorted by expert."""

    experts: Tensor  # [rows], sorted
    ends: Tensor  # [experts], int32, where each expert's rows end
    sizes: list[int] | None = None  # `counts` on the host, if the matmuls have to go expert by expert

    @property
    def counts(self) -> Tensor:
        """The number of rows of each expert, as [experts]."""
        return self.ends.diff(prepend=self.ends.new_zeros(1))

    def for_each_row(self, values: Tensor) -> Tensor:
        """Give each row its expert's values, such as a bias: [experts, width] to [rows, width].

        The backward pass sums in fp32. That of indexing would round a 16-bit sum after each of an expert's rows.
        """
        rows = torch.arange(len(self.experts), device=self.experts.device)
        starts = (self.ends - self.counts).long()
        return TokenPermutation(rows, self.experts, rows, starts).dispatch(values)


def sort_by_expert(top_k_index: Tensor, num_experts: int) -> tuple[Tensor, ExpertGroups]:
    """Return the order of the flattened picks by expert, and their groups. Unlike `bincount`, it reads nothing back."""
    experts, order = top_k_index.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(num_experts, device=experts.device), right=True, out_int32=True)
    return order, ExpertGroups(experts, ends)


@dataclass(frozen=True)
class TokenPermutation:
    """Moves tokens to one row for each pick and back. A pick is an index into the flattened [tokens, k] routing."""

    picks: Tensor  # [rows], the pick of each row
    tokens: Tensor  # [rows], the token of each row
    rows_by_token: Tensor  # [rows], the first token's rows, then the second's, and so on
    starts: Tensor  # [tokens], where each token's rows start in `rows_by_token`

    @classmethod
    def of(cls, picks: Tensor, top_k_index: Tensor) -> Self:
        """Give each of `picks` a row. They may be only some of the routing's picks."""
        token_count, k = top_k_index.shape
        sorted_picks, rows_by_token = picks.sort()
        starts = torch.searchsorted(sorted_picks, torch.arange(0, token_count * k, k, device=picks.device))
        return cls(picks, picks // k, rows_by_token, starts)

    def dispatch(self, hidden: Tensor) -> Tensor:
        """Copy each token to its rows: [tokens, width] to [rows, width]."""
        return _Dispatch.apply(hidden, *vars(self).values())

    def combine(self, outputs: Tensor, top_k_weights: Tensor) -> Tensor:
        """Sum each token's rows, times their routing weights: [rows, width] to [tokens, width]."""
        with torch.autocast(outputs.device.type, enabled=False):  # a CPU's would copy every row to fp32
            return _Combine.apply(outputs, top_k_weights, *vars(self).values())


def run_routed(
    hidden: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    num_experts: int,
    run: Callable[[Tensor, ExpertGroups], Tensor],
    by_expert: bool = False,
) -> Tensor:
    """Dispatch the tokens to their experts, call `run` on the sorted rows, and combine its outputs by routing weight.

    `top_k_index` and `top_k_weights` are [tokens, k]. `run` gets k rows for each token. With `by_expert` the matmuls go
    expert by expert, also where there is a grouped kernel.
    """
    order, groups = sort_by_expert(top_k_index, num_experts)
    permutation = TokenPermutation.of(order, top_k_index)
    rows = permutation.dispatch(hidden)
    if by_expert or _lacks_grouped_kernel(rows):  # one wait for the device, where torch's loop has one at each matmul
        groups = replace(groups, sizes=_known_sizes.get() or keep(groups.counts.tolist))
    return permutation.combine(run(rows, groups), top_k_weights).to(hidden.dtype)


@contextmanager
def known_group_sizes(sizes: list[int]) -> Iterator[None]:
    """Give the `run_routed` inside each expert's number of rows, so that it need not read them from the device."""
    token = _known_sizes.set(sizes)
    try:
        yield
    finally:
        _known_sizes.reset(token)


def _lacks_grouped_kernel(rows: Tensor) -> bool:
    """Return whether these rows are on a GPU for which torch's grouped matmul is only a loop over the groups."""
    if not rows.is_cuda:
        return False
    return rows.dtype != torch.bfloat16 or torch.cuda.get_device_capability(rows.device)[0] not in KERNEL_GENERATIONS


def _sum_rows(rows: Tensor, rows_by_token: Tensor, starts: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sum each token's rows in one pass. The kernel adds in fp32 and in a fixed order, without atomics."""
    return F.embedding_bag(rows_by_token, rows, starts, mode="sum", per_sample_weights=weights)


class _Dispatch(torch.autograd.Function):
    """`TokenPermutation.dispatch`. The backward pass of `index_select` would add with atomics, in the rows' dtype."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *permutation: Tensor) -> Tensor:
        _, tokens, rows_by_token, starts = permutation
        ctx.save_for_backward(rows_by_token, starts)
        return hidden.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_rows(grad, *ctx.saved_tensors), None, None, None, None


class _Combine(torch.autograd.Function):
    """`TokenPermutation.combine`."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, top_k_weights: Tensor, *permutation: Tensor) -> Tensor:
        picks, tokens, rows_by_token, starts = permutation
        weights = top_k_weights.flatten()[picks].to(outputs.dtype)
        # The outputs are needed only for the gradient of the routing weights.
        ctx.save_for_backward(outputs if ctx.needs_input_grad[1] else None, weights, picks, tokens)
        ctx.routing_shape = top_k_weights.shape
        return _sum_rows(outputs, rows_by_token, starts, weights[rows_by_token])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        outputs, weights, picks, tokens = ctx.saved_tensors
        grad_rows = grad.index_select(0, tokens)
        grad_weights = None
        if outputs is not None:
            dots = (grad_rows * outputs).sum(1, dtype=torch.float32)
            grad_weights = dots.new_zeros(ctx.routing_shape.numel()).scatter_(0, picks, dots).view(ctx.routing_shape)
        return grad_rows.mul_(weights[:, None]), grad_weights, None, None, None, None


def grouped_matmul(rows: Tensor, weight: Tensor, groups: ExpertGroups) -> Tensor:
    """Multiply each row by its expert's matrix. `weight` is [experts, inputs, outputs], or a transposed view."""
    if groups.sizes is not None:
        return _MatmulByExpert.apply(rows, weight.to(rows.dtype), groups.sizes)
    # The kernel needs sizes that are multiples of 8, which a LoRA rank need not be.
    pad_in = -weight.shape[1] % 8
    pad_out = -weight.shape[2] % 8
    if pad_in or pad_out:
        padded = grouped_matmul(F.pad(rows, (0, pad_in)), F.pad(weight, (0, pad_out, 0, pad_in)), groups)
        return padded[:, : weight.shape[2]]
    return torch._grouped_mm(rows.contiguous(), weight.to(rows.dtype), groups.ends)


def multiply_each(lefts: Sequence[Tensor], rights: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Write the matmul of each pair of matrices to its output."""
    for left, right, output in zip(lefts, rights, outputs, strict=True):
        torch.mm(left, right, out=output)


def _matmul_by_expert(rows: Tensor, weight: Tensor, sizes: list[int]) -> Tensor:
    """Do as `grouped_matmul` does, with one matmul for each expert. `sizes` has each expert's number of rows."""
    result = rows.new_empty(len(rows), weight.shape[2])
    multiply_each(rows.split(sizes), weight.unbind(), result.split(sizes))
    return result


# This is one operator so that selective activation checkpointing saves its output.
torch.library.define("treadle::matmul_by_expert", torch.library.infer_schema(_matmul_by_expert, mutates_args=()))
torch.library.impl("treadle::matmul_by_expert", "CompositeExplicitAutograd", _matmul_by_expert)
MATMUL_BY_EXPERT = torch.ops.treadle.matmul_by_expert.default


class _MatmulByExpert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, sizes: list[int]) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        ctx.sizes = sizes
        return MATMUL_BY_EXPERT(rows, weight, sizes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        rows, weight = ctx.saved_tensors
        grad_rows = _matmul_by_expert(grad, weight.mT, ctx.sizes) if ctx.needs_input_grad[0] else None
        grad_weight = None
        if rows is not None:
            grad_weight = torch.empty_like(weight)  # an expert without rows gets zeros from its empty matmul
            multiply_each(rows.T.split(ctx.sizes, 1), grad.split(ctx.sizes), grad_weight.unbind())
        return grad_rows, grad_weight, None


def accumulating_matmul(rows: Tensor, weight: Tensor, groups: ExpertGroups) -> Tensor:
    """Run a grouped matmul whose backward pass adds to `weight.grad` directly. `weight` is [experts, outputs, inputs].

    This is for a CPU, where the matmul goes expert by expert anyway. Without it, every micro-batch would allocate a
    gradient for all experts and then add it.
    """
    return _AccumulatingMatmul.apply(rows, weight, groups)


class _AccumulatingMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, groups: ExpertGroups) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.weight = weight
        ctx.groups = groups
        return grouped_matmul(rows, weight.mT, groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (rows,) = ctx.saved_tensors
        weight = ctx.weight
        sizes = ctx.groups.counts.tolist()
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        for expert_grad, expert_grad_output, expert_input in zip(
            weight.grad, grad.split(sizes), rows.split(sizes), strict=True
        ):
            expert_grad.addmm_(expert_grad_output.T, expert_input)
        return grouped_matmul(grad, weight, ctx.groups), None, None


def self_test(device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare the grouped matmul with an einsum. Its groups have odd sizes, and some experts get no tokens."""
    top_k_index = torch.tensor([1, 2, 4, 2, 4, 1, 4], device=device)[torch.arange(74, device=device) % 7].view(37, 2)

    def grouped(hidden: Tensor, top_k_weights: Tensor, weight: Tensor) -> Tensor:
        return run_routed(
            hidden,
            top_k_index,
            top_k_weights,
            len(weight),
            lambda rows, groups: grouped_matmul(rows, weight.mT, groups),
        )

    def reference(hidden: Tensor, top_k_weights: Tensor, weight: Tensor) -> Tensor:
        return torch.einsum("ti,tp,tpoi->to", hidden, top_k_weights, weight[top_k_index])

    return disagreement(grouped, reference, [(37, 32), (37, 2), (6, 24, 32)], device, dtype)
