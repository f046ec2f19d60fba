"""Bringing whole weights to rank 0 from any layout, a chunk at a time."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.models.weights.storage import Shape, region
from treadle.parallel.mesh import Mesh
from treadle.parallel.shard import Shard
from treadle.sampling.sampler import chunked


@dataclass(frozen=True)
class _RankShard:
    """One rank's shard of a tensor."""

    rank: int
    whole: Shape
    dtype: torch.dtype  # in which it is sent
    offset: Shape
    size: Shape


class WeightGatherer:
    """Gathers sharded weights on rank 0, in chunks of at most `limit` bytes. All ranks make it and call it alike."""

    def __init__(self, shards: Sequence[Shard], mesh: Mesh, dtype: torch.dtype, limit: float) -> None:
        self.mesh = mesh
        self._shards = {shard.name: shard for shard in shards if shard.owner and shard.local.numel()}
        own_parts = {
            name: _RankShard(
                mesh.rank, shard.global_shape, _sent_dtype(shard, dtype), shard.offset, tuple(shard.local.shape)
            )
            for name, shard in self._shards.items()
        }
        self._parts: dict[str, list[_RankShard]] = defaultdict(list)
        for rank_parts in mesh.gather(own_parts):
            for name, part in rank_parts.items():
                self._parts[name].append(part)
        sizes = ((name, math.prod(first.whole) * first.dtype.itemsize) for name, (first, *_) in self._parts.items())
        self._chunk_names = list(chunked(sizes, limit))
        mesh.sum(torch.zeros(1, device=mesh.device))  # NCCL wants every rank in a group's first call

    def chunks(self) -> Iterator[dict[str, Tensor]]:
        """Yield the whole tensors by name on rank 0, and empty chunks elsewhere. Every rank must read to the end."""
        for names in self._chunk_names:
            received = self._exchange(names)
            yield {} if self.mesh.rank else {name: self._assemble(name, received.pop(name)) for name in names}

    def _exchange(self, names: list[str]) -> dict[str, list[Tensor]]:
        """Send this rank's shards of these tensors to rank 0, and return the shards that it has afterwards."""
        rank = self.mesh.rank
        device = self.mesh.device
        tensors: dict[str, list[Tensor]] = defaultdict(list)
        transfers = []
        for name in names:
            for part in self._parts[name]:
                if part.rank == rank:
                    tensor = self._shards[name].local.detach().to(device, part.dtype).contiguous()
                    if rank:
                        transfers.append(dist.P2POp(dist.isend, tensor, 0))
                elif rank == 0:
                    tensor = torch.empty(part.size, dtype=part.dtype, device=device)
                    transfers.append(dist.P2POp(dist.irecv, tensor, part.rank))
                else:
                    continue
                tensors[name].append(tensor)
        if transfers:
            for transfer in dist.batch_isend_irecv(transfers):
                transfer.wait()
        return tensors

    def _assemble(self, name: str, tensors: list[Tensor]) -> Tensor:
        if len(tensors) == 1:
            return tensors[0]
        parts = self._parts[name]
        whole = tensors[0].new_empty(parts[0].whole)
        for tensor, part in zip(tensors, parts, strict=True):
            whole[region(part.offset, part.size)] = tensor
        return whole


def drain(chunks: Iterator[object]) -> None:
    """Read and discard the remaining chunks, so that no other rank is left waiting in a transfer."""
    for _ in chunks:
        pass


def _sent_dtype(shard: Shard, compute_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype to send a shard in. Vectors and buffers keep theirs, since the trainer computes in it."""
    is_trained_matrix = len(shard.global_shape) > 1 and shard.tensor.requires_grad
    return compute_dtype if is_trained_matrix else shard.local.dtype
