"""From a DTensor's placements to the box that each rank holds. A box is a range of indices in each dimension."""

import itertools
import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from treadle.optim.muon.plan import Box, box_shape


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, or a plain tensor itself."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def device_of(mesh: DeviceMesh) -> torch.device:
    return torch.empty(0, device=mesh.device_type).device


def group_of(mesh: DeviceMesh) -> dist.ProcessGroup:
    """Return one process group of all the mesh's ranks."""
    if mesh.ndim == 1:
        return mesh.get_group()
    assert dist.group.WORLD is not None
    return dist.group.WORLD if mesh.size() == dist.get_world_size() else mesh._flatten().get_group()


def boxes_of(name: str, tensor: Tensor, group: dist.ProcessGroup | None) -> tuple[Box, ...]:
    """Return the box of each rank in `group`, in the group's order."""
    if not isinstance(tensor, DTensor) or group is None:
        return (tuple(map(range, tensor.shape)),)
    mesh = tensor.device_mesh
    all_coordinates = itertools.product(*map(range, mesh.shape))
    coordinates = dict(zip(mesh.mesh.flatten().tolist(), all_coordinates, strict=True))
    boxes = tuple(box_at(name, tensor, coordinates[rank]) for rank in dist.get_process_group_ranks(group))
    shape = tuple(local(tensor).shape)
    if box_shape(boxes[group.rank()]) != shape:
        raise ValueError(f"{name} has the local shape {shape}, which its placements {tensor.placements} do not give")
    return boxes


def own_box(name: str, tensor: Tensor) -> Box:
    """Return the box that this rank holds."""
    if not isinstance(tensor, DTensor):
        return tuple(map(range, tensor.shape))
    return box_at(name, tensor, tuple(tensor.device_mesh.get_coordinate() or ()))


def box_at(name: str, tensor: DTensor, coordinates: tuple[int, ...]) -> Box:
    """Return the box of the rank at these coordinates of the mesh."""
    placements = tensor.placements
    sizes = tensor.device_mesh.shape
    # By mesh axis: the tensor's dimension that it shards, and the split factor of a strided shard.
    sharded_dims = {axis: p.dim for axis, p in enumerate(placements) if isinstance(p, Shard | _StridedShard)}
    strided = {axis: p.split_factor for axis, p in enumerate(placements) if isinstance(p, _StridedShard)}
    if any(placement.is_partial() for placement in placements):
        raise ValueError(f"{name} is placed as {placements}; a Partial has to be reduced first")
    for axis, factor in strided.items():
        if factor != math.prod(
            sizes[later] for later in sharded_dims if later > axis and sharded_dims[later] == sharded_dims[axis]
        ):
            raise ValueError(f"{name} is placed as {placements}, which gives each rank several separate slices")
    box = [range(length) for length in tensor.shape]
    # A strided shard is FSDP's shard of a part that tensor parallelism has already cut, so it is applied last.
    plain = [axis for axis in sharded_dims if axis not in strided]
    for axis in [*plain, *reversed(strided)]:
        dim = sharded_dims[axis]
        length = math.ceil(len(box[dim]) / sizes[axis])
        box[dim] = box[dim][coordinates[axis] * length : (coordinates[axis] + 1) * length]
    return tuple(box)
