"""Activation checkpointing: recomputing a layer's activations in the backward pass, instead of saving them."""

import functools
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from treadle.kernels.experts import MATMUL_BY_EXPERT
from treadle.kernels.four_bit.matmul import PACKED_MATMUL
from treadle.kernels.keep import keeping_contexts
from treadle.kernels.linear import AFFINE
from treadle.models.network import Network
from treadle.models.patching import wrap_forward
from treadle.models.stock import layers_of, tower_blocks

aten = torch.ops.aten

MODES = ("none", "selective", "full", "tiled")  # from the fastest to the leanest
MATMULS = [aten.mm.default, aten.addmm.default, aten._grouped_mm.default, AFFINE, MATMUL_BY_EXPERT, PACKED_MATMUL]

Runner = Callable[..., Any]  # with the signature of `run_checkpointed`


class ActivationCheckpointing:
    """The checkpointing of each layer of the decoder and the towers.

    `selective` saves the outputs of matmuls, attention and collectives, and `full` only a layer's input. `tiled` is
    `full`, with the parts of a layer that go token by token run on a few tokens at a time. Set `mode` between steps,
    and alike on all ranks. `runners` has the layers that are run in another way, as compiled ones are.
    """

    def __init__(self, network: Network, mode: str = "none", runners: Mapping[nn.Module, Runner] | None = None) -> None:
        self._network = network
        self.mode = mode
        for block in (*layers_of(network.model), *tower_blocks(network.model)):
            runner = (runners or {}).get(block, run_checkpointed)
            wrap_forward(block, functools.partial(self._run, runner))

    @property
    def mode(self) -> str:
        return self._mode

    @mode.setter
    def mode(self, mode: str) -> None:
        if mode not in MODES:
            raise ValueError(f"{mode!r} is not a mode of activation checkpointing; use one of {', '.join(MODES)}")
        self._mode = mode
        self._network.tiler.enabled = mode == "tiled"

    def _run(self, runner: Runner, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = runner(self._mode, forward, *args, **kwargs)
        torch.clear_autocast_cache()  # or it would hold a 16-bit copy of each fp32 weight until the last layer has run
        return result


def run_checkpointed(mode: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a forward pass under one of the `MODES`."""
    if mode == "none" or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # A checkpoint finds the device, whose random state it replays for dropout, only among positional arguments.
    if not any(map(torch.is_tensor, args)):
        name = next(name for name, value in kwargs.items() if torch.is_tensor(value))
        args = (kwargs.pop(name), *args)
        forward = functools.partial(_with_keyword, forward, name)
    for name in [name for name, value in kwargs.items() if isinstance(value, UserDict)]:
        forward = _on_copy_of_shared_kv(forward, name, kwargs.pop(name))
    contexts = _selective_contexts if mode == "selective" else noop_context_fn
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, context_fn=contexts)


def _with_keyword(forward: Callable[..., Any], name: str, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` with `value` as its keyword argument `name`."""
    return forward(*args, **{name: value}, **kwargs)


def _on_copy_of_shared_kv(forward: Callable[..., Any], name: str, shared: UserDict[Any, Any]) -> Callable[..., Any]:
    """Return `forward` with a copy of `shared`, where layers leave their keys and values, as its argument `name`.

    Only the first pass adds to the original. A checkpoint that kept it would hold its own outputs, and Python cannot
    collect a cycle through the autograd graph: a pass that runs out of memory would never free its activations.
    """
    from_earlier_layers = shared.copy()
    not_yet_updated = [shared]

    def run(*args: Any, **kwargs: Any) -> Any:
        own = from_earlier_layers.copy()
        result = forward(*args, **{name: own}, **kwargs)
        if not_yet_updated:
            not_yet_updated.pop().update(own)
        return result

    return run


def _selective_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Return the contexts of a forward pass and of its recomputation, which skips matmuls and the calls of `keep`."""
    save_matmuls, reuse_matmuls = create_selective_checkpoint_contexts(MATMULS)
    record, replay = keeping_contexts()
    return _both(save_matmuls, record), _both(reuse_matmuls, replay)


@contextmanager
def _both(outer: AbstractContextManager[Any], inner: AbstractContextManager[Any]) -> Iterator[None]:
    with outer, inner:
        yield
