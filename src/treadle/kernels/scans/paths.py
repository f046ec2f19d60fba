"""Running a function that has no state to hand on, on each sample of a pack with the prefix that it shares."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.kernels.layout import AttentionLayout


@dataclass(frozen=True)
class TokenSlice:
    """This rank's part of a pack's tokens under sequence parallelism. By default it is all of them."""

    index: int = 0
    ranks: int = 1
    all_gather: Callable[[Tensor], Tensor] = lambda x: x  # along the first dimension, and differentiable
    all_reduce: Callable[[Tensor], Tensor] = lambda x: x

    def span(self, layout: AttentionLayout) -> range:
        tokens = sum(layout.lengths) // self.ranks
        return range(self.index * tokens, (self.index + 1) * tokens)


ALL_TOKENS = TokenSlice()


def on_each_path(
    function: Callable[[list[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    layout: AttentionLayout,
    own: TokenSlice = ALL_TOKENS,
) -> list[Tensor]:
    """Run a causal function on the path from the root to each leaf. All inputs and outputs are [tokens, ...].

    A shared prefix is computed again on each of its paths. A rank runs only the paths that its own tokens need.
    """
    span = own.span(layout)
    starts = [0, *itertools.accumulate(layout.lengths)]
    wanted = [
        segment
        for segment, (start, end) in enumerate(itertools.pairwise(starts))
        if max(start, span.start) < min(end, span.stop)
    ]
    pieces = [_segments(own.all_gather(x), layout) for x in inputs]
    outputs: dict[int, Sequence[Tensor]] = {}
    for last in reversed(wanted):  # a child comes first, and its path gives its ancestors' outputs too
        if last in outputs:
            continue
        path = _path_to(last, layout)
        rows = [torch.cat([parts[i].to(x.dtype) for i in path]) for x, parts in zip(inputs, pieces, strict=True)]
        results = [result.split([layout.lengths[i] for i in path]) for result in function(rows)]
        outputs |= zip(path, zip(*results, strict=True), strict=True)
    first = span.start - starts[wanted[0]]
    by_output = zip(*(outputs[segment] for segment in wanted), strict=True)
    return [torch.cat(parts)[first : first + len(span)] for parts in by_output]


def _segments(x: Tensor, layout: AttentionLayout) -> list[Tensor]:
    """Split [tokens, ...] by segment. A shared prefix is put in fp32, since its paths' gradients add up in it."""
    widened = set(layout.parents) if x.requires_grad else set()
    return [part.float() if index in widened else part for index, part in enumerate(x.split(list(layout.lengths)))]


def _path_to(segment: int, layout: AttentionLayout) -> list[int]:
    path = [segment]
    while (parent := layout.parents[path[-1]]) is not None:
        path.append(parent)
    return path[::-1]
