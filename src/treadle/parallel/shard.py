"""This rank's piece of a tensor, whatever the layout."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from treadle.models.weights.storage import Shape
from treadle.parallel.mesh import Axis


@dataclass(frozen=True)
class Cut:
    """A weight that tensor or expert parallelism has narrowed to one of several equal parts."""

    whole: Shape
    dim: int
    start: int


def cut(module: nn.Module, name: str, dim: int, part: int, parts: int) -> Cut:
    weight = module.get_parameter(name)
    size = weight.shape[dim] // parts
    setattr(module, name, nn.Parameter(weight.narrow(dim, part * size, size).contiguous(), weight.requires_grad))
    return Cut(tuple(weight.shape), dim, part * size)


@dataclass(frozen=True, eq=False)
class Shard:
    name: str  # the same in every layout
    tensor: Tensor  # as the model holds it: a DTensor under FSDP
    whole: Shape
    offset: Shape  # of the local piece in the whole
    owner: bool  # true on one of the ranks that hold this same piece: it is counted and saved there
    partial: Axis | None = None  # ranks that each find only a part of this piece's gradient

    @property
    def local(self) -> Tensor:
        return _local(self.tensor)

    @property
    def grad(self) -> Tensor | None:
        return None if self.tensor.grad is None else _local(self.tensor.grad)

    @property
    def box(self) -> tuple[range, ...]:
        return tuple(range(start, start + size) for start, size in zip(self.offset, self.local.shape, strict=True))

    def holding(self, name: str, local: Tensor) -> Self:
        """Another tensor that is placed like this one."""
        return dataclasses.replace(self, name=name, tensor=local)


@torch.no_grad()
def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
