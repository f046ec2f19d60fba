"""Choosing an attention back end for each kind of layer, by its features and by a self-test."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from treadle.kernels import self_test
from treadle.kernels.attention import BACKENDS, Attend, AttentionCall, AttentionRule, cudnn_from, reference
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.libraries import cudnn
from treadle.kernels.slots import PLATFORMS, UnsupportedReason, choose, missing_requirement

STOCK = "stock"  # the model's own attention, on one sample in each row
# The self-test's samples are short, and one of them has to reach cuDNN.
SELF_TESTED = BACKENDS | {"cudnn": cudnn_from(128)}
# What each back end supports beyond causal attention, sliding windows, chunks and two-way spans.
FEATURES = {
    "flash3": {"cap"},
    "flash4": {"cap", "sinks"},
    "cudnn": set(),
    "flash2": {"cap"},
    "varlen": set(),
    "ascend": set(),
    "flex": {"cap", "sinks", "blocks"},
    "native": {"fp32"},
    "sdpa": {"blocks", "fp32", "dropout", "any_head_size"},
    "reference": {"cap", "sinks", "blocks", "fp32", "dropout", "any_head_size"},
}


class LayerKind(NamedTuple):
    """What decides which back ends can run a layer. It is the same in every pass, however the heads are split."""

    key_size: int
    value_size: int
    cap: bool
    sinks: bool

    @classmethod
    def of(cls, key_size: int, value_size: int, rule: AttentionRule) -> Self:
        return cls(key_size, value_size, bool(rule.cap), rule.sinks is not None)

    def __str__(self) -> str:
        return f"heads of {self.key_size}" + " and a soft cap" * self.cap + " and sinks" * self.sinks


def calls_by_kind(calls: Sequence[AttentionCall]) -> dict[LayerKind, list[AttentionCall]]:
    """Group a model's calls of attention by their kind of layer."""
    groups: dict[LayerKind, list[AttentionCall]] = {}
    for call in calls:
        groups.setdefault(LayerKind.of(call.key_size, call.value_size, call.rule), []).append(call)
    return groups


def attend_by_kind(backends: Mapping[LayerKind, Attend]) -> Attend:
    """Return a back end that hands each call to the one for its kind of layer."""
    distinct = set(backends.values())
    if len(distinct) == 1:
        return distinct.pop()

    def attend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
        return backends[LayerKind.of(key.shape[-1], value.shape[-1], rule)](query, key, value, layout, rule)

    return attend


