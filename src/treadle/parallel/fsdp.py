"""Replicas, FSDP2 and HSDP are one thing: `fully_shard` on a mesh of (replicate, shard)."""

import functools
import warnings
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import _disable_current_modes

from treadle.models.moe import experts_of
from treadle.models.network import Network
from treadle.models.stock import layers_of
from treadle.parallel.mesh import Mesh
from treadle.recipe.settings import ParallelSettings


@dataclass(frozen=True)
class FsdpPolicy:
    """Memory saved at the price of communication."""

    reshard: bool  # free a layer's whole weights after each use, rather than at the end of the step
    reduce_each_pack: bool  # keep only a shard of the gradients, rather than whole ones until the end of the step


def _placement(ranks: int, weight: nn.Parameter) -> Shard:
    """A stack of fewer experts than ranks is split within each expert, or some ranks would hold it all."""
    return Shard(1 if weight.ndim == 3 and weight.shape[0] % ranks and not weight.shape[1] % ranks else 0)


def _hide_hooks(unit: nn.Module) -> None:
    """Selective recomputation wants a layer to repeat its operations, and the hooks of a unit inside it do not."""
    hidden = ExitStack()

    def hide(*_: object) -> None:
        hidden.enter_context(_disable_current_modes())

    for register in (unit.register_forward_pre_hook, unit.register_forward_hook):
        register(hide, prepend=True)
        register(lambda *_: hidden.close())


class Sharding:
    """Where the mesh gives FSDP no work, it has no units and does nothing."""

    def __init__(self, network: Network, mesh: Mesh, settings: ParallelSettings, fsdp_policy: FsdpPolicy) -> None:
        self.network = network
        self.fsdp_policy = fsdp_policy
        if mesh.dense is not None:
            reduce_dtype = torch.bfloat16 if settings.reduce_dtype == "bf16" else torch.float32
            apply = functools.partial(
                fully_shard,
                mp_policy=MixedPrecisionPolicy(network.dtype, reduce_dtype, cast_forward_inputs=False),
                offload_policy=CPUOffloadPolicy(mesh.device.type != "cpu") if settings.offload else OffloadPolicy(),
            )

            def split(module: nn.Module, over: DeviceMesh | None, reshard: bool) -> None:
                assert over is not None
                placement = functools.partial(_placement, over.size(over.ndim - 1))
                apply(module, mesh=over, reshard_after_forward=reshard, shard_placement_fn=placement)

            for stack in experts_of(network).values() if mesh.expert.size > 1 else ():
                split(stack, mesh.sparse, fsdp_policy.reshard)
                _hide_hooks(stack)
            for layer in layers_of(network.model):
                if next(layer.parameters(), None) is not None:
                    split(layer, mesh.dense, fsdp_policy.reshard)
            split(network, mesh.dense, False)  # the backward pass starts with its weights
            # About views that are later changed in place, which ours are not.
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        self.units = [module for module in network.modules() if isinstance(module, FSDPModule)]
        for unit in self.units:  # the loss is already divided by the whole step's count, so gradients just add up
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)

    def before_backward(self, last: bool) -> None:
        root: nn.Module = self.network
        if isinstance(root, FSDPModule):
            root.set_is_last_backward(last)
            root.set_reshard_after_backward(last or self.fsdp_policy.reshard)
            root.set_requires_gradient_sync(last or self.fsdp_policy.reduce_each_pack)
            root.set_requires_all_reduce(last)  # replicas meet once a step in any case, which costs no memory

    def release(self) -> None:
        """Drop the gathered weights, which the next update would leave stale."""
        for unit in self.units:
            unit.reshard()
