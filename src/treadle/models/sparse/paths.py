"""Running indexers and compressors along the paths of a pack, so that no token meets those of another sample."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.keep import keep
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans.paths import TokenSlice
from treadle.kernels.sparse_attention import tile_elements
from treadle.models.sparse.modules import Call, Entries, budget_of, dense_length


class History(Protocol):
    """Runs the indexers and compressors of one forward pass against the earlier tokens of each sample."""

    def compress(self, call: Call) -> Tensor:
        """Return a compressor's entries, as the attention of this forward pass takes them."""

    def pick(self, call: Call, rate: int) -> Tensor | None:
        """Return an indexer's picks among entries of `rate` tokens, [tokens, picks], or None if it picks them all."""


def _on_all_tokens(call: Call, own: TokenSlice) -> Call:
    """Return a call on this rank's tokens as the call on all of the pack's."""
    return call if own.ranks == 1 else call.mapped(lambda tensor: own.all_gather(tensor[0])[None])


@dataclass(frozen=True)
class PackHistory:
    """The `History` of a pack, in which a segment's earlier tokens are those of its ancestors.

    Under sequence parallelism every rank makes all the entries, which takes linear time. They share out the scoring.
    """

    layout: AttentionLayout
    own: TokenSlice

    def compress(self, call: Call) -> Tensor:
        return joined(entries_along_paths(_on_all_tokens(call, self.own), self.layout))

    def pick(self, call: Call, rate: int) -> Tensor | None:
        if max(self.layout.key_lengths) <= dense_length(call.module, rate):
            return None
        return keep(self._score, call)

    @torch.no_grad()
    def _score(self, call: Call) -> Tensor:
        call = _on_all_tokens(call, self.own)
        return picks_along_paths(call, self.layout, entries_along_paths(call, self.layout), self.own)


def entries_along_paths(call: Call, layout: AttentionLayout, tails: Sequence[Tensor | None] = ()) -> list[Entries]:
    """Return the finished entries of each segment's whole path.

    A root may follow tokens that are not in the pack. It then continues from its tail, and has only its own entries.
    """
    counts = torch.arange(max(layout.key_lengths) + 1, device=call.hidden_states.device)[None]
    paths: list[Entries] = []
    for index, segment in enumerate(call.split(layout.lengths)):
        end = layout.key_lengths[index]
        start = end - layout.lengths[index]
        parent = layout.parents[index]
        tail = tails[index] if tails else None
        new = segment.entries(counts[:, start : end + 1], tail if parent is None else paths[parent].tail)
        values = new.values[:, : end // new.rate - start // new.rate]
        if values.requires_grad:  # the gradients that a shared prefix gets from its samples are summed in fp32
            values = values.float()
        if parent is not None:
            values = torch.cat([paths[parent].values, values], 1)
        paths.append(Entries(values, new.tail, new.rate))
    return paths


def joined(paths: Sequence[Entries]) -> Tensor:
    """Lay the entries of all paths end to end, as [entries, size]."""
    return torch.cat([path.values[0] for path in paths])


def picks_along_paths(call: Call, layout: AttentionLayout, paths: Sequence[Entries], own: TokenSlice) -> Tensor:
    """Return an indexer's picks for all of a pack's tokens, [tokens, picks], given its entries of each path."""
    device = call.hidden_states.device
    counts = torch.arange(max(layout.key_lengths) + 1, device=device)[None]
    rate = paths[0].rate
    width = budget_of(call.module) + rate - 1  # some indexers add the tokens of the unfinished group
    picks = torch.zeros(sum(layout.lengths), width, dtype=torch.int32, device=device)
    tiles = query_tiles(layout, _heads_of(call), rate, device)
    for segment, queries, end in itertools.islice(tiles, own.index, None, own.ranks):
        keys = paths[segment].values[:, : end // rate]
        found = call.narrowed(queries.start, len(queries)).picks(counts[:, : end + 1], keys)[0]
        picks[queries.start : queries.stop] = F.pad(found, (0, width - found.shape[1]), value=-1)
    return own.all_reduce(picks)


class QueryTile(NamedTuple):
    """Some consecutive tokens of one segment, which an indexer scores at once."""

    segment: int
    queries: range  # in the pack
    end: int  # the position after the last of them, on their path


def query_tiles(layout: AttentionLayout, heads: int, rate: int, device: torch.device) -> Iterator[QueryTile]:
    """Cut each segment into tiles, whose scores for `heads` heads and each entry of the path fit a tile's size."""
    stop = 0
    for segment, (length, path_length) in enumerate(zip(layout.lengths, layout.key_lengths, strict=True)):
        stop += length
        rows = max(1, tile_elements(device) // (heads * max(1, path_length // rate)))
        for start in range(stop - length, stop, rows):
            queries = range(start, min(start + rows, stop))
            yield QueryTile(segment, queries, path_length - (stop - queries.stop))


def _heads_of(call: Call) -> int:
    return max(getattr(call.module, name, 1) for name in ("n_heads", "num_heads", "index_n_heads"))
