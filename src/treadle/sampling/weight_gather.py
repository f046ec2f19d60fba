"""Bringing whole weights to rank 0 from any layout, a chunk at a time."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.models.weights.storage import Shape, region
from treadle.parallel.mesh import Mesh
from treadle.parallel.shard import Shard
from treadle.sampling.sampler import chunked


class WeightGatherer:
    """All ranks make it, and all must run each `chunks` to its end. Only rank 0's have anything in them."""

    def __init__(self, shards: Sequence[Shard], mesh: Mesh, dtype: torch.dtype, limit: float) -> None:
        self.mesh = mesh
        self.mine = {shard.name: shard for shard in shards if shard.owner and shard.local.numel()}
        self.wholes: dict[str, tuple[Shape, torch.dtype]] = {}
        self.pieces: dict[str, list[tuple[int, Shape, Shape]]] = defaultdict(list)  # rank, offset and size
        own = {
            # Vectors and buffers are small, and the trainer computes with them in fp32.
            name: (
                s.whole,
                dtype if len(s.whole) > 1 and s.tensor.requires_grad else s.local.dtype,
                s.offset,
                s.local.shape,
            )
            for name, s in self.mine.items()
        }
        for rank, theirs in enumerate(mesh.gather(own)):
            for name, (whole, kind, offset, size) in theirs.items():
                self.wholes[name] = whole, kind
                self.pieces[name].append((rank, offset, tuple(size)))
        sizes = ((name, math.prod(whole) * kind.itemsize) for name, (whole, kind) in self.wholes.items())
        self.plan = list(chunked(sizes, limit))
        mesh.sum(torch.zeros(1, device=mesh.device))  # NCCL wants every rank in a group's first call

    def chunks(self) -> Iterator[dict[str, Tensor]]:
        rank = self.mesh.rank
        device = self.mesh.device
        for names in self.plan:
            parts: dict[str, list[Tensor]] = defaultdict(list)
            transfers = []
            for name in names:
                for owner, _, size in self.pieces[name]:
                    if owner == rank:
                        part = self.mine[name].local.detach().to(device, self.wholes[name][1]).contiguous()
                    elif rank == 0:
                        part = torch.empty(size, dtype=self.wholes[name][1], device=device)
                    else:
                        continue
                    parts[name].append(part)
                    if owner:
                        transfers.append(
                            dist.P2POp(dist.isend, part, 0) if rank else dist.P2POp(dist.irecv, part, owner)
                        )
            for work in dist.batch_isend_irecv(transfers) if transfers else ():
                work.wait()
            yield {} if rank else {name: self._whole(name, parts.pop(name)) for name in names}

    def _whole(self, name: str, parts: list[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        whole = parts[0].new_empty(self.wholes[name][0])
        for part, (_, offset, size) in zip(parts, self.pieces[name], strict=True):
            whole[region(offset, size)] = part
        return whole
