"""Cutting a step into packs, evenly over ranks and forward passes."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from treadle.data.packing.pack import Pack
from treadle.data.packing.prefixes import common, order_key
from treadle.data.sample import Sample

Row = Sequence[Sample]  # neighbours that stay in one pack, in their order
KEYS = 1 / 16  # of a token's memory, which each sample that shares it still takes for its keys and values
WORTH = 0.02  # of a step's tokens. To spare fewer does not repay attention's extra work
KIN = 32  # tokens in common, beyond those that all have, for which rows are kept together
PART_SAMPLES, PART_TOKENS = 1024, 1 << 19  # in one part of a large set. A token takes about 70 bytes in a pack


@dataclass(frozen=True)
class _Bundle:
    """Rows that go into one pack."""

    rows: range
    cost: float  # tokens, without those that all rows of the step begin with


@dataclass(frozen=True)
class Packer:
    """This rank's share of a step. Every rank works out the same split, so none has to be told."""

    capacity: int  # tokens in a pack; a longer sample goes alone
    rank: int = 0  # among those that take different samples
    ranks: int = 1
    part: int = 0  # among those that take slices of the same packs
    parts: int = 1
    at_least: int = 1  # packs, as far as the samples go round: a pipeline needs several to stay busy
    share: bool = False  # compute the samples' common prefixes once
    together: int = 1  # samples in a row: 2 for pairs
    batch: bool = False  # the model cannot be packed

    def __call__(self, samples: Sequence[Sample]) -> list[Pack]:
        rows, spared = self._ordered([samples[at : at + self.together] for at in range(0, len(samples), self.together)])
        root = min(spared[1:], default=0)  # each pack has this once
        room = max(1, self.capacity - root)
        shares = _spread(self._bundles(rows, spared, root, room), self.ranks)
        needed = max(math.ceil(sum(min(bundle.cost, room) for bundle in share) / room) for share in shares)
        count = max(1, needed, min(self.at_least, max(map(len, shares))))  # on every rank: each pack has collectives
        while any(group[1:] and _cost(group) > room for share in shares for group in _spread(share, count)):
            count += 1
        # Longest first: the later packs' activations then fit the holes that its own leave among the gradients.
        groups = sorted(_spread(shares[self.rank], count), key=_cost, reverse=True)
        chosen = ([rows[at] for at in sorted(at for bundle in group for at in bundle.rows)] for group in groups)
        return [Pack.of(own, self.part, self.parts, share=any(spared), batch=self.batch) for own in chosen]

    def parts_of(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        """Cut a large set into parts of whole rows, so that only one part is in memory. No samples give one part."""
        part: list[Sample] = []
        tokens = 0
        for sample in samples:
            if (len(part) >= PART_SAMPLES or tokens >= PART_TOKENS) and len(part) % self.together == 0:
                yield part
                part = []
                tokens = 0
            part.append(sample)
            tokens += len(sample)
        yield part

    def in_parts(self, samples: Sequence[Sample]) -> list[Pack]:
        """Pack more samples than a step has. The search for the fewest packs grows faster than they do."""
        return [pack for part in self.parts_of(samples) for pack in self(part)]

    def _ordered(self, rows: list[Row]) -> tuple[list[Row], list[float]]:
        """With the tokens that each sample is spared by the one before it."""
        if self.share:
            ordered = sorted(rows, key=lambda row: order_key(row[0]))
            shared = common(samples := list(itertools.chain(*ordered)), targets=self.parts == 1)
            if sum(shared) >= WORTH * sum(map(len, samples)):
                return ordered, [(1 - KEYS) * length for length in shared]
        return rows, [0] * sum(map(len, rows))

    def _bundles(self, rows: list[Row], spared: list[float], root: float, room: float) -> list[_Bundle]:
        """Kin that are too many for a pack, or for one rank's share, are split. Each part repeats their prefix."""
        lengths = [len(sample) for row in rows for sample in row]
        kinship = spared[:: self.together]
        ends = np.append(0, np.subtract(lengths, spared).reshape(-1, self.together).sum(1).cumsum()).tolist()

        def bundle(low: int, high: int) -> _Bundle:
            return _Bundle(range(low, high), ends[high] - ends[low] + kinship[low] - root)

        apart = (at for at, row in enumerate(rows) if kinship[at] - root < min(KIN, (len(row[0]) - root) / 4))
        fair = max(1, ends[-1] - root) / (self.ranks * max(1, self.at_least))
        bundles = list[_Bundle]()
        for low, high in itertools.pairwise([*apart, len(rows)]):
            for count in range(min(high - low, max(1, round(bundle(low, high).cost / fair))), high - low + 1):
                cuts = (low + (high - low) * part // count for part in range(count + 1))
                split = list(itertools.starmap(bundle, itertools.pairwise(cuts)))
                if all(len(one.rows) == 1 or one.cost <= room for one in split):
                    break
            bundles += split
        return bundles


def _cost(group: Sequence[_Bundle]) -> float:
    return sum(bundle.cost for bundle in group)


def _spread(bundles: Sequence[_Bundle], count: int) -> list[list[_Bundle]]:
    """Longest first, each into the lightest group."""
    groups: list[list[_Bundle]] = [[] for _ in range(count)]
    loads = [(0.0, index) for index in range(count)]
    for bundle in sorted(bundles, key=lambda bundle: -bundle.cost):
        load, index = loads[0]
        groups[index].append(bundle)
        heapq.heapreplace(loads, (load + bundle.cost, index))
    return groups
