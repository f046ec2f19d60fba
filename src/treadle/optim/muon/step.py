"""Muon's step on sharded weights. For a weight W with gradient G and momentum buffer M:

    M <- momentum * M + G
    D  = G + momentum * M    with Nesterov momentum, and otherwise M
    W <- (1 - lr * weight_decay) * W - lr * scale * orthogonalise(D)

`scale` comes from `MatrixBlocks.scales`. Only the orthogonalisation needs a whole matrix. Each D is gathered on one
rank, its owner, and the result is scattered back.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.kernels.rounding import Rounding
from treadle.optim.muon.iteration import NewtonSchulz
from treadle.optim.muon.plan import Box, Matrix, OwnerPlan, Task, box_offset, box_shape, index_of, make_plan, volume

# The most elements in one batch of equal-shaped matrices. A CPU needs them to fit its cache, and an accelerator needs
# few kernel launches.
BATCH_ON_CPU = 2**21
BATCH_ELSEWHERE = 2**26


@dataclass(frozen=True)
class LocalParam:
    """This rank's shard of a parameter, with its gradient, its momentum buffer and this step's settings."""

    weight: Tensor
    grad: Tensor
    buffer: Tensor
    lr: float
    weight_decay: float
    momentum: float
    nesterov: bool
    rounding: Rounding | None = None  # for a weight in bf16, whose buffer is still in fp32


@dataclass(frozen=True)
class _Transfer:
    """An all-to-all that is in flight."""

    work: Any
    sent: Tensor  # kept alive until the transfer ends
    arriving: list[tuple[Task, Box, Tensor]]


@dataclass
class ShardedMuon:
    """Runs Muon's step on the matrices that one process group holds."""

    matrices: dict[str, Matrix]
    iteration: NewtonSchulz
    device: torch.device  # where the iteration runs. Offloaded shards are copied there
    group: dist.ProcessGroup | None = None
    chunk_size: int | None = None
    warmup_step: int = 2  # how many chunks are gathered ahead of the one being orthogonalised
    share_replicas: bool = True
    _plans: dict[frozenset[str], OwnerPlan] = field(default_factory=dict)
    _scales: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rank = 0 if self.group is None else self.group.rank()
        self.ranks = 1 if self.group is None else self.group.size()

    def plan(self, names: frozenset[str]) -> OwnerPlan:
        """Return the plan for the parameters that have gradients. The latest plan is cached."""
        if names not in self._plans:
            matrices = [self.matrices[name] for name in names]
            size = self.chunk_size or 4 * self.ranks
            self._plans = {names: make_plan(matrices, self.iteration.cost, size, self.share_replicas)}
        return self._plans[names]

    @torch.no_grad()
    def step(self, params: Mapping[str, LocalParam]) -> None:
        """Update these parameters. Every rank of the group must call this, with the same names."""
        with torch.autocast(self.device.type, enabled=False):
            plan = self.plan(frozenset(params))
            for param in params.values():
                torch.add(param.grad, param.buffer, alpha=param.momentum, out=param.buffer)
            gathers = deque(self._gather(chunk, params) for chunk in plan.chunks[: self.warmup_step])
            self._run_local_tasks([task for task in plan.local_tasks if task.owner == self.rank], params)
            scatters: deque[_Transfer] = deque()
            for index, chunk in enumerate(plan.chunks):
                if index + self.warmup_step < len(plan.chunks):
                    gathers.append(self._gather(plan.chunks[index + self.warmup_step], params))
                scatters.append(self._scatter(chunk, self._compute(gathers.popleft())))
                # The newest scatter stays in flight while the next chunk is computed.
                in_flight = 1 if index + 1 < len(plan.chunks) else 0
                while len(scatters) > in_flight:
                    self._apply(_wait(scatters.popleft()), params)

    def _run_local_tasks(self, tasks: list[Task], params: Mapping[str, LocalParam]) -> None:
        """Run the tasks that need no communication, in batches of bounded size."""
        limit = BATCH_ON_CPU if self.device.type == "cpu" else BATCH_ELSEWHERE
        matrices: dict[Task, Tensor] = {}
        tasks = sorted(tasks, key=lambda task: task.matrix.shape)
        for task, next_task in zip(tasks, [*tasks[1:], None], strict=False):
            matrices[task] = self._empty(task.box)
            self._direction(task, params, matrices[task])
            if not next_task or sum(map(Tensor.numel, matrices.values())) + volume(next_task.box) > limit:
                self._orthogonalise(matrices)
                self._apply([(task, task.box, matrix) for task, matrix in matrices.items()], params)
                matrices = {}

    def _gather(self, chunk: list[Task], params: Mapping[str, LocalParam]) -> _Transfer:
        """Start sending the pieces of each task's direction D to its owner."""
        outgoing = [(task.owner, task, task.pieces[self.rank]) for task in chunk if self.rank in task.sources]
        incoming = [
            (rank, task, task.pieces[rank]) for task in chunk if task.owner == self.rank for rank in task.sources
        ]
        sent, sizes, parts = self._allocate(outgoing)
        for task, _, part in parts:
            self._direction(task, params, part)
        return self._all_to_all(sent, sizes, incoming)

    def _compute(self, gather: _Transfer) -> dict[Task, Tensor]:
        """Wait for a gather, assemble the whole matrices, and orthogonalise them."""
        matrices: dict[Task, Tensor] = {}
        for task, box, part in _wait(gather):
            if task not in matrices:
                matrices[task] = self._empty(task.box)
            matrices[task][index_of(box, task.box)] = part
        self._orthogonalise(matrices)
        return matrices

    def _scatter(self, chunk: list[Task], matrices: dict[Task, Tensor]) -> _Transfer:
        """Start sending each rank its pieces of the orthogonalised matrices."""
        outgoing = [(rank, task, box) for task in chunk if task.owner == self.rank for rank, box in task.pieces.items()]
        incoming = [(task.owner, task, task.pieces[self.rank]) for task in chunk if self.rank in task.pieces]
        sent, sizes, parts = self._allocate(outgoing)
        for task, box, part in parts:
            part.copy_(matrices[task][index_of(box, task.box)])
        return self._all_to_all(sent, sizes, incoming)

    def _direction(self, task: Task, params: Mapping[str, LocalParam], out: Tensor) -> None:
        """Write this rank's piece of the direction D to `out`."""
        param = params[task.matrix.name]
        index = index_of(task.pieces[self.rank], task.matrix.boxes[self.rank])
        if not param.nesterov:
            out.copy_(param.buffer[index])
        elif param.buffer.device == out.device:
            torch.add(param.grad[index], param.buffer[index], alpha=param.momentum, out=out)
        else:
            out.copy_(torch.add(param.grad[index], param.buffer[index], alpha=param.momentum))

    def _orthogonalise(self, matrices: dict[Task, Tensor]) -> None:
        """Orthogonalise in place. Blocks of one shape are batched across parameters, with tall ones transposed."""
        by_shape: dict[tuple[int, int, Task | None], list[tuple[Tensor, bool]]] = defaultdict(list)
        for task, matrix in matrices.items():
            # Rounding may depend on the batch. Replicas that compute their own updates must not drift apart, so each of
            # their tasks is a batch of its own.
            own_batch = None if self.share_replicas else task
            blocks = task.matrix.blocks
            for view, (rows, columns) in zip(blocks.views(matrix), blocks.shapes(matrix.shape), strict=True):
                by_shape[min(rows, columns), max(rows, columns), own_batch].append((view, rows > columns))
        for (m, n, _), views in by_shape.items():
            counts = [view.numel() // (m * n) for view, _ in views]
            batch = views[0][0].new_empty(sum(counts), m, n)
            for (view, tall), part in zip(views, batch.split(counts), strict=True):
                if tall:
                    part.mT.copy_(view.reshape(-1, n, m))
                else:
                    part.copy_(view.reshape(-1, m, n))
            for (view, tall), part in zip(views, self.iteration(batch).split(counts), strict=True):
                view.copy_((part.mT if tall else part).reshape(view.shape))

    def _apply(self, updates: list[tuple[Task, Box, Tensor]], params: Mapping[str, LocalParam]) -> None:
        """Apply weight decay and the orthogonalised updates to this rank's shards."""
        for task, box, update in updates:
            matrix = task.matrix
            param = params[matrix.name]
            if matrix.name not in self._scales:
                self._scales[matrix.name] = matrix.blocks.scales(matrix.shape, param.buffer)
            weight = param.weight[index_of(box, matrix.boxes[self.rank])]
            update = update.to(weight.device)
            scales = self._scales[matrix.name][index_of(box)]
            keep = 1 - param.lr * param.weight_decay
            if param.rounding:
                param.rounding.addcmul(weight, box_offset(box), update, scales, -param.lr, keep)
                continue
            if param.weight_decay:
                weight.mul_(keep)
            weight.addcmul_(update, scales, value=-param.lr)

    def _empty(self, box: Box) -> Tensor:
        return torch.empty(box_shape(box), dtype=self.iteration.dtype, device=self.device)

    def _allocate(
        self, items: Sequence[tuple[int, Task, Box]]
    ) -> tuple[Tensor, list[int], list[tuple[Task, Box, Tensor]]]:
        """Allocate an all-to-all buffer for (other rank, task, box) items, ordered by rank and then as in the plan.

        Return the flat buffer, the number of elements for each rank, and a view for each item.
        """
        items = sorted(items, key=lambda item: item[0])
        sizes = [0] * self.ranks
        for rank, _, box in items:
            sizes[rank] += volume(box)
        flat = self._empty((range(sum(sizes)),))
        parts = flat.split([volume(box) for _, _, box in items]) if items else ()
        views = [(task, box, part.view(box_shape(box))) for (_, task, box), part in zip(items, parts, strict=True)]
        return flat, sizes, views

    def _all_to_all(self, sent: Tensor, sizes: list[int], incoming: list[tuple[int, Task, Box]]) -> _Transfer:
        received, expected, parts = self._allocate(incoming)
        work = dist.all_to_all_single(received, sent, expected, sizes, self.group, async_op=True)
        return _Transfer(work, sent, parts)


def _wait(transfer: _Transfer) -> list[tuple[Task, Box, Tensor]]:
    transfer.work.wait()
    return transfer.arriving
