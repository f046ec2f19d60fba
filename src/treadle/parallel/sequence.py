"""Ulysses: around attention, a rank trades its slice of the tokens for all tokens and a slice of the heads."""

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
from treadle.models.families.gated_deltanet import Heads, recurrent_of
from treadle.models.stock import Model
from treadle.parallel.collectives import exchange, fan_in
from treadle.parallel.mesh import Axis


def _by_heads(axis: Axis, x: Tensor) -> Tensor:  # [tokens / ranks, heads, size] -> [tokens, heads / ranks, size]
    # Key-value heads are repeated until they go round. Each copy still lies with the queries that use it.
    x = repeat_kv(x, math.lcm(axis.size, x.shape[1]))
    return exchange(x.unflatten(1, (axis.size, -1)).transpose(0, 1), axis).flatten(0, 1)


def _by_tokens(axis: Axis, x: Tensor) -> Tensor:
    return exchange(x.unflatten(0, (axis.size, -1)), axis).transpose(0, 1).flatten(1, 2)


def split_recurrent(model: Model, axis: Axis) -> None:
    """Recurrent layers make the same trade."""
    for module in recurrent_of(model):
        module.treadle_heads = Heads(axis.index, axis.size, partial(_by_heads, axis), partial(_by_tokens, axis))


def across_ranks(attend: Attend, axis: Axis) -> Attend:
    def ulysses(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
        if rule.sinks is not None:
            rule = dataclasses.replace(rule, sinks=rule.sinks.chunk(axis.size)[axis.index])
        query, key, value = (_by_heads(axis, tensor) for tensor in (query, key, value))
        return _by_tokens(axis, attend(query, key, value, layout, rule))

    return ulysses


@dataclasses.dataclass(frozen=True)
class WholeHead:
    """The head of a whole pack, from each rank's head of its slice. So an objective need not know of slices."""

    head: Head
    pack: Pack
    axis: Axis

    def scores(self, temperature: float = 1.0) -> Scores:
        own = torch.stack(list(vars(self.head.scores(temperature)).values()))
        mine = self.pack.mine
        return Scores(*fan_in(F.pad(own, (mine.start, len(self.pack.weights) - mine.stop)), self.axis))

    def cross_entropy(self, weights: Tensor) -> Tensor:
        return fan_in(self.head.cross_entropy(weights[self.pack.mine]), self.axis)

    def sums(self, loss: TokenLoss, weights: Tensor, frozen: Head | None = None) -> dict[str, Tensor]:
        own = self.head.sums(loss, weights[self.pack.mine], frozen)
        return dict(zip(own, fan_in(torch.stack(list(own.values())), self.axis), strict=True))

    def logits(self, rows: slice) -> Tensor:
        return self.head.logits(rows)

    def recording(self, log_probs: Tensor) -> Head:
        return dataclasses.replace(self, head=self.head.recording(log_probs[self.pack.mine]))

    def detached(self, like: Head | None) -> Head:
        return dataclasses.replace(self, head=self.head.detached(like.head if isinstance(like, WholeHead) else None))
