"""A network laid out on a mesh, from the outside. With one process, each step here does nothing."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from treadle.data.packing.pack import Pack
from treadle.kernels.backends import backend_of
from treadle.kernels.chunked_head import ChunkedHead
from treadle.kernels.head import Head
from treadle.kernels.layout import AttentionLayout
from treadle.models.linears import add_rows_in_place, entry_pays, use_entry
from treadle.models.moe import Routing
from treadle.models.network import Network, Score
from treadle.models.replacements.activation_checkpoint import recompute_layers
from treadle.models.replacements.block_compile import compile_layers
from treadle.models.stock import allocate, stored_names, tensors_of
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import region
from treadle.parallel.activation_offload import offload_activations
from treadle.parallel.expert import split_experts
from treadle.parallel.fsdp import FsdpPolicy, Sharding
from treadle.parallel.mesh import Mesh
from treadle.parallel.pipeline import keep_stage, run_packs
from treadle.parallel.sequence import WholeHead, across_ranks, split_recurrent
from treadle.parallel.shard import Cut, Shard
from treadle.parallel.tensor import split_layers
from treadle.recipe.settings import ParallelSettings
from treadle.runtime.errors import RankError


class ParallelModel:
    def __init__(
        self,
        network: Network,
        routing: Routing,
        mesh: Mesh,
        settings: ParallelSettings,
        fsdp_policy: FsdpPolicy,
        recompute: str,
        head: str = "chunked",
        compiled: bool = False,
    ) -> None:
        """The network arrives on the meta device, and only this rank's shards are ever given memory."""
        self.network = network
        self.routing = routing
        self.mesh = mesh
        self.head = head
        self._layouts: tuple[AttentionLayout, ...] = ()  # the last pack's, on the host and on the device
        model = network.model
        names = stored_names(model)
        tied = set(model.get_input_embeddings().parameters()) & set(model.get_output_embeddings().parameters())
        ends = {names[path] for path, tensor in tensors_of(model) if tensor in tied}

        cuts: dict[str, Cut] = {}
        partial: set[str] = set()
        if mesh.tensor.size > 1:
            cuts, partial = split_layers(model, mesh.tensor)
        if mesh.tensor.size * mesh.expert.size > 1:
            cuts |= split_experts(model, mesh.expert, mesh.tensor)
        if mesh.sequence.size > 1 and network.attend:
            network.attend = across_ranks(network.attend, mesh.sequence)
            split_recurrent(model, mesh.sequence)
        own_products = entry_pays(model, mesh.device, network.dtype)
        self.adds_in_place = own_products and mesh.dense is None
        if compiled:
            compile_layers(network)
        elif own_products:
            use_entry(model, self.adds_in_place)
        recompute_layers(model, recompute)
        if settings.offload_activations:
            offload_activations(model, mesh.device)
        if mesh.pipeline.size > 1:
            keep_stage(network, mesh.pipeline)
        elif ends and mesh.device.type == "cpu":
            add_rows_in_place(model.get_input_embeddings())
        self.sharding = Sharding(network, mesh, settings, fsdp_policy)

        allocate(model, mesh.device, torch.device("cpu") if settings.offload else mesh.device)
        shards = {
            names[path]: self._shard(names[path], tensor, cuts.get(path), path in partial, names[path] in ends)
            for path, tensor in tensors_of(model)
        }
        self.shards = list(shards.values())

    def _shard(self, name: str, tensor: Tensor, cut: Cut | None, partial: bool, tied: bool) -> Shard:
        mesh = self.mesh
        offset = [0] * tensor.ndim
        if isinstance(tensor, DTensor):
            offset = list(tensor.__create_chunk_list__()[0].offsets)
            first = tensor.device_mesh.ndim == 1 or tensor.device_mesh.get_local_rank("replicate") == 0
        else:
            first = mesh.data.index == mesh.sequence.index == 0
        if cut:
            offset[cut.dim] += cut.start
        owner = first and (cut is not None or mesh.tensor.index == 0) and not (tied and mesh.ends.index)
        across = mesh.tensor if partial else mesh.ends if tied and mesh.ends.size > 1 else None
        return Shard(name, tensor, cut.whole if cut else tuple(tensor.shape), tuple(offset), owner, across)

    @torch.no_grad()
    def load(self, source: SourceModel, given: Callable[[Shard], Tensor | None], skip: Callable[[Shard], bool]) -> None:
        """`given` has the whole first value of a tensor that does not come from the source."""
        stock = []
        for shard in (shard for shard in self.shards if not skip(shard)):
            if (whole := given(shard)) is None:
                stock.append((shard.name, shard.local, shard.offset))
            else:
                shard.local.copy_(whole[region(shard.offset, shard.local.shape)])
        source.fill(stock)

    def expect(self, packs: Sequence[Pack]) -> None:
        """Have the workers decode the first of their media."""
        self.network.towers.expect(media for pack in packs for media, _ in pack.media)

    def run(self, packs: Sequence[Pack], score: Score, *, backward: bool, gain: float = 1.0) -> None:
        """Score each pack. With `backward`, the shards then hold the gradient of the sum over all ranks' packs."""
        network = self.network
        device = self.mesh.device
        slices = self.mesh.sequence
        places = {id(pack): place for place, pack in enumerate(packs)}

        def whole(pack: Pack, head: Head | None) -> Tensor:
            if isinstance(head, ChunkedHead):
                head = backend_of("head", self.head)(**vars(head) | {"gain": gain, "adds_in_place": self.adds_in_place})
            return score(pack, WholeHead(head, pack, slices) if head and slices.size > 1 else head)

        def forward(pack: Pack, incoming: Tensor | None) -> tuple[Tensor, Tensor | None]:
            self.expect(packs[places[id(pack)] :])
            if not self._layouts or not self._layouts[0].same_as(pack.layout):  # or its masks serve again
                self._layouts = pack.layout, pack.layout.to(device)
            pack = pack.to(device, self._layouts[1])
            with self.routing.recording(pack.copies):
                return network(pack, whole, incoming)

        def blank(pack: Pack) -> Tensor:
            width = network.model.config.get_text_config().hidden_size
            return torch.empty(pack.rows, len(pack.tokens) // pack.rows, width, dtype=network.dtype, device=device)

        self.routing.counts.zero_()
        with torch.set_grad_enabled(backward):
            run_packs(packs, forward, self.sharding.before_backward if backward else None, self.mesh.pipeline, blank)
        self.sharding.release()
        if backward:
            self._complete_gradients()

    def expert_counts(self) -> Tensor:
        """[layers, experts]: how often the last `run` picked each expert, on all ranks."""
        counts = self.routing.counts * (self.mesh.tensor.index == 0)
        return self.mesh.sum(counts) if counts.numel() else counts

    def squared_norm(self) -> Tensor:
        """This rank's addend of the squared gradient norm. Each element counts on one rank."""
        grads = [grad for shard in self.shards if shard.owner and (grad := shard.grad) is not None and grad.numel()]
        if not grads:
            return torch.zeros((), device=self.mesh.device)
        if grads[0].device.type == "cpu":  # there one fp32 sum over millions of squares is off in the fourth digit
            norms = torch.stack([torch.linalg.vector_norm(torch.linalg.vector_norm(g, dim=-1).double()) for g in grads])
        else:
            norms = torch.stack(torch._foreach_norm(grads))
        return norms.square().sum().float().to(self.mesh.device)

    def require_gradients(self) -> None:
        if names := [shard.name for shard in self.shards if shard.tensor.requires_grad and shard.grad is None]:
            raise RankError(
                f"{names[0]} got no gradient ({len(names)} weights in all). Either something has frozen it, or "
                "the loss does not depend on it."
            )

    def _complete_gradients(self) -> None:
        for axis in (self.mesh.tensor, self.mesh.ends):
            grads = [grad for shard in self.shards if shard.partial is axis and (grad := shard.grad) is not None]
            if grads:
                flat = torch.cat([grad.flatten() for grad in grads]).to(self.mesh.device)
                dist.all_reduce(flat, group=axis.group)
                for grad, total in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
                    grad.copy_(total.view_as(grad))
