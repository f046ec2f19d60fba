"""Finding the modules that go token by token, by running them on part of the tokens that they were given."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers.pytorch_utils import Conv1D

from treadle.models.moe import experts_of
from treadle.models.stock import Model, layers_of, parent_of
from treadle.models.tiling.tiles import TiledFunction, TokenDims


class Role(NamedTuple):
    """A key that is equal for the same module in different layers, such as each layer's MLP."""

    name: str  # with `*` for the layer's number
    kind: str  # its class
    has_experts: bool


class Nested:
    """A call's arguments or result with the tensors taken out, so that other tensors can be put in their places."""

    def __init__(self, value: Any) -> None:
        leaves, self._structure = tree_flatten(value)
        self._places = [index for index, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
        self._leaves = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]

    def with_tensors(self, tensors: Sequence[Tensor]) -> Any:
        leaves = list(self._leaves)
        for index, tensor in zip(self._places, tensors, strict=True):
            leaves[index] = tensor
        return tree_unflatten(leaves, self._structure)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(value)[0] if torch.is_tensor(leaf)]


@dataclass(frozen=True)
class ModuleCall:
    """One call of a module, with copies of the tensors that it took and returned."""

    arguments: Nested  # (args, kwargs)
    inputs: list[Tensor]
    outputs: list[Tensor]

    def repeat(self, forward: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = self.arguments.with_tensors(inputs)
        return tensors_in(forward(*args, **kwargs))


@contextmanager
def recording_calls(model: Model) -> Iterator[dict[nn.Module, ModuleCall]]:
    """Record the last call of each module that might be tiled."""
    calls: dict[nn.Module, ModuleCall] = {}

    def record(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        inputs = [tensor.clone() for tensor in tensors_in((args, kwargs))]
        calls[module] = ModuleCall(Nested((args, kwargs)), inputs, [tensor.clone() for tensor in tensors_in(output)])

    with ExitStack() as hooks:
        for module in {module for part in _outermost_parts(model) for module in part.modules()}:
            hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
        yield calls


def find_token_wise(model: Model, calls: dict[nn.Module, ModuleCall], tokens: int) -> dict[Role, TokenDims]:
    """Return the largest token-wise modules of the layers, and the final norm. `calls` are on `tokens` tokens.

    The router, the experts and the shared expert of an MoE block come one by one. The hooks on them, which count the
    routing and gather FSDP's weights, then stay outside the tiles and fire once.
    """
    roles = roles_of(model)
    tried: dict[Role, TokenDims | None] = {}
    pending = _outermost_parts(model)
    while pending:
        module = pending.pop()
        role = roles[module]
        has_weights = any(True for _ in module.parameters())
        is_moe_block = any(stack is not module for stack in experts_of(module).values())
        if role not in tried and module in calls and has_weights and not is_moe_block:
            tried[role] = _token_dims(module, calls[module], tokens)
        if not tried.get(role):
            pending.extend(module.children())
    return {role: dims for role, dims in tried.items() if dims}


def roles_of(model: Model) -> dict[nn.Module, Role]:
    """Return each module's role, which is the same in a shallower copy of the model, and with adapters."""
    roles = {}
    for name, module in model.named_modules():
        is_linear = isinstance(getattr(module, "base_layer", module), nn.Linear | Conv1D)
        kind = "linear" if is_linear else type(module).__name__
        roles[module] = Role(re.sub(r"\.\d+\.", ".*.", name, count=1), kind, bool(experts_of(module)))
    return roles


def _outermost_parts(model: Model) -> list[nn.Module]:
    """Return the children of each layer, and the norms beside the layers."""
    layers = layers_of(model)
    beside = parent_of(model, layers).children()
    norms = [module for module in beside if is_norm(module)]
    return [*(child for layer in layers for child in layer.children()), *norms]


def is_norm(module: nn.Module) -> bool:
    """Return whether the module has weights, and none of them is a matrix."""
    return {weight.ndim for weight in module.parameters()} == {1}


def _token_dims(module: nn.Module, call: ModuleCall, tokens: int) -> TokenDims | None:
    """Return where the tokens lie in a module's tensors, or None if it gives other results in tiles."""
    inputs = _dims_of(call.inputs, tokens)
    outputs = _dims_of(call.outputs, tokens)
    if not inputs or not outputs:
        return None
    dims = TokenDims(inputs, outputs)
    try:
        found = TiledFunction(functools.partial(call.repeat, module.forward), module, dims, tiles=2)(call.inputs)
    except Exception:  # whatever a module that is not token-wise does with a part of its input
        return None
    return dims if all(map(_close, found, call.outputs)) else None


def _dims_of(tensors: Sequence[Tensor], tokens: int) -> tuple[int, ...] | None:
    """Guess each tensor's dimension of tokens. One that is flattened with the heads is a multiple of `tokens` long."""
    dims = []
    for tensor in tensors:
        sizes = list(tensor.shape[:-1])
        multiples = [size for size in sizes if size and size % tokens == 0]
        if not multiples:
            return None
        dims.append(sizes.index(min(multiples)))
    return tuple(dims)


def _close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    return bool((found.float() - expected.float()).norm() <= 1e-4 * expected.float().norm())
