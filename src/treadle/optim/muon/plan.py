"""Who orthogonalises what, and when. A pure function of names, shapes and boxes, so all ranks agree without talking."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from treadle.optim.muon.blocks import MatrixBlocks

Box = tuple[range, ...]  # a rectangular part of a tensor

RUN = 2**24  # the most elements in a run of experts, unless one expert has more


def sides(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(sides(box))


def within(box: Box, outer: Box | None = None) -> tuple[slice, ...]:
    """The index of a box in a tensor that holds `outer`, or else the whole."""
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
    """A whole matrix, or a run of whole experts, with its owner."""

    matrix: Matrix
    box: Box
    owner: int
    sources: tuple[int, ...]  # the ranks that send the owner their pieces: one copy of each
    pieces: dict[int, Box]  # the ranks that get an update back, the sources among them


@dataclass(frozen=True)
class OwnerPlan:
    chunks: list[list[Task]]  # each takes two all-to-alls
    alone: list[Task]  # their owners need no other rank


def make_plan(
    matrices: Sequence[Matrix], cost: Callable[[int, int], int], chunk_size: int, share_replicas: bool
) -> OwnerPlan:
    """Dearest first, each to the least loaded of the ranks that hold a piece of it."""
    work = []
    for matrix in matrices:
        each = sum(cost(*block) for block in matrix.blocks.shapes(matrix.shape))
        for box, pieces in _parts(matrix):
            teams = _teams(pieces)
            count = len(box[0]) if matrix.blocks.stacked(matrix.shape) else 1
            work += [(each * count, matrix, box, pieces, some) for some in ([teams] if share_replicas else zip(teams))]

    loads: Counter[int] = Counter()
    queues: dict[int, list[Task]] = defaultdict(list)
    alone: list[Task] = []
    # Work that only one rank can do comes first, so that the rest evens it out.
    work.sort(key=lambda w: (sum(map(len, w[4])) > 1, -w[0], w[1].name, w[2][0].start))
    for price, matrix, box, pieces, some in work:
        _, owner, team = min((loads[rank], rank, team) for team in some for rank in team)
        loads[owner] += price
        task = Task(matrix, box, owner, team, {rank: pieces[rank] for team in some for rank in team})
        (queues[owner] if len(task.pieces) > 1 else alone).append(task)

    # A chunk takes the same number of tasks from every owner, which keeps all busy and bounds each one's memory.
    turn = max(1, chunk_size // max(1, len(queues)))
    chunks = []
    for start in range(0, max(map(len, queues.values()), default=0), turn):
        tasks = [task for owner in sorted(queues) for task in queues[owner][start : start + turn]]
        chunks += [tasks[first : first + chunk_size] for first in range(0, len(tasks), chunk_size)]
    return OwnerPlan(chunks, alone)


def _parts(matrix: Matrix) -> Iterator[tuple[Box, dict[int, Box]]]:
    """The parts that can be worked on apart, and each rank's piece of them."""
    whole = tuple(map(range, matrix.shape))
    held = {rank: box for rank, box in enumerate(matrix.boxes) if volume(box)}
    if not matrix.blocks.stacked(matrix.shape):
        yield whole, held
        return
    for low, high in itertools.pairwise(sorted({end for box in held.values() for end in (box[0].start, box[0].stop)})):
        holders = {rank: box for rank, box in held.items() if low in box[0]}
        length = max(1, min(RUN // volume(whole[1:]), (high - low) // len(holders)))
        for run in (range(start, min(high, start + length)) for start in range(low, high, length)):
            yield (run, *whole[1:]), {rank: (run, *box[1:]) for rank, box in holders.items()}


def _teams(pieces: dict[int, Box]) -> list[tuple[int, ...]]:
    """Sets of ranks that each hold one whole copy: the first holder of each piece, the second, and so on."""
    holders: dict[Box, list[int]] = defaultdict(list)
    for rank, box in pieces.items():
        holders[box].append(rank)
    return list(zip(*holders.values(), strict=True))
