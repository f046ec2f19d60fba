"""Activation checkpointing: recomputing a layer's activations in the backward pass, instead of saving them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from treadle.kernels.linear import AFFINE
from treadle.models.network import Network
from treadle.models.patching import wrap_forward
from treadle.models.stock import layers_of, tower_blocks

MODES = ("none", "selective", "full", "tiled")  # from the fastest to the leanest
MATMULS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten._grouped_mm.default, AFFINE]


class ActivationCheckpointing:
    """The checkpointing of each layer of the decoder and the towers.

    `selective` saves the matmuls' outputs, and `full` only a layer's input. `tiled` is `full`, with the parts of a
    layer that go token by token run on a few tokens at a time. Set `mode` between steps, and alike on all ranks.
    """

    def __init__(self, network: Network, mode: str = "none") -> None:
        self._network = network
        self.mode = mode
        for block in (*layers_of(network.model), *tower_blocks(network.model)):
            wrap_forward(block, self._checkpointed)

    @property
    def mode(self) -> str:
        return self._mode

    @mode.setter
    def mode(self, mode: str) -> None:
        if mode not in MODES:
            raise ValueError(f"{mode!r} is not a mode of activation checkpointing; use one of {', '.join(MODES)}")
        self._mode = mode
        self._network.tiler.enabled = mode == "tiled"

    def _checkpointed(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._mode == "none" or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        options: dict[str, Any] = {"use_reentrant": False}
        if self._mode == "selective":
            options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, MATMULS)
        return checkpoint(functools.partial(forward, **kwargs), *args, **options)
