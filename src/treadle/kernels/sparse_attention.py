"""Sparse attention, in which each query attends to a list of keys of its own. It is plain torch, for every device.

DeepSeek-V3.2 attends to the earlier tokens that an indexer has picked. DeepSeek-V4 attends to a sliding window of
tokens, and to compressed entries that each stand for a group of earlier tokens.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.attention import Attend, AttentionRule, eager_attention, repeat_kv
from treadle.kernels.gather import gather_rows
from treadle.kernels.keep import keep
from treadle.kernels.layout import AttentionLayout

TILE_ELEMENTS = {"cpu": 2**24}  # the most scores, or elements of gathered keys, in one tile, by device type
ACCELERATOR_TILE_ELEMENTS = 2**27
MOST_TILE_QUERIES = 1024
GATHER_COST = 128  # copying a key for one query takes about as long as this many heads take to score it in place


@dataclass(frozen=True, eq=False)
class SparseRule(AttentionRule):
    """The settings of one layer's sparse attention, with what its indexer and its compressor found.

    Without `entries`, `picks` selects among the tokens. With them, a query attends to the tokens of its window, and
    `picks` selects among the entries. Without `picks`, it attends to all that precede it.
    """

    picks: Tensor | None = None  # [tokens, picks], positions on the query's own path, or -1 for none
    entries: Tensor | None = None  # [entries, head size], those of each segment's path. Each is a key and its value
    rate: int = 1  # the tokens that one entry stands for


def entries_per_token(rule: AttentionRule) -> float:
    """Return how many compressed entries a layer makes of one token."""
    return 1 / rule.rate if isinstance(rule, SparseRule) and rule.entries is not None else 0


def with_sparse(attend: Attend) -> Attend:
    """Wrap an attention back end, so that the calls with a `SparseRule` go to `sparse_attention` instead."""

    def dispatch(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
        if isinstance(rule, SparseRule):
            return sparse_attention(query, key, value, layout, rule)
        return attend(query, key, value, layout, rule)

    return dispatch


def sparse_attention(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: SparseRule) -> Tensor:
    """Attend a tile of queries at a time. No score is saved: the backward pass computes each tile again."""
    tiles = list(tiles_of(layout, rule, query, key))
    entries = None if rule.entries is None else rule.entries.to(value.dtype)
    inputs = query, layout.along_paths(key), layout.along_paths(value), entries, rule.sinks, rule.picks
    rule = dataclasses.replace(rule, entries=None, sinks=None, picks=None)  # autograd must see them as inputs
    if rule.dropout:  # a recomputation would have to draw the same random numbers
        return torch.cat([_attend_tile(tile, rule, *tile.cut(inputs)) for tile in tiles])
    return keep(_Recomputed.apply, tiles, rule, *inputs)


@dataclass(frozen=True)
class Tile:
    """Some consecutive queries of one segment, and the keys and entries that they can reach."""

    queries: slice
    keys: slice  # they end with the last query's own
    entries: slice
    end: int  # the position after the last query, on its path
    gathers: bool  # whether each query gets a copy of its own keys, instead of a mask over all

    def cut(self, inputs: Sequence[Tensor | None]) -> list[Any]:
        """Return this tile's part of the queries, keys, values, entries, sinks and picks."""
        parts = self.queries, self.keys, self.keys, self.entries, slice(None), self.queries
        return [None if tensor is None else tensor[part] for tensor, part in zip(inputs, parts, strict=True)]


def tile_elements(device: torch.device) -> int:
    """Return the size of the largest temporary tensor that a tile may have."""
    return TILE_ELEMENTS.get(device.type, ACCELERATOR_TILE_ELEMENTS)


