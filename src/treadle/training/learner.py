"""The model, its objective and its optimizer, put together for this rank."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from treadle.data.pack import Pack, Packer
from treadle.data.sample import Sample
from treadle.errors import InputError, RankError
from treadle.kernels import attention
from treadle.kernels.head import Head
from treadle.models.lora import add_adapters, first_value, read_adapter
from treadle.models.moe import Routing
from treadle.models.network import Network
from treadle.models.probe import Traits, probe
from treadle.models.stock import lower_frozen, stored_names
from treadle.models.swaps import fill_slots
from treadle.objectives.balance import Balance
from treadle.objectives.choose import objective_of
from treadle.objectives.objective import Objective
from treadle.objectives.tally import Measure, Tally, metrics_of
from treadle.optim.optimizer import MuonSplit, Optimizer
from treadle.parallel import devices
from treadle.parallel.fit import check_fit
from treadle.parallel.mesh import Mesh
from treadle.parallel.model import ParallelModel
from treadle.parallel.shard import Shard
from treadle.recipe.settings import KernelSettings, Recipe
from treadle.training.checkpoint import MODEL, Checkpoint
from treadle.training.clipping import Clipping
from treadle.training.display import Display
from treadle.training.folder import Metrics
from treadle.training.materials import Materials
from treadle.training.memory import Estimate, plan
from treadle.training.scoring import Scoring, frozen_like


@dataclass(frozen=True)
class Learner:
    model: ParallelModel
    scoring: Scoring
    traits: Traits
    packer: Packer
    objective: Objective
    balance: Balance
    optimizer: Optimizer
    clipping: Clipping | None
    adapters_only: bool

    @classmethod
    def build(
        cls, recipe: Recipe, materials: Materials, mesh: Mesh, memory: int, display: Display, trains: bool = True
    ) -> Self:
        """Everything but the weights' values, so that whatever is refused is refused before they are read."""
        device, source, longest, lora = mesh.device, materials.model, materials.longest, recipe.lora
        dtype = mesh.gather(devices.compute_dtype(recipe.train.precision, device))[0]
        model = source.skeleton()
        reach = materials.data.positions if materials.data.noise else longest  # diffusion's two copies share theirs
        traits = probe(source.config, source.trust_remote_code, reach, device)
        check_fit(model, traits, mesh.sizes)
        objective = objective_of(recipe.objective, materials.data.encoder.max_length)
        if objective.needs.blocks:
            _check_blocks(traits, reach)
        kernels = fill_slots(model, traits, recipe.kernels, device, dtype, objective.needs.blocks)
        routing = Routing(model, device)
        balance = Balance(routing, recipe.moe, model.config.get_text_config(), objective.needs.balance)
        adapters = add_adapters(model, lora, source, dtype) if lora else None
        lower_frozen(model, dtype)
        muon = MuonSplit.of(model, recipe, mesh, dtype) if trains else None
        clipping = Clipping(model, source, traits, recipe, mesh, dtype) if recipe.optimizer.qk_clip else None
        # Under LoRA the reference is the model without its adapters, unless other weights are trained too.
        frozen = materials.teacher or (
            source if objective.needs.reference and (not lora or lora.modules_to_save) else None
        )
        together = 2 if recipe.objective.reads == "pairs" else 1
        family = max(together, objective.needs.family)
        unshared = attention.forest_obstacle(kernels.attention, traits.calls, device, dtype) if family > 1 else None
        family = 1 if unshared else family
        held = 0 if not frozen or objective.needs.cached else frozen.size / source.size / mesh.sizes.weight_shards
        copies = held + _samples_here(recipe, mesh)
        own = recipe.objective.sampling.max_completion_length + 1 if recipe.objective.sampling else 0
        shared = longest + (family - 1) * own if family > 1 else 0
        estimate = Estimate(
            model, kernels, mesh.sizes, device, dtype, recipe.parallel.offload, muon.blocks if muon else (), copies
        )
        chosen = plan(
            recipe,
            estimate,
            together * longest,
            min(mesh.gather(memory)),
            not traits.edits_products,
            shared,
        )

        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        display.fact("model", f"{recipe.model.name} ({type(model).__name__}), training {trained:,} weights")
        if source.new_tokens:
            display.fact("model", f"new tokens, which start as the mean of the others: {len(source.new_tokens)}")
        if adapters:
            display.fact("lora", adapters)
            if (
                recipe.data.chat_template or recipe.data.stop_tokens
            ) and not model.get_input_embeddings().weight.requires_grad:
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
        packer = Packer(
            capacity=1 if kernels.attention == "stock" else chosen.micro_tokens,
            rank=mesh.data.index,
            ranks=mesh.data.size,
            part=mesh.sequence.index,
            parts=mesh.sequence.size,
            at_least=4 * (mesh.pipeline.size - 1),  # leaves each stage idle for at most a fifth of the step
            share=family > 1,
            together=together,
            batch=kernels.attention == "stock",
        )
        # A teacher chooses its own kernels, but for an attention that needs its samples apart.
        wanted = KernelSettings(attention="stock" if packer.batch else "auto") if materials.teacher else recipe.kernels
        scoring = Scoring(parallel, frozen_like(parallel, frozen, recipe, wanted, reach) if frozen else None, packer)
        optimizer = Optimizer(
            parallel.shards if trains else [], recipe.optimizer, muon, mesh, lora.lr_ratio if lora else 1
        )
        return cls(parallel, scoring, traits, packer, objective, balance, optimizer, clipping, bool(lora))

    def load(self, recipe: Recipe, materials: Materials, checkpoint: Checkpoint | None) -> None:
        source, earlier = materials.model, {}
        if recipe.lora and recipe.lora.init and not checkpoint:
            held = self.model.mesh.gather({shard.name: shard.whole for shard in self.changing})
            shapes = {name: shape for rank in held for name, shape in rank.items()}
            earlier = read_adapter(recipe.lora, shapes, stored_names(source.skeleton()))

        def first(shard: Shard) -> Tensor | None:
            if shard.name in earlier:
                return earlier[shard.name].read()
            return first_value(shard.name, shard.whole, source, recipe.train.seed)

        self.model.load(source, first, skip=lambda shard: checkpoint is not None and self._changes(shard))
        if self.scoring.reference:
            self.scoring.reference.load(materials.teacher or source, lambda shard: None, skip=lambda shard: False)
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
                    if name not in divisors:
                        raise RankError(
                            f"The objective's term {name} has no divisor. A metric must be a treadle.Measure."
                        )
                    loss = loss + (term := value / max(1, divisors[name]))
                    parts[name].append(term.detach() if counted else zero)
            return loss

        self.objective.prepare(samples, packs, self.scoring)
        self.model.network.train(train and self.objective.needs.dropout)
        self.model.run(packs, score, backward=train)
        return {name: torch.stack(values).sum() for name, values in parts.items()}, tally

    def evaluate(self, sets: Mapping[str, Sequence[Sample]]) -> Metrics:
        """Each set as if it were one step. All together count as one too, since each term has its own divisor."""
        mesh, found, tallies = self.model.mesh, dict[str, float](), []
        sums, counts = defaultdict[str, float](float), defaultdict[str, float](float)
        for name, samples in sets.items():
            packs = self.packer.in_parts([sample for sample in samples if not self.skips(sample)])
            terms, tally = self.score(packs, samples, train=False)
            values, divisors = mesh.sum(torch.stack(list(terms.values()))).tolist(), self.objective.divisors(samples)
            for term, value in zip(terms, values, strict=True):
                sums[term] += value * max(1, divisors[term])
                counts[term] += divisors[term]
            tallies += mesh.gather(tally.totals())
            found |= {f"{name}/loss": sum(values)} if len(sets) > 1 else {}
        loss = sum(total / max(1, counts[term]) for term, total in sums.items())
        return {f"eval/{name}": value for name, value in {"loss": loss, **found, **metrics_of(tallies)}.items()}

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
    if (window := min((call.rule.window for call in traits.calls if call.rule.window), default=longest)) < longest:
        raise InputError(f"data.max_length: with diffusion it must not exceed the model's sliding window, {window:,}")


def _samples_here(recipe: Recipe, mesh: Mesh) -> bool:
    """Whether a sampler has a copy of the model on rank 0's device."""
    borrows = (
        recipe.lora is not None and mesh.sizes.processes == mesh.sizes.replicate and recipe.sampler.backend == "builtin"
    )
    return bool(recipe.objective.sampling or recipe.eval.generate) and not (
        recipe.sampler.url or recipe.sampler.device or borrows
    )
