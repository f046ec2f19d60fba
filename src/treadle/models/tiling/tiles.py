"""Running a token-wise function a tile of tokens at a time, in the forward and in the backward pass.

Only its inputs are saved. The backward pass runs each tile again, and frees its activations before the next.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class TokenDims:
    """The dimension along which the tokens lie, in each tensor that a function takes and in each that it returns."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class TiledFunction:
    """A token-wise function from tensors to tensors, and how to cut its tokens into tiles."""

    function: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    module: nn.Module  # it holds the weights that the function uses
    dims: TokenDims
    tiles: int

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return `function(inputs)`. It is called exactly `tiles` times in each pass, however few the tokens."""
        tokens = self.tokens_in(inputs)
        if tokens < self.tiles:
            repeated = torch.arange(self.tiles, device=inputs[0].device).clamp(max=tokens - 1)
            outputs = self([x.index_select(dim, repeated) for x, dim in zip(inputs, self.dims.inputs, strict=True)])
            return [y.narrow(dim, 0, tokens) for y, dim in zip(outputs, self.dims.outputs, strict=True)]
        if not torch.is_grad_enabled():
            return self.forward(inputs)
        # Saving comes first, and on its own. Activation checkpointing stops recomputing a layer at the last tensor
        # that it saves, so an MLP at the layer's end runs twice in all, and not three times.
        saved = _Save.apply(torch.empty(0, requires_grad=True), *(x.detach() for x in inputs))
        weights = {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}
        return _Tiled.apply(self, [saved], list(weights), *inputs, *weights.values())

    def tokens_in(self, inputs: Sequence[Tensor]) -> int:
        return inputs[0].shape[self.dims.inputs[0]]

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Compute the outputs, without gradients."""
        tokens = self.tokens_in(inputs)
        outputs: list[Tensor] = []
        for span in self._spans(tokens):
            parts = self.function([x.contiguous() for x in _cut(inputs, self.dims.inputs, span)])
            if not outputs:
                outputs = [_whole_like(part, dim, tokens) for part, dim in zip(parts, self.dims.outputs, strict=True)]
            for place, part in zip(_cut(outputs, self.dims.outputs, span), parts, strict=True):
                place.copy_(part)
        return outputs

    def backward(
        self,
        inputs: Sequence[Tensor],
        needs_grad: Sequence[bool],
        weight_names: Sequence[str],
        grad_outputs: Sequence[Tensor | None],
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> list[Tensor | None]:
        """Return the gradients of the inputs and then of the weights. The tiles run in the forward pass's order."""
        grad_inputs = [torch.zeros_like(x) if needed else None for x, needed in zip(inputs, needs_grad, strict=True)]
        with _detached_weights(self.module, weight_names) as weights:
            sums = [_GradientSum(weight) for weight in weights]
            for span in self._spans(self.tokens_in(inputs)):
                cut = zip(_cut(inputs, self.dims.inputs, span), needs_grad, strict=True)
                tile = [x.contiguous().detach().requires_grad_(needed) for x, needed in cut]
                with torch.enable_grad(), autocast():
                    parts = self.function(tile)
                _backward(parts, _cut(grad_outputs, self.dims.outputs, span))
                for place, x in zip(_cut(grad_inputs, self.dims.inputs, span), tile, strict=True):
                    if x.grad is not None:
                        place.copy_(x.grad)
                for total in sums:
                    total.collect()
        return [*grad_inputs, *(total.result() for total in sums)]

    def _spans(self, tokens: int) -> Iterator[range]:
        for index in range(self.tiles):
            yield range(tokens * index // self.tiles, tokens * (index + 1) // self.tiles)


class _Save(torch.autograd.Function):
    """Saves tensors for another function's backward pass, which reads them from the result's `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, handle: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return handle.clone()


class _Tiled(torch.autograd.Function):
    """A tiled function as one node of the graph, so each weight gets one gradient and its hooks fire once."""

    @staticmethod
    def forward(
        ctx: Any, tiled: TiledFunction, saved: list[Tensor], weight_names: list[str], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        inputs = tensors[: len(tiled.dims.inputs)]
        device = inputs[0].device
        ctx.tiled = tiled
        ctx.saved = saved
        ctx.weight_names = weight_names
        ctx.random_state = _RandomState(device)
        ctx.autocast = functools.partial(
            torch.autocast, device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        )
        ctx.set_materialize_grads(False)
        return tuple(tiled.forward(inputs))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        handle = ctx.saved.pop()  # so that the inputs are freed when this returns
        inputs = handle.grad_fn.saved_tensors  # in torch 2.11, a `grad_fn` has them only while its tensor lives
        needs_grad = ctx.needs_input_grad[3:][: len(inputs)]
        with ctx.random_state.replaying():
            grads = ctx.tiled.backward(inputs, needs_grad, ctx.weight_names, grad_outputs, ctx.autocast)
        return None, None, None, *grads


class _GradientSum:
    """The sum of a weight's gradients over the tiles. It is kept in fp32, as a bf16 sum would swamp the later tiles."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.total: Tensor | None = None

    def collect(self) -> None:
        """Take a tile's gradient from the weight. An fp32 weight keeps it, and autograd adds the next one there."""
        grad = self.weight.grad
        if grad is None or grad.dtype == torch.float32:
            self.total = self.total if grad is None else grad
            return
        self.total = grad.float() if self.total is None else self.total.add_(grad)
        self.weight.grad = None

    def result(self) -> Tensor | None:
        total = self.total
        self.total = None
        return None if total is None else total.to(self.weight.dtype)


class _RandomState:
    """The state of the generators of the host and of a device, from which dropout can draw its masks again."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.host = torch.get_rng_state()
        self.own = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        torch.set_rng_state(self.host)
        if self.own is not None:
            torch.get_device_module(self.device).set_rng_state(self.own, self.device)

    @contextmanager
    def replaying(self) -> Iterator[None]:
        present = _RandomState(self.device)
        self.restore()
        try:
            yield
        finally:
            present.restore()


@contextmanager
def _detached_weights(module: nn.Module, names: Sequence[str]) -> Iterator[list[nn.Parameter]]:
    """Give the module new leaves on these weights' memory, which have no hooks and collect their own gradients."""
    places = [(module.get_submodule(path), leaf) for path, _, leaf in (name.rpartition(".") for name in names)]
    originals = [getattr(owner, leaf) for owner, leaf in places]
    aliases = [nn.Parameter(weight.detach()) for weight in originals]

    def install(weights: Sequence[nn.Parameter]) -> None:
        for (owner, leaf), weight in zip(places, weights, strict=True):
            owner._parameters[leaf] = weight

    install(aliases)
    try:
        yield aliases
    finally:
        install(originals)


def _backward(outputs: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    """Run the backward pass from those outputs that have a gradient."""
    used = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if grad is not None and y.requires_grad]
    torch.autograd.backward([y for y, _ in used], [grad for _, grad in used])


def _cut(tensors: Sequence[Tensor | None], dims: Sequence[int], span: range) -> list[Any]:
    """Return a view of each tensor on one tile's tokens. None stays None."""
    return [None if x is None else x.narrow(dim, span.start, len(span)) for x, dim in zip(tensors, dims, strict=True)]


def _whole_like(part: Tensor, dim: int, tokens: int) -> Tensor:
    return part.new_empty(*part.shape[:dim], tokens, *part.shape[dim + 1 :])
