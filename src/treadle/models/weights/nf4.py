"""QLoRA's frozen weights, in bitsandbytes' NF4.

Each block of 64 weights is 32 bytes of codes and then its fp32 scale. A matrix is rows of such blocks, so FSDP and
tensor parallelism split it like any other weight. It must stay `uint8`: as 16-bit floats some of its bytes would be
NaNs, which CUDA's copies do not keep bit for bit.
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

BLOCK = 64  # weights
CODE_BYTES = 32
BLOCK_BYTES = 36


def names_in(model: Model) -> frozenset[str]:
    """Return the names of the weights to quantise: the decoder layers' linear ones, where rows are whole blocks."""
    require("bitsandbytes", "lora.quantize")
    if experts_of(model):
        raise InputError(
            "lora.quantize: stacked experts cannot be quantised, and they are most of this model; remove "
            "lora.quantize, and save memory with more processes or parallel.offload"
        )
    inside = set(layers_of(model).modules())
    linear = [(name, m) for name, m in model.named_modules() if type(m) is nn.Linear and m in inside]
    names = frozenset(f"{name}.weight" for name, module in linear if module.in_features % BLOCK == 0)
    if not names:
        raise InputError(
            f"lora.quantize: the model has no linear layer whose inputs are a multiple of {BLOCK}; remove lora.quantize"
        )
    return names


def pack(weight: Tensor) -> Tensor:
    """Quantise a matrix, and return its rows of blocks."""
    import_bitsandbytes()
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(weight.float().contiguous(), blocksize=BLOCK, quant_type="nf4")
    blocks = torch.cat(
        [codes.view(-1, CODE_BYTES), state.absmax.view(torch.uint8).view(-1, BLOCK_BYTES - CODE_BYTES)], 1
    )
    return blocks.view(len(weight), -1)


def unpack(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Dequantise a packed matrix to `dtype`."""
    import_bitsandbytes()
    from bitsandbytes.functional import QuantState, dequantize_4bit

    blocks = packed.view(-1, BLOCK_BYTES)
    scales = blocks[:, CODE_BYTES:].contiguous().view(torch.float32).flatten()
    shape = torch.Size([len(packed), len(blocks) // len(packed) * BLOCK])
    state = QuantState(scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    return dequantize_4bit(blocks[:, :CODE_BYTES].reshape(-1, 1), state).view(shape)


def columns(packed: int) -> int:
    """Return the number of weights that this many bytes of a packed row hold."""
    if packed % BLOCK_BYTES:
        raise InputError(f"parallel.tensor: with lora.quantize, each rank's inputs must be a multiple of {BLOCK}")
    return packed // BLOCK_BYTES * BLOCK


def pack_layers(model: Model, names: Collection[str], dtype: torch.dtype) -> None:
    """Turn the skeleton's linear layers that own these weights into `Nf4Linear`. They may have adapters."""
    for name in names:
        layer = model.get_submodule(name.removesuffix(".weight"))
        layer = getattr(layer, "base_layer", layer)
        shape = layer.out_features, layer.in_features // BLOCK * BLOCK_BYTES
        layer.__class__ = Nf4Linear
        vars(layer)["compute_dtype"] = dtype
        layer.weight = nn.Parameter(torch.empty(shape, dtype=torch.uint8, device="meta"), False)


class Nf4Linear(nn.Linear):
    """A frozen linear layer whose weight is packed."""

    compute_dtype: torch.dtype

    def forward(self, input: Tensor) -> Tensor:
        output = _Nf4Matmul.apply(input.to(self.compute_dtype), self.weight)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class _Nf4Matmul(torch.autograd.Function):
    """A matmul that unpacks its weight again in the backward pass, so that only one layer's is ever unpacked."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor) -> Tensor:
        ctx.save_for_backward(packed)
        return F.linear(x, _unpack_for(x, packed))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ _unpack_for(grad, *ctx.saved_tensors), None


def _unpack_for(operand: Tensor, packed: Tensor) -> Tensor:
    """Dequantise a matrix for a matmul with `operand`."""
    return _opaque_unpack(operand, packed) if torch.compiler.is_dynamo_compiling() else unpack(packed, operand.dtype)


@torch.library.custom_op("treadle::unpack_nf4", mutates_args=())
def _opaque_unpack(operand: Tensor, packed: Tensor) -> Tensor:
    """Run `unpack` in compiled code.

    The operand makes the forward and the backward call differ. Otherwise the compiler would merge them, and save the
    dequantised matrix.
    """
    return unpack(packed, operand.dtype)


@_opaque_unpack.register_fake
def _unpacked_shape(operand: Tensor, packed: Tensor) -> Tensor:
    return operand.new_empty(len(packed), packed.shape[1] // BLOCK_BYTES * BLOCK)
