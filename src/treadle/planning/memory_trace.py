"""How memory rises and falls in a forward and a backward pass, seen by running the real modules on fake tensors.

Fake tensors have shapes and no values, so neither the model's size nor the pack's costs anything.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from treadle.kernels.four_bit.matmul import PACKED_MATMUL, decoded_bytes
from treadle.models.stock import Model, layers_of
from treadle.parallel.activation_offload import is_worth_offloading

aten = torch.ops.aten


@dataclass
class Phase:
    """The memory of one part of a pass, in bytes, counted from the level at its start."""

    peak: float = 0
    retained: float = 0  # the level at its end
    allocated: float = 0  # all that is allocated, however briefly
    offloadable: list[float] = field(default_factory=list)  # the size of each saved tensor that offloading would move


@dataclass(frozen=True)
class Trace:
    """The memory of a forward and a backward pass.

    Phase 0 of each pass is all that comes before the layers. Each layer has the next phase, and the head the last.
    The weights have gradients already, as in a step's second pack. Neither weights nor gradients are counted.
    """

    forward: Sequence[Phase]
    backward: Sequence[Phase]

    def scaled(self, factor: float) -> "Trace":
        """Return the trace with every size multiplied by `factor`."""

        def scale(phase: Phase) -> Phase:
            offloadable = [factor * size for size in phase.offloadable]
            return Phase(factor * phase.peak, factor * phase.retained, factor * phase.allocated, offloadable)

        return Trace(list(map(scale, self.forward)), list(map(scale, self.backward)))

    def offloaded(self) -> "Trace":
        """Return the trace in which a layer's saved tensors wait on the host, and come back one layer ahead."""
        forward = list(self.forward)
        backward = list(self.backward)
        prefetched = 0.0
        for layer in range(1, len(forward) - 1):
            phase = forward[layer]
            # A tensor that all layers save, such as the rotary table, is copied for each and also stays.
            freed = min(sum(phase.offloadable), phase.retained)
            forward[layer] = replace(phase, retained=phase.retained - freed)
            fetched = sum(phase.offloadable)
            phase = backward[layer]
            backward[layer] = replace(phase, peak=phase.peak + fetched + prefetched, retained=phase.retained + freed)
            prefetched = fetched
        return Trace(forward, backward)


def make_fake(model: Model) -> FakeTensorMode:
    """Put a skeleton's weights on a fake CPU, where autocast and the choice of kernels work as on a real one."""
    # A kernel that a model's own code launches then fails as it asks for an address, before it can touch a device.
    with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(allow_non_fake_inputs=True)

    @functools.cache
    def fake(weight: nn.Parameter) -> nn.Parameter:
        parameter = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad)
        parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
        return parameter

    with mode:
        for module in model.modules():
            module._parameters.update({name: fake(w) for name, w in module._parameters.items() if w is not None})
    return mode


def trace_memory(model: Model, mode: FakeTensorMode, loss: Callable[[], Tensor], device: torch.device) -> Trace:
    """Run `loss` and its backward pass on fake tensors, for `device`. Of layers that are alike, only one is run."""
    layers = layers_of(model)
    representative = _representatives(layers)
    head = len(layers) + 1
    weights = list(model.parameters())
    tracker = _AllocationTracker(weights + [weight.grad for weight in weights if weight.grad is not None], device)
    last_output = None  # a skipped layer passes it on

    def begin_backward_at(values: Any, phase: int) -> None:
        hidden = tree_leaves(values)[0]
        if hidden.requires_grad:
            hidden.register_hook(lambda _: tracker.begin(tracker.backward, phase))

    def run(phase: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal last_output
        if representative[phase] != phase:
            return last_output
        if phase == 1:
            begin_backward_at((args, kwargs), 0)
        tracker.begin(tracker.forward, phase)
        with _noting_saved_tensors(layers[phase - 1], tracker.forward[phase]):
            result = forward(*args, **kwargs)
        begin_backward_at(result, phase)
        last_output = result if phase < len(layers) else None
        if phase == len(layers):
            tracker.begin(tracker.forward, head)
        return result

    with ExitStack() as stack:
        for phase, layer in enumerate(layers, 1):
            stack.callback(setattr, layer, "forward", layer.forward)
            vars(layer)["forward"] = functools.partial(run, phase, layer.forward)
        with torch.random.fork_rng([]), torch.enable_grad(), torch.compiler.set_stance("force_eager"), mode, tracker:
            total = loss()
            tracker.begin(tracker.backward, head)
            total.backward()
    tracker.begin(defaultdict(Phase), 0)  # whatever is freed later belongs to no phase
    return Trace(
        [tracker.forward[phase] for phase in representative], [tracker.backward[phase] for phase in representative]
    )


def _noting_saved_tensors(layer: nn.Module, phase: Phase) -> torch.autograd.graph.saved_tensors_hooks:
    """Return a context that lists in `phase` what activation offloading would take, which hooks autograd likewise.

    What selective checkpointing keeps does not pass through such hooks, and so stays on the device.
    """
    weight_shapes = {weight.shape for weight in layer.parameters()}
    seen = weakref.WeakSet[torch.UntypedStorage]()

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if is_worth_offloading(tensor, weight_shapes) and storage not in seen:
            seen.add(storage)
            phase.offloadable.append(storage.nbytes())
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)


