"""This rank's part of a network that `parallelize` has laid out on a mesh: loading it and running packs through it."""

import dataclasses
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.kernels.chunked_head import ChunkedHead
from treadle.kernels.head import Head
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.rounding import row_slices
from treadle.models.network import Network, Score
from treadle.models.objective_head import HeadWithOutputs
from treadle.models.replacements.activation_checkpoint import ActivationCheckpointing
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import region
from treadle.parallel.collectives import all_reduce
from treadle.parallel.fsdp import FsdpUnits
from treadle.parallel.mesh import Mesh
from treadle.parallel.pipeline import run_packs
from treadle.parallel.sequence import SequenceParallelHead
from treadle.parallel.shard import Shard
from treadle.runtime.errors import RankError


@dataclasses.dataclass(frozen=True)
class PassRecord:
    """What a call of `ParallelModel.run` was given. If memory runs out, it shows which setting could help."""

    packs: Sequence[Pack]
    backward: bool


class ParallelModel:
    """A network on a mesh, with this rank's shards of its tensors."""

    def __init__(
        self,
        network: Network,
        mesh: Mesh,
        sharding: FsdpUnits,
        shards: list[Shard],
        checkpointing: ActivationCheckpointing,
        adds_in_place: bool,
    ) -> None:
        self.network = network
        self.mesh = mesh
        self.sharding = sharding
        self.shards = shards
        self.checkpointing = checkpointing
        self.adds_in_place = adds_in_place  # matmuls add their weight gradients straight into `.grad`
        self.latest_pass: PassRecord | None = None
        self._layouts: tuple[AttentionLayout, ...] = ()  # the last pack's, on the host and on the device

    @torch.no_grad()
    def load(
        self, source: SourceModel, initial_value: Callable[[Shard], Tensor | None], skip: Callable[[Shard], bool]
    ) -> None:
        """Fill the shards. `initial_value` returns a shard's whole tensor, or None to read it from the source."""
        from_source = []
        for shard in self.shards:
            if skip(shard):
                continue
            whole = initial_value(shard)
            if whole is None:
                from_source.append((shard.name, shard.local, shard.offset))
            else:
                shard.local.copy_(whole[region(shard.offset, shard.local.shape)])
        source.fill(from_source)

    @property
    def can_run_again(self) -> bool:
        """Whether packs can run after a pass that failed on this rank. Its peers would still be in that pass."""
        return self.mesh.world == 1 and self.sharding.can_reset

    def expect(self, packs: Sequence[Pack]) -> None:
        """Have the workers start decoding these packs' media."""
        self.network.towers.expect(media for pack in packs for media, _ in pack.media)

    def run(
        self,
        packs: Sequence[Pack],
        score: Score,
        *,
        backward: bool,
        gain: float = 1.0,
        summing: AbstractContextManager[None] | None = None,
    ) -> None:
        """Score each pack. With `backward`, the shards then hold the gradient of the sum over all ranks' packs.

        `gain` is passed to `ChunkedHead`, to keep its fp16 gradients in range. `summing` is entered around the passes,
        and may keep the gradients elsewhere until it ends.
        """
        self.latest_pass = PassRecord(packs, backward)
        try:
            self._run(packs, score, backward, gain, summing or nullcontext())
        except BaseException:
            self._layouts = ()
            if self.can_run_again:
                self.sharding.reset()
            raise
        finally:
            self.network.follow_routes(None)

    def _run(
        self, packs: Sequence[Pack], score: Score, backward: bool, gain: float, summing: AbstractContextManager[None]
    ) -> None:
        network = self.network
        device = self.mesh.device
        indices = {id(pack): index for index, pack in enumerate(packs)}
        in_flight: deque[Pack] = deque()  # the packs that wait for their backward pass

        def score_whole_pack(pack: Pack, head: Head | None) -> Tensor:
            return score(pack, self._for_whole_pack(head, pack, gain) if head else None)

        def forward(pack: Pack, incoming: Tensor | None) -> tuple[Tensor, Tensor | None]:
            self.expect(packs[indices[id(pack)] :])
            # A layout that repeats is reused, with the masks that were built for it.
            if not self._layouts or not self._layouts[0].same_as(pack.layout):
                self._layouts = pack.layout, pack.layout.to(device)
            pack = pack.to(device, self._layouts[1])
            if backward:
                in_flight.append(pack)
            with network.routing.recording(pack.copies):
                return network(pack, score_whole_pack, incoming)

        def before_backward(is_last: bool) -> None:
            network.follow_routes(in_flight.popleft())
            self.sharding.before_backward(is_last)

        def receive_buffer(pack: Pack) -> Tensor:
            width = network.model.config.get_text_config().hidden_size
            return torch.empty(pack.rows, len(pack.tokens) // pack.rows, width, dtype=network.dtype, device=device)

        network.routing.reset_counts()
        if network.replay:
            network.replay.counts.zero_()
        with torch.set_grad_enabled(backward), summing:
            run_packs(packs, forward, before_backward if backward else None, self.mesh.pipeline, receive_buffer)
        self.sharding.release()
        if backward:
            self._reduce_partial_gradients()

    def _for_whole_pack(self, head: Head, pack: Pack, gain: float) -> Head:
        """Set how a head forms gradients and, under sequence parallelism, give it the other ranks' targets."""
        slices = self.mesh.sequence
        if isinstance(head, HeadWithOutputs):
            outputs = head.outputs
            if slices.size > 1:
                own = pack.target_slice
                padding = (0, 0) * (outputs.ndim - 1) + (own.start, len(pack.weights) - own.stop)
                outputs = all_reduce(F.pad(outputs, padding), slices)
            return HeadWithOutputs(self._for_whole_pack(head.head, pack, gain), outputs)
        if isinstance(head, ChunkedHead):
            head = dataclasses.replace(head, gain=gain, adds_in_place=self.adds_in_place)
        return SequenceParallelHead(head, pack, slices) if slices.size > 1 else head

    def expert_counts(self) -> Tensor:
        """Return how often the last `run` picked each expert, summed over all ranks, as [layers, experts]."""
        return self._sum_counts(self.network.routing.counts)

    def balance_counts(self, expert_counts: Tensor | None = None) -> Tensor:
        """Return the counts for the balance loss. As in transformers, they follow the routers' logits alone.

        For most models those are the `expert_counts`, which need not be summed again if they are given.
        """
        routing = self.network.routing
        if routing.biased or routing.hashed or self.network.replay:
            return self._sum_counts(routing.counts_by_logits)
        return self.expert_counts() if expert_counts is None else expert_counts

    def replay_metrics(self) -> dict[str, float]:
        """Return the share of the last `run`'s replayed choices that the routers would not have made themselves."""
        if not self.network.replay:
            return {}
        replayed, differing = self._sum_counts(self.network.replay.counts).tolist()
        return {"moe/routing_mismatch": differing / replayed} if replayed else {}

    def _sum_counts(self, counts: Tensor) -> Tensor:
        counts = counts * (self.mesh.tensor.index == 0)
        return self.mesh.sum(counts) if counts.numel() else counts

    def squared_norm(self) -> Tensor:
        """Return this rank's part of the squared gradient norm. Each element counts on one rank."""
        owned = (shard.grad for shard in self.shards if shard.owner)
        grads = [grad for grad in owned if grad is not None and grad.numel()]
        if not grads:
            return torch.zeros((), device=self.mesh.device)
        if grads[0].device.type == "cpu":  # there one fp32 sum over millions of squares is off in the fourth digit
            norms = torch.stack([torch.linalg.vector_norm(_row_norms(grad).double()) for grad in grads])
        else:
            norms = torch.stack(torch._foreach_norm(grads, dtype=torch.float32))
        return norms.square().sum().float().to(self.mesh.device)

    def require_gradients(self) -> None:
        """Raise an error if a trained weight got no gradient."""
        names = [shard.name for shard in self.shards if shard.tensor.requires_grad and shard.grad is None]
        if names:
            raise RankError(
                f"{names[0]} got no gradient ({len(names)} weights in all). Either something has frozen it, or "
                "the loss does not depend on it."
            )

    def _reduce_partial_gradients(self) -> None:
        """All-reduce the partial gradients: over tensor-parallel ranks, and over the two stages of a tied weight."""
        for shard in self.shards:
            # The last stage's copy of a tied embedding has none if the objective uses only its own head.
            if self.mesh.ends in shard.partial and shard.tensor.requires_grad and shard.grad is None:
                shard.tensor.grad = torch.zeros_like(shard.tensor)
        for axis in (self.mesh.tensor, self.mesh.ends):
            partial = (shard.grad for shard in self.shards if axis in shard.partial)
            grads = [grad for grad in partial if grad is not None]
            if grads:
                flat = torch.cat([grad.flatten() for grad in grads]).to(self.mesh.device)
                if axis.size > 2:  # a sum of more than two would be rounded more than once
                    flat = flat.float()
                dist.all_reduce(flat, group=axis.group)
                for grad, total in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
                    grad.copy_(total.view_as(grad))


def _row_norms(grad: Tensor) -> Tensor:
    """Return the norm of each row in fp32. A bf16 gradient is copied to fp32 a slice at a time."""
    if grad.dtype == torch.float32:
        return torch.linalg.vector_norm(grad, dim=-1)
    matrix = torch.atleast_2d(grad).flatten(0, -2)
    return torch.cat([torch.linalg.vector_norm(matrix[rows].float(), dim=-1) for rows in row_slices(matrix)])
