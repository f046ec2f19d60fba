"""The model, its objective and its optimizer, put together for this rank."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from treadle.data.pack import Pack, Packer
from treadle.data.sample import Sample
from treadle.errors import InputError
from treadle.kernels import attention
from treadle.kernels.head import Head
from treadle.models.lora import adapters_off, add_adapters
from treadle.models.moe import Routing
from treadle.models.network import Network
from treadle.models.probe import Traits, probe
from treadle.models.stock import lower_frozen
from treadle.models.swaps import fill_slots
from treadle.models.weights import SourceModel
from treadle.objectives.balance import Balance
from treadle.objectives.diffusion import Diffusion
from treadle.objectives.grpo import Grpo
from treadle.objectives.objective import Objective
from treadle.objectives.sft import Sft
from treadle.objectives.tally import Measure, Tally, metrics_of
from treadle.optim.optimizer import MuonSplit, Optimizer
from treadle.parallel import devices
from treadle.parallel.fit import check_fit
from treadle.parallel.mesh import Mesh
from treadle.parallel.model import ParallelModel
from treadle.parallel.shard import Shard
from treadle.recipe.settings import Recipe
from treadle.training.checkpoint import MODEL, Checkpoint
from treadle.training.clipping import Clipping
from treadle.training.display import Display
from treadle.training.folder import Metrics
from treadle.training.memory import Estimate, plan

OBJECTIVES: dict[str, Callable[[Any], Objective]] = {
    "sft": lambda settings: Sft(),
    "grpo": Grpo,
    "diffusion": Diffusion,
}


@dataclass(frozen=True)
class Learner:
    model: ParallelModel
    reference: ParallelModel | None  # if the objective needs one, and switching adapters off does not give it
    traits: Traits
    packer: Packer
    objective: Objective
    balance: Balance
    optimizer: Optimizer
    clipping: Clipping | None
    adapters_only: bool

    @classmethod
    def build(
        cls, recipe: Recipe, source: SourceModel, mesh: Mesh, longest: int, memory: int, display: Display
    ) -> Self:
        """Everything but the weights' values, so that whatever is refused is refused before they are read."""
        device = mesh.device
        dtype = mesh.gather(devices.compute_dtype(recipe.train.precision, device))[0]
        model = source.skeleton()
        traits = probe(source.config, source.trust_remote_code, longest, device)
        check_fit(model, traits, mesh.sizes)
        objective = OBJECTIVES[recipe.objective.name](recipe.objective)
        if objective.needs.blocks:
            _check_blocks(traits, longest)
        kernels = fill_slots(model, traits, recipe.kernels, device, dtype, objective.needs.blocks)
        routing = Routing(model, device)
        balance = Balance(routing, recipe.moe, model.config.get_text_config(), objective.needs.balance)
        adapters = add_adapters(model, recipe.lora, source.new_tokens) if recipe.lora else None
        lower_frozen(model, dtype)
        muon = MuonSplit.of(model, recipe, mesh, dtype)
        clipping = Clipping(model, source, traits, recipe, mesh, dtype) if recipe.optimizer.qk_clip else None
        separate = objective.needs.reference and not recipe.lora
        unshared = (
            attention.forest_obstacle(kernels.attention, traits.calls, device, dtype)
            if objective.needs.family > 1
            else None
        )
        family = 1 if unshared else objective.needs.family
        copies = separate / mesh.sizes.weight_shards + _samples_here(recipe, mesh)
        estimate = Estimate(
            model, kernels, mesh.sizes, device, dtype, recipe.parallel.offload, muon.blocks if muon else (), copies
        )
        chosen = plan(recipe, estimate, longest, min(mesh.gather(memory)), not traits.edits_products, family)

        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        display.fact("model", f"{recipe.model.name} ({type(model).__name__}), training {trained:,} weights")
        if source.new_tokens:
            display.fact("model", f"token {source.new_tokens[0]:,} is new, and starts as the mean of the others")
        if adapters:
            display.fact("lora", adapters)
            if recipe.data.chat_template or recipe.data.stop_tokens:
                display.fact("lora", "warning: embeddings stay frozen, so untrained special tokens stay untrained")
        display.fact("device", f"{devices.describe(device)}; {str(dtype).removeprefix('torch.')} compute; {mesh.sizes}")
        display.fact("kernels", ", ".join(f"{slot} {entry}" for slot, entry in vars(kernels).items()))
        if traits.unpackable:
            display.fact("kernels", f"samples go through the model one at a time, since {traits.unpackable}")
        elif unshared:
            display.fact("kernels", f"each sample computes its own prompt, since with shared ones {unshared}")
        display.fact("memory", chosen.describe(sharded=mesh.dense is not None))
        if source.pieces is None and mesh.world > 1:
            display.fact("memory", "transformers must rearrange this model's tensors, so each rank reads it whole")
        display.fact("loss", str(objective) + (f" + {balance}" if balance.weight else ""))
        for line in [*(muon.describe() if muon else ()), *([clipping.describe()] if clipping else ())]:
            display.fact("optimizer", line)

        squash = traits.squash if kernels.head == "chunked" else None
        attend = attention.ENTRIES.get(kernels.attention)
        network = Network(model, clipping.watching(attend) if clipping and attend else attend, squash, dtype)
        parallel = ParallelModel(network, routing, mesh, recipe.parallel, chosen.thrift, chosen.recompute)
        reference = None
        if separate:
            frozen = source.skeleton().requires_grad_(False)
            fill_slots(frozen, traits, recipe.kernels, device, dtype)
            lower_frozen(frozen, dtype)
            network = Network(frozen, attend, squash, dtype).eval()
            reference = ParallelModel(network, Routing(frozen, device), mesh, recipe.parallel, chosen.thrift, "none")
        packer = Packer(
            capacity=1 if kernels.attention == "stock" else chosen.micro_tokens,
            rank=mesh.data.index,
            ranks=mesh.data.size,
            part=mesh.sequence.index,
            parts=mesh.sequence.size,
            at_least=4 * (mesh.pipeline.size - 1),  # leaves each stage idle for at most a fifth of the step
            share=family > 1,
        )
        optimizer = Optimizer(parallel.shards, recipe.optimizer, muon, mesh)
        return cls(parallel, reference, traits, packer, objective, balance, optimizer, clipping, bool(recipe.lora))

    def load(self, source: SourceModel, checkpoint: Checkpoint | None, seed: int) -> None:
        self.model.load(source, seed, skip=lambda shard: checkpoint is not None and self._changes(shard))
        if self.reference:
            self.reference.load(source, seed, skip=lambda shard: False)
        if checkpoint:
            for name, role in self.optimizer.roles.items():
                if (saved := checkpoint.state.roles.get(name)) != role:
                    raise InputError(f"optimizer.muon: {checkpoint.folder} has ({saved}) for {name}, and not ({role})")
            checkpoint.restore(self.state())
            self.optimizer.updates = checkpoint.state.updates
            self.balance.shares.copy_(torch.tensor(checkpoint.state.expert_shares))

    def state(self) -> list[Shard]:
        """Every tensor that training changes, under its name in a checkpoint."""
        return [shard.holding(MODEL + shard.name, shard.local) for shard in self.changing] + self.optimizer.state()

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
        return shard.tensor.requires_grad or not self.adapters_only

    def skips(self, sample: Sample) -> bool:
        return self.objective.adds_nothing(sample) and not self.balance.counts_every_token

    def pack(self, samples: Sequence[Sample]) -> list[Pack]:
        return self.packer([sample for sample in samples if not self.skips(sample)])

    def score(
        self, packs: Sequence[Pack], samples: Sequence[Sample], *, train: bool
    ) -> tuple[dict[str, Tensor], Tally]:
        """This rank's addend of the loss's terms and of the metrics. With `train`, gradients are left in place."""
        mesh, tally = self.model.mesh, Tally()
        divisors = self.objective.divisors(samples) | (self.balance.divisors(samples) if train else {})
        zero = torch.zeros((), device=mesh.device)
        parts = {name: [zero] for name in divisors}

        def score(pack: Pack, head: Head | None) -> Tensor:
            loss = zero
            # Tensor-parallel ranks all find the same numbers. So do those that slice a pack, but for the balance.
            for sums, counted in (
                (self.objective.terms(pack, head) if head else {}, mesh.tensor.index == mesh.sequence.index == 0),
                (self.balance.terms(pack) if train else {}, mesh.tensor.index == 0),
            ):
                for name, value in sums.items():
                    if isinstance(value, Measure):
                        if counted:
                            tally.add(name, value)
                        continue
                    loss = loss + (term := value / max(1, divisors[name]))
                    parts[name].append(term.detach() if counted else zero)
            return loss

        self.objective.prepare(samples, packs, self._visit)
        self.model.network.train(train and self.objective.needs.dropout)
        self.model.run(packs, score, backward=train)
        return {name: torch.stack(values).sum() for name, values in parts.items()}, tally

    def evaluate(self, samples: Sequence[Sample]) -> Metrics:
        """Over all the samples at once, as if they were one step."""
        packs = [pack for start in range(0, len(samples), 1024) for pack in self.pack(samples[start : start + 1024])]
        (terms, tally), mesh = self.score(packs, samples, train=False), self.model.mesh
        loss = mesh.sum(torch.stack(list(terms.values())).sum()).item()
        return {
            f"eval/{name}": value for name, value in {"loss": loss, **metrics_of(mesh.gather(tally.totals()))}.items()
        }

    def _visit(self, packs: Sequence[Pack], visit: Callable[[Pack, Head], None], *, reference: bool) -> None:
        def score(pack: Pack, head: Head | None) -> Tensor:
            if head:
                visit(pack, head)
            return pack.weights.new_zeros(())

        model = self.reference if reference and self.reference else self.model
        model.network.eval()
        with adapters_off(model.network) if reference else nullcontext():
            model.run(packs, score, backward=False)

    def update(self, lr: float, grad_norm: float, finite: bool) -> Metrics:
        """Use up the gradients. If they are not finite, the weights stay as they are."""
        if self.objective.needs.every_gradient:
            self.model.require_gradients()
        if finite:
            self.optimizer.step(lr, grad_norm)
        self.optimizer.clear_gradients()
        return self.clipping.apply(self.model.shards, finite) if self.clipping else {}

    def count_experts(self, packs: Sequence[Pack]) -> Tensor:
        self.model.network.train(self.objective.needs.dropout)
        self.model.run(packs, lambda pack, head: pack.weights.new_zeros(()), backward=False)
        return self.model.expert_counts()


def _check_blocks(traits: Traits, longest: int) -> None:
    if traits.unpackable:
        raise InputError(f"objective.name: diffusion needs a model that can be packed, and {traits.unpackable}")
    if (window := min((call.rule.window for call in traits.calls if call.rule.window), default=longest)) < longest / 2:
        raise InputError(f"data.max_length: with diffusion it must not exceed the model's sliding window, {window:,}")


def _samples_here(recipe: Recipe, mesh: Mesh) -> bool:
    """Whether a sampler has a copy of the model on rank 0's device."""
    borrows = (
        recipe.lora is not None and mesh.sizes.processes == mesh.sizes.replicate and recipe.sampler.backend == "builtin"
    )
    return recipe.objective.name == "grpo" and not (recipe.sampler.url or recipe.sampler.device or borrows)
