"""Splits a step's samples into packs (micro-batches), balanced over the ranks and over the forward passes."""

import heapq
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treadle.data.packing.pack import Pack
from treadle.data.packing.prefixes import order_key, shared_prefix_lengths
from treadle.data.sample import Sample

Row = Sequence[Sample]  # consecutive samples that stay in one pack, in order, such as a preference pair

# The fraction of a token's memory that each sample sharing it still needs, for its copy of the keys and values.
KV_FRACTION = 1 / 16
# Prefix sharing is skipped for a step where it would save less than this fraction of the tokens.
MIN_SAVING = 0.02
# Rows are kept in one pack if they share this many tokens beyond the prefix that all rows share.
MIN_SHARED_TOKENS = 32
# The most samples and tokens in one part of a large set. A token takes about 70 bytes in a pack.
PART_SAMPLES = 1024
PART_TOKENS = 1 << 19


class _Bundle(NamedTuple):
    """Consecutive rows that share a prefix, and so go into one pack."""

    rows: range
    cost: float  # in tokens, without the prefix that all rows of the step share


_COST = operator.attrgetter("cost")


@dataclass(frozen=True)
class Packer:
    """Turns a step's samples into this rank's packs.

    Every rank computes the same split, without communication, and then builds only its own packs. The split visits
    every row of the step, so it does little for each.
    """

    capacity: int  # tokens in a pack. A longer sample gets a pack of its own
    rank: int = 0  # the data-parallel rank
    ranks: int = 1
    part: int = 0  # the sequence-parallel rank, which takes one slice of each pack
    parts: int = 1
    min_packs: int = 1  # the fewest packs, if there are enough samples: a pipeline needs several to stay busy
    share: bool = False  # whether to compute shared prefixes once
    samples_in_row: int = 1  # samples in a row: 2 for preference pairs
    batch: bool = False  # whether to pad samples into a batch, for a model that cannot be packed

    def __call__(self, samples: Sequence[Sample]) -> list[Pack]:
        """Return this rank's packs. All ranks get equally many, because each forward pass has collectives."""
        rows = [samples[start : start + self.samples_in_row] for start in range(0, len(samples), self.samples_in_row)]
        rows, saved = self._order_for_sharing(rows)
        common_prefix = min(saved[1:], default=0)  # the prefix that all samples share, which each pack holds once
        room = max(1, self.capacity - common_prefix)
        by_rank = _balance(self._bundles(rows, saved, common_prefix, room), self.ranks)
        groups = _balance(by_rank[self.rank], self._pack_count(by_rank, room))
        # Longest first: the later packs' activations then fit in the gaps that the first one's leave in the heap.
        groups.sort(key=_cost, reverse=True)
        packs = []
        for group in groups:
            indices = sorted(index for bundle in group for index in bundle.rows)
            pack_rows = [rows[index] for index in indices]
            packs.append(Pack.of(pack_rows, self.part, self.parts, share=any(saved), batch=self.batch))
        return packs

    def _pack_count(self, by_rank: list[list[_Bundle]], room: float) -> int:
        """Return the fewest packs per rank at which only a pack with a single bundle can cost more than `room`."""
        needed = max(math.ceil(sum(min(bundle.cost, room) for bundle in bundles) / room) for bundles in by_rank)
        count = max(1, needed, min(self.min_packs, max(map(len, by_rank))))
        while any(len(group) > 1 and _cost(group) > room for bundles in by_rank for group in _balance(bundles, count)):
            count += 1
        return count

    def parts_of(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        """Split a large set into parts of whole rows, so that only one is in memory. No samples give one empty part."""
        part: list[Sample] = []
        tokens = 0
        for sample in samples:
            if (len(part) >= PART_SAMPLES or tokens >= PART_TOKENS) and len(part) % self.samples_in_row == 0:
                yield part
                part = []
                tokens = 0
            part.append(sample)
            tokens += len(sample)
        yield part

    def in_parts(self, samples: Sequence[Sample]) -> list[Pack]:
        """Pack a large set, a part at a time. The search for the fewest packs would be too slow on all of it."""
        return [pack for part in self.parts_of(samples) for pack in self(part)]

    def _order_for_sharing(self, rows: list[Row]) -> tuple[list[Row], list[float]]:
        """Sort the rows by prefix if sharing pays. Also return the tokens that sharing saves for each sample."""
        if self.share:
            ordered = sorted(rows, key=lambda row: order_key(row[0]))
            samples = list(itertools.chain(*ordered))
            shared = shared_prefix_lengths(samples, share_targets=self.parts == 1)
            if sum(shared) >= MIN_SAVING * sum(map(len, samples)):
                return ordered, [(1 - KV_FRACTION) * length for length in shared]
        return rows, [0] * sum(map(len, rows))

    def _bundles(self, rows: list[Row], saved: list[float], common_prefix: float, room: float) -> list[_Bundle]:
        """Group consecutive rows that share a long prefix.

        A group that is too large for a pack, or for one rank's fair share, is split. Each part then repeats the prefix.
        """
        lengths = [len(sample) for row in rows for sample in row]
        shared_with_previous = saved[:: self.samples_in_row]
        row_costs = np.subtract(lengths, saved).reshape(-1, self.samples_in_row).sum(1)
        cumulative = np.append(0, row_costs.cumsum()).tolist()

        def bundle(low: int, high: int) -> _Bundle:
            return _Bundle(
                range(low, high), cumulative[high] - cumulative[low] + shared_with_previous[low] - common_prefix
            )

        group_starts = [
            index
            for index, row in enumerate(rows)
            if shared_with_previous[index] - common_prefix < min(MIN_SHARED_TOKENS, (len(row[0]) - common_prefix) / 4)
        ]
        fair_share = max(1, cumulative[-1] - common_prefix) / (self.ranks * max(1, self.min_packs))
        bundles: list[_Bundle] = []
        for low, high in itertools.pairwise([*group_starts, len(rows)]):
            size = high - low
            if size == 1:  # most rows of most steps
                bundles.append(bundle(low, high))
                continue
            fewest = min(size, max(1, round(bundle(low, high).cost / fair_share)))
            for count in range(fewest, size + 1):
                cuts = (low + size * part // count for part in range(count + 1))
                split = list(itertools.starmap(bundle, itertools.pairwise(cuts)))
                if all(len(piece.rows) == 1 or piece.cost <= room for piece in split):
                    break
            bundles += split
        return bundles


def _cost(group: Sequence[_Bundle]) -> float:
    return sum(map(_COST, group))


def _balance(bundles: Sequence[_Bundle], count: int) -> list[list[_Bundle]]:
    """Split bundles into `count` groups of similar cost: the most expensive first, each into the lightest group."""
    groups: list[list[_Bundle]] = [[] for _ in range(count)]
    loads = [(0.0, index) for index in range(count)]
    for bundle in sorted(bundles, key=_COST, reverse=True):
        load, index = loads[0]
        groups[index].append(bundle)
        heapq.heapreplace(loads, (load + bundle.cost, index))
    return groups
