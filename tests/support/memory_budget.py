"""An allocator that runs out, on a CPU: a dispatch mode that counts the live bytes of the tensors made under it."""

import weakref
from contextlib import contextmanager, nullcontext

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from treadle.training.run.bookkeeping import Run

_guarded = Run.guarded


class MemoryBudget(TorchDispatchMode):
    """Fails each allocation that would bring the live bytes above `limit`, and those whose numbers are in `fail_at`."""

    def __init__(self, limit=float("inf"), fail_at=()):
        super().__init__()
        self.limit = limit
        self.fail_at = fail_at
        self.allocations = 0
        self.failures = 0
        self.live = 0
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back here with its local tensors
        result = func(*args, **(kwargs or {}))
        known = {storage._cdata for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if storage._cdata not in known and storage.nbytes():
                known.add(storage._cdata)
                self._allocate(storage)
        return result

    def _allocate(self, storage):
        size = storage.nbytes()
        self.allocations += 1
        if self.live + size > self.limit or self.allocations in self.fail_at:
            self.failures += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes. GPU 0 has a budget.")
        self.live += size
        self.peak = max(self.peak, self.live)
        weakref.finalize(storage, self._free, size)

    def _free(self, size):
        self.live -= size


def _storages(values):
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if not tensor.is_sparse]


def around_the_loop(patch, budget, rank=0):
    """Put one rank's built-in loop under the budget. `patch` is `setattr`, or that of a monkeypatch."""

    @contextmanager
    def guarded(run):
        with _guarded(run) as heartbeat, budget if run.mesh.rank == rank else nullcontext():
            yield heartbeat

    patch(Run, "guarded", guarded)
    return budget
