"""The bytes that one rank's collectives carry in a training step, as plain formulas.

Small messages are left out: the loss, the counts of the experts, and the sums for each target of a split head.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from treadle.parallel.fsdp import FsdpPolicy
from treadle.parallel.mesh import MeshSizes


@dataclass(frozen=True)
class Payloads:
    """The sizes of what one rank holds after tensor, expert and pipeline parallelism, and before FSDP shards it."""

    root_weights: float  # bytes as FSDP gathers them, outside the layers
    layer_weights: float  # the same, of all the layers
    expert_weights: float  # the same, of the experts, which only expert parallelism takes out of `layer_weights`
    dense_gradients: float  # bytes in `parallel.reduce_dtype`, of the root and the layers
    expert_gradients: float
    hidden: float  # bytes of one token's hidden state
    attention: float  # bytes of one token's query, key, value and output, summed over the layers
    layers: int
    moe_layers: int = 0
    top_k: int = 0


@dataclass(frozen=True)
class Group:
    """The ranks of a collective."""

    axis: str
    size: int
    stride: int  # from one member's rank to the next


@dataclass(frozen=True)
class Transfer:
    """All of one pass's collectives of one kind in one group."""

    kind: str  # all_gather, reduce_scatter, all_reduce, all_to_all or send
    group: Group
    size: float  # bytes of the whole buffers: an all-gather's output, and any other's input

    @property
    def sent(self) -> float:
        """The bytes that leave each rank. An all-reduce is a reduce-scatter followed by an all-gather."""
        if self.kind == "send":
            return self.size
        rounds = 2 if self.kind == "all_reduce" else 1
        return rounds * self.size * (self.group.size - 1) / self.group.size


def groups_of(sizes: MeshSizes) -> dict[str, Group]:
    """Return the groups of a layout by their axes, in the order of ranks that `Mesh` has."""
    stage = sizes.processes // sizes.pipeline
    expert_block = sizes.tensor * sizes.expert * sizes.expert_shards
    groups = (
        Group("tensor", sizes.tensor, 1),
        Group("sequence", sizes.sequence, sizes.tensor),
        Group("shard", sizes.weight_shards, sizes.tensor),
        Group("replicate", sizes.replicate, sizes.tensor * sizes.weight_shards),
        Group("expert", sizes.expert, sizes.tensor),
        Group("expert_shard", sizes.expert_shards, sizes.tensor * sizes.expert),
        Group("expert_replicate", stage // expert_block, expert_block),
        Group("pipeline", sizes.pipeline, stage),
    )
    return {group.axis: group for group in groups}


def weight_traffic(
    payloads: Payloads, sizes: MeshSizes, fsdp_policy: FsdpPolicy, *, backward: bool, first: bool, last: bool
) -> Iterator[Transfer]:
    """Yield FSDP's collectives in one pass of one pack. `first` and `last` place the pack in its step."""
    groups = groups_of(sizes)
    gathers = fsdp_policy.reshard or (first and not backward)
    reduces = backward and (last or fsdp_policy.reduce_each_pack)
    root = 0 if backward else payloads.root_weights  # it stays whole between a pack's two passes
    for prefix, weights, gradients in (
        ("", root + payloads.layer_weights, payloads.dense_gradients),
        ("expert_", payloads.expert_weights, payloads.expert_gradients),
    ):
        shard = groups[f"{prefix}shard"]
        if gathers:
            yield from _transfer("all_gather", shard, weights)
        if reduces:
            yield from _transfer("reduce_scatter", shard, gradients)
        if backward and last:
            yield from _transfer("all_reduce", groups[f"{prefix}replicate"], gradients / shard.size)


def activation_traffic(
    payloads: Payloads, sizes: MeshSizes, tokens: float, *, backward: bool, repeats_forward: bool
) -> Iterator[Transfer]:
    """Yield the collectives that carry activations, or their gradients, in one pass of a pack of `tokens`.

    `repeats_forward` is true if activation checkpointing makes a backward pass repeat the layers' collectives.
    """
    groups = groups_of(sizes)
    own_tokens = tokens / sizes.sequence
    hidden = own_tokens * payloads.hidden
    passes = 2 if backward and repeats_forward else 1

    # Attention and the MLP each have one all-reduce. Recomputation stops before a layer's last, which nothing needs.
    # The embedding has one in the forward pass, and the head one in the backward pass.
    all_reduces = 2 * payloads.layers + (passes - 1) * payloads.layers + 1
    yield from _transfer("all_reduce", groups["tensor"], all_reduces * hidden)
    yield from _transfer("all_to_all", groups["sequence"], passes * own_tokens * payloads.attention)
    # Each pick goes to its expert and back. Tensor-parallel ranks each send the picks of their own experts.
    picks = payloads.moe_layers * payloads.top_k / sizes.tensor
    yield from _transfer("all_to_all", groups["expert"], passes * 2 * picks * hidden)
    yield from _transfer("send", groups["pipeline"], hidden)


def step_traffic(
    payloads: Payloads, sizes: MeshSizes, fsdp_policy: FsdpPolicy, packs: int, tokens: float, repeats_forward: bool
) -> dict[tuple[str, str], float]:
    """Return the bytes of the buffers in a step of `packs` packs of `tokens` each, by (axis, kind)."""
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for pack in range(packs):
        for backward in (False, True):
            for transfer in (
                *weight_traffic(
                    payloads, sizes, fsdp_policy, backward=backward, first=pack == 0, last=pack == packs - 1
                ),
                *activation_traffic(payloads, sizes, tokens, backward=backward, repeats_forward=repeats_forward),
            ):
                totals[transfer.group.axis, transfer.kind] += transfer.size
    return dict(totals)


def _transfer(kind: str, group: Group, size: float) -> Iterator[Transfer]:
    """Yield the transfer, unless it is empty or the rank is alone in the group."""
    if group.size > 1 and size:
        yield Transfer(kind, group, size)
