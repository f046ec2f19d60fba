"""Summing a 16-bit embedding's gradient in fp32.

FSDP and bf16 weights give an embedding its table in 16 bits. Its backward pass then rounds a frequent token's row again
and again: after every token on a CPU, and after every 32 in a short pack on a GPU.
"""

import functools
from typing import Any

from torch import Tensor, nn

from treadle.kernels.gather import merge_repeats
from treadle.models.stock import Model


def sum_embedding_gradients_in_fp32(model: Model) -> None:
    """Hook the token embedding and every plain table. Another subclass's first argument may not be its indices."""
    for module in model.modules():
        if type(module) is nn.Embedding or module is model.get_input_embeddings():
            module.register_forward_hook(_merge_repeats_in_backward, prepend=True)


def _merge_repeats_in_backward(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    if inputs and output.requires_grad and module.weight.dtype.itemsize == 2:
        output.register_hook(functools.partial(merge_repeats, indices=inputs[0]))
