"""A run's optimizer, on this rank's shards: Muon for the weights that have that role, and AdamW for the rest."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from treadle.optim import eight_bit
from treadle.optim.adamw import adamw_step, decays, new_counts
from treadle.optim.muon import roles
from treadle.optim.muon.blocks import MatrixBlocks
from treadle.optim.muon.iteration import Iteration
from treadle.optim.muon.plan import Matrix
from treadle.optim.muon.step import Held, Stepper
from treadle.parallel.mesh import Mesh
from treadle.parallel.shard import Shard
from treadle.recipe.sections.optimizer import MuonSettings, OptimizerSettings
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError
from treadle.runtime.extras import require


def muon_roles(model: nn.Module, settings: MuonSettings) -> dict[str, roles.Role]:
    try:
        return roles.assign(model, settings.include, settings.exclude, settings.split_fused)
    except ValueError as error:
        raise InputError(f"optimizer.muon.{error}") from None


def muon_dtype(settings: MuonSettings, compute: torch.dtype) -> torch.dtype:
    compute = torch.float32 if compute == torch.float16 else compute  # an unscaled gradient is too small for fp16
    return {"auto": compute, "fp32": torch.float32, "bf16": torch.bfloat16}[settings.dtype]


@dataclass(frozen=True)
class MuonSplit:
    """Made before the model is split, so that every rank knows every weight's role."""

    settings: MuonSettings
    roles: dict[str, roles.Role]
    iteration: Iteration

    @classmethod
    def of(cls, model: nn.Module, recipe: Recipe, mesh: Mesh, compute: torch.dtype) -> Self | None:
        if not (settings := recipe.optimizer.muon):
            return None
        assigned = muon_roles(model, settings)
        dtype = muon_dtype(settings, compute)
        if mesh.pipeline.size > 1 and any(role.kind == "embeddings" and role.blocks for role in assigned.values()):
            raise InputError("optimizer.muon.include: embeddings cannot get Muon with parallel.pipeline")
        iteration = Iteration.of(settings.coefficients, dtype, mesh.device, settings.gram, recipe.kernels.symmetric)
        return cls(settings, assigned, iteration)

    @property
    def blocks(self) -> dict[str, MatrixBlocks]:
        return {name: role.blocks for name, role in self.roles.items() if role.blocks}

    def describe(self) -> list[str]:
        dtype = str(self.iteration.dtype).removeprefix("torch.")
        return [
            f"Muon in {dtype}, symmetric {self.iteration.kernel}, for {roles.summary(self.roles, muon=True)}",
            f"AdamW for {roles.summary(self.roles, muon=False)}",
        ]

    def stepper(self, shards: Sequence[Shard], mesh: Mesh) -> Stepper:
        """Each pipeline stage plans alone."""
        stage = mesh.stage()
        blocks = self.blocks
        settings = self.settings
        mine = [shard for shard in shards if shard.name in blocks]
        boxes = mesh.gather({shard.name: shard.box for shard in mine})
        matrices = {
            s.name: Matrix(s.name, s.whole, blocks[s.name], tuple(boxes[rank][s.name] for rank in stage.ranks))
            for s in mine
        }
        exchange = settings.chunk_size, settings.warmup_step, settings.share_replicas
        return Stepper(matrices, self.iteration, mesh.device, stage.group, *exchange)


class Optimizer:
    def __init__(
        self,
        shards: Sequence[Shard],
        settings: OptimizerSettings,
        split: MuonSplit | None,
        mesh: Mesh,
        ratio: Callable[[str], float] = lambda name: 1,
    ) -> None:
        """`ratio` multiplies a weight's learning rate."""
        self.ratio = ratio
        self.narrow = dict[str, dict[str, eight_bit.Moment]]()
        if settings.bits == 8:
            require("bitsandbytes", "optimizer.bits: 8")
        self.shards = [shard for shard in shards if shard.tensor.requires_grad]
        self.settings = settings
        self.updates = 0
        self.roles = {name: str(role) for name, role in split.roles.items()} if split else {}
        self.muon = split.stepper(self.shards, mesh) if split else None
        self.moments: dict[str, dict[str, Tensor]] = {"momentum_buffer": {}, "exp_avg": {}, "exp_avg_sq": {}}
        for shard in self.shards:
            orthogonal = self.muon and shard.name in self.muon.matrices
            if not orthogonal and settings.bits == 8 and eight_bit.fits(shard):
                self.narrow[shard.name] = {
                    kind: eight_bit.Moment(shard.local, kind == "exp_avg") for kind in ("exp_avg", "exp_avg_sq")
                }
                continue
            for kind in ("momentum_buffer",) if orthogonal else ("exp_avg", "exp_avg_sq"):
                self.moments[kind][shard.name] = torch.zeros_like(shard.local)

    def state(self) -> list[Shard]:
        """The moments, each placed like its weight."""
        narrow = [
            part for s in self.shards for kind, m in self.narrow.get(s.name, {}).items() for part in m.shards(kind, s)
        ]
        return narrow + [
            shard.holding(f"{kind}/{shard.name}", values[shard.name])
            for kind, values in self.moments.items()
            for shard in self.shards
            if shard.name in values
        ]

    @torch.no_grad()
    def step(self, lr: float, grad_norm: float) -> None:
        grads = {shard: grad for shard in self.shards if (grad := shard.grad) is not None}
        clip = self.settings.clip
        filled = {shard: grad for shard, grad in grads.items() if grad.numel()}
        if clip and grad_norm + 1e-6 > clip:
            self.scale_gradients(clip / (grad_norm + 1e-6))
        self._adamw(
            {shard: grad for shard, grad in filled.items() if shard.name in self.moments["exp_avg"]}, lr, self.moments
        )
        for shard in (shard for shard in filled if shard.name in self.narrow):  # only one weight's are wide at a time
            wide = {kind: {shard.name: moment.read()} for kind, moment in self.narrow[shard.name].items()}
            self._adamw({shard: filled[shard]}, lr, wide)
            for kind, moment in self.narrow[shard.name].items():
                moment.write(wide[kind][shard.name])
        if self.muon and (muon := self.settings.muon):
            buffers = self.moments["momentum_buffer"]
            common = (self.settings.weight_decay, muon.momentum, muon.nesterov)
            self.muon.step(
                {
                    s.name: Held(s.local, g, buffers[s.name], lr * self.ratio(s.name), *common)
                    for s, g in grads.items()
                    if s.name in buffers
                }
            )
        self.updates += 1

    def _adamw(self, grads: Mapping[Shard, Tensor], lr: float, moments: Mapping[str, Mapping[str, Tensor]]) -> None:
        groups = defaultdict(list)
        for shard in grads:
            groups[decays(shard.name, len(shard.whole)), self.ratio(shard.name)].append(shard)
        for (decayed, times), shards in groups.items():
            adamw_step(
                [shard.local for shard in shards],
                [grads[shard] for shard in shards],
                [moments["exp_avg"][shard.name] for shard in shards],
                [moments["exp_avg_sq"][shard.name] for shard in shards],
                new_counts(shards[0].local, self.updates, len(shards)),
                lr=lr * times,
                betas=self.settings.betas,
                eps=self.settings.eps,
                weight_decay=self.settings.weight_decay if decayed else 0.0,
            )

    @torch.no_grad()
    def scale_gradients(self, factor: float) -> None:
        if grads := [grad for shard in self.shards if (grad := shard.grad) is not None and grad.numel()]:
            torch._foreach_mul_(grads, factor)

    def clear_gradients(self) -> None:
        for shard in self.shards:
            shard.tensor.grad = None
