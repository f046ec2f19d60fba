"""Data parallelism. DDP, FSDP2 and HSDP are all `fully_shard` on a mesh of (replicate, shard)."""

import functools
import itertools
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import _disable_current_modes

from treadle.models.moe import experts_of
from treadle.models.network import Network
from treadle.models.stock import layers_of, replace_parameters, tied_layers
from treadle.parallel.mesh import Mesh
from treadle.recipe.sections.hardware import ParallelSettings


@dataclass(frozen=True)
class FsdpPolicy:
    """Choices that save memory at the price of more communication."""

    reshard: bool  # free a layer's gathered weights after each use, instead of at the end of the step
    reduce_each_pack: bool  # reduce-scatter the gradients after each micro-batch, instead of at the end of the step


def _placement(ranks: int, weight: nn.Parameter) -> Shard:
    """Shard along dimension 0, except that experts which do not divide among the ranks are sharded along 1."""
    uneven_stack = weight.ndim == 3 and weight.shape[0] % ranks != 0
    return Shard(1 if uneven_stack and weight.shape[1] % ranks == 0 else 0)


@contextmanager
def _quantised_weights_as_floats(module: nn.Module) -> Iterator[bool]:
    """Type a skeleton's quantised weights as floats while FSDP wraps them, and yield whether it has any.

    torch 2.11 cannot wrap an integer weight. FSDP reads the dtypes again before its first pass.
    """
    unwrapped = {name: weight for name, weight in module.named_parameters() if not isinstance(weight, DTensor)}
    names = [name for name, weight in unwrapped.items() if weight.dtype == torch.uint8]

    def retype(dtype: torch.dtype) -> None:
        replace_parameters(module, {weight: weight.to(dtype) for weight in map(module.get_parameter, names)})

    retype(torch.float32)
    yield bool(names)
    retype(torch.uint8)


def _hide_hooks(unit: nn.Module) -> None:
    """Hide a nested FSDP unit's hooks from dispatch modes.

    Selective activation checkpointing needs a layer to repeat the same operations, and these hooks do not.
    """
    hidden = ExitStack()

    def hide(*_: object) -> None:
        hidden.enter_context(_disable_current_modes())

    for register in (unit.register_forward_pre_hook, unit.register_forward_hook):
        register(hide, prepend=True)
        register(lambda *_: hidden.close())


def _prefetch_explicitly(root: nn.Module, layers: list[nn.Module]) -> None:
    """Have each layer start the all-gathers of the next one, experts included, before it computes.

    FSDP's implicit prefetch in the forward pass needs the host to run ahead of the device, which an MoE layer's wait
    prevents. In the backward pass it looks one unit ahead, so it would gather a layer's experts just before use.
    """

    def units_in(layer: nn.Module) -> list[FSDPModule]:
        return [module for module in layer.modules() if isinstance(module, FSDPModule)]

    for unit, following in itertools.pairwise([root, *layers]):
        assert isinstance(unit, FSDPModule)
        unit.set_modules_to_forward_prefetch(units_in(following))
    for unit, preceding in itertools.pairwise([root, *reversed(layers)]):
        assert isinstance(unit, FSDPModule)
        unit.set_modules_to_backward_prefetch(units_in(preceding))


class FsdpUnits:
    """Applies FSDP to a network, and tells it when to reduce and reshard. It does nothing if the mesh needs no FSDP."""

    def __init__(self, network: Network, mesh: Mesh, settings: ParallelSettings, fsdp_policy: FsdpPolicy) -> None:
        self.network = network
        self.fsdp_policy = fsdp_policy
        if mesh.dense is not None:
            self._shard(mesh, settings)
        self.units = [module for module in network.modules() if isinstance(module, FSDPModule)]
        for unit in self.units:  # the loss is already divided by the whole step's count, so gradients are summed
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)

    def _shard(self, mesh: Mesh, settings: ParallelSettings) -> None:
        """Apply `fully_shard` from the inside out: expert stacks, decoder layers, and then the root."""
        network = self.network
        reduce_dtype = torch.bfloat16 if settings.reduce_dtype == "bf16" else torch.float32
        offload_policy = CPUOffloadPolicy(mesh.device.type != "cpu") if settings.offload else OffloadPolicy()

        def shard(module: nn.Module, device_mesh: DeviceMesh | None, reshard: bool) -> None:
            assert device_mesh is not None
            with _quantised_weights_as_floats(module) as has_quantised:
                # torch 2.11 would cast the bytes too. Beside them there are only adapters and vectors to gather.
                gather_dtype = None if has_quantised else network.dtype
                fully_shard(
                    module,
                    mesh=device_mesh,
                    reshard_after_forward=reshard,
                    shard_placement_fn=functools.partial(_placement, device_mesh.size(device_mesh.ndim - 1)),
                    mp_policy=MixedPrecisionPolicy(gather_dtype, reduce_dtype, cast_forward_inputs=False),
                    offload_policy=offload_policy,
                )

        if mesh.expert.size > 1:
            for stack in experts_of(network).values():
                shard(stack, mesh.sparse, self.fsdp_policy.reshard)
                _hide_hooks(stack)
        # Other pipeline stages' layers have no weights.
        layers = [layer for layer in layers_of(network.model) if next(layer.parameters(), None) is not None]
        tied = tied_layers(network.model)  # a weight can be in only one unit, so these stay in the root
        layers = [layer for layer in layers if layer not in tied]
        for layer in layers:
            shard(layer, mesh.dense, self.fsdp_policy.reshard)
        shard(network, mesh.dense, reshard=False)  # the backward pass needs the root's weights first
        if experts_of(network):
            _prefetch_explicitly(network, layers)
        # This warns of views that are later changed in place, which ours are not.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")

    def set_policy(self, fsdp_policy: FsdpPolicy) -> None:
        """Change the policy between two steps. All ranks must do so alike."""
        if fsdp_policy.reshard != self.fsdp_policy.reshard:
            for unit in self.units[1:]:  # the first is the root, whose weights stay whole for the backward pass
                unit.set_reshard_after_forward(fsdp_policy.reshard, recurse=False)
        self.fsdp_policy = fsdp_policy

    def before_backward(self, last: bool) -> None:
        """Set what the next backward pass communicates. `last` is true for the step's last micro-batch."""
        root: nn.Module = self.network
        if isinstance(root, FSDPModule):
            root.set_is_last_backward(last)
            root.set_reshard_after_backward(last or self.fsdp_policy.reshard)
            root.set_requires_gradient_sync(last or self.fsdp_policy.reduce_each_pack)
            root.set_requires_all_reduce(last)  # replicas all-reduce only once a step, which costs no extra memory

    def release(self) -> None:
        """Free the gathered weights, which the next update would make stale."""
        for unit in self.units:
            unit.reshard()

    @property
    def can_reset(self) -> bool:
        """Whether `reset` works. Older versions of torch have no way back from a pass that failed."""
        return not self.units or hasattr(FSDPModule, "reset_iter_state")

    def reset(self) -> None:
        """Return to the state between steps, after a pass has failed on every rank of the mesh."""
        root: nn.Module = self.network
        if not isinstance(root, FSDPModule) or not root._get_fsdp_state()._is_root:  # set by the first forward pass
            return
        root.reset_iter_state()
        # That keeps the gradients of the gathered weights, which the next pass would add to.
        for unit in self.units:
            for group in unit._get_fsdp_state()._fsdp_param_groups:
                for param in group.fsdp_params:
                    param.unsharded_accumulated_grad = None
                    if hasattr(param, "_unsharded_param"):
                        param.unsharded_param.grad = None
