"""Filling the kernel slots of one model instance. A module is swapped only if it is seen to compute the same thing."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from treadle.kernels import backends, linear
from treadle.kernels.attention_choice import AttentionChoice, choose_attention
from treadle.kernels.elementwise import rms_norm, swiglu
from treadle.kernels.experts import self_test
from treadle.kernels.slots import Kernels, UnsupportedReason, choose
from treadle.models.families.llama4 import StackedExperts
from treadle.models.linears import set_linear_backend
from treadle.models.moe import experts_of
from treadle.models.patching import shallow_copy, wrap_forward
from treadle.models.probe import ModelTraits
from treadle.models.replacements import experts, rotary
from treadle.models.stock import Model, towers_of
from treadle.recipe.sections.hardware import KernelSettings

Forward = Callable[..., Any]


@dataclass(frozen=True)
class _Swap:
    """How to run one module on a slot's kernel."""

    width: int  # at which a back end is self-tested
    forward: Callable[[Any], Forward]  # from the kernel to the module's new forward pass


def attention_for(
    model: Model, traits: ModelTraits, wanted: str, device: torch.device, dtype: torch.dtype, blocks: bool = False
) -> AttentionChoice:
    """Choose the model's attention back ends. `blocks` asks for block diffusion's masks."""
    calls = traits.calls
    if not towers_of(model):  # only media have two-way spans, so the back ends need no self-test of those
        calls = [replace(call, rule=replace(call.rule, two_way=False)) for call in calls]
    return choose_attention(wanted, calls, device, dtype, blocks, traits.unpackable)


def apply_kernels(
    model: Model,
    traits: ModelTraits,
    wanted: KernelSettings,
    device: torch.device,
    dtype: torch.dtype,
    attention: AttentionChoice,
) -> Kernels:
    """Choose a back end for each other slot, and install those that replace a module's forward pass."""

    def pick(slot: str, cases: set[Any], model_reason: str | None) -> str:
        reasons = backends.unsupported_reasons(slot, cases, device, dtype)
        if model_reason:
            reasons = dict.fromkeys(reasons, model_reason)
        return choose(slot, getattr(wanted, slot), {**reasons, "reference": None})

    def swap(slot: str, match: Callable[[nn.Module], _Swap | None]) -> str:
        swaps = {module: matched for module in model.modules() if (matched := match(module))}
        widths = {matched.width for matched in swaps.values()}
        backend = pick(slot, widths, None if swaps else "the model has no such layer")
        if backend != "reference":
            for module, matched in swaps.items():
                on_kernel = matched.forward(backends.backend_of(slot, backend))
                if slot == "rms_norm":
                    wrap_forward(module, _in_dtype_of_input)
                wrap_forward(module, functools.partial(_unless_compiling, on_kernel))
        return backend

    head_reason = None if traits.logit_transform else "the model's head is more than a linear layer, a scale and a cap"
    linear_backend = choose("linear", wanted.linear, linear.unsupported_reasons(device, dtype))
    set_linear_backend(model, linear_backend)
    kernels = Kernels(
        attention=attention.name,
        linear=linear_backend,
        rms_norm=swap("rms_norm", _fused_norm),
        swiglu=swap("swiglu", _fused_mlp),
        rope=swap("rope", _fused_rope),
        head=pick("head", {traits.logit_transform}, head_reason),
        experts=_fill_experts(model, wanted.experts, device, dtype),
    )
    if dtype != torch.float32:
        _keep_biased_routers_out_of_autocast(model, device)
    return kernels


def _unless_compiling(on_kernel: Forward, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Run a module on its kernel. The compiler gets the model's own code, which it can fuse with its neighbours."""
    return (stock if torch.compiler.is_dynamo_compiling() else on_kernel)(*args, **kwargs)


def _in_dtype_of_input(norm: Forward, hidden_states: Tensor) -> Tensor:
    """Run a stock norm and return the dtype that the kernels do. An fp32 weight would widen what follows the norm."""
    return norm(hidden_states).to(hidden_states.dtype)


def _test_input(width: int) -> Tensor:
    """Return rows of very different sizes, so that a misplaced epsilon or a clamp shows."""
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
    """Match a module that computes RMSNorm, with a scale of `weight` or of `1 + weight`."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: weight.shape for name, weight in module.named_parameters()} if eps else {}
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or not _takes_one_input(module):
        return None
    assert eps is not None
    x = _test_input(len(module.weight))
    weight = torch.linspace(0.5, 1.5, len(module.weight))
    if _agrees(shallow_copy(module, weight=weight), x, rms_norm(x, weight, eps)):
        return _Swap(len(weight), lambda norm: lambda hidden_states: norm(hidden_states, module.weight, eps))
    if _agrees(shallow_copy(module, weight=weight), x, rms_norm(x, 1 + weight, eps)):  # Gemma's
        return _Swap(
            len(weight), lambda norm: lambda hidden_states: norm(hidden_states, 1 + module.weight.float(), eps)
        )
    return None


def _fused_mlp(module: Any) -> _Swap | None:
    """Match a SwiGLU MLP, by running it with known functions in place of its projections."""
    projections = {"gate_proj": torch.neg, "up_proj": torch.exp2, "down_proj": torch.asinh}
    if {name for name, _ in module.named_children()} != {*projections, "act_fn"} or not _takes_one_input(module):
        return None
    x = _test_input(8) / 4
    if not _agrees(shallow_copy(module, training=True, **projections), x, swiglu(-x, x.exp2()).asinh()):
        return None

    def forward(kernel: Any, hidden_states: Tensor) -> Tensor:
        return module.down_proj(kernel(module.gate_proj(hidden_states), module.up_proj(hidden_states)))

    return _Swap(module.up_proj.out_features, lambda kernel: functools.partial(forward, kernel))


def _fused_rope(module: Any) -> _Swap | None:
    """Match an attention module that applies the usual RoPE."""
    size = getattr(module, "head_dim", None)
    stock = rotary.stock_rotation(module) if size else None
    if not size or not stock:
        return None
    return _Swap(size, lambda kernel: rotary.rotating_with(kernel, module, stock))


def _fill_experts(model: Model, wanted: str, device: torch.device, dtype: torch.dtype) -> str:
    """Choose the experts' back end, and install it."""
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
    backend = choose("experts", wanted, {"grouped": unsupported_reason, "reference": None})
    if not all(isinstance(stack, StackedExperts) for stack in stacks):  # those never call transformers' back ends
        model.set_experts_implementation("grouped_mm" if backend == "grouped" else "eager")
    for stack in stacks:
        experts.install(stack, backend == "grouped", dtype)
    return backend


def _keep_biased_routers_out_of_autocast(model: Model, device: torch.device) -> None:
    """Let DeepSeek-style routers score in fp32, as their stock code means to."""

    def without_autocast(router: Any, forward: Forward, hidden: Tensor) -> Any:
        with torch.autocast(device.type, enabled=False):
            return forward(hidden.to(router.weight.dtype))

    for module in model.modules():
        if hasattr(module, "e_score_correction_bias") and hasattr(module, "weight") and _takes_one_input(module):
            wrap_forward(module, functools.partial(without_autocast, module))
