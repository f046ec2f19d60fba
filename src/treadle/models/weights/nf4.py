"""QLoRA's frozen weights, in bitsandbytes' NF4.

Each block of 64 weights is 32 bytes of codes and then its fp32 scale. A matrix is rows of such blocks, viewed as the
compute dtype, so FSDP and tensor parallelism split and move it like any other weight.
"""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.models.moe import experts_of
from treadle.models.stock import Model, layers_of
from treadle.runtime.errors import InputError
from treadle.runtime.extras import import_bitsandbytes, require

BLOCK = 64
CODES = 32
BYTES = 36


def names_in(model: Model) -> frozenset[str]:
    """The weights that are quantised: those of the blocks' linear layers, where the rows are whole blocks."""
    require("bitsandbytes", "lora.quantize")
    if experts_of(model):
        raise InputError(
            "lora.quantize: stacked experts cannot be quantised, and they are most of this model; remove "
            "lora.quantize, and save memory with more processes or parallel.offload"
        )
    inside = set(layers_of(model).modules())
    linear = [(name, m) for name, m in model.named_modules() if type(m) is nn.Linear and m in inside]
    if not (names := frozenset(f"{name}.weight" for name, module in linear if module.in_features % BLOCK == 0)):
        raise InputError(
            f"lora.quantize: the model has no linear layer whose inputs are a multiple of {BLOCK}; remove lora.quantize"
        )
    return names


def pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    import_bitsandbytes()
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(weight.float().contiguous(), blocksize=BLOCK, quant_type="nf4")
    blocks = torch.cat([codes.view(-1, CODES), state.absmax.view(torch.uint8).view(-1, BYTES - CODES)], 1)
    return blocks.view(len(weight), -1).view(dtype)


def unpack(packed: Tensor) -> Tensor:
    import_bitsandbytes()
    from bitsandbytes.functional import QuantState, dequantize_4bit

    blocks = packed.detach().view(torch.uint8).view(-1, BYTES)
    scales = blocks[:, CODES:].contiguous().view(torch.float32).flatten()
    shape = torch.Size([len(packed), len(blocks) // len(packed) * BLOCK])
    state = QuantState(scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=packed.dtype)
    return dequantize_4bit(blocks[:, :CODES].reshape(-1, 1), state).view(shape)


def columns(packed: int, dtype: torch.dtype) -> int:
    """The weights that this many elements of a packed row stand for."""
    if packed * dtype.itemsize % BYTES:
        raise InputError(f"parallel.tensor: with lora.quantize, each rank's inputs must be a multiple of {BLOCK}")
    return packed * dtype.itemsize // BYTES * BLOCK


def pack_layers(model: Model, names: Collection[str], dtype: torch.dtype) -> None:
    """Of a skeleton, with or without adapters."""
    for name in names:
        layer = model.get_submodule(name.removesuffix(".weight"))
        layer = getattr(layer, "base_layer", layer)
        shape = layer.out_features, layer.in_features // BLOCK * BYTES // dtype.itemsize
        layer.__class__ = Nf4Linear
        layer.weight = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), False)


class Nf4Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        product = _Product.apply(input.to(self.weight.dtype), self.weight)
        return product if self.bias is None else product + self.bias.to(product.dtype)


class _Product(torch.autograd.Function):
    """The backward pass unpacks the weight again, so that only one layer's is ever whole."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor) -> Tensor:
        ctx.save_for_backward(packed)
        return F.linear(x, unpack(packed))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ unpack(*ctx.saved_tensors), None
