"""Paged attention in Triton, after Flash-Decoding.

A program attends to one split of a sequence's keys, for all the query heads that share them. A second kernel merges the
splits. There are as many as fill the GPU, so one long sequence uses all of it.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels.attention import AttentionRule

PROGRAMS_PER_PROCESSOR = 4
MIN_SPLIT = 128  # tokens
MAX_SPLITS = 64
TILE_BYTES = 1 << 15  # of the keys and values that a program holds at a time
MIN_DOT = 16  # the least size of each dimension in `tl.dot`


@triton.jit
def split_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    partials: tl.tensor,
    logsumexps: tl.tensor,
    table_width: tl.int64,
    scale: tl.float32,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write one split's outputs, and the logsumexp of its scores. An empty split gives 0 and -inf."""
    index = tl.program_id(0).to(tl.int64)
    split = tl.program_id(1).to(tl.int64)
    splits = tl.num_programs(1).to(tl.int64)
    sequence = index // KEY_HEADS
    length = tl.load(lengths + sequence).to(tl.int64)
    if CHUNK:
        first = tl.maximum(length - 1, 0) // CHUNK * CHUNK
    elif WINDOW:
        first = tl.maximum(length - WINDOW, 0)
    else:
        first = 0 * length
    share = tl.cdiv(length - first, splits * TILE) * TILE
    start = first + split * share
    end = tl.minimum(start + share, length)

    members = tl.arange(0, PADDED_GROUP)
    heads = index * GROUP + members
    key_dims = tl.arange(0, PADDED_KEY)[None, :]
    value_dims = tl.arange(0, PADDED_VALUE)[None, :]
    is_head = members[:, None] < GROUP
    q = tl.load(query + heads[:, None] * KEY_SIZE + key_dims, mask=is_head & (key_dims < KEY_SIZE), other=0.0)
    maxima = tl.full((PADDED_GROUP,), float("-inf"), tl.float32)
    totals = tl.zeros((PADDED_GROUP,), tl.float32)
    sums = tl.zeros((PADDED_GROUP, PADDED_VALUE), tl.float32)
    for tile in range(start, end, TILE):
        places = tile + tl.arange(0, TILE).to(tl.int64)
        inside = places < end
        pages = tl.load(table + sequence * table_width + places // PAGE_SIZE, mask=inside, other=0).to(tl.int64)
        rows = ((pages * KEY_HEADS + index % KEY_HEADS) * PAGE_SIZE + places % PAGE_SIZE)[:, None]
        k = tl.load(keys + rows * KEY_SIZE + key_dims, mask=inside[:, None] & (key_dims < KEY_SIZE), other=0.0)
        v = tl.load(
            values + rows * VALUE_SIZE + value_dims, mask=inside[:, None] & (value_dims < VALUE_SIZE), other=0.0
        )
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)  # tanh
        scores = tl.where(inside[None, :], scores, float("-inf"))
        largest = tl.maximum(maxima, tl.max(scores, 1))
        rescale = tl.exp(maxima - largest)
        weights = tl.exp(scores - largest[:, None])
        totals = totals * rescale + tl.sum(weights, 1)
        sums = sums * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        maxima = largest

    totals = tl.where(start < end, totals, 1.0)
    at = heads * splits + split
    tl.store(logsumexps + at, maxima + tl.log(totals), mask=members < GROUP)
    outputs = sums / totals[:, None]
    tl.store(partials + at[:, None] * VALUE_SIZE + value_dims, outputs, mask=is_head & (value_dims < VALUE_SIZE))


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    partials: tl.tensor,
    logsumexps: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    splits: tl.int64,
    SINKS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Weigh the splits of one head of one sequence by their shares of the softmax. Only SINKS reads `sinks`."""
    head = tl.program_id(0).to(tl.int64)
    numbers = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, PADDED_VALUE)
    at = head * splits + numbers
    logsumexp = tl.load(logsumexps + at, mask=numbers < splits, other=float("-inf"))
    largest = tl.maximum(tl.max(logsumexp), -1e30)  # finite also for a length of 0
    weights = tl.exp(logsumexp - largest)
    total = tl.maximum(tl.sum(weights), 1.0)
    if SINKS:
        total += tl.exp(tl.minimum(tl.load(sinks + head % HEADS).to(tl.float32) - largest, 80.0))
    inside = (numbers[:, None] < splits) & (dims[None, :] < VALUE_SIZE)
    outputs = tl.load(partials + at[:, None] * VALUE_SIZE + dims[None, :], mask=inside, other=0.0)
    tl.store(out + head * VALUE_SIZE + dims, tl.sum(outputs * weights[:, None], 0) / total, mask=dims < VALUE_SIZE)


def paged_attention(
    query: Tensor, key_pages: Tensor, value_pages: Tensor, table: Tensor, lengths: Tensor, rule: AttentionRule
) -> Tensor:
    sequences, heads, key_size = query.shape
    _, key_heads, page_size, value_size = value_pages.shape
    group = heads // key_heads
    padded = [max(MIN_DOT, triton.next_power_of_2(size)) for size in (group, key_size, value_size)]
    tile = min(64, max(MIN_DOT, TILE_BYTES // (2 * max(padded[1:]) * query.itemsize)))
    # The lengths are on the device, so the table's width stands in for the longest.
    capacity = table.shape[1] * page_size
    most_splits = min(MAX_SPLITS, triton.cdiv(min(capacity, rule.reach or capacity), MIN_SPLIT))
    splits = min(most_splits, triton.cdiv(_programs_to_fill(query.device), sequences * key_heads))

    partials = query.new_empty(sequences, heads, splits, value_size, dtype=torch.float32)
    logsumexps = query.new_empty(sequences, heads, splits, dtype=torch.float32)
    out = query.new_empty(sequences, heads, value_size)
    sinks = logsumexps if rule.sinks is None else rule.sinks.contiguous()
    tensors = query, key_pages, value_pages, table, lengths, partials, logsumexps
    settings = rule.scale, float(rule.cap or 0), rule.window or 0, rule.chunk or 0
    sizes = key_heads, group, key_size, value_size, page_size, *padded, tile
    merged_sizes = heads, value_size, padded[2], MAX_SPLITS
    with torch.cuda.device_of(query):
        split_kernel[sequences * key_heads, splits](*tensors, table.shape[1], *settings, *sizes, num_stages=2)
        merge_kernel[sequences * heads,](
            partials, logsumexps, sinks, out, splits, rule.sinks is not None, *merged_sizes
        )
    return out


@functools.cache
def _programs_to_fill(device: torch.device) -> int:
    """Return how many programs keep a GPU busy. In Triton's interpreter the device is the CPU."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8
    return PROGRAMS_PER_PROCESSOR * processors
