"""Muon's owner plan: which rank orthogonalises each matrix, and when.

The plan is a pure function of names, shapes and boxes, so all ranks compute the same one without communication.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from treadle.optim.muon.blocks import MatrixBlocks

Box = tuple[range, ...]  # a rectangular part of a tensor: a range of indices in each dimension

MAX_TASK_ELEMENTS = 2**24  # the most elements in one task's experts, unless a single expert has more


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def box_offset(box: Box) -> tuple[int, ...]:
    return tuple(span.start for span in box)


def volume(box: Box) -> int:
    return math.prod(box_shape(box))


def index_of(box: Box, outer: Box | None = None) -> tuple[slice, ...]:
    """Return the index of `box` in a tensor that holds the box `outer`, or by default the whole."""
    origin = [span.start for span in outer] if outer else [0] * len(box)
    return tuple(slice(span.start - start, span.stop - start) for span, start in zip(box, origin, strict=True))


@dataclass(frozen=True)
class Matrix:
    """A parameter that gets Muon."""

    name: str
    shape: tuple[int, ...]
    blocks: MatrixBlocks
    boxes: tuple[Box, ...]  # what each rank of the group holds; ranks with equal boxes are replicas


@dataclass(frozen=True, eq=False)
class Task:
    """The orthogonalisation of one whole matrix, or of several consecutive experts, by one rank: its owner."""

    matrix: Matrix
    box: Box
    owner: int
    sources: tuple[int, ...]  # the ranks that send their pieces to the owner, one rank for each distinct piece
    pieces: dict[int, Box]  # the piece of each rank that gets an update back, including the sources


@dataclass(frozen=True)
class OwnerPlan:
    """All the tasks of one step."""

    chunks: list[list[Task]]  # each chunk takes two all-to-alls: a gather and a scatter
    local_tasks: list[Task]  # tasks that need no communication


@dataclass(frozen=True)
class _Work:
    """A task that has no owner yet."""

    flops: int
    matrix: Matrix
    box: Box
    pieces: dict[int, Box]
    teams: list[tuple[int, ...]]  # the sets of ranks that need the result. Each set holds one whole copy


def make_plan(
    matrices: Sequence[Matrix], cost: Callable[[int, int], int], chunk_size: int, share_replicas: bool
) -> OwnerPlan:
    """Give each task, most expensive first, to the least loaded of the ranks that hold a piece of it.

    `cost` returns the FLOPs for a matrix of (rows, columns). With `share_replicas` one owner serves all replicas of a
    matrix. Without it, each replica computes its own update.
    """
    work = [item for matrix in matrices for item in _work_of(matrix, cost, share_replicas)]
    work.sort(key=_priority)
    loads: Counter[int] = Counter()
    queues: dict[int, list[Task]] = defaultdict(list)
    local_tasks: list[Task] = []
    for item in work:
        _, owner, sources = min((loads[rank], rank, team) for team in item.teams for rank in team)
        loads[owner] += item.flops
        receivers = {rank: item.pieces[rank] for team in item.teams for rank in team}
        task = Task(item.matrix, item.box, owner, sources, receivers)
        if len(receivers) > 1:
            queues[owner].append(task)
        else:
            local_tasks.append(task)
    return OwnerPlan(_chunks(queues, chunk_size), local_tasks)


def _work_of(matrix: Matrix, cost: Callable[[int, int], int], share_replicas: bool) -> Iterator[_Work]:
    flops_per_matrix = sum(cost(*block) for block in matrix.blocks.shapes(matrix.shape))
    for box, pieces in _parts(matrix):
        count = len(box[0]) if matrix.blocks.stacked(matrix.shape) else 1
        teams = _teams(pieces)
        if share_replicas:
            yield _Work(flops_per_matrix * count, matrix, box, pieces, teams)
        else:
            for team in teams:
                yield _Work(flops_per_matrix * count, matrix, box, pieces, [team])


def _priority(item: _Work) -> tuple[bool, int, str, int]:
    """Sort first the work that only one rank can do, so that the rest can even out the loads."""
    has_choice = sum(map(len, item.teams)) > 1
    return has_choice, -item.flops, item.matrix.name, item.box[0].start


def _chunks(queues: dict[int, list[Task]], chunk_size: int) -> list[list[Task]]:
    """Take the same number of tasks from every owner for each chunk. This keeps all busy, and bounds their memory."""
    per_owner = max(1, chunk_size // max(1, len(queues)))
    longest = max(map(len, queues.values()), default=0)
    chunks = []
    for start in range(0, longest, per_owner):
        tasks = [task for owner in sorted(queues) for task in queues[owner][start : start + per_owner]]
        chunks += [tasks[first : first + chunk_size] for first in range(0, len(tasks), chunk_size)]
    return chunks


def _parts(matrix: Matrix) -> Iterator[tuple[Box, dict[int, Box]]]:
    """Yield the boxes that can be orthogonalised independently, each with every rank's piece of it."""
    whole = tuple(map(range, matrix.shape))
    held = {rank: box for rank, box in enumerate(matrix.boxes) if volume(box)}
    if not matrix.blocks.stacked(matrix.shape):
        yield whole, held
        return
    # A stack splits between experts: wherever some rank's experts start or end, and further to spread the work.
    bounds = sorted({bound for box in held.values() for bound in (box[0].start, box[0].stop)})
    for low, high in itertools.pairwise(bounds):
        holders = {rank: box for rank, box in held.items() if low in box[0]}
        length = max(1, min(MAX_TASK_ELEMENTS // volume(whole[1:]), (high - low) // len(holders)))
        for start in range(low, high, length):
            experts = range(start, min(high, start + length))
            yield (experts, *whole[1:]), {rank: (experts, *box[1:]) for rank, box in holders.items()}


def _teams(pieces: dict[int, Box]) -> list[tuple[int, ...]]:
    """Group the ranks into teams that each hold one whole copy: every piece's first holder, its second, and so on."""
    holders: dict[Box, list[int]] = defaultdict(list)
    for rank, box in pieces.items():
        holders[box].append(rank)
    return list(zip(*holders.values(), strict=True))
