"""Running a stock mixer on a whole pack, by replacing the functions with which it mixes tokens.

transformers' model files all spell their scans and convolutions as the same few module-level functions. One instance
gets a copy of its `forward` that calls ours instead. Its projections, gates and norms remain the model's own code.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans.backends import Kernel, ScanCall
from treadle.models.mixers.splitting import SequenceSplit, in_groups, over_ranks
from treadle.models.patching import with_globals

# The stock functions, each with the method of `PackedFunctions` that replaces it.
REPLACED = {
    "causal_conv1d_fn": "convolution",
    "torch_chunk_gated_delta_rule": "delta_rule",
    "chunk_kimi_delta_attention": "delta_rule",
    "mamba2_chunk_scan": "mamba2_scan",
    "mamba_selective_scan": "mamba1_scan",
}
# These run most of a mixer in one kernel of mamba-ssm. They read the projections' weights directly, and so would skip
# adapters and misread 4-bit layers. When one returns None, the stock code goes on step by step.
FUSED = ("mamba_inner_fn", "mamba2_split_conv1d_scan_combined")
WITHOUT_FUSED = dict.fromkeys(FUSED, lambda *args, **kwargs: None)


def forward_with(module: nn.Module, functions: Mapping[str, Callable[..., Any]]) -> Callable[..., Any] | None:
    """Return the module's stock forward pass with these functions of its file replaced, or None if it calls none."""
    forward = _calling(type(module).forward, functions)
    return None if forward is None else functools.partial(forward, module)


def _calling(function: Any, functions: Mapping[str, Callable[..., Any]], depth: int = 3) -> Any:
    """Return a copy of `function` that calls `functions`, also through other functions of its file, or None."""
    inner = inspect.unwrap(function)
    replaced = {}
    for name in inner.__code__.co_names:
        helper = _plain_function(inner.__globals__.get(name))
        if helper is not None and name in functions:
            replaced[name] = functions[name]
            continue
        in_same_file = inspect.isfunction(helper) and helper.__globals__ is inner.__globals__
        if depth and in_same_file and (copy := _calling(helper, functions, depth - 1)):
            replaced[name] = copy
    return with_globals(function, replaced) if replaced else None


def _plain_function(value: Any) -> Any:
    """Take a function out of the module in which the `kernels` package wraps it. Other values are returned as is."""
    if isinstance(value, nn.Module):
        forward = type(value).forward
        cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
        return cells["func"].cell_contents if "func" in cells else value
    return value


def _refuse(**unsupported: object) -> None:
    """Raise for an argument that is in use but has no packed form. `probe` then runs that mixer for each sample."""
    for name, value in unsupported.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"a packed scan takes no {name}")


@dataclass(frozen=True)
class PackedFunctions:
    """The replacements for one pack. They have the stock functions' signatures, with a batch of one row."""

    layout: AttentionLayout
    kernel_for: Callable[[ScanCall], Kernel]
    split: SequenceSplit
    most_groups: int = 1  # of heads, under tiled recomputation

    def by_stock_name(self) -> dict[str, Callable[..., Any]]:
        return WITHOUT_FUSED | {name: getattr(self, method) for name, method in REPLACED.items()}

    def convolution(
        self,
        hidden_states: Tensor,  # [1, channels, tokens]
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **_: Any,
    ) -> Tensor:
        _refuse(dilation=dilation != 1)
        x = hidden_states.squeeze(0).T
        weights = (weight, weight.new_zeros(len(weight)) if bias is None else bias)
        silu = activation in ("silu", "swish")
        kernel = self._kernel("convolution", [x], weights, silu=silu, own=self.split.own)
        output = in_groups(kernel, [x], weights, self.most_groups).T[None]
        return output if silu or activation is None else ACT2FN[activation](output)

    def delta_rule(
        self,
        query: Tensor,  # [1, tokens, heads, size]
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        chunk_size: int = 64,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> tuple[Tensor, None]:
        _refuse(first_state=initial_state, last_state=output_final_state, raw_keys=not use_qk_l2norm_in_kernel)
        inputs = (query, key, value, g if g.ndim == 4 else g[..., None], beta[..., None])
        return self._scan("delta rule", [x.squeeze(0) for x in inputs], ())[None], None

    def mamba2_scan(
        self,
        hidden_states: Tensor,  # [1, tokens, heads, size]
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        chunk_size: int,
        D: Tensor,
        dt_bias: Tensor,
        initial_states: Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: Sequence[float] = (0.0, torch.inf),
        return_final_states: bool = False,
        z: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        _refuse(first_state=initial_states, last_state=return_final_states, gate=z, raw_steps=not dt_softplus)
        steps = F.softplus(dt.float() + dt_bias).clamp(*dt_limit)
        activations = [x.squeeze(0) for x in (hidden_states, steps[..., None], B, C)]
        return self._scan("Mamba-2 scan", activations, [weight.float()[:, None] for weight in (A, D)])[None]

    def mamba1_scan(
        self,
        hidden_states: Tensor,  # [1, channels, tokens]
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor,
        z: Tensor,
        delta_bias: Tensor,
        delta_softplus: bool = False,
        return_last_state: bool = False,
        **_: Any,
    ) -> Tensor:
        _refuse(last_state=return_last_state, raw_steps=not delta_softplus)
        by_channel = [x.squeeze(0).T[..., None] for x in (hidden_states, dt)]
        shared = [x.squeeze(0).T[:, None] for x in (B, C)]
        weights = (A.float(), D.float()[:, None], delta_bias.float()[:, None])
        return self._scan("Mamba-1 scan", [*by_channel, *shared], weights).permute(2, 1, 0) * F.silu(z)

    def _scan(self, operation: str, activations: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        kernel = self._kernel(operation, activations, weights)
        scan = functools.partial(in_groups, kernel, most_groups=self.most_groups)
        return over_ranks(scan, activations, weights, self.split)

    def _kernel(
        self, operation: str, activations: Sequence[Tensor], weights: Sequence[Tensor], **options: Any
    ) -> Kernel:
        """Return the operation's back end, bound to the pack's layout."""
        shapes = (*(tuple(x.shape[1:]) for x in activations), *(tuple(weight.shape) for weight in weights))
        kernel = self.kernel_for(ScanCall(operation, shapes))

        def run(*tensors: Tensor) -> Tensor:
            with torch.autocast(tensors[0].device.type, enabled=False):  # it would round the state, which is fp32
                return kernel(*tensors, self.layout, **options)

        return run
