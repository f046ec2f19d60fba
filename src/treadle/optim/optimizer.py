"""The optimizer of a run, on this rank's shards: Muon for the weights that are assigned to it, AdamW for the rest."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from treadle.kernels.rounding import Rounding
from treadle.optim import eight_bit
from treadle.optim.accumulation import PLAIN_ADDENDS, stochastic_sums
from treadle.optim.adamw import adamw_step, decays, new_step_counts
from treadle.optim.muon import roles
from treadle.optim.muon.blocks import MatrixBlocks
from treadle.optim.muon.iteration import NewtonSchulz
from treadle.optim.muon.plan import Matrix
from treadle.optim.muon.step import LocalParam, ShardedMuon
from treadle.optim.updater import AdamWStep, Moment, Updater
from treadle.parallel.mesh import Mesh
from treadle.parallel.shard import Shard
from treadle.recipe.sections.optimizer import MuonSettings, OptimizerSettings
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError

ADAMW_STATE = ("exp_avg", "exp_avg_sq")


def muon_roles(model: nn.Module, settings: MuonSettings) -> dict[str, roles.Role]:
    """Assign each trained weight to Muon or AdamW, as the recipe says."""
    try:
        return roles.assign(model, settings.include, settings.exclude, settings.split_fused)
    except ValueError as error:
        raise InputError(f"optimizer.muon.{error}") from None


def muon_dtype(settings: MuonSettings, compute: torch.dtype) -> torch.dtype:
    """Return the dtype of the Newton-Schulz iteration, given the run's compute dtype."""
    if compute == torch.float16:  # an unscaled gradient would underflow in fp16
        compute = torch.float32
    return {"auto": compute, "fp32": torch.float32, "bf16": torch.bfloat16}[settings.dtype]


@dataclass(frozen=True)
class MuonSplit:
    """Which weights get Muon, and with what settings.

    It is built before the model is sharded, so that every rank knows every weight's role.
    """

    settings: MuonSettings
    roles: dict[str, roles.Role]
    iteration: NewtonSchulz

    @classmethod
    def of(cls, model: nn.Module, recipe: Recipe, mesh: Mesh, compute: torch.dtype) -> Self | None:
        """Build the split, or return None if the recipe does not use Muon."""
        settings = recipe.optimizer.muon
        if not settings:
            return None
        assigned = muon_roles(model, settings)
        dtype = muon_dtype(settings, compute)
        if mesh.pipeline.size > 1 and any(role.kind == "embeddings" and role.blocks for role in assigned.values()):
            raise InputError("optimizer.muon.include: embeddings cannot get Muon with parallel.pipeline")
        iteration = NewtonSchulz.of(settings.coefficients, dtype, mesh.device, settings.gram, recipe.kernels.symmetric)
        return cls(settings, assigned, iteration)

    @property
    def blocks(self) -> dict[str, MatrixBlocks]:
        """The matrices inside each weight that gets Muon, by the weight's name."""
        return {name: role.blocks for name, role in self.roles.items() if role.blocks}

    def describe(self) -> list[str]:
        """Return the lines that a run prints about its optimizer."""
        dtype = str(self.iteration.dtype).removeprefix("torch.")
        return [
            f"Muon in {dtype}, symmetric {self.iteration.kernel}, for {roles.summary(self.roles, muon=True)}",
            f"AdamW for {roles.summary(self.roles, muon=False)}",
        ]

    def stepper(self, shards: Sequence[Shard], mesh: Mesh) -> ShardedMuon:
        """Build Muon's step for the ranks of this pipeline stage. Every rank must call this."""
        stage = mesh.stage()
        blocks = self.blocks
        muon_shards = [shard for shard in shards if shard.name in blocks]
        boxes_by_rank = mesh.gather({shard.name: shard.box for shard in muon_shards})
        matrices = {}
        for shard in muon_shards:
            boxes = tuple(boxes_by_rank[rank][shard.name] for rank in stage.ranks)
            matrices[shard.name] = Matrix(shard.name, shard.global_shape, blocks[shard.name], boxes)
        return ShardedMuon(
            matrices,
            self.iteration,
            mesh.device,
            stage.group,
            chunk_size=self.settings.chunk_size,
            warmup_step=self.settings.warmup_step,
            share_replicas=self.settings.share_replicas,
        )


