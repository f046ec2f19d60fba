"""Tensor parallelism, from the model's own plan.

A block (attention, or an MLP) splits its first projections by output and its last by input, so each rank finds one
addend of the block's result. One sum at the block's end and one at its start, in the backward pass, is all it takes.
A weight inside that is not split (a per-head norm, a latent projection, half of an adapter) gets a partial gradient.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.models.moe import experts_of
from treadle.models.stock import Model, layers_of, twin, wrap_forward
from treadle.parallel.collectives import fan_in, fan_out
from treadle.parallel.mesh import Axis
from treadle.parallel.shard import Cut, cut

# Transformers' styles, with the dimension of the weight that each splits.
STYLES = {"colwise": 0, "colwise_gather_output": 0, "rowwise": 1, "rowwise_split_input": 1}


def planned(model: Model) -> dict[str, str]:
    """The linear layers to split, each with its style. Empty if the model has no plan that can be followed."""
    plan = getattr(model.config.get_text_config(), "base_model_tp_plan", None) or {}
    patterns = {r"(.*\.)?" + re.escape(key).replace(r"\*", r"\d+"): style for key, style in plan.items()}
    prefix = next(name for name, module in model.named_modules() if module is model.get_decoder())
    styles = {
        name: style
        for name, module in model.named_modules()
        if name.startswith(prefix) and isinstance(getattr(module, "base_layer", module), nn.Linear)
        for pattern, style in patterns.items()
        if style in STYLES and re.fullmatch(pattern, name)
    }
    stacked = {weight for stack in experts_of(model).values() for weight in stack.parameters()}  # split on their own
    bare = (name for name, weight in layers_of(model).named_parameters(prefix="layers") if weight not in stacked)
    if any(style in STYLES and re.fullmatch(pattern, name) for name in bare for pattern, style in patterns.items()):
        return {}  # it also splits a weight that is no linear layer's, such as attention sinks
    blocks = {_block(name) for name, style in styles.items() if STYLES[style]}
    if any(block.rpartition(".")[2].isdigit() for block in blocks):  # a whole layer has a residual, which is no addend
        return {}
    return {name: style for name, style in styles.items() if _block(name) in blocks}


def must_divide(model: Model) -> dict[str, int]:
    """The sizes that the tensor-parallel size must divide, by description."""
    styles = planned(model)
    config = model.config.get_text_config()
    sizes = {name.rpartition(".")[2]: model.get_submodule(name).weight.shape[STYLES[s]] for name, s in styles.items()}
    if splits_heads(model):
        sizes["attention heads"] = config.num_attention_heads
        sizes["key-value heads"] = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return sizes


def splits_heads(model: Model) -> bool:
    return any(
        style == "rowwise" and "att" in _block(name).rpartition(".")[2] for name, style in planned(model).items()
    )


def split_layers(model: Model, axis: Axis) -> tuple[dict[str, Cut], set[str]]:
    """Returns the weights that were cut, and those whose gradient is partial."""
    styles = planned(model)
    cuts = {}
    for name, style in styles.items():
        layer = model.get_submodule(name)
        dim = STYLES[style]
        base = getattr(layer, "base_layer", layer)
        # Of an adapter, the half that faces the split side is split with it.
        adapter = getattr(layer, ("lora_B", "lora_A")[dim], {})
        paths = {module: f"{name}.{path}".rstrip(".") for path, module in layer.named_modules()}
        for linear in (base, *adapter.values()):
            for kind in ("weight", "bias") if linear.bias is not None and dim == 0 else ("weight",):
                cuts[f"{paths[linear]}.{kind}"] = cut(linear, kind, dim, axis.index, axis.size)
        if dim == 1 and base.bias is not None:
            vars(base)["forward"] = functools.partial(_with_share_of_bias, base, axis)
        if style in EDGES:
            wrap_forward(layer, functools.partial(EDGES[style], axis))
    blocks = {_block(name) for name in styles}
    blocks = {block for block in blocks if not any(block.startswith(f"{outer}.") for outer in blocks)}
    for block in blocks:
        wrap_forward(model.get_submodule(block), functools.partial(_as_addend, axis))
    inside = {f"{block}.{name}" for block in blocks for name, _ in model.get_submodule(block).named_parameters()}
    return cuts, inside - set(cuts)


def _block(name: str) -> str:
    return name.rpartition(".")[0]


def _as_addend(axis: Axis, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def enter(value: Any) -> Any:
        return fan_out(value, axis) if torch.is_tensor(value) else value

    output = forward(*map(enter, args), **{name: enter(value) for name, value in kwargs.items()})
    return (fan_in(output[0], axis), *output[1:]) if isinstance(output, tuple) else fan_in(output, axis)


def _with_share_of_bias(linear: nn.Linear, axis: Axis, x: Tensor) -> Tensor:
    return twin(linear, bias=linear.bias / axis.size).forward(x)


def _gathering(axis: Axis, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    part = forward(x)
    width = part.shape[-1]
    return fan_out(fan_in(F.pad(part, (axis.index * width, (axis.size - 1 - axis.index) * width)), axis), axis)


def _splitting(axis: Axis, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return forward(x.chunk(axis.size, dim=-1)[axis.index])


# For fused projections, whose output the model slices and so must see whole.
EDGES = {"colwise_gather_output": _gathering, "rowwise_split_input": _splitting}
