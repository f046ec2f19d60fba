"""Steps through `treadle.Trainer`, for tests of the maths. Unlike a whole run, they write no checkpoint or export."""

import operator
from collections import defaultdict
from dataclasses import dataclass, field
from unittest import mock

import torch

import plain
import ranks
import treadle


@dataclass
class History(plain.History):
    """What the plain loop records, and all the metrics of each step."""

    metrics: list = field(default_factory=list)


def train(recipe, steps, processes=1, held_out=None, wrapper=operator.call):
    """Take a step on each list of rows, and return the whole gradients and weights, whatever the layout.

    The last step's metrics include those of the `held_out` rows. Each rank's work is called through `wrapper`.
    """
    work = _on_this_rank, recipe, steps, held_out
    results = [wrapper(*work)] if processes == 1 else ranks.run(processes, wrapper, *work)
    for result in results:
        if isinstance(result, Exception):
            raise result
    metrics, grads, weights = zip(*results, strict=True)
    assert all(other == metrics[0] for other in metrics)
    return History(
        losses=[row["loss"] for row in metrics[0]],
        norms=[row["grad_norm"] for row in metrics[0]],
        grads=[_joined(step) for step in zip(*grads, strict=True)],
        weights=_joined(weights),
        metrics=metrics[0],
    )


def in_small_tiles(work, *arguments):
    """A `wrapper` under which even a short pack is cut into tiles."""
    with mock.patch("treadle.models.tiling.tiler.TILE_TOKENS", 32):
        return work(*arguments)


def _on_this_rank(recipe, steps, held_out):
    metrics = []
    grads = []
    with treadle.Trainer(recipe) as trainer:
        shards = [shard for shard in trainer.policy.changing if shard.owner]
        trained = [shard for shard in shards if shard.tensor.requires_grad]
        for rows in steps:
            row = trainer.forward_backward(rows)
            grads.append([_piece(shard, shard.grad) for shard in trained])
            metrics.append(row | trainer.optim_step())
        if held_out:
            metrics[-1] |= {f"eval/{name}": value for name, value in trainer.evaluate(held_out).items()}
        return metrics, grads, [_piece(shard, shard.local) for shard in shards]


def _piece(shard, values):
    """Return a copy of a shard's values with their place. Arrays go between processes faster than tensors do."""
    values = torch.zeros_like(shard.local) if values is None else values.detach().clone()
    return shard.name, shard.offset, values.numpy()


def _joined(pieces_by_rank):
    pieces = defaultdict(list)
    for rank, own in enumerate(pieces_by_rank):
        for name, offset, values in own:
            pieces[name].append((rank, offset, torch.from_numpy(values)))
    return {name: plain.joined(name, parts) for name, parts in pieces.items()}
