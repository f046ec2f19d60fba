"""Pipeline parallelism with the 1F1B schedule. With one stage, it is plain gradient accumulation.

Every stage runs the stock model's forward pass, with the other stages' modules emptied. All stages split a step into
the same packs, so each knows the shape of what it will receive, and packs need no padding to a fixed length. That is
why this does not use torch.distributed.pipelining, which fixes one shape and one number of micro-batches.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.data.packing.pack import Pack
from treadle.models.network import Network
from treadle.models.stock import Model, layers_of
from treadle.parallel.mesh import Axis

# (pack, the previous stage's activations) -> (this stage's loss, the activations for the next stage)
Forward = Callable[[Pack, Tensor | None], tuple[Tensor, Tensor | None]]


def splittable(model: Model) -> bool:
    """Return whether the model's `base_model_pp_plan` is an embedding, layers and a norm, with no other weights."""
    decoder = model.get_decoder()
    plan = list(getattr(decoder.config, "base_model_pp_plan", None) or ())
    if len(plan) != 3 or getattr(decoder, plan[1], None) is not layers_of(model):
        return False
    known = [model.get_input_embeddings(), layers_of(model), _final_norm(model), model.get_output_embeddings()]
    return set(model.parameters()) == {parameter for module in known for parameter in module.parameters()}


def stage_layers(layers: int, stage: int, stages: int) -> range:
    """Return a stage's layers. Earlier stages take the remainder, because the last one also has the head."""
    return range(math.ceil(layers * stage / stages), math.ceil(layers * (stage + 1) / stages))


def keep_stage(network: Network, axis: Axis) -> None:
    """Empty the modules that belong to other stages, in place."""
    model = network.model
    layers = layers_of(model)
    own = stage_layers(len(layers), axis.index, axis.size)

    def receive(*args: Any, **kwargs: Any) -> Tensor | None:
        return network.incoming

    def send(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        network.outgoing = hidden_states.to(network.dtype)
        return hidden_states

    for index, layer in enumerate(layers):
        if index not in own:
            _empty_module(layer, receive if index < own.start else send)
    if axis.index > 0:
        _empty_module(model.get_input_embeddings(), lambda tokens: torch.zeros_like(receive()))  # type: ignore[arg-type]
    if axis.index < axis.size - 1:
        _empty_module(_final_norm(model), lambda hidden: hidden)
        _empty_module(model.get_output_embeddings(), None)
        network.has_head = False


def _final_norm(model: Model) -> nn.Module:
    decoder = model.get_decoder()
    return decoder.get_submodule(list(decoder.config.base_model_pp_plan)[2])


def _empty_module(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """Remove a module's weights, buffers and children, and replace its forward pass.

    The module itself stays, so that all names, and the attributes that the model reads, are unchanged.
    """
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    for name, _ in [*module.named_children(), *tensors]:
        setattr(module, name, None)
    if forward:
        vars(module)["forward"] = forward


def _one_f_one_b(count: int, axis: Axis) -> list[tuple[bool, int]]:
    """Return this stage's order of work on `count` packs, as (whether it is a forward pass, the pack's index)."""
    warmup = min(axis.size - axis.index, count)
    order = [(True, index) for index in range(warmup)]
    for index in range(count):
        order.append((False, index))
        if index + warmup < count:
            order.append((True, index + warmup))
    return order


def run_packs(
    packs: Sequence[Pack],
    forward: Forward,
    before_backward: Callable[[bool], None] | None,
    axis: Axis,
    new_buffer: Callable[[Pack], Tensor],
) -> None:
    """Run this stage's forward and backward passes on a step's packs.

    `before_backward` is told whether a backward pass is the last. If it is None, only forward passes run. `new_buffer`
    allocates a tensor to receive a pack's activations or their gradient.
    """
    has_previous = axis.index > 0
    has_next = axis.index < axis.size - 1
    order = _one_f_one_b(len(packs), axis) if before_backward else [(True, index) for index in range(len(packs))]

    in_flight: deque[tuple[Tensor | None, Tensor, Tensor | None]] = deque()
    transfers: list[dist.P2POp] = []

    def transfer(operation: Callable[..., Any], tensor: Tensor, direction: int) -> dist.P2POp:
        return dist.P2POp(operation, tensor.detach(), axis.ranks[axis.index + direction], axis.group)

    for is_forward, index in order:
        # The last send and the next receive go in one batch: two neighbours that both send first would deadlock.
        received = None
        if has_previous if is_forward else has_next:
            received = new_buffer(packs[index])
            transfers.append(transfer(dist.irecv, received, -1 if is_forward else 1))
        _run_transfers(transfers)
        transfers = []
        if is_forward:
            incoming = None if received is None else received.requires_grad_(torch.is_grad_enabled())
            loss, outgoing = forward(packs[index], incoming)
            if before_backward:
                in_flight.append((incoming, loss, outgoing))
            if outgoing is not None:
                transfers = [transfer(dist.isend, outgoing.contiguous(), 1)]
        elif before_backward:
            incoming, loss, outgoing = in_flight.popleft()
            before_backward(index == len(packs) - 1)
            roots = [
                (root, grad)
                for root, grad in ((loss, None), (outgoing, received))
                if root is not None and root.requires_grad
            ]
            torch.autograd.backward([root for root, _ in roots], [grad for _, grad in roots])
            if incoming is not None and incoming.grad is not None:
                transfers = [transfer(dist.isend, incoming.grad.contiguous(), -1)]
    _run_transfers(transfers)


def _run_transfers(transfers: list[dist.P2POp]) -> None:
    if transfers:
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
