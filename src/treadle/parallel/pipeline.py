"""Pipeline parallelism on the 1F1B schedule. Plain gradient accumulation is its case of one stage.

Every stage runs the stock model's forward pass, with the other stages' modules hollowed out. Stages cut the step in the
same way, so each knows the shape of what it will receive, and packs need no padding to a fixed length. That is why the
schedule is not torch.distributed.pipelining's, which fixes one shape and one number of packs.
"""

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

Forward = Callable[[Pack, Tensor | None], tuple[Tensor, Tensor | None]]


def splittable(model: Model) -> bool:
    """Whether its own plan says that it is an embedding, layers and a norm, and it has no other weights."""
    decoder = model.get_decoder()
    plan = list(getattr(decoder.config, "base_model_pp_plan", None) or ())
    if len(plan) != 3 or getattr(decoder, plan[1], None) is not layers_of(model):
        return False
    known = [model.get_input_embeddings(), layers_of(model), _final_norm(model), model.get_output_embeddings()]
    return set(model.parameters()) == {parameter for module in known for parameter in module.parameters()}


def stage_layers(layers: int, stage: int, stages: int) -> range:
    """Earlier stages take the odd layers, since the last also has the head."""
    return range(-(-layers * stage // stages), -(-layers * (stage + 1) // stages))


def keep_stage(network: Network, axis: Axis) -> None:
    model = network.model
    layers = layers_of(network.model)
    own = stage_layers(len(layers), axis.index, axis.size)

    def receive(*args: Any, **kwargs: Any) -> Tensor | None:
        return network.incoming

    def send(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        network.outgoing = hidden_states.to(network.dtype)
        return hidden_states

    for index, layer in enumerate(layers):
        if index not in own:
            _hollow(layer, receive if index < own.start else send)
    if axis.index > 0:
        _hollow(model.get_input_embeddings(), lambda tokens: torch.zeros_like(receive()))  # type: ignore[arg-type]
    if axis.index < axis.size - 1:
        _hollow(_final_norm(model), lambda hidden: hidden)
        _hollow(model.get_output_embeddings(), None)
        network.has_head = False


def _final_norm(model: Model) -> nn.Module:
    decoder = model.get_decoder()
    return decoder.get_submodule(list(decoder.config.base_model_pp_plan)[2])


def _hollow(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """It stays in place, so that all names, and the attributes that the model reads, are as they were."""
    for name, _ in [*module.named_children(), *module.named_parameters(recurse=False)]:
        setattr(module, name, None)
    if forward:
        vars(module)["forward"] = forward


def run_packs(
    packs: Sequence[Pack],
    forward: Forward,
    before_backward: Callable[[bool], None] | None,
    axis: Axis,
    blank: Callable[[Pack], Tensor],
) -> None:
    """Forward only if `before_backward` is None. `blank` makes room for a pack's activations, or their gradient."""
    has_previous = axis.index > 0
    has_next = axis.index < axis.size - 1
    lead = min(axis.size - axis.index, len(packs)) if before_backward else len(packs)  # forwards before a backward
    order = [(True, i) for i in range(lead)]
    for i in range(len(packs) if before_backward else 0):
        order += [(False, i), (True, i + lead)] if i + lead < len(packs) else [(False, i)]

    in_flight: deque[tuple[Tensor | None, Tensor, Tensor | None]] = deque()
    sending: list[dist.P2POp] = []

    def transfer(kind: Callable[..., Any], tensor: Tensor, direction: int) -> dist.P2POp:
        return dist.P2POp(kind, tensor.detach(), axis.ranks[axis.index + direction], axis.group)

    for forwards, index in order:
        # The last send and the next receive go as one batch: two neighbours that both send first would deadlock.
        arrived = blank(packs[index]) if (has_previous if forwards else has_next) else None
        _complete([*sending, *([] if arrived is None else [transfer(dist.irecv, arrived, -1 if forwards else 1)])])
        sending = []
        if forwards:
            incoming = None if arrived is None else arrived.requires_grad_(torch.is_grad_enabled())
            loss, outgoing = forward(packs[index], incoming)
            if before_backward:
                in_flight.append((incoming, loss, outgoing))
            if outgoing is not None:
                sending = [transfer(dist.isend, outgoing.contiguous(), 1)]
        elif before_backward:
            incoming, loss, outgoing = in_flight.popleft()
            before_backward(index == len(packs) - 1)
            roots = [
                (root, grad)
                for root, grad in ((loss, None), (outgoing, arrived))
                if root is not None and root.requires_grad
            ]
            torch.autograd.backward([root for root, _ in roots], [grad for _, grad in roots])
            if incoming is not None and incoming.grad is not None:
                sending = [transfer(dist.isend, incoming.grad.contiguous(), -1)]
    _complete(sending)


def _complete(transfers: list[dist.P2POp]) -> None:
    for work in dist.batch_isend_irecv(transfers) if transfers else ():
        work.wait()
