"""Running recurrences and causal convolutions on a pack, whose segments form a forest (see `AttentionLayout`).

A root starts from an empty state, and a child from the state in which its parent ends. So a shared prefix is computed
once, and gradients flow back into it from all its children.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from treadle.kernels.layout import AttentionLayout

# Takes inputs of [rows, tokens, ...], the rows' first states (None if all are empty), and whether their last states are
# wanted. Returns the output and those last states. A token whose inputs are all zero must leave the state as it is.
Recurrence = Callable[[Sequence[Tensor], Tensor | None, bool], tuple[Tensor, Tensor | None]]


def convolve(convolution: Callable[[Tensor], Tensor], x: Tensor, layout: AttentionLayout, reach: int) -> Tensor:
    """Apply a causal convolution to [tokens, channels], in which a token sees the `reach` tokens before it on its path.

    It is one call, on a row in which each segment comes after those tokens, or after zeros if it is a root.
    """
    has_children = set(layout.parents)
    before_root = x.new_zeros(reach, x.shape[1])
    tails: dict[int, Tensor] = {}  # in fp32, since the gradients of all of a segment's children add up in its tail
    pieces = []
    for index, (own, parent) in enumerate(zip(x.split(list(layout.lengths)), layout.parents, strict=True)):
        before = before_root if parent is None else tails[parent].to(x.dtype)
        pieces += [before, own]
        if index in has_children:
            last = own[max(0, len(own) - reach) :]
            tails[index] = torch.cat([before[len(last) :], last]).float()
    outputs = convolution(torch.cat(pieces)).split([len(piece) for piece in pieces])
    return torch.cat(outputs[1::2])


def scan(recurrence: Recurrence, inputs: Sequence[Tensor], layout: AttentionLayout, chunk: int) -> Tensor:
    """Run a recurrence on inputs of [tokens, ...]. `chunk` is the multiple to which its kernel pads a row anyway."""
    segments = [x.split(list(layout.lengths)) for x in inputs]
    has_children = set(layout.parents)
    states: dict[int | None, Tensor] = {}
    outputs: dict[int, Tensor] = {}
    for batch in _batches(layout, chunk):
        rows = [pad_sequence([pieces[index] for index in batch], batch_first=True) for pieces in segments]
        first_states = _stacked([states.get(layout.parents[index]) for index in batch])
        output, last_states = recurrence(rows, first_states, batch[0] in has_children)
        outputs |= {index: row[: layout.lengths[index]] for index, row in zip(batch, output.unbind(), strict=True)}
        if last_states is not None:
            states |= dict(zip(batch, last_states.unbind(), strict=True))
    return torch.cat([outputs[index] for index in range(len(layout.lengths))])


def _batches(layout: AttentionLayout, chunk: int) -> Iterator[list[int]]:
    """Yield the segments that run together: those with children a level at a time, and then all the leaves.

    The lengths in a batch are within a factor of two, which bounds the padding.
    """
    has_children = set(layout.parents)
    depths: list[int] = []
    batches = defaultdict(list)
    for index, (length, parent) in enumerate(zip(layout.lengths, layout.parents, strict=True)):
        depths.append(0 if parent is None else depths[parent] + 1)
        level = depths[index] if index in has_children else len(layout.lengths)
        batches[level, ((length - 1) // chunk).bit_length()].append(index)
    for key in sorted(batches):
        yield batches[key]


def _stacked(states: Sequence[Tensor | None]) -> Tensor | None:
    """Stack the rows' first states, with zeros for the roots. Returns None if all are roots."""
    known = next((state for state in states if state is not None), None)
    if known is None:
        return None
    empty = torch.zeros_like(known)
    return torch.stack([empty if state is None else state for state in states])
