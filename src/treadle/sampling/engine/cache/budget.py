"""What a model needs of the cache, and how a budget of bytes is divided into pages and fixed states."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

from treadle.runtime.errors import InputError

PAGE_SIZE = 16  # in tokens
MIN_PAGE_BYTES = 1024  # what the prefix index takes for a page, even if the model has no keys and values
MIN_WINDOW_SHARE = 0.25  # a pool of sliding-window layers has at least this many pages for each of the full layers'


class Reach(NamedTuple):
    """How far back a layer attends."""

    window: int | None = None
    chunk: int | None = None

    @property
    def tokens(self) -> int | None:
        """The most tokens that it attends to, or None if there is no limit."""
        return self.chunk or self.window

    def first(self, place: int) -> int:
        """Return the first place that the token at `place` attends to. No later token looks further back."""
        if self.chunk:
            return place - place % self.chunk
        return max(0, place + 1 - self.window) if self.window else 0


EVERYTHING = Reach()


@dataclass(frozen=True)
class CacheNeeds:
    """What a model keeps of a sequence.

    The KV cache grows with the sequence. Layers with the same reach share a pool of pages and a block table. Fixed
    state, such as that of a recurrence or a convolution, has the same size at any length.
    """

    page_size: int  # in tokens
    page_bytes: dict[Reach, int]  # for each pool. The first is that of `EVERYTHING`, even if no layer uses it
    fixed_bytes: int = 0
    continues: bool = True  # whether it can read several tokens on from an earlier state
    shares_pages: bool = True  # if not, pages only count the memory that each sequence has in its own state

    @property
    def needs_snapshots(self) -> bool:
        """Whether pages alone are too little to go on from a prefix."""
        return bool(self.fixed_bytes) or not self.continues


@dataclass(frozen=True)
class CacheSize:
    """The limits of one cache."""

    needs: CacheNeeds
    pages: tuple[int, ...]  # in each pool
    slots: int  # sequences in progress at once
    max_length: int  # of a sequence that fits when it is alone
    prefill_tokens: int  # read between two decoding steps

    @property
    def snapshots(self) -> int:
        """The most snapshots that the prefix index keeps. Without shared pages, each is a whole cache."""
        return self.slots + 1 if self.needs.shares_pages else 1

    @property
    def nbytes(self) -> int:
        page_bytes = self.needs.page_bytes.values()
        pools = sum(pages * size for pages, size in zip(self.pages, page_bytes, strict=True))
        return pools + (self.slots + self.snapshots) * self.needs.fixed_bytes


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def whole_pages(tokens: int) -> int:
    """Round a number of tokens up to pages of the usual size."""
    return pages_for(tokens, PAGE_SIZE) * PAGE_SIZE


def most_pages(length: int, reach: Reach, page_size: int, prefill_tokens: int) -> int:
    """Return the most pages of a pool that a sequence of up to `length` tokens holds at once.

    While it reads a chunk, those are the window before the chunk, and the chunk's last tokens with their window.
    """
    pages = pages_for(length, page_size)
    if not reach.tokens:
        return pages
    window = pages_for(reach.tokens, page_size) + 1
    return min(pages, 2 * window + pages_for(prefill_tokens, page_size))


def cache_size(needs: CacheNeeds, slots: int, max_length: int, prefill_tokens: int, budget: int | None) -> CacheSize:
    """Return the largest cache within `budget` bytes. Without one, each slot has room for `max_length` tokens."""
    page_size = needs.page_size
    if budget is None:
        pages = slots * pages_for(max_length, page_size)
        return CacheSize(needs, (pages,) * len(needs.page_bytes), slots, max_length, prefill_tokens)

    if needs.fixed_bytes:  # the slots and their snapshots get about half
        slots = max(1, min(slots, budget // (4 * needs.fixed_bytes)))
    room = budget - (2 * slots + 1) * needs.fixed_bytes

    def pools_with(full_pages: int) -> tuple[int, ...]:
        length = min(max_length, full_pages * page_size)
        pools = []
        for reach in needs.page_bytes:
            longest = most_pages(max_length, reach, page_size, prefill_tokens)
            share = max(MIN_WINDOW_SHARE, longest / pages_for(max_length, page_size))
            pools.append(max(int(share * full_pages), most_pages(length, reach, page_size, prefill_tokens)))
        return tuple(pools)

    def bytes_with(full_pages: int) -> int:
        pools = zip(pools_with(full_pages), needs.page_bytes.values(), strict=True)
        return sum(pages * max(size, MIN_PAGE_BYTES) for pages, size in pools)

    full_pages = bisect.bisect_right(range(1, room // MIN_PAGE_BYTES + 1), room, key=bytes_with)
    if not full_pages:
        least = bytes_with(1) + 3 * needs.fixed_bytes
        raise InputError(f"A KV cache of {budget:,} bytes is too small for this model, which needs at least {least:,}")
    return CacheSize(needs, pools_with(full_pages), slots, min(max_length, full_pages * page_size), prefill_tokens)
