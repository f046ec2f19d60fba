"""Activation offload: what a block saves for the backward pass waits in the host's memory.

The copies run on a stream of their own. Those to the host overlap the next block, and those back the one before.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.models.stock import Model, layers_of, wrap_forward

SMALLEST = 2**20  # bytes; less is not worth a copy


def offload_activations(model: Model, device: torch.device) -> None:
    stream = torch.get_device_module(device).Stream()
    latest: Callable[[], _HostStore | None] = lambda: None  # noqa: E731

    def offloading(weights: set[torch.Size], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        media_store = _HostStore(device, stream, weights, latest)
        with torch.autograd.graph.saved_tensors_hooks(media_store.put, lambda take: take()):
            result = forward(*args, **kwargs)
        media_store.move(torch.device("cpu"))
        latest = weakref.ref(media_store)
        return result

    for layer in layers_of(model):
        wrap_forward(layer, functools.partial(offloading, {weight.shape for weight in layer.parameters()}))


class _HostStore:
    """One block's, for one pack. It holds whole storages, so that views keep their strides and travel once."""

    def __init__(
        self, device: torch.device, stream: Any, weights: set[torch.Size], before: Callable[[], "_HostStore | None"]
    ) -> None:
        self.device = device
        self.stream = stream
        self.weights = weights
        self.before = before
        self.module = torch.get_device_module(device)
        self.stores: dict[int, Tensor] = {}  # bytes, by the address that they had
        self.fetched = self.arrived = False

    def put(self, tensor: Tensor) -> Callable[[], Tensor]:
        # A weight, or its copy in the compute dtype, is known by its shape. It would stay on the device anyway.
        weight = (tensor if tensor._base is None else tensor._base).shape in self.weights
        if weight or type(tensor) is not Tensor or tensor.device != self.device or tensor.nbytes < SMALLEST:
            return tensor.detach().detach
        storage = tensor.untyped_storage()
        self.stores[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return functools.partial(self._take, storage.data_ptr(), tensor.dtype, place)

    def move(self, target: torch.device) -> None:
        pinned = target != self.device
        moved = {key: torch.empty_like(old, device=target, pin_memory=pinned) for key, old in self.stores.items()}
        self.stream.wait_stream(self.module.current_stream())
        with self.module.stream(self.stream):
            for key, old in self.stores.items():
                for tensor in (old, moved[key].copy_(old, non_blocking=True)):
                    if not tensor.is_cpu:
                        tensor.record_stream(self.stream)  # or its memory is used again before the copy has ended
        self.stores = moved

    def fetch(self) -> None:
        if not self.fetched:
            self.fetched = True
            self.move(self.device)

    def _take(self, key: int, dtype: torch.dtype, place: Any) -> Tensor:
        if not self.arrived:
            self.fetch()
            self.module.current_stream().wait_stream(self.stream)
            self.arrived = True
            if before := self.before():
                before.fetch()
        return torch.empty(0, dtype=dtype, device=self.device).set_(self.stores[key].untyped_storage(), *place)
