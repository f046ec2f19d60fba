"""The `grouped` back end of an MoE layer: tokens are sorted by expert, and one grouped matmul runs all experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.self_test import disagreement


@dataclass(frozen=True)
class ExpertGroups:
    """Which expert each row goes to, when the rows are sorted by expert."""

    experts: Tensor  # [rows], sorted
    ends: Tensor  # [experts], int32, where each expert's rows end


def run_routed(
    hidden: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    num_experts: int,
    run: Callable[[Tensor, ExpertGroups], Tensor],
) -> Tensor:
    """Dispatch the tokens to their experts, call `run` on the sorted rows, and combine its outputs by routing weight.

    `top_k_index` and `top_k_weights` are [tokens, k]. `run` gets k rows for each token.
    """
    experts, order = top_k_index.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(num_experts, device=experts.device), right=True, out_int32=True)
    inverse_order = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    token_rows = inverse_order.view_as(top_k_index)  # [tokens, k], where each token's rows are after the sort
    outputs = run(_Dispatch.apply(hidden, order // top_k_index.shape[1], token_rows), ExpertGroups(experts, ends))
    return _Combine.apply(outputs, top_k_weights, order, token_rows).to(hidden.dtype)


def _sum_rows(rows: Tensor, token_rows: Tensor, top_k_weights: Tensor | None) -> Tensor:
    """Sum each token's rows, with weights if given, in one pass and in a deterministic order."""
    weights = None if top_k_weights is None else top_k_weights.to(rows.dtype)
    return F.embedding_bag(token_rows, rows, mode="sum", per_sample_weights=weights)


class _Dispatch(torch.autograd.Function):
    """Copy each token to one row for each of its experts."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: Tensor, token_rows: Tensor) -> Tensor:
        ctx.save_for_backward(token_rows)
        return hidden.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _sum_rows(grad, ctx.saved_tensors[0], None), None, None


class _Combine(torch.autograd.Function):
    """Sum each token's expert outputs, times their routing weights."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, top_k_weights: Tensor, order: Tensor, token_rows: Tensor) -> Tensor:
        ctx.save_for_backward(outputs, top_k_weights, order, token_rows)
        return _sum_rows(outputs, token_rows, top_k_weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        outputs, top_k_weights, order, token_rows = ctx.saved_tensors
        grad_outputs = grad.index_select(0, order // token_rows.shape[1])
        grad_weights = torch.linalg.vecdot(grad_outputs.float(), outputs.float())[token_rows].to(top_k_weights.dtype)
        return grad_outputs.mul_(top_k_weights.flatten()[order, None].to(grad_outputs.dtype)), grad_weights, None, None


def grouped_matmul(rows: Tensor, weight: Tensor, groups: ExpertGroups) -> Tensor:
    """Multiply each row by its expert's matrix. `weight` is [experts, inputs, outputs], or a transposed view."""
    # The kernel needs sizes that are multiples of 8, which a LoRA rank need not be.
    pad_in = -weight.shape[1] % 8
    pad_out = -weight.shape[2] % 8
    if pad_in or pad_out:
        padded = grouped_matmul(F.pad(rows, (0, pad_in)), F.pad(weight, (0, pad_out, 0, pad_in)), groups)
        return padded[:, : weight.shape[2]]
    return torch._grouped_mm(rows.contiguous(), weight.to(rows.dtype), groups.ends)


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
        sizes = torch.bincount(ctx.groups.experts, minlength=len(ctx.weight)).tolist()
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
