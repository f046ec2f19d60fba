"""The short causal convolution of each channel, in which a token sees the few tokens before it on its path."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans.paths import ALL_TOKENS, TokenSlice


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor, layout: AttentionLayout, silu: bool, own: TokenSlice = ALL_TOKENS
) -> Tensor:
    """Convolve [tokens, channels] with filters of [channels, width], add the bias, and apply SiLU if asked."""
    reach = weight.shape[1] - 1

    def on_row(row: Tensor) -> Tensor:
        # As an image with its channels last, which the tokens already are. `conv1d` would transpose them and back.
        image = row[None, None].permute(0, 3, 1, 2)
        filters = weight[:, None, None].to(row.dtype)
        output = F.conv2d(image, filters, bias.to(row.dtype), padding=(0, reach), groups=len(weight))
        return output.permute(0, 2, 3, 1).flatten(0, 2)

    output = convolve(on_row, x, layout, reach, own)
    return F.silu(output) if silu else output


class _Piece(NamedTuple):
    """The part of a segment that one rank holds."""

    rank: int
    length: int
    previous: int | None  # the piece before it on its path


def convolve(
    on_row: Callable[[Tensor], Tensor], x: Tensor, layout: AttentionLayout, reach: int, own: TokenSlice = ALL_TOKENS
) -> Tensor:
    """Apply a causal convolution of one row to a pack, [tokens, channels]. A token sees `reach` tokens before it.

    It is one call, on a row in which each segment comes after those tokens, or after zeros if it is a root. Any outputs
    past the end of the row are dropped. Under sequence parallelism the ranks exchange only those few tokens.
    """
    pieces = _pieces(layout, len(x))
    held = [index for index, piece in enumerate(pieces) if piece.rank == own.index]
    tokens = dict(zip(held, x.split([pieces[index].length for index in held]), strict=True))
    ends, received = _ends(tokens, pieces, reach, own)

    # The `reach` tokens up to the end of a piece, in fp32, since the gradients of all its children add up there.
    tails: dict[int | None, Tensor] = {None: x.new_zeros(reach, x.shape[1])}
    for index, end in sorted(ends.items()):
        tails[index] = torch.cat([tails[pieces[index].previous][len(end) :], end]).float()

    row = []
    for index in held:
        row += [tails[pieces[index].previous].to(x.dtype), tokens[index]]
    lengths = [len(part) for part in row]
    # With none of what it received, a rank would miss the exchange in the backward pass.
    output = on_row(torch.cat([*row, received[:0]]))
    return torch.cat(output.split([*lengths, len(output) - sum(lengths)])[1::2])


def _pieces(layout: AttentionLayout, rank_tokens: int) -> list[_Piece]:
    """Cut the segments where one rank's tokens end and the next rank's begin."""
    pieces: list[_Piece] = []
    last_pieces: dict[int | None, int | None] = {None: None}  # by segment
    start = 0
    for segment, (length, parent) in enumerate(zip(layout.lengths, layout.parents, strict=True)):
        previous = last_pieces[parent]
        end = start + length
        while start < end:
            rank = start // rank_tokens
            stop = min(end, (rank + 1) * rank_tokens)
            pieces.append(_Piece(rank, stop - start, previous))
            previous = len(pieces) - 1
            start = stop
        last_pieces[segment] = previous
    return pieces


def _ends(
    tokens: dict[int, Tensor], pieces: list[_Piece], reach: int, own: TokenSlice
) -> tuple[dict[int, Tensor], Tensor]:
    """Return the last `reach` tokens of each piece that another follows, on any rank, and their common tensor."""
    followed = sorted({piece.previous for piece in pieces if piece.previous is not None})
    by_rank = [[index for index in followed if pieces[index].rank == rank] for rank in range(own.ranks)]
    sizes = [[min(reach, pieces[index].length) for index in indices] for indices in by_rank]
    most = max(map(sum, sizes))
    sent = [tokens[index][max(0, pieces[index].length - reach) :] for index in by_rank[own.index]]
    some = next(iter(tokens.values()))
    if not followed:
        return {}, some.new_empty(0, some.shape[1])
    # `some[:0]` makes it need a gradient on every rank alike.
    received = own.all_gather(F.pad(torch.cat([some[:0], *sent]), (0, 0, 0, most - sum(sizes[own.index]))))
    ends: dict[int, Tensor] = {}
    for indices, lengths, block in zip(by_rank, sizes, received.tensor_split(own.ranks), strict=True):
        ends |= zip(indices, block[: sum(lengths)].split(lengths), strict=True)
    return ends, received
