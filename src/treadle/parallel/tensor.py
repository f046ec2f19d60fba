"""Tensor parallelism, following the model's own `base_model_tp_plan`.

A block (attention or an MLP) splits its first projections column-wise and its last row-wise, so each rank computes a
partial sum of the block's output. That takes one all-reduce at the block's end, and one at its start in the backward
pass. A weight in the block that is not split (a per-head norm, a latent projection, one of LoRA's two matrices) gets a
partial gradient.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.models.moe import experts_of
from treadle.models.patching import shallow_copy, wrap_forward
from treadle.models.stock import Model, layers_of
from treadle.models.weights.four_bit.modules import PackedLinear
from treadle.parallel.collectives import all_reduce, all_reduce_gradient
from treadle.parallel.mesh import Axis
from treadle.parallel.shard import Cut, cut

# The styles of transformers' plans, each with the dimension of the weight that it splits.
STYLES = {"colwise": 0, "unit_colwise": 0, "colwise_gather_output": 0, "rowwise": 1, "rowwise_split_input": 1}


def layer_styles(model: Model) -> dict[str, str]:
    """Return the style of each linear layer to split, by name. It is empty if the model's plan cannot be followed."""
    config = model.config.get_text_config()
    plan = getattr(config, "base_model_tp_plan", None) or {}
    patterns = {
        r"(.*\.)?" + re.escape(key).replace(r"\*", r"\d+"): style for key, style in plan.items() if style in STYLES
    }
    prefix = next(name for name, module in model.named_modules() if module is model.get_decoder())
    styles = {}
    for name, module in model.named_modules():
        if name.startswith(prefix) and isinstance(getattr(module, "base_layer", module), nn.Linear):
            for pattern, style in patterns.items():
                if re.fullmatch(pattern, name):
                    styles[name] = style

    # The plan cannot be followed if it names a bare parameter, such as attention sinks. Experts are split elsewhere.
    experts = {weight for stack in experts_of(model).values() for weight in stack.parameters()}
    for name, weight in layers_of(model).named_parameters(prefix="layers"):
        if weight not in experts and any(re.fullmatch(pattern, name) for pattern in patterns):
            return {}

    # A block is the parent of a row-wise layer. It cannot be a whole decoder layer, whose residual is no partial sum.
    blocks = {_block(name) for name, style in styles.items() if STYLES[style] == 1}
    if any(block.rpartition(".")[2].isdigit() for block in blocks):
        return {}
    # Gemma 3n's sparse MLPs take the mean and the deviation of their whole width, so they stay whole on every rank.
    blocks = {block for block in blocks if not getattr(model.get_submodule(block), "activation_sparsity", 0)}
    # So do Qwen4's hyper-connections, and any block with a row-wise layer whose partial sum is not its output.
    for name, style in styles.items():
        if STYLES[style] == 1 and model.get_submodule(name).out_features != config.hidden_size:
            blocks.discard(_block(name))
    return {name: style for name, style in styles.items() if _block(name) in blocks}


def must_divide(model: Model) -> dict[str, int]:
    """Return the sizes that the tensor-parallel size must divide, each under a name for an error message."""
    styles = layer_styles(model)
    config = model.config.get_text_config()
    sizes: dict[str, list[int]] = defaultdict(list)  # layers may differ in them
    for name, style in styles.items():
        sizes[name.rpartition(".")[2]].append(model.get_submodule(name).weight.shape[STYLES[style]])
    if splits_heads(model):
        for layer in config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]:
            sizes["attention heads"].append(layer.num_attention_heads)
            sizes["key-value heads"].append(getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads)
    return {name: math.gcd(*values) for name, values in sizes.items()}


def row_wise_layers(model: Model) -> list[str]:
    """Return the names of the layers whose inputs are split."""
    return [name for name, style in layer_styles(model).items() if STYLES[style] == 1]


def splits_heads(model: Model) -> bool:
    """Return whether the plan splits the attention heads."""
    return any(
        style == "rowwise" and "att" in _block(name).rpartition(".")[2] for name, style in layer_styles(model).items()
    )


def split_layers(model: Model, axis: Axis) -> tuple[dict[str, Cut], set[str]]:
    """Split the planned layers in place. Return the cuts by weight name, and the weights whose gradient is partial."""
    styles = layer_styles(model)
    cuts = {}
    for name, style in styles.items():
        layer = model.get_submodule(name)
        dim = STYLES[style]
        base = getattr(layer, "base_layer", layer)
        # LoRA's B has the layer's outputs and its A the inputs. The one with the split dimension is split too.
        adapter = getattr(layer, "lora_B" if dim == 0 else "lora_A", {})
        paths = {module: f"{name}.{path}".rstrip(".") for path, module in layer.named_modules()}
        if dim == 1 and isinstance(base, PackedLinear):
            base.split_inputs(axis.size)
        for linear in (base, *adapter.values()):
            cuts[f"{paths[linear]}.weight"] = cut(linear, "weight", dim, axis.index, axis.size)
            if dim == 0 and linear.bias is not None:
                cuts[f"{paths[linear]}.bias"] = cut(linear, "bias", dim, axis.index, axis.size)
        if dim == 1 and base.bias is not None:
            vars(base)["forward"] = functools.partial(_with_split_bias, base, axis)
        if style in WRAPPERS:
            wrap_forward(layer, functools.partial(WRAPPERS[style], axis))
    blocks = {_block(name) for name in styles}
    # Only the outermost blocks are wrapped.
    blocks = {block for block in blocks if not any(block.startswith(f"{outer}.") for outer in blocks)}
    for block in blocks:
        wrap_forward(model.get_submodule(block), functools.partial(_run_parallel_block, axis))
    inside = {f"{block}.{name}" for block in blocks for name, _ in model.get_submodule(block).named_parameters()}
    return cuts, inside - set(cuts)


def _block(name: str) -> str:
    return name.rpartition(".")[0]


def _run_parallel_block(axis: Axis, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a block that computes a partial sum, with the all-reduces at its start and end."""

    def enter(value: Any) -> Any:
        return all_reduce_gradient(value, axis) if torch.is_tensor(value) else value

    output = forward(*map(enter, args), **{name: enter(value) for name, value in kwargs.items()})
    if isinstance(output, tuple):
        return (all_reduce(output[0], axis), *output[1:])
    return all_reduce(output, axis)


def _with_split_bias(linear: nn.Linear, axis: Axis, x: Tensor) -> Tensor:
    """Run a row-wise layer. Each rank adds a share of the bias, so that the all-reduce adds it once."""
    return shallow_copy(linear, bias=linear.bias / axis.size).forward(x)


def _gather_output(axis: Axis, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run a column-wise layer, and gather its output on every rank."""
    part = forward(x)
    width = part.shape[-1]
    padded = F.pad(part, (axis.index * width, (axis.size - 1 - axis.index) * width))
    return all_reduce_gradient(all_reduce(padded, axis), axis)


def _split_input(axis: Axis, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run a row-wise layer on this rank's part of a whole input."""
    return forward(x.chunk(axis.size, dim=-1)[axis.index])


# Wrappers for fused projections, whose output the model slices and so must see whole.
WRAPPERS = {"colwise_gather_output": _gather_output, "rowwise_split_input": _split_input}