def tiles_of(layout: AttentionLayout, rule: SparseRule, query: Tensor, key: Tensor) -> Iterator[Tile]:
    """Cut each segment's queries into tiles."""
    query_end = 0
    first_key = 0
    first_entry = 0
    for length, path_length in zip(layout.lengths, layout.key_lengths, strict=True):
        query_end += length
        first_query = query_end - path_length  # where the path would begin among the queries
        rows, gathers = _tiling(path_length, rule, query, key)
        for start in range(path_length - length, path_length, rows):
            end = min(start + rows, path_length)
            window_start = max(0, start + 1 - rule.window) if rule.window else 0
            yield Tile(
                queries=slice(first_query + start, first_query + end),
                keys=slice(first_key + window_start, first_key + end),
                entries=slice(first_entry, first_entry + end // rule.rate),
                end=end,
                gathers=gathers,
            )
        first_key += path_length
        first_entry += path_length // rule.rate


def _tiling(path_length: int, rule: SparseRule, query: Tensor, key: Tensor) -> tuple[int, bool]:
    """Return the queries in each tile of a path, and whether gathering their keys is faster than masking."""
    _, heads, size = query.shape
    key_heads = key.shape[1]
    window = min(rule.window or path_length, path_length)
    reachable = window if rule.entries is None else window + path_length // rule.rate
    attended = reachable
    if rule.picks is not None:
        attended = rule.picks.shape[1] if rule.entries is None else rule.picks.shape[1] + window
    gathers = attended * (heads + GATHER_COST * key_heads) < reachable * heads
    if gathers:
        elements = attended * max(heads, key_heads * size)
    elif _is_fusable(rule) and query.device.type != "cpu":  # SDPA holds the mask, and no scores
        elements = reachable
    else:
        elements = reachable * heads
    most_rows = min(MOST_TILE_QUERIES, max(2 * window, 64))  # more would mostly score keys outside the window
    return min(most_rows, max(1, tile_elements(query.device) // elements)), gathers


def _is_fusable(rule: AttentionRule) -> bool:
    return not rule.cap and rule.sinks is None


def _attend_tile(
    tile: Tile,
    rule: SparseRule,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    entries: Tensor | None,
    sinks: Tensor | None,
    picks: Tensor | None,
) -> Tensor:
    rule = dataclasses.replace(rule, sinks=sinks)
    positions = torch.arange(tile.end - len(query), tile.end, device=query.device)
    if entries is None and picks is not None:
        indices = picks.long()
    else:
        indices = window_indices(positions, min(rule.window or tile.end, tile.end))
    indices = indices - (tile.end - len(key))  # from positions on the path to rows of `key`
    if entries is not None:
        picked = entry_indices(positions, picks, len(entries), rule.rate)
        indices = torch.cat([indices, torch.where(picked < 0, -1, picked + len(key))], 1)
        entries = entries[:, None].expand(-1, key.shape[1], -1)
        key = torch.cat([key, entries])
        value = torch.cat([value, entries])
    if not tile.gathers:
        return _attend_masked(query, key, value, indices, rule)
    rows = indices.clamp(min=0).flatten()
    key = gather_rows(key, rows).unflatten(0, indices.shape)
    value = gather_rows(value, rows).unflatten(0, indices.shape)
    return attend_gathered(query, key, value, indices >= 0, rule)


def window_indices(positions: Tensor, window: int) -> Tensor:
    """Return the positions in each query's window, [queries, window]. Those before the path's start are negative."""
    return positions[:, None] - torch.arange(window, device=positions.device)


def entry_indices(positions: Tensor, picks: Tensor | None, count: int, rate: int) -> Tensor:
    """Return the entries that each query attends to, or -1: its picks, or else all whose tokens it has seen."""
    if picks is not None:
        return picks.long()
    entries = torch.arange(count, device=positions.device)
    return torch.where(entries < (positions[:, None] + 1) // rate, entries, -1)


def attend_gathered(query: Tensor, key: Tensor, value: Tensor, valid: Tensor, rule: AttentionRule) -> Tensor:
    """Attend to each query's own keys and values, [queries, keys, heads, size], where `valid`, [queries, keys]."""
    key_heads = key.shape[2]
    grouped = query.unflatten(1, (key_heads, -1))  # heads that share keys take the place of a sequence
    mask = valid[:, None, None]
    with torch.autocast(query.device.type, enabled=False):
        output = eager_attention(grouped, key.transpose(1, 2), value.transpose(1, 2), mask, rule, (key_heads, -1))
    return output.flatten(1, 2)


def _attend_masked(query: Tensor, key: Tensor, value: Tensor, indices: Tensor, rule: AttentionRule) -> Tensor:
    """Score every key, and mask all but the rows in `indices`, [queries, any]. A negative index is none."""
    mask = indices.new_zeros(len(query), 1 + len(key), dtype=torch.bool)
    mask = mask.scatter_(1, indices.clamp(min=-1) + 1, True)[:, 1:].contiguous()
    q, k, v = (repeat_kv(tensor, query.shape[1]).transpose(0, 1)[None] for tensor in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        if _is_fusable(rule):
            output = F.scaled_dot_product_attention(q, k, v, mask, rule.dropout, scale=rule.scale)
        else:
            output = eager_attention(q, k, v, mask, rule, (-1, 1))
    return output[0].transpose(0, 1)


class _Recomputed(torch.autograd.Function):
    """Sparse attention that saves only its inputs. The gradients that several tiles add to are summed in fp32."""

    @staticmethod
    def forward(ctx: Any, tiles: list[Tile], rule: SparseRule, *inputs: Any) -> Tensor:
        ctx.tiles = tiles
        ctx.rule = rule
        ctx.save_for_backward(*inputs)
        query, _, value, *_ = inputs
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for tile in tiles:
            output[tile.queries] = _attend_tile(tile, rule, *tile.cut(inputs))
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        sums: list[Tensor | None] = [None] * len(inputs)
        for index in wanted:  # each query is in just one tile
            sums[index] = torch.zeros_like(inputs[index], dtype=None if index == 0 else torch.float32)
        for tile in ctx.tiles:
            parts = tile.cut(inputs)
            for index in wanted:
                parts[index] = parts[index].detach().requires_grad_()
            with torch.enable_grad():
                output = _attend_tile(tile, ctx.rule, *parts)
            grads = torch.autograd.grad(output, [parts[index] for index in wanted], grad_output[tile.queries])
            places = tile.cut(sums)
            for index, grad in zip(wanted, grads, strict=True):
                places[index].add_(grad)
        return None, None, *sums  # autograd casts each to its input's dtype
