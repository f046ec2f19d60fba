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
# torch rounds a pinned buffer up to a power of two, keeps it for good, and reuses it only for the same size. So a
# tensor waits on the host in blocks of this many bytes, which serve packs of every length.
BLOCK = 2**25


def offload_activations(model: Model, device: torch.device) -> None:
    """Wrap each decoder layer so that its saved tensors are offloaded."""
    stream = torch.get_device_module(device).Stream()
    latest: Callable[[], _HostStore | None] = lambda: None  # noqa: E731

    def offloading(weight_shapes: set[torch.Size], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        store = _HostStore(device, stream, weight_shapes, latest)
        with torch.autograd.graph.saved_tensors_hooks(store.put, lambda take: take()):
            result = forward(*args, **kwargs)
        store.send()
        latest = weakref.ref(store)
        return result

    for layer in layers_of(model):
        wrap_forward(layer, functools.partial(offloading, {weight.shape for weight in layer.parameters()}))


def is_worth_offloading(tensor: Tensor, weight_shapes: set[torch.Size]) -> bool:
    """Return whether a saved tensor is large enough, and is no weight of its layer, which would stay anyway.

    A weight, or its copy in the compute dtype, is recognised by its shape.
    """
    is_weight = (tensor if tensor._base is None else tensor._base).shape in weight_shapes
    return not is_weight and tensor.nbytes >= SMALLEST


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
        self.storages: dict[int, Tensor] = {}  # each storage on the device as bytes, by its original address
        self.blocks: dict[int, list[Tensor]] = {}  # the same, while they are on the host
        self.fetched = False  # the copy back to the device has started
        self.arrived = False  # the compute stream has waited for it

    def put(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Take a saved tensor, and return a function that gives it back. This is autograd's pack hook."""
        on_device = type(tensor) is Tensor and tensor.device == self.device
        if not on_device or not is_worth_offloading(tensor, self.weight_shapes):
            return tensor.detach().detach
        storage = tensor.untyped_storage()
        self.storages[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return functools.partial(self._take, storage.data_ptr(), tensor.dtype, geometry)

    def send(self) -> None:
        """Start copying every storage to the host, and let go of it on the device."""
        pinned = self.device.type != "cpu"
        for key, storage in self.storages.items():
            parts = storage.split(BLOCK)
            self.blocks[key] = [torch.empty_like(part, device="cpu", pin_memory=pinned) for part in parts]
        self._copy(to_host=True)
        self.storages = {}

    def fetch(self) -> None:
        """Start copying every storage back to the device, unless that has begun."""
        if self.fetched:
            return
        self.fetched = True
        for key, blocks in self.blocks.items():
            self.storages[key] = torch.empty(sum(map(len, blocks)), dtype=torch.uint8, device=self.device)
        self._copy(to_host=False)
        self.blocks = {}

    def _copy(self, to_host: bool) -> None:
        self.stream.wait_stream(self.device_module.current_stream())
        with self.device_module.stream(self.stream):
            for key, storage in self.storages.items():
                for part, block in zip(storage.split(BLOCK), self.blocks[key], strict=True):
                    if to_host:
                        block.copy_(part, non_blocking=True)
                    else:
                        part.copy_(block, non_blocking=True)
                if not storage.is_cpu:
                    storage.record_stream(self.stream)  # otherwise its memory could be reused before the copy ends

    def _take(self, key: int, dtype: torch.dtype, geometry: Any) -> Tensor:
        if not self.arrived:
            self.fetch()
            self.device_module.current_stream().wait_stream(self.stream)
            self.arrived = True
            if previous := self.previous():
                previous.fetch()
        return torch.empty(0, dtype=dtype, device=self.device).set_(self.storages[key].untyped_storage(), *geometry)
