"""Activation offloading: the tensors that a layer saves for the backward pass wait in host memory.

The copies run on their own stream. A layer's copy to the host overlaps the next layer's forward pass, and its copy back
overlaps the next layer's backward pass.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.models.patching import wrap_forward
from treadle.models.stock import Model, layers_of

SMALLEST = 2**20  # bytes; a smaller tensor is not worth a copy


def offload_activations(model: Model, device: torch.device) -> None:
    """Wrap each decoder layer so that its saved tensors are offloaded."""
    stream = torch.get_device_module(device).Stream()
    latest: Callable[[], _HostStore | None] = lambda: None  # noqa: E731

    def offloading(weight_shapes: set[torch.Size], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        store = _HostStore(device, stream, weight_shapes, latest)
        with torch.autograd.graph.saved_tensors_hooks(store.put, lambda take: take()):
            result = forward(*args, **kwargs)
        store.move(torch.device("cpu"))
        latest = weakref.ref(store)
        return result

    for layer in layers_of(model):
        wrap_forward(layer, functools.partial(offloading, {weight.shape for weight in layer.parameters()}))


class _HostStore:
    """The saved tensors of one layer for one micro-batch.

    It holds whole storages, so that views keep their strides and shared memory is copied once. `previous` returns the
    store of the layer before, which is prefetched when this one is first read.
    """

    def __init__(
        self,
        device: torch.device,
        stream: Any,
        weight_shapes: set[torch.Size],
        previous: Callable[[], "_HostStore | None"],
    ) -> None:
        self.device = device
        self.stream = stream
        self.weight_shapes = weight_shapes
        self.previous = previous
        self.device_module = torch.get_device_module(device)
        self.storages: dict[int, Tensor] = {}  # each storage as bytes, by its original address
        self.fetched = False  # the copy back to the device has started
        self.arrived = False  # the compute stream has waited for it

    def put(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Take a saved tensor, and return a function that gives it back. This is autograd's pack hook."""
        # A weight, or its copy in the compute dtype, is recognised by its shape. It would stay on the device anyway.
        is_weight = (tensor if tensor._base is None else tensor._base).shape in self.weight_shapes
        if is_weight or type(tensor) is not Tensor or tensor.device != self.device or tensor.nbytes < SMALLEST:
            return tensor.detach().detach
        storage = tensor.untyped_storage()
        self.storages[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return functools.partial(self._take, storage.data_ptr(), tensor.dtype, geometry)

    def move(self, target: torch.device) -> None:
        """Start copying every storage to `target`."""
        pinned = target != self.device
        moved = {key: torch.empty_like(old, device=target, pin_memory=pinned) for key, old in self.storages.items()}
        self.stream.wait_stream(self.device_module.current_stream())
        with self.device_module.stream(self.stream):
            for key, old in self.storages.items():
                for tensor in (old, moved[key].copy_(old, non_blocking=True)):
                    if not tensor.is_cpu:
                        tensor.record_stream(self.stream)  # otherwise its memory could be reused before the copy ends
        self.storages = moved

    def fetch(self) -> None:
        if not self.fetched:
            self.fetched = True
            self.move(self.device)

    def _take(self, key: int, dtype: torch.dtype, geometry: Any) -> Tensor:
        if not self.arrived:
            self.fetch()
            self.device_module.current_stream().wait_stream(self.stream)
            self.arrived = True
            if previous := self.previous():
                previous.fetch()
        return torch.empty(0, dtype=dtype, device=self.device).set_(self.storages[key].untyped_storage(), *geometry)
