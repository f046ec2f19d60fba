"""Ulysses: around attention, a rank trades its slice of the tokens for all tokens and a slice of the heads."""

import dataclasses
import math

from torch import Tensor

from treadle.kernels.attention import Attend, Layout, Rule, repeated
from treadle.parallel.collectives import exchange
from treadle.parallel.mesh import Axis


def across_ranks(attend: Attend, axis: Axis) -> Attend:
    def by_heads(x: Tensor) -> Tensor:  # [tokens / ranks, heads, size] -> [tokens, heads / ranks, size]
        # Key-value heads are repeated until they go round. Each copy still lies with the queries that use it.
        x = repeated(x, math.lcm(axis.size, x.shape[1]))
        return exchange(x.unflatten(1, (axis.size, -1)).transpose(0, 1), axis).flatten(0, 1)

    def ulysses(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
        if rule.sinks is not None:
            rule = dataclasses.replace(rule, sinks=rule.sinks.chunk(axis.size)[axis.index])
        result = attend(by_heads(query), by_heads(key), by_heads(value), layout, rule)
        return exchange(result.unflatten(0, (axis.size, -1)), axis).transpose(0, 1).flatten(1, 2)

    return ulysses
