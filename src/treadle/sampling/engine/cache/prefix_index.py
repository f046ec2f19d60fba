"""Finding cached pages by their content: a trie with one page's tokens on each edge. Tokens are compared exactly."""

import bisect
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from treadle.sampling.engine.cache.context import Context, Key, common_length
from treadle.sampling.engine.cache.pool import NO_PAGE, PagePool


@dataclass(eq=False, slots=True)
class Node:
    """The pages that hold some tokens after those of its ancestors. Only a leaf has fewer tokens than fill a page."""

    parent: "Node | None"
    key: Key
    pages: list[int]  # in each pool. A pool of sliding-window layers may have `NO_PAGE`
    children: dict[Key, "Node"] = field(default_factory=dict)
    keys: list[Key] = field(default_factory=list)  # of the children, sorted
    snapshots: dict[Key, "Snapshot"] = field(default_factory=dict)  # that end in a child, by their tokens in it


@dataclass(eq=False, frozen=True)
class Snapshot:
    """What a sequence had at one place besides its pages."""

    node: Node  # that has its last token
    key: Key  # its tokens in that node
    state: Any  # the decoder's fixed state
    logits: Tensor | None  # for the next token, at the end of a prompt
    once: bool  # whether only one sequence is likely to go on from it, as an episode does from a completion's end


class PrefixIndex:
    """The cached prefixes. It holds no page against eviction, and keeps the `max_snapshots` latest snapshots."""

    def __init__(self, pools: Sequence[PagePool], page_size: int, max_snapshots: int) -> None:
        self.pools = pools
        self.page_size = page_size
        self.max_snapshots = max_snapshots
        self.root = Node(None, (), [])
        self.snapshots: OrderedDict[Snapshot, None] = OrderedDict()  # the next to go first
        self._nodes: list[dict[int, Node]] = [{} for _ in pools]  # of each pool's pages

    def path(self, context: Context) -> tuple[list[Node], int]:
        """Return the nodes of the longest cached prefix, and its length. The last node may match only in part."""
        nodes: list[Node] = []
        parent = self.root
        length = 0
        while key := context.key(length, length + self.page_size):
            if len(key) < self.page_size or key not in parent.children:
                closest, common = _closest_child(parent, key)
                return ([*nodes, closest] if closest else nodes), length + common
            parent = parent.children[key]
            nodes.append(parent)
            length += self.page_size
        return nodes, length

    def snapshots_along(self, context: Context, path: Sequence[Node]) -> Iterator[tuple[int, Snapshot]]:
        """Yield the snapshots of the context's prefixes, each with its length, the longest first."""
        for column in reversed(range(len(path))):
            snapshots = (path[column - 1] if column else self.root).snapshots
            start = column * self.page_size
            key = context.key(start, start + self.page_size) if snapshots else ()
            for count in range(len(key), 0, -1):
                if snapshot := snapshots.get(key[:count]):
                    yield start + count, snapshot

    def insert(self, context: Context) -> Node:
        """Add the pages of the tokens that a context has read, and return its last node.

        Its pages take the place of equal ones, so that a prefix is always as recently used as what follows it.
        """
        node = self.root
        for column, pages in enumerate(context.tables[:, : context.columns].T.tolist()):
            start = column * self.page_size
            if start >= context.length:
                break
            node = self._child(node, context.key(start, min(start + self.page_size, context.length)), pages[0])
            for pool, page in enumerate(pages):
                if page not in (NO_PAGE, node.pages[pool]):
                    self._set_page(node, pool, page)
        return node

    def add_snapshot(self, snapshot: Snapshot) -> None:
        assert snapshot.node.parent
        siblings = snapshot.node.parent.snapshots
        if snapshot.key in siblings:
            self._drop_snapshot(siblings[snapshot.key])
        siblings[snapshot.key] = snapshot
        self.snapshots[snapshot] = None
        if len(self.snapshots) > self.max_snapshots:
            # The latest prompt's stays, since more completions of its group may be waiting.
            latest = next((one for one in reversed(self.snapshots) if not one.once), None)
            self._drop_snapshot(next(one for one in self.snapshots if one is not latest))

    def evict(self, pool: int, page: int) -> None:
        """Forget a page. Without its page in the first pool, a node and all that follows it are of no use."""
        node = self._nodes[pool][page]
        if pool:
            self._set_page(node, pool, NO_PAGE)
        else:
            self._remove(node)

    def clear(self) -> None:
        for key in reversed(self.root.keys.copy()):
            self._remove(self.root.children[key])

    def _child(self, parent: Node, key: Key, page: int) -> Node:
        """Return the child for these tokens, which a sequence has in `page` of the first pool."""
        child = parent.children.get(key)
        shorter = self._nodes[0].get(page)  # the same page, from when the sequence had filled less of it
        if child:
            if shorter and shorter is not child:
                self._merge(shorter, child)
            return child
        if shorter:
            _unlink(shorter)
            shorter.key = key
        child = shorter or Node(parent, key, [NO_PAGE] * len(self.pools))
        parent.children[key] = child
        bisect.insort(parent.keys, key)
        return child

    def _merge(self, shorter: Node, longer: Node) -> None:
        """Remove a leaf whose tokens another node begins with. That node takes over its snapshots."""
        for snapshot in _snapshots_in(shorter):
            self.add_snapshot(replace(snapshot, node=longer))
        self._remove(shorter)

    def _set_page(self, node: Node, pool: int, page: int) -> None:
        if (old := node.pages[pool]) != NO_PAGE:
            del self._nodes[pool][old]
            self.pools[pool].forget(old)
        node.pages[pool] = page
        if page != NO_PAGE:
            self._nodes[pool][page] = node
            self.pools[pool].keep(page)

    def _remove(self, top: Node) -> None:
        """Remove a node with its descendants."""
        _unlink(top)
        for snapshot in _snapshots_in(top):
            self._drop_snapshot(snapshot)
        stack = [top]
        while stack:
            node = stack.pop()
            stack += node.children.values()
            for snapshot in list(node.snapshots.values()):
                self._drop_snapshot(snapshot)
            for pool in range(len(self.pools)):
                self._set_page(node, pool, NO_PAGE)
            node.children.clear()  # or it would be a cycle

    def _drop_snapshot(self, snapshot: Snapshot) -> None:
        assert snapshot.node.parent
        del snapshot.node.parent.snapshots[snapshot.key]
        del self.snapshots[snapshot]


def _unlink(node: Node) -> None:
    assert node.parent
    del node.parent.children[node.key]
    del node.parent.keys[bisect.bisect_left(node.parent.keys, node.key)]


def _snapshots_in(node: Node) -> list[Snapshot]:
    assert node.parent
    return [snapshot for snapshot in node.parent.snapshots.values() if snapshot.node is node]


def _closest_child(parent: Node, key: Key) -> tuple[Node | None, int]:
    """Return the child that begins with the most tokens of `key`, and how many. It is a neighbour in sorted order."""
    closest = None
    most = 0
    place = bisect.bisect_left(parent.keys, key)
    for neighbour in parent.keys[max(0, place - 1) : place + 1]:
        common = common_length(key, neighbour)
        if common > most:
            closest = parent.children[neighbour]
            most = common
    return closest, most
