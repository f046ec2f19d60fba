"""Decoding a mixer whose convolutions and scans are known. Its stock `forward` runs once on all the tokens of a pass.

As in training, only the functions that mix tokens are replaced. Here each continues from a sequence's fixed state.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.kernels import recurrence
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans.backends import Kernel, ScanCall
from treadle.kernels.scans.chunks import decay
from treadle.kernels.scans.convolution import convolution
from treadle.models.mixers.packed_functions import PackedFunctions, forward_with
from treadle.models.mixers.packing import Mixer, mixers_of
from treadle.models.mixers.splitting import SequenceSplit
from treadle.models.stock import Model
from treadle.sampling.engine.layers.passes import Prefill, Step

# The operations that can continue from a state, each with the method of `_Continuations` that does so.
CONTINUED = {"convolution": "convolution", "delta rule": "delta_rule", "Mamba-2 scan": "mamba2_scan"}


def has_known_scans(mixer: Mixer) -> bool:
    scans = mixer.traits.scans
    return bool(scans) and all(scan.operation in CONTINUED for scan in scans)


def scan_mixers(model: Model) -> Iterator["ScanMixer"]:
    for module, mixer in mixers_of(model).items():
        if has_known_scans(mixer):
            yield ScanMixer(module, recurrence.BACKENDS[recurrence.fastest_backend(model.device)])


@dataclass(frozen=True)
class ScanMixer:
    """The `StatefulModule` of such a mixer."""

    module: nn.Module
    recur: recurrence.Recurrence

    def prefill(self, current: Prefill | Step, /, *args: Any, **kwargs: Any) -> Any:
        kernel_for = _Continuations(current, self.recur).kernel_for
        forward = forward_with(
            self.module, PackedFunctions(current.layout, kernel_for, SequenceSplit()).by_stock_name()
        )
        assert forward is not None
        if isinstance(kwargs.get("attention_mask"), Tensor):
            kwargs["attention_mask"] = None  # there is no padding to mask
        return forward(*args, **kwargs)

    step = prefill


@dataclass(frozen=True)
class _Continuations:
    """The operations of `kernels/scans/` for one pass. They take the same arguments."""

    current: Prefill | Step
    recur: recurrence.Recurrence

    def kernel_for(self, scan: ScanCall) -> Kernel:
        return getattr(self, CONTINUED[scan.operation])

    def convolution(
        self, x: Tensor, weight: Tensor, bias: Tensor, layout: AttentionLayout, silu: bool, **_: Any
    ) -> Tensor:
        if isinstance(self.current, Prefill):
            return _convolve_prompts(self.current, x, weight, bias, silu)
        output = _convolve_step(self.current.fixed_state()["tail"], x, weight, bias)
        return (F.silu(output) if silu else output).to(x.dtype)

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, layout: AttentionLayout
    ) -> Tensor:
        query, key = (x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6) for x in (query, key))
        return self._recur(query * key.shape[2] ** -0.5, key, value, g, beta).to(value.dtype)

    def mamba2_scan(
        self, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor, layout: AttentionLayout
    ) -> Tensor:
        return self._recur(c, b, x * dt, dt * a, None).addcmul_(x, d).to(x.dtype)

    def _recur(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor:
        if isinstance(self.current, Step):
            states = self.current.fixed_state()["state"]
        else:
            states = _first_states(self.current, value.shape[1], key.shape[2], value.shape[2])
        return self.recur(states, query, key, value, decay(log_decay.float()), beta, self.current.layout.bounds)


def _first_states(prefill: Prefill, *shape: int) -> Tensor:
    """Return the prompts' recurrent states, [prompts, *shape], which hold their last ones once they are advanced."""
    states = prefill.layout.bounds.new_zeros(len(prefill.lengths), *shape, dtype=torch.float32)
    for own, fixed in zip(states, prefill.fixed_state(), strict=True):
        if fixed:
            own.copy_(fixed["state"])
        fixed["state"] = own
    return states


def _convolve_prompts(prefill: Prefill, x: Tensor, weight: Tensor, bias: Tensor, silu: bool) -> Tensor:
    """Convolve one row in which each prompt comes after its tail: the last inputs of its prefix, or zeros."""
    reach = weight.shape[1] - 1
    no_tail = x.new_zeros(reach, x.shape[1])
    pieces = []
    for own, fixed in zip(x.split(prefill.lengths), prefill.fixed_state(), strict=True):
        tail = fixed.get("tail", no_tail)
        pieces += [tail, own]
        fixed["tail"] = torch.cat([tail[len(own) :], own[max(0, len(own) - reach) :]])
    row = torch.cat(pieces)
    output = convolution(row, weight, bias, AttentionLayout.of([len(row)]), silu)
    return torch.cat(output.split([len(piece) for piece in pieces])[1::2])


def _convolve_step(tails: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Convolve one token of each slot in fp32, and push it into the slot's tail, [slots, reach, channels]."""
    window = torch.cat([tails, x[:, None]], 1)
    tails.copy_(window[:, 1:])
    return (window * weight.T.float().contiguous()).sum(1) + bias
