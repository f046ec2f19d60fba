"""Activation checkpointing: checkpointed a layer's activations in the backward pass, instead of saving them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from treadle.kernels.linear import AFFINE
from treadle.models.patching import wrap_forward
from treadle.models.stock import Model, layers_of, tower_blocks

MATMULS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten._grouped_mm.default, AFFINE]


def apply_activation_checkpointing(model: Model, mode: str) -> None:
    """Checkpoint each layer of the decoder and the towers. `selective` saves the matmuls' outputs, `full` none."""
    if mode == "none":
        return
    options: dict[str, Any] = {"use_reentrant": False}
    if mode == "selective":
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, MATMULS)

    def checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(functools.partial(forward, **kwargs), *args, **options)

    for block in (*layers_of(model), *tower_blocks(model)):
        wrap_forward(block, checkpointed)