@dataclass(frozen=True)
class AttentionChoice:
    """The attention back ends of one model."""

    calls: dict[str, list[AttentionCall]]  # by the name of the back end that runs them

    @property
    def name(self) -> str:
        """The back end's name, or the names of several, such as `flash2+sdpa`."""
        return "+".join(self.calls)

    @property
    def attend(self) -> Attend | None:
        """The function that all layers call, or None for the model's own attention."""
        if len(self.calls) == 1:
            return BACKENDS.get(self.name)
        return attend_by_kind(
            {kind: BACKENDS[backend] for backend, calls in self.calls.items() for kind in calls_by_kind(calls)}
        )

    def describe(self) -> str:
        """Say which layers each back end runs."""
        return ", ".join(
            f"{backend} in {len(group)} layer{'s' * (len(group) > 1)} with {kind}"
            for backend, calls in self.calls.items()
            for kind, group in calls_by_kind(calls).items()
        )

    def forest_unsupported_reason(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Return why some layer cannot run segments that have parents, as shared prefixes do, or None if all can."""
        if STOCK in self.calls:
            return "samples go through the model one at a time"
        tested = (backend for backend in self.calls if backend in PLATFORMS)
        failures = (_self_test(backend, self.calls[backend], device, dtype, forest=True) for backend in tested)
        return next(filter(None, failures), None)


def choose_attention(
    wanted: str,
    calls: list[AttentionCall],
    device: torch.device,
    dtype: torch.dtype,
    blocks: bool = False,
    unpackable: str | None = None,
) -> AttentionChoice:
    """Choose the back ends. `auto` takes the fastest for each kind of layer, and one that is named must run them all.

    `blocks` asks for block diffusion's attention, and `unpackable` says why the model cannot be packed.
    """

    def choose_for(group: list[AttentionCall]) -> str:
        reasons = unsupported_reasons(group, device, dtype, blocks)
        if unpackable:
            reasons = dict.fromkeys(reasons, f"the model cannot be packed: {unpackable}")
        return choose("attention", wanted, {**reasons, STOCK: None})

    groups = list(calls_by_kind(calls).values()) if wanted == "auto" and calls else [calls]
    by_backend: dict[str, list[AttentionCall]] = {}
    for group in groups:
        by_backend.setdefault(choose_for(group), []).extend(group)
    return AttentionChoice(by_backend)


def missing_feature(backend: str, calls: list[AttentionCall], dtype: torch.dtype, blocks: bool) -> str | None:
    """Return why a back end cannot run these layers on any device, or None if it has every feature that they need."""
    features = {
        "blocks": (blocks, "it cannot attend by blocks"),
        "cap": (any(call.rule.cap for call in calls), "the model caps its attention scores"),
        "sinks": (any(call.rule.sinks is not None for call in calls), "the model has attention sinks"),
        "fp32": (dtype == torch.float32, "it needs bf16 or fp16"),
        "dropout": (any(call.rule.dropout for call in calls), "the model has attention dropout"),
        "any_head_size": (
            any(call.key_size % 8 or not call.value_size <= call.key_size <= 256 for call in calls),
            "it needs a head size that is a multiple of 8, up to 256",
        ),
    }
    missing = (reason for name, (needed, reason) in features.items() if needed and name not in FEATURES[backend])
    return next(missing, None)


def unsupported_reasons(
    calls: list[AttentionCall], device: torch.device, dtype: torch.dtype, blocks: bool = False
) -> dict[str, UnsupportedReason]:
    """Return why each back end cannot run these layers. `blocks` asks for block diffusion's attention."""

    def unsupported_reason(backend: str) -> UnsupportedReason:
        reason = missing_feature(backend, calls, dtype, blocks)
        if backend == "cudnn":
            reason = reason or cudnn.unsupported_reason(max((call.key_size for call in calls), default=0))
        if backend not in PLATFORMS:  # plain torch, which runs everywhere and needs no self-test
            return reason
        test = functools.partial(_self_test, backend, calls, device, dtype, forest=blocks, blocks=blocks)
        return missing_requirement(backend, device) or reason or test

    return {backend: unsupported_reason(backend) for backend in BACKENDS}


def _self_test(
    backend: str,
    calls: list[AttentionCall],
    device: torch.device,
    dtype: torch.dtype,
    forest: bool,
    blocks: bool = False,
) -> str | None:
    """Test a back end on one layer of each kind, and return the first failure."""
    if backend == "cudnn":  # it gets the samples that fit a layer's window, and none fits that of the self-test
        calls = [*(replace(call, rule=replace(call.rule, window=None)) for call in calls), *calls]
    distinct = {
        (call.rule.window is None, call.rule.chunk, LayerKind.of(call.key_size, call.value_size, call.rule)): call
        for call in calls
    }
    for call in distinct.values():
        if failure := disagreement(SELF_TESTED[backend], call, device, dtype, forest, blocks):
            return failure
    return None


@functools.cache  # a run's policy, reference and sampler ask for the same
def disagreement(
    attend: Attend,
    call: AttentionCall,
    device: torch.device,
    dtype: torch.dtype,
    forest: bool = False,
    blocks: bool = False,
) -> str | None:
    """Compare a back end with the reference on a layer's settings. Return what went wrong, or None if they agree."""
    lengths = (149, 1, 118)
    tokens = sum(lengths)
    # The window, the chunk and the cap are made small enough to change the result.
    window = 5 if call.rule.window and not blocks else None
    chunk = 140 if call.rule.chunk else None
    cap = 1.0 if call.rule.cap else None
    labels = torch.arange(tokens) // 4 if blocks else None
    parents = (None, 0, 0) if forest else ()
    spans = (range(3, 20), range(160, 260)) if call.rule.two_way and not blocks else ()
    layout = AttentionLayout.of(lengths, parents, blocks=labels, two_way=spans).to(device)
    rule = AttentionRule(0.5 * call.key_size**-0.5, window, cap, chunk=chunk, two_way=call.rule.two_way)

    def run(function: Attend, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        return function(query, key, value, layout, replace(rule, sinks=sinks))

    shapes: list[tuple[int, ...]] = [
        (tokens, call.heads, call.key_size),
        (tokens, call.key_heads, call.key_size),
        (tokens, call.key_heads, call.value_size),
    ]
    if call.rule.sinks is not None:
        shapes.append((call.heads,))
    return self_test.disagreement(
        functools.partial(run, attend), functools.partial(run, reference), shapes, device, dtype
    )