class Optimizer:
    """Clips the gradients and updates this rank's shards of the trained weights. It holds their optimizer state.

    `lr_ratio` maps a weight's name to the factor on its learning rate. The state is fp32 or 8-bit, whatever the
    weights' dtype.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        settings: OptimizerSettings,
        split: MuonSplit | None,
        mesh: Mesh,
        updater: Updater,
        lr_ratio: Callable[[str], float] = lambda name: 1,
    ) -> None:
        self.shards = [shard for shard in shards if shard.tensor.requires_grad]
        self._bf16_shards = [shard for shard in self.shards if shard.tensor.dtype == torch.bfloat16]
        self.settings = settings
        self.device = mesh.device
        self.updater = updater
        self.lr_ratio = lr_ratio
        self.updates = 0  # optimizer steps taken
        self.roles = {name: str(role) for name, role in split.roles.items()} if split else {}
        self.muon = split.stepper(self.shards, mesh) if split else None
        # {kind of state: {weight's name: tensor}}
        self.fp32_state: dict[str, dict[str, Tensor]] = {"momentum_buffer": {}, "exp_avg": {}, "exp_avg_sq": {}}
        # {weight's name: {kind of state: 8-bit tensor}}
        self.quantised_state: dict[str, dict[str, eight_bit.QuantisedState]] = {}
        for shard in self.shards:
            self._create_state(shard)

    def _create_state(self, shard: Shard) -> None:
        if self.muon and shard.name in self.muon.matrices:
            self.fp32_state["momentum_buffer"][shard.name] = torch.zeros_like(shard.local, dtype=torch.float32)
        elif self.settings.bits == 8 and eight_bit.fits(shard):
            self.quantised_state[shard.name] = {
                kind: eight_bit.QuantisedState(shard.local, signed=kind == "exp_avg") for kind in ADAMW_STATE
            }
        else:
            for kind in ADAMW_STATE:
                self.fp32_state[kind][shard.name] = torch.zeros_like(shard.local, dtype=torch.float32)

    def state(self) -> list[Shard]:
        """Return the optimizer state for a checkpoint. Each tensor is sharded like its weight."""
        state = []
        for shard in self.shards:
            for kind, quantised in self.quantised_state.get(shard.name, {}).items():
                state += quantised.shards(kind, shard)
        for kind, tensors in self.fp32_state.items():
            for shard in self.shards:
                if shard.name in tensors:
                    state.append(shard.with_tensor(f"{kind}/{shard.name}", tensors[shard.name]))
        return state

    def roundings(self, occasion: str) -> dict[str, Rounding]:
        """Return each bf16 weight's rounding by name. `occasion`, such as "update 7", seeds the noise."""
        return {shard.name: self.updater.rounding(shard, occasion) for shard in self._bf16_shards}

    def summing_gradients(self, packs: int) -> AbstractContextManager[None]:
        """Return a context for the backward passes of this many micro-batches, in which bf16 sums lose no addend."""

        def rounding(shard: Shard, addend: int) -> Rounding:
            return self.updater.rounding(shard, f"gradient {self.updates + 1} {addend}")

        if packs <= PLAIN_ADDENDS or not self._bf16_shards:
            return nullcontext()
        return stochastic_sums(self._bf16_shards, rounding, self.device)

    @torch.no_grad()
    def step(self, lr: float, grad_norm: float) -> None:
        """Clip the gradients and update the weights. `grad_norm` is the norm over all ranks."""
        clip = self.settings.clip
        if clip and grad_norm + 1e-6 > clip:
            self.scale_gradients(clip / (grad_norm + 1e-6))
        grads = self._gradients()
        fp32_grads = {}
        for shard, grad in grads.items():
            if not grad.numel() or shard.name in self.fp32_state["momentum_buffer"]:
                continue
            if grad.dtype == torch.float32 and shard.name not in self.quantised_state:
                fp32_grads[shard] = grad
            else:
                self._narrow_adamw(shard, grad, lr)
        self._fp32_adamw(fp32_grads, lr)
        self._muon(grads, lr)  # with empty shards too, since every rank joins its collectives
        self.updates += 1

    def _gradients(self) -> dict[Shard, Tensor]:
        return {shard: grad for shard in self.shards if (grad := shard.grad) is not None}

    def _fp32_adamw(self, grads: Mapping[Shard, Tensor], lr: float) -> None:
        """Update fp32 weights with one fused call for each combination of weight decay and learning rate."""
        groups = defaultdict(list)
        for shard in grads:
            groups[decays(shard.name, len(shard.global_shape)), self.lr_ratio(shard.name)].append(shard)
        for (decayed, lr_ratio), shards in groups.items():
            adamw_step(
                [shard.local for shard in shards],
                [grads[shard] for shard in shards],
                [self.fp32_state["exp_avg"][shard.name] for shard in shards],
                [self.fp32_state["exp_avg_sq"][shard.name] for shard in shards],
                new_step_counts(shards[0].local, self.updates, len(shards)),
                lr=lr * lr_ratio,
                betas=self.settings.betas,
                eps=self.settings.eps,
                weight_decay=self.settings.weight_decay if decayed else 0.0,
            )

    def _narrow_adamw(self, shard: Shard, grad: Tensor, lr: float) -> None:
        """Update one weight that is in bf16, or whose state is in 8 bits."""
        quantised = self.quantised_state.get(shard.name)
        moments: list[Moment] = [
            quantised[kind] if quantised else self.fp32_state[kind][shard.name] for kind in ADAMW_STATE
        ]
        settings = AdamWStep(
            step=self.updates + 1,
            lr=lr * self.lr_ratio(shard.name),
            betas=self.settings.betas,
            eps=self.settings.eps,
            weight_decay=self.settings.weight_decay if decays(shard.name, len(shard.global_shape)) else 0.0,
        )
        self.updater.adamw(shard, grad, moments, settings)

    def _muon(self, grads: Mapping[Shard, Tensor], lr: float) -> None:
        settings = self.settings.muon
        if not self.muon or not settings:
            return
        buffers = self.fp32_state["momentum_buffer"]
        roundings = self.roundings(f"update {self.updates + 1}")
        params = {
            shard.name: LocalParam(
                weight=shard.local,
                grad=grad,
                buffer=buffers[shard.name],
                lr=lr * self.lr_ratio(shard.name),
                weight_decay=self.settings.weight_decay,
                momentum=settings.momentum,
                nesterov=settings.nesterov,
                rounding=roundings.get(shard.name),
            )
            for shard, grad in grads.items()
            if shard.name in buffers
        }
        self.muon.step(params)

    @torch.no_grad()
    def scale_gradients(self, factor: float) -> None:
        if grads := [grad for grad in self._gradients().values() if grad.numel()]:
            torch._foreach_mul_(grads, factor)

    def clear_gradients(self) -> None:
        for shard in self.shards:
            shard.tensor.grad = None
