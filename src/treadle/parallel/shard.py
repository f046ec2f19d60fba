"""This rank's shard of a tensor, described in the same way for every parallel layout."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from treadle.models.weights.storage import Shape
from treadle.parallel.mesh import Axis


@dataclass(frozen=True)
class Cut:
    """Which part of a weight this rank keeps, after tensor or expert parallelism has cut it."""

    global_shape: Shape  # the shape before the cut
    dim: int
    start: int


def part_of(length: int, part: int, parts: int) -> range:
    """Return the indices of part number `part` of `parts`. Where the parts cannot be equal, the first is a longest."""
    return range(math.ceil(length * part / parts), math.ceil(length * (part + 1) / parts))


def cut(module: nn.Module, name: str, dim: int, part: int, parts: int) -> Cut:
    """Replace a module's parameter by part number `part` of `parts`, along `dim`."""
    weight = module.get_parameter(name)
    own = part_of(weight.shape[dim], part, parts)
    setattr(module, name, nn.Parameter(weight.narrow(dim, own.start, len(own)).contiguous(), weight.requires_grad))
    return Cut(tuple(weight.shape), dim, own.start)


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's part of a named tensor."""

    name: str  # the same in every layout
    tensor: Tensor  # as the model holds it: a DTensor under FSDP
    global_shape: Shape  # the global shape
    offset: Shape  # where the local part starts in the whole tensor
    owner: bool  # true on one of the ranks that hold this same part. That rank counts it in norms, and saves it
    partial: tuple[Axis, ...] = ()  # the axes whose ranks each compute only a partial sum of this part's gradient

    @property
    def local(self) -> Tensor:
        return _local(self.tensor)

    @property
    def grad(self) -> Tensor | None:
        return None if self.tensor.grad is None else _local(self.tensor.grad)

    @property
    def box(self) -> tuple[range, ...]:
        """The indices of the local part in each dimension of the whole tensor."""
        return tuple(range(start, start + size) for start, size in zip(self.offset, self.local.shape, strict=True))

    def with_tensor(self, name: str, local: Tensor) -> Self:
        """Return the shard of another tensor that is sharded like this one, such as its optimizer state."""
        return dataclasses.replace(self, name=name, tensor=local)


@torch.no_grad()
def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
