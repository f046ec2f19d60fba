"""The back ends of the rms_norm, swiglu, rope and head slots, fastest first, and each slot's self-test."""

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
from treadle.kernels.slots import PLATFORMS, UnsupportedReason, missing_requirement

# Where each back end is, under `treadle.kernels`: "module:name", or "module" if its function has the slot's name.
_ELEMENTWISE = {
    "triton": "triton.elementwise",
    "liger": "libraries.liger",
    "ascend": "libraries.ascend",
    "native": "cpu.elementwise",
    "fused": "elementwise",
}
BACKENDS = {
    "rms_norm": _ELEMENTWISE,
    "swiglu": _ELEMENTWISE,
    "rope": _ELEMENTWISE,
    "head": {
        "triton": "triton.head:TritonHead",
        "liger": "libraries.liger:LigerHead",
        "chunked": "chunked_head:ChunkedHead",
    },
}
TOKENS = 37  # in a self-test

Case = tuple[Function, Function, list[tuple[int, ...]]]  # the back end, its reference, and the shapes of their inputs


def backend_of(slot: str, backend: str) -> Any:
    """Import a back end, and return its function or class."""
    module, _, name = BACKENDS[slot][backend].partition(":")
    return getattr(importlib.import_module(f"treadle.kernels.{module}"), name or slot)


def unsupported_reasons(
    slot: str, variants: Collection[Any], device: torch.device, dtype: torch.dtype
) -> dict[str, UnsupportedReason]:
    """Return why each of a slot's back ends cannot run here.

    `variants` has what the self-tests must cover: the widths of the model's layers, or the head's `LogitTransform`.
    """
    reasons: dict[str, UnsupportedReason] = {}
    for backend in BACKENDS[slot]:
        if backend in PLATFORMS:
            test = functools.partial(self_test, slot, backend, variants, device, dtype)
            reasons[backend] = missing_requirement(backend, device) or test
        else:  # plain torch, which runs everywhere
            reasons[backend] = None
    return reasons


def self_test(
    slot: str, backend: str, variants: Collection[Any], device: torch.device, dtype: torch.dtype
) -> str | None:
    """Compare a back end with its reference on each variant, and return the first failure."""
    for variant in variants:
        if failure := _test_variant(slot, backend, variant, device, dtype):
            return failure
    return None


@functools.cache  # a run's policy, reference and sampler ask for the same
def _test_variant(slot: str, backend: str, variant: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    def kernel(*arguments: Any) -> Any:  # imports lazily, so that a failed import is a failed self-test
        return backend_of(slot, backend)(*arguments)

    return disagreement(*_CASES[slot](kernel, variant), device, dtype)


def _rms_norm(kernel: Any, width: int) -> Case:
    return (
        lambda x, weight: kernel(x, weight, 0.1),
        lambda x, weight: F.rms_norm(x, (width,), weight, 0.1),
        [(1, TOKENS, width), (width,)],
    )


def _swiglu(kernel: Any, width: int) -> Case:
    return kernel, lambda gate, up: F.silu(gate) * up, [(1, TOKENS, width)] * 2


def _rope(kernel: Any, size: int) -> Case:
    def rotate(function: Any, query: Tensor, key: Tensor) -> list[Tensor]:
        """Rotate whole heads, and then only the first half of each head."""
        outputs = []
        for pairs in (size // 2, size // 4):
            angles = torch.arange(TOKENS * pairs).view(TOKENS, pairs).repeat(1, 2).to(key.device)
            outputs.extend(function(query, key, angles.cos().to(key), angles.sin().to(key)))
        return outputs

    return (
        functools.partial(rotate, kernel),
        functools.partial(rotate, rope_formula),
        [(TOKENS, 6, size), (TOKENS, 2, size)],
    )


def _head(kernel: Any, logit_transform: LogitTransform) -> Case:
    vocabulary = 9001  # more than one tile of a kernel

    def results(make_head: Callable[..., Head], hidden: Tensor, weight: Tensor) -> list[Tensor]:
        positions = torch.arange(TOKENS, device=hidden.device)
        head = make_head(hidden / 2, positions * 249, weight, None, logit_transform)
        scores = head.scores(0.7)
        return [scores.log_probs, scores.entropy, head.cross_entropy(positions / TOKENS)]

    def reference_head(hidden: Tensor, targets: Tensor, weight: Tensor, *_: Any) -> Head:
        return ReferenceHead(logit_transform(F.linear(hidden, weight)), targets)

    return (
        functools.partial(results, kernel),
        functools.partial(results, reference_head),
        [(TOKENS, 8), (vocabulary, 8)],
    )


_CASES: dict[str, Callable[[Any, Any], Case]] = {"rms_norm": _rms_norm, "swiglu": _swiglu, "rope": _rope, "head": _head}
