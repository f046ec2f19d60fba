"""Muon's step on shards. Only the orthogonalisation needs whole matrices: it happens once, on each one's owner."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.optim.muon.iteration import Iteration
from treadle.optim.muon.plan import Box, Matrix, OwnerPlan, Task, make_plan, sides, volume, within

# Elements in one batch of equal shapes. A CPU wants them in its cache, and an accelerator wants few launches.
BATCH_ON_CPU = 2**21
BATCH_ELSEWHERE = 2**26


@dataclass(frozen=True)
class Held:
    """This rank's piece of a parameter, with the settings for this step."""

    weight: Tensor
    grad: Tensor
    buffer: Tensor
    lr: float
    weight_decay: float
    momentum: float
    nesterov: bool


@dataclass(frozen=True)
class _Transfer:
    work: Any
    sent: Tensor  # kept alive until it has gone
    arriving: list[tuple[Task, Box, Tensor]]


@dataclass
class Stepper:
    """For the matrices that one group of ranks holds. All of them call `step`, with the same names."""

    matrices: dict[str, Matrix]
    iteration: Iteration
    device: torch.device  # where it works; offloaded pieces come to it
    group: dist.ProcessGroup | None = None
    chunk_size: int | None = None
    warmup_step: int = 2  # chunks gathered ahead of the one being worked on
    share_replicas: bool = True
    _plans: dict[frozenset[str], OwnerPlan] = field(default_factory=dict)
    _scales: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rank, self.ranks = (0, 1) if self.group is None else (self.group.rank(), self.group.size())

    def plan(self, names: frozenset[str]) -> OwnerPlan:
        if names not in self._plans:
            matrices = [self.matrices[name] for name in names]
            size = self.chunk_size or 4 * self.ranks
            self._plans = {names: make_plan(matrices, self.iteration.cost, size, self.share_replicas)}
        return self._plans[names]

    @torch.no_grad()
    def step(self, held: Mapping[str, Held]) -> None:
        with torch.autocast(self.device.type, enabled=False):
            plan = self.plan(frozenset(held))
            for piece in held.values():
                torch.add(piece.grad, piece.buffer, alpha=piece.momentum, out=piece.buffer)
            gathers = deque(self._gather(chunk, held) for chunk in plan.chunks[: self.warmup_step])
            self._work_alone([task for task in plan.alone if task.owner == self.rank], held)
            scatters: deque[_Transfer] = deque()
            for index, chunk in enumerate(plan.chunks):
                gathers.extend(self._gather(later, held) for later in plan.chunks[index + self.warmup_step :][:1])
                scatters.append(self._scatter(chunk, self._compute(gathers.popleft())))
                while len(scatters) > (index + 1 < len(plan.chunks)):  # the last one travels during the next chunk
                    self._apply(_arrived(scatters.popleft()), held)

    def _work_alone(self, tasks: list[Task], held: Mapping[str, Held]) -> None:
        limit = BATCH_ON_CPU if self.device.type == "cpu" else BATCH_ELSEWHERE
        wholes: dict[Task, Tensor] = {}
        tasks = sorted(tasks, key=lambda task: task.matrix.shape)
        for task, following in zip(tasks, [*tasks[1:], None], strict=False):
            wholes[task] = self._empty(task.box)
            self._direction(task, held, wholes[task])
            if not following or sum(map(Tensor.numel, wholes.values())) + volume(following.box) > limit:
                self._orthogonalise(wholes)
                self._apply([(task, task.box, whole) for task, whole in wholes.items()], held)
                wholes = {}

    def _gather(self, chunk: list[Task], held: Mapping[str, Held]) -> _Transfer:
        going = [(task.owner, task, task.pieces[self.rank]) for task in chunk if self.rank in task.sources]
        coming = [(rank, task, task.pieces[rank]) for task in chunk if task.owner == self.rank for rank in task.sources]
        sent, sizes, parts = self._buffer(going)
        for task, _, part in parts:
            self._direction(task, held, part)
        return self._exchange(sent, sizes, coming)

    def _compute(self, gather: _Transfer) -> dict[Task, Tensor]:
        wholes: dict[Task, Tensor] = {}
        for task, box, part in _arrived(gather):
            if task not in wholes:
                wholes[task] = self._empty(task.box)
            wholes[task][within(box, task.box)] = part
        self._orthogonalise(wholes)
        return wholes

    def _scatter(self, chunk: list[Task], wholes: dict[Task, Tensor]) -> _Transfer:
        going = [(rank, task, box) for task in chunk if task.owner == self.rank for rank, box in task.pieces.items()]
        coming = [(task.owner, task, task.pieces[self.rank]) for task in chunk if self.rank in task.pieces]
        sent, sizes, parts = self._buffer(going)
        for task, box, part in parts:
            part.copy_(wholes[task][within(box, task.box)])
        return self._exchange(sent, sizes, coming)

    def _direction(self, task: Task, held: Mapping[str, Held], out: Tensor) -> None:
        piece = held[task.matrix.name]
        index = within(task.pieces[self.rank], task.matrix.boxes[self.rank])
        if not piece.nesterov:
            out.copy_(piece.buffer[index])
        elif piece.buffer.device == out.device:
            torch.add(piece.grad[index], piece.buffer[index], alpha=piece.momentum, out=out)
        else:
            out.copy_(torch.add(piece.grad[index], piece.buffer[index], alpha=piece.momentum))

    def _orthogonalise(self, wholes: dict[Task, Tensor]) -> None:
        """In place. Blocks of one shape go together, whichever parameter they are of and whichever way they lie."""
        alike: dict[tuple[int, int, Task | None], list[tuple[Tensor, bool]]] = defaultdict(list)
        for task, whole in wholes.items():
            # Rounding may depend on the batch, and replicas that each work for themselves must not drift apart.
            blocks = task.matrix.blocks
            apart = None if self.share_replicas else task
            for view, (rows, columns) in zip(blocks.views(whole), blocks.shapes(whole.shape), strict=True):
                alike[min(rows, columns), max(rows, columns), apart].append((view, rows > columns))
        for (m, n, _), views in alike.items():
            counts = [view.numel() // (m * n) for view, _ in views]
            batch = views[0][0].new_empty(sum(counts), m, n)
            for (view, tall), part in zip(views, batch.split(counts), strict=True):
                (part.mT if tall else part).copy_(view.reshape(-1, n, m) if tall else view.reshape(-1, m, n))
            for (view, tall), part in zip(views, self.iteration(batch).split(counts), strict=True):
                view.copy_((part.mT if tall else part).reshape(view.shape))

    def _apply(self, updates: list[tuple[Task, Box, Tensor]], held: Mapping[str, Held]) -> None:
        for task, box, update in updates:
            matrix = task.matrix
            piece = held[task.matrix.name]
            if matrix.name not in self._scales:
                self._scales[matrix.name] = matrix.blocks.scales(matrix.shape, piece.weight)
            weight = piece.weight[within(box, matrix.boxes[self.rank])]
            if piece.weight_decay:
                weight.mul_(1 - piece.lr * piece.weight_decay)
            weight.addcmul_(update.to(weight.device), self._scales[matrix.name][within(box)], value=-piece.lr)

    def _empty(self, box: Box) -> Tensor:
        return torch.empty(sides(box), dtype=self.iteration.dtype, device=self.device)

    def _buffer(
        self, items: Sequence[tuple[int, Task, Box]]
    ) -> tuple[Tensor, list[int], list[tuple[Task, Box, Tensor]]]:
        """Room for pieces, by the other rank and then in the plan's order. Also each rank's size, and each piece."""
        items = sorted(items, key=lambda item: item[0])
        sizes = [0] * self.ranks
        for rank, _, box in items:
            sizes[rank] += volume(box)
        flat = self._empty((range(sum(sizes)),))
        parts = flat.split([volume(box) for _, _, box in items]) if items else ()
        return flat, sizes, [(task, box, p.view(sides(box))) for (_, task, box), p in zip(items, parts, strict=True)]

    def _exchange(self, sent: Tensor, sizes: list[int], coming: list[tuple[int, Task, Box]]) -> _Transfer:
        received, expected, parts = self._buffer(coming)
        return _Transfer(
            dist.all_to_all_single(received, sent, expected, sizes, self.group, async_op=True), sent, parts
        )


def _arrived(transfer: _Transfer) -> list[tuple[Task, Box, Tensor]]:
    transfer.work.wait()
    return transfer.arriving
