"""The allocator of one pool's pages."""

import heapq
from collections import OrderedDict

NO_PAGE = 0  # in a block table. The tensors have such a page too, for entries that nothing will read


class PagePool:
    """Hands out the page numbers from 1 to `capacity`, and counts the sequences that use each.

    A page is in use, idle or free. An idle page is one that only the prefix index holds. The lowest free page goes
    first, so that the tensors need memory only up to `highest`.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.highest = 0  # of the pages that have ever been handed out
        self.users: dict[int, int] = {}  # of each page in use
        self.idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._indexed: set[int] = set()
        self._free: list[int] = []  # a heap of those up to `highest`

    @property
    def available(self) -> int:
        """The number of pages that are free, or can be evicted."""
        return self.capacity - len(self.users)

    def next_to_evict(self) -> int | None:
        """Return the page that must leave the prefix index before `allocate`, or None if a page is free."""
        return None if self._free or self.highest < self.capacity else next(iter(self.idle))

    def allocate(self) -> int:
        """Return a free page, with one user."""
        page = heapq.heappop(self._free) if self._free else self.highest + 1
        self.highest = max(self.highest, page)
        self.users[page] = 1
        return page

    def share(self, page: int) -> None:
        """Add a user to a page of the prefix index."""
        self.users[page] = self.users.get(page, 0) + 1
        self.idle.pop(page, None)

    def release(self, page: int) -> None:
        """Remove one of a page's users."""
        self.users[page] -= 1
        if self.users[page]:
            return
        del self.users[page]
        if page in self._indexed:
            self.idle[page] = None
        else:
            heapq.heappush(self._free, page)

    def keep(self, page: int) -> None:
        """Keep a page that is in use for the prefix index, when its last user has gone."""
        self._indexed.add(page)

    def forget(self, page: int) -> None:
        """Undo `keep`. An idle page becomes free."""
        self._indexed.remove(page)
        if page in self.idle:
            del self.idle[page]
            heapq.heappush(self._free, page)
