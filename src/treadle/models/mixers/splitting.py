"""Splitting a scan by heads: over the ranks under sequence parallelism, and into groups under tiled recomputation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from treadle.kernels.attention import repeat_kv
from treadle.kernels.scans.paths import ALL_TOKENS, TokenSlice
from treadle.models.tiling.tiles import TiledFunction, TokenDims


@dataclass(frozen=True)
class SequenceSplit:
    """This rank's tokens, and Ulysses' all-to-alls of [tokens, heads, size]: to its heads of all tokens, and back."""

    own: TokenSlice = ALL_TOKENS
    to_heads: Callable[[Tensor], Tensor] = lambda x: x
    to_tokens: Callable[[Tensor], Tensor] = lambda x: x


def over_ranks(
    scan: Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor],
    activations: Sequence[Tensor],
    weights: Sequence[Tensor],
    split: SequenceSplit,
) -> Tensor:
    """Run a scan of all tokens on this rank's share of the heads, or on all heads if the ranks do not divide them."""
    own = split.own
    if own.ranks == 1:
        return scan(activations, weights)
    if _heads(activations) % own.ranks:
        return scan([own.all_gather(x) for x in activations], weights).chunk(own.ranks)[own.index]
    own_weights = [weight.chunk(own.ranks)[own.index] for weight in weights]
    return split.to_tokens(scan([split.to_heads(x) for x in activations], own_weights))


def in_groups(
    scan: Callable[..., Tensor], activations: Sequence[Tensor], weights: Sequence[Tensor], most_groups: int
) -> Tensor:
    """Run a scan on a group of heads at a time, saving only its inputs. Unlike tokens, heads are independent."""
    heads = _heads(activations)
    groups = max(count for count in range(1, most_groups + 1) if heads % count == 0)
    if groups == 1:
        return scan(*activations, *weights)
    activations = [repeat_kv(x, math.lcm(groups, x.shape[1])) if x.shape[1] < heads else x for x in activations]
    dims = (1,) * len(activations) + (0,) * len(weights)

    def on_group(group: Sequence[Tensor]) -> list[Tensor]:
        return [scan(*(x.squeeze(dim) for x, dim in zip(group, dims, strict=True)))[:, None]]

    grouped = [x.unflatten(dim, (groups, -1)) for x, dim in zip((*activations, *weights), dims, strict=True)]
    return TiledFunction(on_group, nn.Module(), TokenDims(dims, (1,)), groups)(grouped)[0].flatten(1, 2)


def _heads(activations: Sequence[Tensor]) -> int:
    return max(x.shape[1] for x in activations)
