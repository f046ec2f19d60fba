"""From a DTensor's placements to the box that each rank holds."""

import itertools
import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from treadle.optim.muon.plan import Box, sides


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def device_of(mesh: DeviceMesh) -> torch.device:
    return torch.empty(0, device=mesh.device_type).device


def group_of(mesh: DeviceMesh) -> dist.ProcessGroup:
    """One group of all the mesh's ranks."""
    if mesh.ndim == 1:
        return mesh.get_group()
    assert dist.group.WORLD is not None
    return dist.group.WORLD if mesh.size() == dist.get_world_size() else mesh._flatten().get_group()


def boxes_of(name: str, tensor: Tensor, group: dist.ProcessGroup | None) -> tuple[Box, ...]:
    """In the order of the group's ranks."""
    if not isinstance(tensor, DTensor) or group is None:
        return (tuple(map(range, tensor.shape)),)
    mesh = tensor.device_mesh
    places = dict(zip(mesh.mesh.flatten().tolist(), itertools.product(*map(range, mesh.shape)), strict=True))
    boxes = tuple(box_at(name, tensor, places[rank]) for rank in dist.get_process_group_ranks(group))
    if sides(boxes[group.rank()]) != tuple(found := local(tensor).shape):
        raise ValueError(
            f"{name} has the local shape {tuple(found)}, which its placements {tensor.placements} do not give"
        )
    return boxes


def own_box(name: str, tensor: Tensor) -> Box:
    if not isinstance(tensor, DTensor):
        return tuple(map(range, tensor.shape))
    return box_at(name, tensor, tuple(tensor.device_mesh.get_coordinate() or ()))


def box_at(name: str, tensor: DTensor, place: tuple[int, ...]) -> Box:
    placements = tensor.placements
    sizes = tensor.device_mesh.shape
    cuts = {axis: p.dim for axis, p in enumerate(placements) if isinstance(p, Shard | _StridedShard)}
    strided = {axis: p.split_factor for axis, p in enumerate(placements) if isinstance(p, _StridedShard)}
    if any(placement.is_partial() for placement in placements):
        raise ValueError(f"{name} is placed as {placements}; a Partial has to be reduced first")
    for axis, factor in strided.items():
        if factor != math.prod(sizes[later] for later in cuts if later > axis and cuts[later] == cuts[axis]):
            raise ValueError(f"{name} is placed as {placements}, which gives each rank several separate slices")
    box = [range(length) for length in tensor.shape]
    # A strided shard is FSDP's cut of a piece that tensor parallelism has cut before.
    for axis in [*(axis for axis in cuts if axis not in strided), *reversed(strided)]:
        length = -(-len(box[cuts[axis]]) // sizes[axis])
        box[cuts[axis]] = box[cuts[axis]][place[axis] * length : (place[axis] + 1) * length]
    return tuple(box)
