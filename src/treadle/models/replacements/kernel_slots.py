"""Filling the kernel slots of one model instance. A module is swapped only if it is seen to compute the same thing."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.kernels import attention, backends, linear
from treadle.kernels.elementwise import rms_norm, swiglu
from treadle.kernels.experts import self_test
from treadle.kernels.slots import Kernels, UnsupportedReason, choose
from treadle.models.linears import note_entry
from treadle.models.moe import experts_of
from treadle.models.probe import ModelTraits
from treadle.models.replacements import experts, rotary
from treadle.models.stock import Model, twin, wrap_forward
from treadle.recipe.settings import KernelSettings

Forward = Callable[..., Any]


@dataclass(frozen=True)
class _Swap:
    width: int  # at which an entry is tried
    forward: Callable[[Any], Forward]  # the module's, given an entry


def fill_slots(
    model: Model,
    traits: ModelTraits,
    wanted: KernelSettings,
    device: torch.device,
    dtype: torch.dtype,
    blocks: bool = False,
) -> Kernels:
    def swap(slot: str, match: Callable[[nn.Module], _Swap | None]) -> str:
        found = {module: swap for module in model.modules() if (swap := match(module))}
        entry = pick(slot, {swap.width for swap in found.values()}, None if found else "the model has no such layer")
        for module, swap in found.items() if entry != "reference" else ():
            vars(module)["forward"] = swap.forward(backends.backend_of(slot, entry))
        return entry

    def pick(slot: str, kinds: set[Any], unfit: str | None) -> str:
        obstacles = backends.unsupported_reasons(slot, kinds, device, dtype)
        return choose(slot, getattr(wanted, slot), {e: unfit or o for e, o in obstacles.items()} | {"reference": None})

    packed = attention.unsupported_reasons(traits.calls, device, dtype, blocks)
    if traits.unpackable:
        packed = dict.fromkeys(packed, f"the model cannot be packed: {traits.unpackable}")
    unusual = None if traits.logit_transform else "the model's head is more than a linear layer, a scale and a cap"
    note_entry(model, products := choose("linear", wanted.linear, linear.unsupported_reasons(device, dtype)))
    return Kernels(
        attention=choose("attention", wanted.attention, {**packed, "stock": None}),
        linear=products,
        rms_norm=swap("rms_norm", _fused_norm),
        swiglu=swap("swiglu", _fused_mlp),
        rope=swap("rope", _fused_rope),
        head=pick("head", {traits.logit_transform}, unusual),
        experts=_fill_experts(model, wanted.experts, device, dtype),
    )


def _trial(width: int) -> Tensor:
    # Rows of very different sizes, so that a misplaced epsilon or a clamp shows.
    return torch.linspace(-1, 2, width) * torch.tensor([1e-3, 1, 50]).view(1, 3, 1)


def _agrees(module: Any, x: Tensor, expected: Tensor) -> bool:
    try:
        return torch.allclose(module.forward(x), expected, rtol=1e-5, atol=1e-6)
    except (TypeError, RuntimeError, ValueError, AssertionError):  # it takes other arguments or shapes
        return False


def _takes_one_input(module: nn.Module) -> bool:
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and code.co_argcount == 2


def _fused_norm(module: Any) -> _Swap | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: weight.shape for name, weight in module.named_parameters()} if eps else {}
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or not _takes_one_input(module):
        return None
    assert eps is not None
    x = _trial(len(module.weight))
    weight = torch.linspace(0.5, 1.5, len(module.weight))
    if _agrees(twin(module, weight=weight), x, rms_norm(x, weight, eps)):
        return _Swap(len(weight), lambda norm: lambda hidden_states: norm(hidden_states, module.weight, eps))
    if _agrees(twin(module, weight=weight), x, rms_norm(x, 1 + weight, eps)):  # Gemma's
        return _Swap(
            len(weight), lambda norm: lambda hidden_states: norm(hidden_states, 1 + module.weight.float(), eps)
        )
    return None


def _fused_mlp(module: Any) -> _Swap | None:
    projections = {"gate_proj": torch.neg, "up_proj": torch.exp2, "down_proj": torch.asinh}
    if {name for name, _ in module.named_children()} != {*projections, "act_fn"} or not _takes_one_input(module):
        return None
    x = _trial(8) / 4
    if not _agrees(twin(module, training=True, **projections), x, swiglu(-x, x.exp2()).asinh()):
        return None

    def forward(kernel: Any, hidden_states: Tensor) -> Tensor:
        return module.down_proj(kernel(module.gate_proj(hidden_states), module.up_proj(hidden_states)))

    return _Swap(module.up_proj.out_features, lambda kernel: functools.partial(forward, kernel))


def _fused_rope(module: Any) -> _Swap | None:
    if not (size := getattr(module, "head_dim", None)) or not (stock := rotary.stock_rotation(module)):
        return None
    return _Swap(size, lambda kernel: rotary.rotating_with(kernel, module, stock))


def _fill_experts(model: Model, wanted: str, device: torch.device, dtype: torch.dtype) -> str:
    stacks = set(experts_of(model).values())
    unsupported_reason: UnsupportedReason = None
    if not stacks:
        unsupported_reason = "the model has no stacked experts"
    elif device.type not in ("cpu", "cuda"):
        unsupported_reason = "it needs a CPU or CUDA"
    elif any(size % 8 for stack in stacks for p in stack.parameters() if p.ndim == 3 for size in p.shape[1:]):
        unsupported_reason = "it needs expert sizes that are multiples of 8"
    elif device.type == "cuda":
        unsupported_reason = functools.partial(self_test, device, dtype)
    entry = choose("experts", wanted, {"grouped": unsupported_reason, "reference": None})
    if stacks:
        model.set_experts_implementation("grouped_mm" if entry == "grouped" else "eager")

    for stack in stacks:
        experts.install(stack, entry == "grouped", dtype)

    def in_own_dtype(router: Any, forward: Forward, hidden: Tensor) -> Any:
        with torch.autocast(device.type, enabled=False):
            return forward(hidden.to(router.weight.dtype))

    for module in model.modules() if dtype != torch.float32 else ():
        if hasattr(module, "e_score_correction_bias") and hasattr(module, "weight") and _takes_one_input(module):
            wrap_forward(module, functools.partial(in_own_dtype, module))  # DeepSeek scores in fp32
    return entry
