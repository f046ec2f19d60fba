"""Giving a skeleton's linear layers and stacks of experts their packed weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.kernels.four_bit.decoding import choose_backend
from treadle.kernels.four_bit.layout import RowLayout
from treadle.kernels.four_bit.matmul import kernel_key, layout_of, packed_matmul
from treadle.models.moe import experts_of, packed_kernels_of
from treadle.models.stock import Model
from treadle.models.weights.four_bit.selection import PackedWeight


class PackedLinear(nn.Linear):
    """A frozen linear layer whose weight is packed."""

    compute_dtype: torch.dtype
    backend: str  # that decodes it
    kernel: str

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1]).to(self.compute_dtype)
        output = packed_matmul(rows, self.weight, self.kernel).view(*input.shape[:-1], self.weight.shape[0])
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def split_inputs(self, parts: int) -> None:
        """Lay out each row as `parts` packed rows side by side, so that tensor parallelism can cut between them."""
        layout = layout_of(self.kernel).split(parts)
        self.kernel = kernel_key(layout, self.backend)
        self.weight = _blank(len(self.weight), parts * layout.row_bytes)


def pack_modules(model: Model, packed: Mapping[str, PackedWeight], device: torch.device, dtype: torch.dtype) -> None:
    """Replace these weights of a skeleton by packed ones, which have no values yet. They may have adapters."""
    for name, weight in packed.items():
        path, _, attribute = name.rpartition(".")
        module: Any = model.get_submodule(path)
        module = getattr(module, "base_layer", module)
        stock = getattr(module, attribute)
        *experts, outputs, inputs = stock.mT.shape if weight.transposed else stock.shape
        setattr(module, attribute, _blank(*experts, outputs, weight.layout.row_bytes))
        backend = choose_backend(weight.layout, device, dtype)
        kernel = kernel_key(weight.layout, backend)
        if experts:
            module.packed_kernels = packed_kernels_of(module) | {attribute: kernel}
        else:
            module.__class__ = PackedLinear
            vars(module).update(in_features=inputs, out_features=outputs)
            vars(module).update(compute_dtype=dtype, backend=backend, kernel=kernel)


def packed_weights(model: nn.Module) -> Iterator[tuple[Tensor, RowLayout]]:
    """Yield each packed weight of a built model, with the layout of its rows."""
    for module in model.modules():
        if isinstance(module, PackedLinear):
            yield module.weight, layout_of(module.kernel)
    for stack in experts_of(model).values():
        for name, kernel in packed_kernels_of(stack).items():
            yield getattr(stack, name), layout_of(kernel)


def _blank(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.uint8, device="meta"), requires_grad=False)
