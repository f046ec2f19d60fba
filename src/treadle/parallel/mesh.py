"""The ranks of a run, as a grid: pipeline x replicate x shard x sequence x tensor, the last changing fastest."""

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from treadle.parallel.broadcast import broadcast_value
from treadle.recipe.sections.hardware import ParallelSettings
from treadle.runtime.errors import InputError, TreadleError
from treadle.runtime.peers import Peers

T = TypeVar("T")

# For waits whose length depends on the data or the model: another rank tokenising, loading or exporting.
PATIENCE = timedelta(days=1)

# Making a group is a collective and holds sockets, so runs in one process share theirs.
_groups: weakref.WeakKeyDictionary[ProcessGroup, dict[Any, ProcessGroup]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class MeshSizes:
    """The degree of each kind of parallelism."""

    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    sequence: int = 1
    expert: int = 1
    pipeline: int = 1

    @classmethod
    def of(cls, settings: ParallelSettings, processes: int) -> "MeshSizes":
        """Return the sizes that the settings give with this many processes."""
        if settings.processes not in ("auto", processes):
            raise InputError(f"parallel.processes is {settings.processes}, but the launcher started {processes}")
        try:
            shard = settings.shard_for(processes)
        except ValueError as error:
            raise InputError(str(error)) from None
        return cls(settings.replicate, shard, settings.tensor, settings.sequence, settings.expert, settings.pipeline)

    @property
    def processes(self) -> int:
        return self.replicate * self.shard * self.tensor * self.sequence * self.pipeline

    @property
    def weight_shards(self) -> int:
        """The ranks that FSDP shards a weight over. Sequence-parallel ranks need the same weights, so they join in."""
        return self.shard * self.sequence

    @property
    def expert_shards(self) -> int:
        """The ranks that FSDP shards an expert over: what expert parallelism leaves of `weight_shards`."""
        return self.weight_shards // math.gcd(self.weight_shards, self.expert)

    @property
    def fewest_packs(self) -> int:
        """The fewest micro-batches in a step. They keep the pipeline bubble to at most a fifth of it."""
        return 4 * (self.pipeline - 1)

    def __str__(self) -> str:
        return ", ".join(f"{name} {size}" for name, size in vars(self).items() if size > 1) or "one process"


@dataclass(frozen=True)
class Axis:
    """This rank and those that differ from it in one coordinate."""

    ranks: tuple[int, ...]
    index: int
    group: ProcessGroup | None  # None if this rank is alone

    @property
    def size(self) -> int:
        return len(self.ranks)


class Mesh:
    """This rank's place on each axis of parallelism. With one process, its collectives do nothing."""

    def __init__(self, settings: ParallelSettings, device: torch.device) -> None:
        self.device = device
        self.timeout = timedelta(seconds=settings.timeout)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.world = dist.get_world_size() if dist.is_initialized() else 1
        sizes = MeshSizes.of(settings, self.world)
        self.sizes = sizes

        def grid(*middle: int) -> Tensor:
            return torch.arange(self.world).view(sizes.pipeline, *middle, sizes.tensor)

        # Small Python values travel between the hosts, without a wait for the device or a short time limit.
        self._hosts = self._host_group("hosts")
        dense_grid, expert_grid = grid(-1, sizes.sequence), grid(-1, sizes.expert_shards, sizes.expert)
        self.pipeline = self._axis("pipeline", dense_grid, 0)
        self.data = self._axis("data", dense_grid, 1)
        self.sequence = self._axis("sequence", dense_grid, 2)
        self.tensor = self._axis("tensor", dense_grid, 3)
        self.expert = self._axis("expert", expert_grid, 3)
        self.ends = self._axis("ends", dense_grid[sorted({0, sizes.pipeline - 1})], 0)  # the stages with a tied weight
        if self.pipeline.group:  # NCCL wants every member in a group's first call, which a send would not have
            dist.all_reduce(torch.zeros(1, device=device), group=self.pipeline.group)
        # FSDP's meshes of (replicate, shard), for the dense weights and for the experts. None where it has no work.
        self.dense: DeviceMesh | None = None
        self.sparse: DeviceMesh | None = None
        if self.data.size * self.sequence.size > 1 or settings.offload:
            self.dense = self._fsdp(grid(sizes.replicate, sizes.weight_shards))
            self.sparse = self._fsdp(expert_grid)

    def stage(self) -> Axis:
        """Return the ranks of this pipeline stage. All ranks call it."""
        return self._axis("stage", torch.arange(self.world).view(self.sizes.pipeline, -1), 1)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all ranks, in place, and return it."""
        if self.world > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Return each rank's value, to every rank. It travels between the hosts, so keep it small."""
        return _gather(self._hosts, value)

    def broadcast(self, value: T) -> T:
        """Return rank 0's value, on every rank. It travels between the hosts."""
        return broadcast_value(value, self._hosts) if self.world > 1 else value

    def on_all_ranks(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. If it fails on one, it fails on all, and none is left waiting."""
        try:
            result = work()
        except TreadleError as error:
            self.gather((error.status, str(error)))
            raise
        for status, message in self.gather((0, "")):
            if status:
                raise (InputError if status == InputError.status else TreadleError)(message)
        return result

    def on_rank0(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give every rank its result."""
        result: Any = self.on_all_ranks(work if self.rank == 0 else lambda: None)
        return self.broadcast(result)

    def peers(self) -> Peers:
        """Return all ranks, for work that the main thread shares with them."""
        return Peers(self.rank, self.world, self.gather)

    def background_peers(self) -> Peers:
        """Return all ranks, for the thread that prepares the steps. All ranks call it.

        That thread has a group of its own, since its collectives come in no fixed order with the main thread's.
        """
        return Peers(self.rank, self.world, functools.partial(_gather, self._host_group("rows")))

    def _host_group(self, purpose: str) -> ProcessGroup | None:
        """Return a group of all ranks for Python values, or None in a single process."""
        return _group(purpose, (tuple(range(self.world)),), PATIENCE, "gloo") if self.world > 1 else None

    def _axis(self, purpose: str, grid: Tensor, dim: int, always: bool = False) -> Axis:
        """Return this rank's line along a dimension of the grid. A line of one gets a group only if `always`."""
        rows = tuple(tuple(row) for row in grid.movedim(dim, -1).reshape(-1, grid.shape[dim]).tolist())
        own_row = next((row for row in rows if self.rank in row), (self.rank,))
        if len(rows[0]) == 1 and not always:
            return Axis(own_row, 0, None)
        return Axis(own_row, own_row.index(self.rank), _group(purpose, rows, self.timeout, None))

    def _fsdp(self, grid: Tensor) -> DeviceMesh:
        """Return this rank's FSDP mesh, from a grid whose dimensions 1 and 2 are replicas and shards."""
        stage, _, _, *rest = (grid == self.rank).nonzero()[0].tolist()
        ranks = grid[(stage, slice(None), slice(None), *rest)]
        groups: list[Any] = [
            self._axis("replicate", grid, 1, always=True).group,
            self._axis("shard", grid, 2, always=True).group,
        ]
        if len(ranks) == 1:
            return DeviceMesh.from_group(groups[1], self.device.type, mesh_dim_names=("shard",))
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=("replicate", "shard"))


def _gather(group: ProcessGroup | None, value: T) -> list[T]:
    if group is None:
        return [value]
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def _group(purpose: str, rows: tuple[tuple[int, ...], ...], timeout: timedelta, backend: str | None) -> ProcessGroup:
    """Make a group of each row, and return this rank's.

    Two purposes never share a group, even of the same ranks. A group runs its collectives in order, so an all-to-all
    that the layer needs now would wait behind FSDP's all-gather of the next layer.
    """
    assert dist.group.WORLD is not None
    made = _groups.setdefault(dist.group.WORLD, {})
    key = (purpose, rows, timeout, backend)
    if key not in made:
        made[key], _ = dist.new_subgroups_by_enumeration(list(map(list, rows)), timeout, backend, group_desc=purpose)
    return made[key]
