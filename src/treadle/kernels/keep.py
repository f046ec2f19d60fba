"""Calls that selective activation checkpointing does not repeat: attention kernels, indexers and collectives.

torch's selective checkpointing saves the outputs of listed operators. Many kernels are no operator, or a different one
in each version of their library, so these are marked where they are called instead.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

Result = TypeVar("Result")

_handler: ContextVar[Callable[..., Any] | None] = ContextVar("handler", default=None)


def keep(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call `function`. When a selectively checkpointed layer is recomputed, return its first result instead.

    What it saves for its backward pass is kept too, except for the tensors among `args`, which are recomputed. The
    function must draw no random numbers, and its layer must save some tensor after it.
    """
    handler = _handler.get()
    return function(*args, **kwargs) if handler is None else handler(function, *args, **kwargs)


def keeping_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Return the contexts of one checkpointed forward pass and of its recomputation, in which `keep` takes effect."""
    calls: deque[_KeptCall] = deque()

    def record(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls.append(_KeptCall())
        with _unseen_by_checkpoint():
            return calls[-1].record(function, *args, **kwargs)

    def replay(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _unseen_by_checkpoint():
            return calls.popleft().replay(function, *args, **kwargs)

    return _handling(record), _handling(replay)


def _unseen_by_checkpoint() -> AbstractContextManager[Any]:
    """Hide the operators inside from torch's selective checkpointing, which would expect its matmuls to run again."""
    selective = isinstance(_get_current_dispatch_mode(), _CachingTorchDispatchMode | _CachedTorchDispatchMode)
    return _pop_mode_temporarily() if selective else nullcontext()


@contextmanager
def _handling(handler: Callable[..., Any] | None) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


class _ArgumentView(NamedTuple):
    """Stands for a saved tensor that is a view of an argument."""

    position: int
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class _KeptCall:
    """One call of `keep`, from the forward pass until its backward pass has run."""

    def __init__(self) -> None:
        self._result: Any = None
        self._versions: list[int] = []
        self._recomputed_args: tuple[Any, ...] = ()

    def record(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the call in the forward pass. Keep its result, and what it saves other than its arguments."""
        # Autograd holds on to the hooks, so they know the arguments only by identity.
        positions = {_identity(arg): position for position, arg in enumerate(args) if isinstance(arg, Tensor)}

        def pack(tensor: Tensor) -> Tensor | _ArgumentView:
            position = positions.get(_identity(tensor))
            if position is None:
                return tensor.detach()
            return _ArgumentView(position, tensor.size(), tensor.stride(), int(tensor.storage_offset()))

        with saved_tensors_hooks(pack, self._unpack), _handling(None):  # these replace the checkpoint's own hooks
            result = function(*args, **kwargs)
        self._result = tree_map_only(Tensor, _as_leaf, result)
        self._versions = _versions(self._result)
        return result

    def replay(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Return the kept result in the recomputation, and hold the recomputed arguments for the backward pass."""
        self._recomputed_args = tree_map_only(Tensor, Tensor.detach, args)
        result = self._result
        self._result = None
        if _versions(result) == self._versions:
            return result
        # The model changed the result in place, so it has to be computed again.
        with saved_tensors_hooks(Tensor.detach, Tensor.detach), _handling(None):
            return function(*args, **kwargs)

    def _unpack(self, saved: Tensor | _ArgumentView) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        return self._recomputed_args[saved.position].as_strided(saved.size, saved.stride, saved.offset)


def _identity(tensor: Tensor) -> tuple[int, torch.dtype]:
    """Return what a tensor has in common with its views."""
    return id(tensor.untyped_storage()), tensor.dtype


def _as_leaf(tensor: Tensor) -> Tensor:
    """Cut a tensor from the graph. What uses it must save the same tensors as before, so it still needs a gradient."""
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _versions(result: Any) -> list[int]:
    return [leaf._version for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
