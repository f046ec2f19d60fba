"""Ulysses sequence parallelism.

Each rank holds a slice of the tokens. Around attention, an all-to-all trades that for all tokens and a slice of the
heads.
"""

import dataclasses
import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.kernels.attention import Attend, AttentionRule, repeat_kv
from treadle.kernels.head import Head, Scores, TokenLoss
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans.paths import TokenSlice
from treadle.models.mixers.packing import mixers_of
from treadle.models.mixers.splitting import SequenceSplit
from treadle.models.sparse.modules import sparse_attention_of
from treadle.models.sparse.packing import parts_of
from treadle.models.stock import Model
from treadle.parallel.collectives import all_reduce, all_to_all
from treadle.parallel.mesh import Axis


def _scatter_heads(axis: Axis, x: Tensor) -> Tensor:
    """Turn [tokens / ranks, heads, size] into [tokens, heads / ranks, size]."""
    # Key-value heads are repeated until every rank gets some. Each copy goes to the rank of the queries that use it.
    x = repeat_kv(x, math.lcm(axis.size, x.shape[1]))
    return all_to_all(x.unflatten(1, (axis.size, -1)).transpose(0, 1), axis).flatten(0, 1)


def _gather_heads(axis: Axis, x: Tensor) -> Tensor:
    """Turn [tokens, heads / ranks, size] into [tokens / ranks, heads, size]."""
    return all_to_all(x.unflatten(0, (axis.size, -1)), axis).transpose(0, 1).flatten(1, 2)


def all_gather_tokens(axis: Axis, x: Tensor) -> Tensor:
    """Turn [tokens / ranks, ...] into [tokens, ...]. The backward pass sums the ranks' gradients."""
    return all_to_all(x.expand(axis.size, *x.shape), axis).flatten(0, 1)


def _own_tokens(axis: Axis) -> TokenSlice:
    return TokenSlice(axis.index, axis.size, partial(all_gather_tokens, axis), partial(all_reduce, axis=axis))


def split_mixers(model: Model, axis: Axis) -> None:
    """Give the model's mixers the same all-to-alls as attention has, and an all-gather where heads cannot be split."""
    own = _own_tokens(axis)
    for mixer in mixers_of(model).values():
        mixer.split = SequenceSplit(own, partial(_scatter_heads, axis), partial(_gather_heads, axis))


def split_sparse(model: Model, axis: Axis) -> None:
    """Let the indexers and compressors of sparse attention reach the other ranks' tokens."""
    for attention in sparse_attention_of(model):
        for part in parts_of(attention):
            vars(part)["treadle_tokens"] = _own_tokens(axis)


def with_ulysses(attend: Attend, axis: Axis) -> Attend:
    """Wrap an attention back end in Ulysses' all-to-alls."""

    def ulysses(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
        if rule.sinks is not None:
            rule = dataclasses.replace(rule, sinks=rule.sinks.chunk(axis.size)[axis.index])
        query, key, value = (_scatter_heads(axis, tensor) for tensor in (query, key, value))
        return _gather_heads(axis, attend(query, key, value, layout, rule))

    return ulysses


@dataclasses.dataclass(frozen=True)
class SequenceParallelHead:
    """The `Head` of a whole pack, made from each rank's head of its slice. With it, an objective never sees slices."""

    head: Head
    pack: Pack
    axis: Axis

    def scores(self, temperature: float = 1.0) -> Scores:
        local = torch.stack(list(vars(self.head.scores(temperature)).values()))
        target_slice = self.pack.target_slice
        return Scores(
            *all_reduce(F.pad(local, (target_slice.start, len(self.pack.weights) - target_slice.stop)), self.axis)
        )

    def cross_entropy(self, weights: Tensor) -> Tensor:
        return all_reduce(self.head.cross_entropy(weights[self.pack.target_slice]), self.axis)

    def sums(self, loss: TokenLoss, weights: Tensor, frozen: Head | None = None) -> dict[str, Tensor]:
        local = self.head.sums(loss, weights[self.pack.target_slice], frozen)
        return dict(zip(local, all_reduce(torch.stack(list(local.values())), self.axis), strict=True))

    def logits(self, rows: slice) -> Tensor:
        return self.head.logits(rows)

    def recording(self, log_probs: Tensor) -> Head:
        return dataclasses.replace(self, head=self.head.recording(log_probs[self.pack.target_slice]))

    def detached(self, like: Head | None) -> Head:
        return dataclasses.replace(
            self, head=self.head.detached(like.head if isinstance(like, SequenceParallelHead) else None)
        )
