"""The model, its objective and its optimizer, on this rank. `assembly.py` puts them together."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from treadle.data.packing.pack import Pack
from treadle.data.packing.packer import Packer
from treadle.data.sample import Sample
from treadle.kernels.head import Head
from treadle.models.lora.adapters import first_value
from treadle.models.lora.init_adapter import InitAdapter
from treadle.models.probe import ModelTraits
from treadle.objectives.metrics import Measure, MetricAccumulator, metrics_of
from treadle.objectives.moe_balance import MoeBalance
from treadle.objectives.objective import Objective
from treadle.optim.optimizer import Optimizer
from treadle.optim.qk_clip import ShardedQKClip
from treadle.parallel import devices
from treadle.parallel.model import ParallelModel
from treadle.parallel.shard import Shard
from treadle.recipe.settings import Recipe
from treadle.runs.checkpoint import MODEL, Checkpoint
from treadle.runs.folder import Metrics
from treadle.runtime.errors import InputError, RankError
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.reference import ForwardScorer, FrozenModel, StartingValues


class _LossSums:
    """Joins the losses of several batches into the loss that they would have as one."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._divisors: dict[str, float] = defaultdict(float)

    def add(self, term: str, value: float, divisor: float) -> None:
        self._sums[term] += value * max(1, divisor)
        self._divisors[term] += divisor

    @property
    def loss(self) -> float:
        return sum(total / max(1, self._divisors[term]) for term, total in self._sums.items())