def _representatives(layers: nn.ModuleList) -> list[int]:
    """Return, for each phase, the phase that is run for it. The first and last layer may do less, so both run."""

    first_of_kind: dict[object, int] = {}
    phases = [0]
    for phase, layer in enumerate(layers, 1):
        at_an_end = phase in (1, len(layers))
        phases.append(phase if at_an_end else first_of_kind.setdefault(_kind_of(layer), phase))
    return [*phases, len(layers) + 1]


def _kind_of(layer: nn.Module) -> object:
    """Return a key that is equal for layers with the same settings and the same shapes of weights."""
    attributes = (item for module in layer.modules() for item in vars(module).items())
    settings = [(name, value) for name, value in attributes if isinstance(value, bool | str)]
    weights = [(name, weight.shape, weight.requires_grad) for name, weight in layer.named_parameters()]
    return *settings, *weights


class _AllocationTracker(TorchDispatchMode):
    """Records each storage that is allocated or freed in the current phase."""

    def __init__(self, known: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.forward = defaultdict[int, Phase](Phase)
        self.backward = defaultdict[int, Phase](Phase)
        self._current = self.forward[0]
        self._known = {id(tensor.untyped_storage()) for tensor in known}

    def begin(self, phases: defaultdict[int, Phase], phase: int) -> None:
        self._current = phases[phase]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if inputs and not any(isinstance(tensor, FakeTensor) or tensor.is_floating_point() for tensor in inputs):
            with _disable_current_modes():  # positions and counts keep their values, since code branches on them
                return func(*args, **kwargs)
        result = _FAKE_KERNELS.get(func, func)(*args, **kwargs)
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, FakeTensor)):
            if id(storage) not in self._known:
                self._known.add(id(storage))
                self._current.allocated += storage.nbytes()
                self._current.retained += storage.nbytes()
                self._current.peak = max(self._current.peak, self._current.retained)
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        if func is PACKED_MATMUL:  # it decodes its weight inside, where no mode sees it
            rows, packed, kernel, *_ = args
            decoded = decoded_bytes(packed, kernel, rows.dtype, self._device)
            self._current.allocated += decoded
            self._current.peak = max(self._current.peak, self._current.retained + decoded)
        return result

    def _free(self, key: int, size: int) -> None:
        self._known.discard(key)
        self._current.retained -= size


def _fake_grouped_mm(left: Tensor, right: Tensor, ends: Tensor, *_: Any) -> Tensor:
    """Return an empty result of the right shape. torch's own fake kernel insists on bf16."""
    if right.ndim == 2:  # a weight's gradient, one matrix for each group
        return left.new_empty(len(ends), len(left), right.shape[-1])
    return left.new_empty(len(left), right.shape[-1])


def _even_search(values: Tensor, keys: Tensor, *, right: bool = False, out_int32: bool = False, **_: Any) -> Tensor:
    """Search as if each key had the same share of the sorted values: a routing that loads all experts alike."""
    if keys.ndim > 1:  # an indexer's picks, on whose values nothing branches
        return keys.new_empty(keys.shape, dtype=torch.int32 if out_int32 else torch.int64)
    with _disable_current_modes():
        positions = (torch.arange(len(keys)) + right) * len(values) // len(keys)
        return positions.int() if out_int32 else positions


_FAKE_KERNELS: dict[Any, Callable[..., Tensor]] = {
    aten._grouped_mm.default: _fake_grouped_mm,
    aten.searchsorted.Tensor: _even_search,
}
