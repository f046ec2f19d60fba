"""Sending a Python value from rank 0 to the other ranks, without copies of its large arrays."""

import pickle
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

T = TypeVar("T")

LARGE_BYTES = 2**16  # a smaller array stays in the pickle, since each other one takes a collective


def broadcast_value(value: T, group: ProcessGroup | None) -> T:
    """Return rank 0's value on every rank of a gloo group.

    `dist.broadcast_object_list` alone holds a value three times over on each rank, and a step of RL with its routes
    takes gigabytes. Here a large numpy array is received straight into the memory that it keeps.
    """
    if dist.get_rank() == 0:
        _send(value, group)
        return value
    box: list[Any] = [None]
    dist.broadcast_object_list(box, src=0, group=group)
    parts = [bytearray(size) for size in box[0]]
    for part in parts:
        _broadcast_bytes(part, group)
    return pickle.loads(parts[0], buffers=parts[1:])


def _send(value: Any, group: ProcessGroup | None) -> None:
    large: list[memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < LARGE_BYTES:
            return True
        large.append(buffer.raw())
        return False

    pickled = pickle.dumps(value, protocol=5, buffer_callback=stays_in_pickle)
    parts = [memoryview(pickled), *large]
    dist.broadcast_object_list([[part.nbytes for part in parts]], src=0, group=group)
    for part in parts:
        _broadcast_bytes(bytearray(part), group)  # a copy, since torch wants writable memory


def _broadcast_bytes(buffer: bytearray, group: ProcessGroup | None) -> None:
    dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), src=0, group=group)
