"""Compiling a model block by block. The blocks share their code, so it is compiled once, and for every pack length.

Attention, collectives, recurrent layers and MoE blocks stay eager, since each new layout or routing would recompile
them. A block is thus a few graphs, with those calls between them.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.kernels.compiler import Compiler, compiled
from treadle.kernels.self_test import disagreement
from treadle.models.last_layer import is_pruned
from treadle.models.mixers.packing import mixers_of
from treadle.models.moe import experts_of
from treadle.models.patching import wrap_forward
from treadle.models.replacements.activation_checkpoint import Runner, run_checkpointed
from treadle.models.sparse.modules import sparse_attention_of
from treadle.models.stock import Model, layers_of, parent_of
from treadle.runtime.errors import first_line


def missing_requirement(device: torch.device) -> str | None:
    """Return what this machine lacks for `torch.compile`, or None if it lacks nothing."""
    if device.type not in ("cpu", "cuda"):
        return "it needs a CPU or CUDA"
    if device.type == "cpu":
        from torch._inductor.cpp_builder import get_cpp_compiler

        try:
            get_cpp_compiler()
        except RuntimeError as error:
            return f"on a CPU it needs a C++ compiler ({first_line(error)})"
    return None


def self_test(device: torch.device, dtype: torch.dtype) -> str | None:
    """Compile a small SwiGLU block with a norm, and compare it with the uncompiled one. Return what went wrong."""

    def block(x: Tensor, weight: Tensor) -> Tensor:
        gate, up = F.linear(F.rms_norm(x, x.shape[-1:]), weight / 8).chunk(2, -1)
        return x + F.silu(gate) * up

    return disagreement(compiled(block, fullgraph=True), block, [(37, 64), (128, 64)], device, dtype)


def compile_layers(model: Model, required: bool) -> dict[nn.Module, Runner]:
    """Return what runs each layer compiled. Unless that is `required`, a failure to compile is only a warning."""
    runner = _CompiledLayers(required)
    moe_blocks = (parent_of(model, stack) for stack in experts_of(model).values())
    for module in {*mixers_of(model), *sparse_attention_of(model), *moe_blocks}:
        wrap_forward(module, torch.compiler.disable(runner.run_eager_part))
    # A pruned layer differs from the others, so it would double the time to compile.
    return {layer: runner.run for layer in layers_of(model) if not is_pruned(layer)}


class _CompiledLayers:
    """Runs one model's layers compiled, in whichever mode of activation checkpointing is asked for."""

    def __init__(self, required: bool) -> None:
        self._on_failure = None if required else self._give_up
        self._failed = False
        self._compiled = functools.cache(self._compile)
        self._mode_of_eager_parts = "none"

    def run(self, mode: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._failed or mode == "tiled":  # a loop over tiles would be compiled again for each number of them
            return run_checkpointed(mode, forward, *args, **kwargs)
        if mode != "selective":
            return run_checkpointed(mode, self._compiled(forward, False), *args, **kwargs)
        # A checkpoint cannot see the matmuls in compiled code, so the compiler itself chooses what to save.
        self._mode_of_eager_parts = mode
        try:
            return self._compiled(forward, True)(*args, **kwargs)
        finally:
            self._mode_of_eager_parts = "none"

    def run_eager_part(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run an MoE block, a recurrent layer or sparse attention, with its own checkpoint if its layer has none."""
        return run_checkpointed(self._mode_of_eager_parts, forward, *args, **kwargs)

    def _compile(self, forward: Callable[..., Any], selective: bool) -> Callable[..., Any]:
        return compiled(forward, compiler=Compiler(selective, self._on_failure))

    def _give_up(self, error: Exception) -> None:
        if not self._failed:
            reason = first_line(error)
            warnings.warn(
                f"train.compile: the run goes on uncompiled, because compiling failed: {reason}", stacklevel=2
            )
        self._failed = True