@dataclass(frozen=True)
class Trainer:
    model: ParallelModel
    scoring: ForwardScorer
    traits: ModelTraits
    packer: Packer
    objective: Objective
    balance: MoeBalance
    optimizer: Optimizer
    qk_clip: ShardedQKClip | None
    adapters_only: bool
    sources: Sequence[str] = ()  # the names of the recipe's paths, if each is to have a loss of its own

    def load(self, recipe: Recipe, inputs: RunInputs, checkpoint: Checkpoint | None) -> None:
        """Give the model and its reference their weights: the first ones, or the checkpoint's."""
        source = inputs.model
        reference = self.scoring.reference
        needs_first_values = checkpoint is None or isinstance(reference, StartingValues)
        earlier = {}
        if recipe.lora and recipe.lora.init and needs_first_values:
            held = self.model.mesh.gather({shard.name: shard.whole for shard in self.changing})
            shapes = {name: shape for rank in held for name, shape in rank.items()}
            earlier = InitAdapter.open(recipe.lora).read(shapes, source)

        def first(shard: Shard) -> Tensor | None:
            if shard.name in earlier:
                return earlier[shard.name]
            return first_value(shard.name, shard.whole, source, recipe.train.seed)

        self.model.load(source, first, skip=lambda shard: not needs_first_values and self._changes(shard))
        if isinstance(reference, StartingValues):
            reference.remember()
        elif isinstance(reference, FrozenModel):
            reference.load()
        if checkpoint:
            for name, role in self.optimizer.roles.items():
                if (saved := checkpoint.state.roles.get(name)) != role:
                    raise InputError(f"optimizer.muon: {checkpoint.folder} has ({saved}) for {name}, and not ({role})")
            checkpoint.restore(self.state(live=True))
            self.optimizer.updates = checkpoint.state.updates
            self.balance.shares.copy_(torch.tensor(checkpoint.state.expert_shares))

    def state(self, live: bool = False) -> list[Shard]:
        """Return every tensor that training changes, under its name in a checkpoint.

        A checkpoint is written while the next step runs, so weights that the reference pass overwrites are copied,
        unless `live` ones are asked for.
        """
        copied = isinstance(self.scoring.reference, StartingValues) and not live
        weights = [
            shard.holding(MODEL + shard.name, shard.local.detach().clone() if copied else shard.local)
            for shard in self.changing
        ]
        return weights + self.optimizer.state()

    @property
    def changing(self) -> list[Shard]:
        return list(filter(self._changes, self.model.shards))

    def frozen_wholes(self) -> dict[str, Tensor]:
        """The tensors that never change, as far as this rank has them whole on its device."""
        fixed = {shard: shard.local for shard in self.model.shards if not self._changes(shard)}
        return {
            s.name: t.detach() for s, t in fixed.items() if t.shape == s.whole and t.device == self.model.mesh.device
        }

    def _changes(self, shard: Shard) -> bool:
        return shard.tensor.requires_grad or not (self.adapters_only or isinstance(shard.tensor, nn.Parameter))

    def skips(self, sample: Sample) -> bool:
        return self.objective.adds_nothing(sample) and not self.balance.counts_every_token

    def pack(self, samples: Sequence[Sample]) -> list[Pack]:
        packs = self.packer([sample for sample in samples if not self.skips(sample)])
        self.model.expect(packs)
        return [pack.mapped(lambda tensor: devices.pinned(tensor, self.model.mesh.device)) for pack in packs]

    def score(
        self, packs: Sequence[Pack], samples: Sequence[Sample], *, train: bool, scale: float = 1.0
    ) -> tuple[dict[str, Tensor], MetricAccumulator]:
        """This rank's addend of the loss's terms and of the metrics. With `train`, gradients are left in place.

        They are `scale` times as large only on their way through the model.
        """
        mesh = self.model.mesh
        accumulator = MetricAccumulator()
        divisors = self.objective.divisors(samples) | (self.balance.divisors(samples) if train else {})
        zero = torch.zeros((), device=mesh.device)
        parts = {name: [zero] for name in divisors}

        def score(pack: Pack, head: Head | None) -> Tensor:
            loss = zero
            noted = torch.full_like(pack.weights, torch.nan) if train and self.sources else None
            head = head.noting(noted) if head and noted is not None else head
            # Tensor-parallel ranks all find the same numbers. So do those that slice a pack, but for the balance.
            for sums, counted in (
                (self.objective.terms(pack, head) if head else {}, mesh.tensor.index == mesh.sequence.index == 0),
                (self.balance.terms(pack) if train else {}, mesh.tensor.index == 0),
            ):
                for name, value in sums.items():
                    if isinstance(value, Measure):
                        if counted:
                            accumulator.add(name, value)
                        continue
                    if name not in divisors:
                        raise RankError(
                            f"The objective's term {name} has no divisor. A metric must be a treadle.Measure."
                        )
                    loss = loss + (term := value / max(1, divisors[name]))
                    parts[name].append(term.detach() if counted else zero)
            if noted is not None and mesh.tensor.index == 0:
                origins = torch.tensor([sample.source for sample in pack.samples])
                origins = origins.to(mesh.device, non_blocking=True)[pack.owners]
                for index, name in enumerate(self.sources):
                    where = (origins == index) & ~noted.isnan()
                    accumulator.add(f"data/{name}/loss", Measure(-noted * pack.weights, where=where))
            return loss * scale

        self.objective.prepare(samples, packs, self.scoring)
        self.model.network.train(train and self.objective.needs.dropout)
        gain = scale / max([1, *divisors.values()]) if self.model.network.dtype == torch.float16 else 1.0
        self.model.run(packs, score, backward=train, gain=gain)
        if scale != 1:
            self.optimizer.scale_gradients(1 / scale)
        return {name: torch.stack(values).sum() for name, values in parts.items()}, accumulator

    def evaluate(self, sets: Mapping[str, Iterable[Sample]]) -> Metrics:
        """Measure each set as if it were one step, and all sets together as one too. A large set is scored in parts."""
        mesh = self.model.mesh
        overall = _LossSums()
        found: dict[str, float] = {}
        rank_totals = []
        for name, samples in sets.items():
            own = _LossSums()
            for part in self.packer.parts_of(samples):
                packs = self.packer([sample for sample in part if not self.skips(sample)])
                terms, accumulator = self.score(packs, part, train=False)
                values = mesh.sum(torch.stack(list(terms.values()))).tolist()
                divisors = self.objective.divisors(part)
                for term, value in zip(terms, values, strict=True):
                    own.add(term, value, divisors[term])
                    overall.add(term, value, divisors[term])
                rank_totals += mesh.gather(accumulator.totals())
            if len(sets) > 1:
                found[f"{name}/loss"] = own.loss
        metrics = {"loss": overall.loss, **found, **metrics_of(rank_totals)}
        return {f"eval/{name}": value for name, value in metrics.items()}

    def update(self, lr: float, grad_norm: float, finite: bool) -> Metrics:
        """Use up the gradients. If they are not finite, the weights stay as they are."""
        if self.objective.needs.every_gradient:
            self.model.require_gradients()
        if finite:
            self.optimizer.step(lr, grad_norm)
        self.optimizer.clear_gradients()
        return self.qk_clip.apply(self.model.shards, finite) if self.qk_clip else {}

    def count_experts(self, packs: Sequence[Pack]) -> Tensor:
        self.model.network.train(self.objective.needs.dropout)
        self.model.run(packs, lambda pack, head: pack.weights.new_zeros(()), backward=False)
        return self.model.expert_counts()
