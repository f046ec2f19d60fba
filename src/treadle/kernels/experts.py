"""A stack of experts, on tokens that are sorted by expert."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.self_test import disagreement


@dataclass(frozen=True)
class Groups:
    experts: Tensor  # [rows], sorted
    ends: Tensor  # [experts], int32


def routed(
    hidden: Tensor, picked: Tensor, shares: Tensor, count: int, run: Callable[[Tensor, Groups], Tensor]
) -> Tensor:
    """`picked` and `shares` are [tokens, picks]. `run` takes each token once for each of its picks."""
    experts, order = picked.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(count, device=experts.device), right=True, out_int32=True)
    back = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    results = run(_Spread.apply(hidden, order // picked.shape[1], back.view_as(picked)), Groups(experts, ends))
    return _Combine.apply(results, shares, order, back.view_as(picked)).to(hidden.dtype)


def _bags(rows: Tensor, back: Tensor, shares: Tensor | None) -> Tensor:
    """Each token's rows, added up in one pass and in a fixed order."""
    return F.embedding_bag(back, rows, mode="sum", per_sample_weights=None if shares is None else shares.to(rows.dtype))


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(back)
        return hidden.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _bags(grad, ctx.saved_tensors[0], None), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensor, shares: Tensor, order: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(results, shares, order, back)
        return _bags(results, back, shares)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        results, shares, order, back = ctx.saved_tensors
        spread = grad.index_select(0, order // back.shape[1])
        of_shares = torch.linalg.vecdot(spread.float(), results.float())[back].to(shares.dtype)
        return spread.mul_(shares.flatten()[order, None].to(spread.dtype)), of_shares, None, None


def product(rows: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    """`weight` is [experts, inputs, outputs], and may be a transposed view."""
    short_in, short_out = (-size % 8 for size in weight.shape[1:])  # an adapter's rank may be any
    if short_in or short_out:
        padded = product(F.pad(rows, (0, short_in)), F.pad(weight, (0, short_out, 0, short_in)), groups)
        return padded[:, : weight.shape[2]]
    return torch._grouped_mm(rows.contiguous(), weight.to(rows.dtype), groups.ends)


def accumulating(rows: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    """For a CPU, where the product goes expert by expert anyway. `weight` is [experts, outputs, inputs].

    The backward pass adds to `weight.grad` itself. Otherwise each pack would write, and add, a whole stack.
    """
    return _Accumulating.apply(rows, weight, groups)


class _Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, groups: Groups) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.weight = weight
        ctx.groups = groups
        return product(rows, weight.mT, groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (rows,) = ctx.saved_tensors
        weight = ctx.weight
        sizes = torch.bincount(ctx.groups.experts, minlength=len(ctx.weight)).tolist()
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        for total, outer, inner in zip(weight.grad, grad.split(sizes), rows.split(sizes), strict=True):
            total.addmm_(outer.T, inner)
        return product(grad, weight, ctx.groups), None, None


def trial(device: torch.device, dtype: torch.dtype) -> str | None:
    """With groups of odd sizes, and idle experts first, between and last."""
    picked = torch.tensor([1, 2, 4, 2, 4, 1, 4], device=device)[torch.arange(74, device=device) % 7].view(37, 2)

    def grouped(hidden: Tensor, shares: Tensor, weight: Tensor) -> Tensor:
        return routed(hidden, picked, shares, len(weight), lambda rows, groups: product(rows, weight.mT, groups))

    def plain(hidden: Tensor, shares: Tensor, weight: Tensor) -> Tensor:
        return torch.einsum("ti,tp,tpoi->to", hidden, shares, weight[picked])

    return disagreement(grouped, plain, [(37, 32), (37, 2), (6, 24, 32)], device, dtype)
