"""The entries of the slots rms_norm, swiglu, rope and head, fastest first, and the trial of each slot."""

import functools
import importlib
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.elementwise import rope_formula
from treadle.kernels.head import Head, LogitTransform, ReferenceHead
from treadle.kernels.self_test import Function, disagreement
from treadle.kernels.slots import PLATFORMS, UnsupportedReason, lacking

# Each entry's module, which has a function named as the slot is, or the name given here.
_ELEMENTWISE = {
    "triton": "triton.elementwise",
    "liger": "libraries.liger",
    "ascend": "libraries.ascend",
    "native": "cpu.elementwise",
}
BACKENDS = {
    **dict.fromkeys(["rms_norm", "swiglu", "rope"], _ELEMENTWISE | {"fused": "elementwise"}),
    "head": {"triton": "triton.head:Head", "liger": "libraries.liger:Head", "chunked": "chunked_head:ChunkedHead"},
}
TOKENS = 37

Case = tuple[Function, Function, list[tuple[int, ...]]]  # the entry, its reference, and the shapes of their inputs


def backend_of(slot: str, entry: str) -> Any:
    module, _, name = BACKENDS[slot][entry].partition(":")
    return getattr(importlib.import_module(f"treadle.kernels.{module}"), name or slot)


def unsupported_reasons(
    slot: str, kinds: Collection[Any], device: torch.device, dtype: torch.dtype
) -> dict[str, UnsupportedReason]:
    """`kinds` are the widths of the model's layers, or its head's squash."""
    return {
        entry: lacking(entry, device) or functools.partial(self_test, slot, entry, kinds, device, dtype)
        if entry in PLATFORMS
        else None
        for entry in BACKENDS[slot]
    }


def self_test(slot: str, entry: str, kinds: Collection[Any], device: torch.device, dtype: torch.dtype) -> str | None:
    def kernel(*arguments: Any) -> Any:  # so that its import is part of the trial
        return backend_of(slot, entry)(*arguments)

    return next(filter(None, (disagreement(*_CASES[slot](kernel, kind), device, dtype) for kind in kinds)), None)


def _rms_norm(kernel: Any, width: int) -> Case:
    return (
        lambda x, weight: kernel(x, weight, 0.1),
        lambda x, weight: F.rms_norm(x, (width,), weight, 0.1),
        [(1, TOKENS, width), (width,)],
    )


def _swiglu(kernel: Any, width: int) -> Case:
    return kernel, lambda gate, up: F.silu(gate) * up, [(1, TOKENS, width)] * 2


def _rope(kernel: Any, size: int) -> Case:
    def turned(function: Any, query: Tensor, key: Tensor) -> list[Tensor]:
        """Whole heads, and their first halves."""
        angles = (torch.arange(TOKENS * n).view(TOKENS, n).repeat(1, 2).to(key.device) for n in (size // 2, size // 4))
        return [x for table in angles for x in function(query, key, table.cos().to(key), table.sin().to(key))]

    return (
        functools.partial(turned, kernel),
        functools.partial(turned, rope_formula),
        [(TOKENS, 6, size), (TOKENS, 2, size)],
    )


def _head(kernel: Any, logit_transform: LogitTransform) -> Case:
    words = 9001  # more than a kernel takes at a time

    def results(make: Callable[..., Head], hidden: Tensor, weight: Tensor) -> list[Tensor]:
        places = torch.arange(TOKENS, device=hidden.device)
        scores = (head := make(hidden / 2, places * 249, weight, None, logit_transform)).scores(0.7)
        return [scores.log_probs, scores.entropy, head.cross_entropy(places / TOKENS)]

    def plain(hidden: Tensor, targets: Tensor, weight: Tensor, *_: Any) -> Head:
        return ReferenceHead(logit_transform(F.linear(hidden, weight)), targets)

    return functools.partial(results, kernel), functools.partial(results, plain), [(TOKENS, 8), (words, 8)]


_CASES: dict[str, Callable[[Any, Any], Case]] = {"rms_norm": _rms_norm, "swiglu": _swiglu, "rope": _rope, "head": _head}
