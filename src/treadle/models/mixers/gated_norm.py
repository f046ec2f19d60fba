"""A mixer's gated RMSNorm, on the kernels of the rms_norm and swiglu slots. The stock one keeps five fp32 copies."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.kernels import backends, elementwise
from treadle.kernels.slots import choose
from treadle.models.mixers.packing import mixers_of
from treadle.models.patching import shallow_copy, wrap_forward
from treadle.models.stock import Model
from treadle.recipe.sections.hardware import KernelSettings


@dataclass(frozen=True)
class _Form:
    """One of the ways in which the families combine an RMSNorm with a factor of silu(gate)."""

    eps: float
    width: int  # of each group of channels that is normalised by itself
    gate_first: bool

    def run(self, rms_norm: Any, swiglu: Any, weight: Tensor, x: Tensor, gate: Tensor) -> Tensor:
        gate = gate.to(x.dtype)
        if self.gate_first:
            x = swiglu(gate, x)
        if self.width == len(weight):
            x = rms_norm(x, weight, self.eps)
        else:
            groups = rms_norm(x.unflatten(-1, (-1, self.width)), weight.new_ones(self.width), self.eps)
            x = (groups.flatten(-2) * weight).to(x.dtype)
        return x if self.gate_first else swiglu(gate, x)


def fuse_gated_norms(model: Model, wanted: KernelSettings, device: torch.device, dtype: torch.dtype) -> None:
    """Swap the forward pass of each module in a mixer that is seen to compute a gated RMSNorm."""
    forms = {child: form for mixer in mixers_of(model) for child in mixer.children() if (form := _form_of(child))}
    if not forms or wanted.rms_norm == "reference":
        return
    widths = {form.width for form in forms.values()}
    kernels = []
    for slot in ("rms_norm", "swiglu"):
        reasons = backends.unsupported_reasons(slot, widths, device, dtype)
        backend = choose(slot, getattr(wanted, slot), {**reasons, "reference": None})
        kernels.append(getattr(elementwise, slot) if backend == "reference" else backends.backend_of(slot, backend))
    for module, form in forms.items():
        wrap_forward(module, functools.partial(_forward, module, functools.partial(form.run, *kernels)))


def _forward(module: Any, fused: Any, stock: Any, /, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    if gate is None or gate.shape != hidden_states.shape:
        return stock(hidden_states, gate)
    return fused(module.weight, hidden_states, gate)


def _form_of(module: Any) -> _Form | None:
    """Return the form with which the module agrees, if any."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    code = getattr(type(module).forward, "__code__", None)
    if not eps or code is None or code.co_varnames[1 : code.co_argcount] != ("hidden_states", "gate"):
        return None
    if [(name, weight.ndim) for name, weight in module.named_parameters()] != [("weight", 1)]:
        return None
    size = len(module.weight)
    weight = torch.linspace(0.5, 1.5, size)
    x = torch.linspace(-1, 2, size) * torch.tensor([1e-3, 1, 50]).view(1, 3, 1)  # so that a misplaced epsilon shows
    gate = 4 * torch.arange(3.0 * size).sin().view_as(x)
    expected = shallow_copy(module, weight=weight).forward(x, gate)
    width = getattr(module, "group_size", None) or size // getattr(module, "n_groups", 1)
    for form in (_Form(eps, width, gate_first=True), _Form(eps, width, gate_first=False)):
        found = form.run(elementwise.rms_norm, elementwise.swiglu, weight, x, gate)
        if torch.allclose(found, expected, rtol=1e-5, atol=1e-6):
            return form
    return None
