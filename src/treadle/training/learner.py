"""The model, its objective and its optimizer, put together for this rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from treadle.data.pack import Pack, Packer
from treadle.data.sample import Sample
from treadle.errors import InputError
from treadle.kernels import attention
from treadle.kernels.head import Head
from treadle.models.lora import add_adapters
from treadle.models.moe import Routing
from treadle.models.network import Network
from treadle.models.probe import probe
from treadle.models.stock import replace_parameters
from treadle.models.swaps import fill_slots
from treadle.models.weights import SourceModel
from treadle.objectives.balance import Balance
from treadle.objectives.objective import Objective
from treadle.objectives.sft import Sft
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

OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft}


@dataclass(frozen=True)
class Learner:
    model: ParallelModel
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
        kernels = fill_slots(model, traits, recipe.kernels, device, dtype)
        routing = Routing(model, device)
        balance = Balance(routing, recipe.moe, model.config.get_text_config())
        adapters = add_adapters(model, recipe.lora) if recipe.lora else None
        frozen = [weight for weight in model.parameters() if not weight.requires_grad and weight.ndim > 1]
        replace_parameters(model, {weight: weight.to(dtype) for weight in frozen if dtype != weight.dtype})
        muon = MuonSplit.of(model, recipe, mesh, dtype)
        clipping = Clipping(model, source, traits, recipe, mesh, dtype) if recipe.optimizer.qk_clip else None
        estimate = Estimate(
            model, kernels, mesh.sizes, device, dtype, recipe.parallel.offload, muon.blocks if muon else ()
        )
        chosen = plan(recipe, estimate, longest, min(mesh.gather(memory)), not traits.edits_products)

        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        display.fact("model", f"{recipe.model.name} ({type(model).__name__}), training {trained:,} weights")
        if adapters:
            display.fact("lora", adapters)
            if recipe.data.chat_template or recipe.data.stop_tokens:
                display.fact("lora", "warning: embeddings stay frozen, so untrained special tokens stay untrained")
        display.fact("device", f"{devices.describe(device)}; {str(dtype).removeprefix('torch.')} compute; {mesh.sizes}")
        display.fact("kernels", ", ".join(f"{slot} {entry}" for slot, entry in vars(kernels).items()))
        if traits.unpackable:
            display.fact("kernels", f"samples go through the model one at a time, since {traits.unpackable}")
        display.fact("memory", chosen.describe(sharded=mesh.dense is not None))
        if source.pieces is None and mesh.world > 1:
            display.fact("memory", "transformers must rearrange this model's tensors, so each rank reads it whole")
        display.fact("loss", f"{recipe.objective.name}" + (f" + {balance}" if balance.weight else ""))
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
        )
        optimizer = Optimizer(parallel.shards, recipe.optimizer, muon, mesh)
        objective = OBJECTIVES[recipe.objective.name]()
        return cls(parallel, packer, objective, balance, optimizer, clipping, bool(recipe.lora))

    def load(self, source: SourceModel, checkpoint: Checkpoint | None, seed: int) -> None:
        self.model.load(source, seed, skip=lambda shard: checkpoint is not None and self._changes(shard))
        if checkpoint:
            for name, role in self.optimizer.roles.items():
                if (saved := checkpoint.state.roles.get(name)) != role:
                    raise InputError(f"optimizer.muon: {checkpoint.folder} has ({saved}) for {name}, and not ({role})")
            checkpoint.restore(self.state())
            self.optimizer.updates = checkpoint.state.updates
            self.balance.shares.copy_(torch.tensor(checkpoint.state.expert_shares))

    def state(self) -> list[Shard]:
        """Every tensor that training changes, under its name in a checkpoint."""
        weights = [
            shard.holding(MODEL + shard.name, shard.local) for shard in self.model.shards if self._changes(shard)
        ]
        return weights + self.optimizer.state()

    def _changes(self, shard: Shard) -> bool:
        return shard.tensor.requires_grad or not self.adapters_only

    def score(self, packs: Sequence[Pack], samples: Sequence[Sample], *, train: bool) -> dict[str, Tensor]:
        """This rank's addend of each term of the loss over `samples`. With `train`, the gradients are left in place."""
        mesh = self.model.mesh
        divisors = self.objective.divisors(samples) | (self.balance.divisors(samples) if train else {})
        zero = torch.zeros((), device=mesh.device)
        parts = {name: [zero] for name in divisors}

        def score(pack: Pack, head: Head | None) -> Tensor:
            sums = (self.objective.terms(pack, head) if head else {}) | (self.balance.terms(pack) if train else {})
            terms = {name: value / max(1, divisors[name]) for name, value in sums.items()}
            for name, term in terms.items():
                parts[name].append(term.detach())
            return sum(terms.values(), zero)

        self.model.network.train(train)
        self.model.run(packs, score, backward=train)
        # Tensor-parallel ranks all find the same loss.
        return {name: torch.stack(values).sum() * (mesh.tensor.index == 0) for name, values in parts.items()}

    def update(self, lr: float, grad_norm: float, finite: bool) -> Metrics:
        """Use up the gradients. If they are not finite, the weights stay as they are."""
        if finite:
            self.optimizer.step(lr, grad_norm)
        self.optimizer.clear_gradients()
        return self.clipping.apply(self.model.shards, finite) if self.clipping else {}

    def count_experts(self, packs: Sequence[Pack]) -> Tensor:
        self.model.network.train()
        self.model.run(packs, lambda pack, head: pack.weights.new_zeros(()), backward=False)
        return self.model.expert_counts()
