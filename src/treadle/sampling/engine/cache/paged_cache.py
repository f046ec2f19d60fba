"""Which pages each sequence has. It starts from the longest cached prefix, and leaves its own pages for later ones.

Full pages are shared. A sequence only ever appends to its last page, so one that starts inside another's gets a copy.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from treadle.sampling.engine.cache.budget import CacheSize, most_pages, pages_for
from treadle.sampling.engine.cache.context import Context
from treadle.sampling.engine.cache.pool import NO_PAGE, PagePool
from treadle.sampling.engine.cache.prefix_index import Node, PrefixIndex, Snapshot


class PageCopy(NamedTuple):
    pool: int
    source: int
    target: int


@dataclass(frozen=True)
class Match:
    """The cached prefix that a sequence can start from."""

    length: int
    nodes: Sequence[Node]  # one for each page of it
    snapshot: Snapshot | None  # at its end
    common: int  # how many tokens the index has, which is more if a snapshot or a window's pages are missing


class PagedCache:
    """The block tables of all sequences, over the pools and the prefix index."""

    def __init__(self, size: CacheSize) -> None:
        self.size = size
        self.needs = size.needs
        self.page_size = size.needs.page_size
        self.reaches = list(size.needs.page_bytes)
        self.pools = [PagePool(pages) for pages in size.pages]
        self.index = PrefixIndex(self.pools, self.page_size, size.snapshots)
        self.version = 0  # of the weights

    def match(self, context: Context, limit: int) -> Match:
        """Return the longest prefix of up to `limit` tokens. It is the whole context only if its logits are known."""
        path, common = self.index.path(context)
        common = min(common, limit)
        for length, snapshot in self._starts(context, path, common):
            column = (length - 1) // self.page_size
            last = snapshot.node if snapshot else path[column]
            if self._has_windows(path, last, length):
                return Match(length, [*path[:column], last], snapshot, common)
        return Match(0, (), None, common)

    def will_share(self, reader: Context, context: Context, match: Match) -> bool:
        """Return whether `context` gains a page, or the rest of its tokens, by waiting for what `reader` will read."""
        total = len(context.tokens)
        read = max(match.length, reader.length)
        if self.needs.continues:  # a page further, or up to the reader's next snapshot
            stop = min(read + self.page_size, total, reader.branch if reader.branch > read else len(reader.tokens))
        else:
            stop = len(reader.tokens)
        is_worth_it = stop == total or (self.needs.continues and stop >= match.length + self.page_size)
        if reader.version != self.version or stop <= read or not is_worth_it:
            return False
        last = max(0, stop - self.page_size)
        return reader.key(last, stop) == context.key(last, stop) and reader.key(0, last) == context.key(0, last)

    def claims(self, running: Iterable[Context]) -> list[int]:
        """Return how many more pages of each pool these contexts need, to read their tokens and to grow by a page."""
        claims = [0] * len(self.pools)
        for context in running:
            for index, first in enumerate(context.firsts):
                claims[index] += max(0, self._wanted(context, index, first) - (context.columns - first))
        return claims

    def has_room(self, context: Context, match: Match, claims: Sequence[int]) -> bool:
        """Return whether a context can start and grow by a page, beside the claims of the running ones."""
        for index, pool in enumerate(self.pools):
            first = self._first_column(index, match.length)
            shared = match.nodes[first : self._shared_columns(match)]
            wanted = self._wanted(context, index, first) - sum(node.pages[index] in pool.users for node in shared)
            if wanted + claims[index] > pool.available:
                return False
        return True

    def start(self, context: Context, match: Match) -> list[PageCopy]:
        """Give a context the pages of its prefix. Return the copies to make before anything else is written."""
        context.length = match.length
        context.tables = np.zeros((len(self.pools), pages_for(context.max_length, self.page_size)), np.int32)
        context.firsts = [self._first_column(index, match.length) for index in range(len(self.pools))]
        context.columns = len(match.nodes)
        context.state = match.snapshot.state if match.snapshot else None
        context.version = self.version
        worth_a_snapshot = self.needs.fixed_bytes and match.common >= match.length + self.page_size
        context.branch = match.common if worth_a_snapshot else 0
        if match.snapshot:
            self.index.snapshots.move_to_end(match.snapshot, last=not match.snapshot.once)

        shared = self._shared_columns(match)
        sources = []
        for index, pool in enumerate(self.pools):
            for column in range(context.firsts[index], context.columns):
                page = match.nodes[column].pages[index]
                if column < shared:
                    pool.share(page)
                    context.tables[index, column] = page
                else:
                    sources.append((index, column, page))
        # A source may be evicted here, but its entries stay until the next write.
        copies = []
        for index, column, source in sources:
            target = self._allocate(index)
            context.tables[index, column] = target
            copies.append(PageCopy(index, source, target))
        return copies

    def grow(self, context: Context, length: int) -> bool:
        """Give a context the pages for its first `length` tokens. If too few are left, give none and return False."""
        columns = pages_for(length, self.page_size)
        if columns <= context.columns:
            return True
        # Of a chunk that could not be cut, a window's pool stores only as much as of any other.
        stored_from = max(0, length - self.size.prefill_tokens)
        firsts = (max(context.columns, self._first_column(index, stored_from)) for index in range(len(self.pools)))
        new = [range(first, columns) for first in firsts]
        if any(len(wanted) > pool.available for wanted, pool in zip(new, self.pools, strict=True)):
            return False
        for index, wanted in enumerate(new):
            context.tables[index, wanted] = [self._allocate(index) for _ in wanted]
        context.columns = columns
        return True

    def publish(self, context: Context, state: Any = None, logits: Tensor | None = None) -> None:
        """Let later sequences find what a context has read, with a snapshot if there is a state or logits.

        Nothing is published of a context that older weights have read any part of.
        """
        if context.version != self.version or not context.length:
            return
        node = self.index.insert(context)
        if state is not None or logits is not None:
            once = logits is None and context.length != context.branch
            self.index.add_snapshot(Snapshot(node, node.key, state, logits, once))

    def slide(self, context: Context) -> None:
        """Release the pages that have left a context's windows."""
        for index in range(1, len(self.pools)):
            first = self._first_column(index, context.length)
            if first > context.firsts[index]:
                self._release(context, index, range(context.firsts[index], first))
                context.firsts[index] = first

    def release(self, context: Context) -> None:
        """Release all of a context's pages. Its last ones will be evicted first."""
        for index, first in enumerate(context.firsts):
            self._release(context, index, reversed(range(first, context.columns)))
        context.length = 0
        context.columns = 0
        context.state = None

    def clear(self) -> None:
        """Forget all prefixes, since the weights have changed. Running sequences keep their pages, for themselves."""
        self.index.clear()
        self.version += 1

    def _starts(self, context: Context, path: Sequence[Node], most: int) -> Iterator[tuple[int, Snapshot | None]]:
        """Yield the lengths up to `most` from which the model can go on, the longest first, with their snapshots."""
        total = len(context.tokens)
        needs = self.needs
        for length, snapshot in self.index.snapshots_along(context, path):
            if length == total:
                usable = snapshot.logits is not None
            else:
                usable = needs.needs_snapshots and needs.continues and not context.media_across(length)
            if usable and length <= most:
                yield length, snapshot
        length = 0 if needs.needs_snapshots else min(most, total - 1)
        while length:
            if item := context.media_across(length):
                length = item.start
            else:
                yield length, None
                length = (length - 1) // self.page_size * self.page_size

    def _has_windows(self, path: Sequence[Node], last: Node, length: int) -> bool:
        """Return whether a prefix that ends in the node `last` has every page that the token after it attends to."""
        columns = pages_for(length, self.page_size)
        return all(
            (last if column == columns - 1 else path[column]).pages[index] != NO_PAGE
            for index in range(1, len(self.pools))
            for column in range(self._first_column(index, length), columns)
        )

    def _first_column(self, pool: int, place: int) -> int:
        return self.reaches[pool].first(place) // self.page_size

    def _shared_columns(self, match: Match) -> int:
        return match.length // self.page_size if self.needs.shares_pages else 0

    def _wanted(self, context: Context, pool: int, first_column: int) -> int:
        """Return the most pages that a context holds until it has grown by one, if it has none before that column."""
        length = min(len(context.tokens) + self.page_size, context.max_length)
        most = most_pages(length, self.reaches[pool], self.page_size, self.size.prefill_tokens)
        return min(most, pages_for(length, self.page_size) - first_column)

    def _allocate(self, index: int) -> int:
        pool = self.pools[index]
        if (page := pool.next_to_evict()) is not None:
            self.index.evict(index, page)
        return pool.allocate()

    def _release(self, context: Context, index: int, columns: Iterable[int]) -> None:
        table = context.tables[index]
        for column in columns:
            if table[column] != NO_PAGE:
                self.pools[index].release(int(table[column]))
                table[column] = NO_PAGE
