"""Two-way spans on kernels that are either causal or not, as flash attention and SDPA are.

The causal kernel runs on the whole pack. The spans' queries then run again without causality, on the keys up to the
end of their span, and replace their first results.
"""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.kernels.gather import gather_rows
from treadle.kernels.layout import AttentionLayout, indices_in

# The spans share one call if that copies each key at most this often, on average. Otherwise each span is a call of its
# own on a view of the keys, so that memory stays linear in a sample with many images.
MOST_COPIES = 6

# Takes queries, the keys and values along the layout's paths, and the layout.
Kernel = Callable[[Tensor, Tensor, Tensor, AttentionLayout], Tensor]


@dataclass(frozen=True)
class _Call:
    """One call of the kernel without causality."""

    layout: AttentionLayout
    keys: Tensor | slice  # its keys among those along the pack's paths

    def take(self, keys: Tensor) -> Tensor:
        return keys[self.keys] if isinstance(self.keys, slice) else gather_rows(keys, self.keys)


def attend_both_ways(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, window: int | None
) -> Tensor:
    """Run `kernel` on a layout that may have two-way spans. Keys and values are laid along the layout's paths."""
    result = kernel(query, key, value, layout)
    if not layout.two_way or layout.blocks is not None:
        return result
    tokens = layout.cached("two-way tokens", lambda: indices_in(layout.two_way, query.device))
    calls = layout.cached(("two-way calls", window), lambda: _calls(layout, window))
    queries = query.index_select(0, tokens).split([sum(call.layout.lengths) for call in calls])
    results = [kernel(q, call.take(key), call.take(value), call.layout) for q, call in zip(queries, calls, strict=True)]
    return result.index_copy(0, tokens, torch.cat(results))


def _calls(layout: AttentionLayout, window: int | None) -> list[_Call]:
    device = layout.bounds.device
    lengths = list(map(len, layout.two_way))
    reaches = _reaches(layout, window)
    key_lengths = list(map(len, reaches))
    if sum(key_lengths) <= MOST_COPIES * sum(layout.key_lengths):
        return [_Call(AttentionLayout.of_runs(lengths, key_lengths, device, causal=False), indices_in(reaches, device))]
    return [
        _Call(AttentionLayout.of_runs([length], [len(reach)], device, causal=False), slice(reach.start, reach.stop))
        for length, reach in zip(lengths, reaches, strict=True)
    ]


def _reaches(layout: AttentionLayout, window: int | None) -> list[range]:
    """Return the keys that each span attends to, as indices into `layout.along_paths(keys)`."""
    bounds = [0, *itertools.accumulate(layout.lengths)]
    key_bounds = [0, *itertools.accumulate(layout.key_lengths)]
    reaches = []
    for span in layout.two_way:
        next_segment = bisect.bisect_right(bounds, span.start)
        shift = key_bounds[next_segment] - bounds[next_segment]  # from a token's index to that of its own key
        first = key_bounds[next_segment - 1]
        if window:
            first = max(first, span.start + shift + 1 - window)
        reaches.append(range(first, span.stop + shift))
    return reaches
