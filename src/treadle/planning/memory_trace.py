"""How memory rises and falls in a forward and a backward pass, seen by running the real modules on fake tensors.

Fake tensors have shapes and no values, so neither the model's size nor the pack's costs anything. Of layers that are
alike, only one is run.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from treadle.models.stock import Model, layers_of

aten = torch.ops.aten


@dataclass
class Stretch:
    """Bytes, counted from its start."""

    peak: float = 0
    end: float = 0
    lapsing: float = 0  # of `end`, what goes once the last layer has run: autocast's copies of the weights
    made: float = 0  # all that is allocated, however briefly


@dataclass(frozen=True)
class Trace:
    """Each has a stretch for all before the layers, one for each layer, and one for the head.

    The weights have gradients already, as in a step's second pack, and neither are counted.
    """

    forward: Sequence[Stretch]
    backward: Sequence[Stretch]


def make_fake(model: Model) -> FakeTensorMode:
    """Put a skeleton's weights on a fake CPU, where autocast and the choice of kernels work as on a real one."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    @functools.cache
    def fake(weight: nn.Parameter) -> nn.Parameter:
        made = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad)
        made.grad = torch.empty_like(made) if made.requires_grad else None
        return made

    with mode:
        for module in model.modules():
            module._parameters.update({name: fake(w) for name, w in module._parameters.items() if w is not None})
    return mode


def trace(model: Model, mode: FakeTensorMode, loss: Callable[[], Tensor]) -> Trace:
    layers = layers_of(model)
    like = _stand_ins(layers)
    head = len(layers) + 1
    ledger = _Ledger(head, [tensor for w in model.parameters() for tensor in (w, w.grad) if tensor is not None])
    latest: list[Any] = [None]

    def on_gradient(values: Any, place: int) -> None:
        if (hidden := tree_leaves(values)[0]).requires_grad:
            hidden.register_hook(lambda _: ledger.begin(ledger.backward, place))

    def run(place: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if like[place] != place:
            return latest[0]
        if place == 1:
            on_gradient((args, kwargs), 0)
        ledger.begin(ledger.forward, place)
        result = forward(*args, **kwargs)
        on_gradient(result, place)
        latest[0] = result if place < len(layers) else None
        if place == len(layers):
            ledger.begin(ledger.forward, head)
        return result

    with ExitStack() as stack:
        for place, layer in enumerate(layers, 1):
            stack.callback(setattr, layer, "forward", layer.forward)
            vars(layer)["forward"] = functools.partial(run, place, layer.forward)
        with torch.random.fork_rng([]), torch.enable_grad(), torch.compiler.set_stance("force_eager"), mode, ledger:
            total = loss()
            ledger.begin(ledger.backward, head)
            total.backward()
    ledger.begin(defaultdict(Stretch), 0)  # whatever is freed later belongs to no stretch
    return Trace([ledger.forward[place] for place in like], [ledger.backward[place] for place in like])


def _stand_ins(layers: nn.ModuleList) -> list[int]:
    """For each stretch, the one that is run in its place. The first and the last layer may do less than others."""

    def kind(layer: nn.Module) -> object:
        settings = [(k, v) for m in layer.modules() for k, v in vars(m).items() if isinstance(v, bool | str)]
        return *settings, *((name, w.shape, w.requires_grad) for name, w in layer.named_parameters())

    first: dict[object, int] = {}
    ends = (1, len(layers))
    inner = [place if place in ends else first.setdefault(kind(layer), place) for place, layer in enumerate(layers, 1)]
    return [0, *inner, len(layers) + 1]


class _Ledger(TorchDispatchMode):
    """Enters each new storage, and its end, in the current stretch."""

    def __init__(self, head: int, known: Sequence[Tensor]) -> None:
        super().__init__()
        self.forward = defaultdict[int, Stretch](Stretch)
        self.backward = defaultdict[int, Stretch](Stretch)
        self._head, self._now, self._place = self.forward[head], self.forward[0], 0
        self._known = {id(tensor.untyped_storage()) for tensor in known}

    def begin(self, stretches: defaultdict[int, Stretch], place: int) -> None:
        self._now = stretches[place]
        self._place = place

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if given and not any(isinstance(tensor, FakeTensor) or tensor.is_floating_point() for tensor in given):
            with _disable_current_modes():  # positions and counts keep their values, since code branches on them
                return func(*args, **kwargs)
        result = _ANSWERS.get(func, func)(*args, **kwargs)
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, FakeTensor)):
            if id(storage) not in self._known:
                self._known.add(id(storage))
                self._now.made += storage.nbytes()
                self._now.end += storage.nbytes()
                self._now.peak = max(self._now.peak, self._now.end)
                weakref.finalize(storage, self._free, id(storage), storage.nbytes(), self._now, self._place)
        return result

    def _free(self, key: int, size: int, born: Stretch, place: int) -> None:
        self._known.discard(key)
        if self._now is self._head and born is not self._head and place:
            born.lapsing += size
        else:
            self._now.end -= size


def _grouped_product(left: Tensor, right: Tensor, ends: Tensor, *_: Any) -> Tensor:
    """torch's own rule for its shape insists on bf16."""
    return left.new_empty((len(ends),) * (right.ndim == 2) + (len(left), right.shape[-1]))


def _even_counts(picked: Tensor, weights: None = None, bins: int = 1) -> Tensor:
    """Every expert gets its share of the tokens."""
    with _disable_current_modes():
        return (torch.arange(bins + 1) * picked.numel() // bins).diff()


_ANSWERS: dict[Any, Callable[..., Tensor]] = {
    aten._grouped_mm.default: _grouped_product,
    aten.bincount.default: _even_counts,
}
