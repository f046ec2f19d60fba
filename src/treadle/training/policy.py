"""The model that is trained, with all that belongs to it on this rank. `build.py` puts it together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from treadle.data.packing.pack import Pack
from treadle.data.packing.packer import Packer
from treadle.data.sample import Sample
from treadle.models.lora.adapters import first_value
from treadle.models.lora.init_adapter import InitAdapter
from treadle.models.probe import ModelTraits
from treadle.objectives.moe_balance import MoeBalance
from treadle.objectives.objective import Objective
from treadle.optim.optimizer import Optimizer
from treadle.optim.qk_clip import ShardedQKClip
from treadle.parallel import devices
from treadle.parallel.mesh import Mesh
from treadle.parallel.model import ParallelModel
from treadle.parallel.shard import Shard
from treadle.planning.memory_plan import MemoryPlan
from treadle.recipe.settings import Recipe
from treadle.runs.checkpoint.format import MODEL, Checkpoint
from treadle.runtime.errors import InputError
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.reference import ForwardScorer, FrozenModel, StartingValues
from treadle.training.retry.memory_retry import MemoryRetry


@dataclass(frozen=True)
class Policy:
    """This rank's shards of the model, with its objective, reference and optimizer. `Trainer` takes steps with it."""

    recipe: Recipe
    inputs: RunInputs
    model: ParallelModel
    scorer: ForwardScorer
    traits: ModelTraits
    retry: MemoryRetry
    objective: Objective
    balance: MoeBalance
    optimizer: Optimizer
    qk_clip: ShardedQKClip | None
    memory: int  # the bytes of the device that are this rank's
    memory_plan: MemoryPlan  # as the run began
    initial_head: Mapping[str, Tensor]  # the whole tensors of the objective's own head, by their shards' names
    source_names: Sequence[str] = ()  # of the recipe's data sources, if each is to have a loss of its own

    @property
    def mesh(self) -> Mesh:
        return self.model.mesh

    @property
    def packer(self) -> Packer:
        """The packer of a step. It is replaced by one of smaller packs if a step runs out of memory."""
        return self.retry.packer

    @property
    def heap_to_keep(self) -> int:
        """The bytes of freed memory that a CPU's heap may keep for speed: none where FSDP was told to save memory."""
        keeps = self.mesh.device.type == "cpu" and not self.model.sharding.fsdp_policy.reshard
        return self.memory if keeps else 0

    def load(self, checkpoint: Checkpoint | None) -> None:
        """Give the model and its reference their weights: the initial ones, or the checkpoint's."""
        source = self.inputs.model
        reference = self.scorer.reference
        needs_initial_values = checkpoint is None or isinstance(reference, StartingValues)
        init_adapter = self._read_init_adapter() if needs_initial_values else {}

        def initial_value(shard: Shard) -> Tensor | None:
            if shard.name in init_adapter:
                return init_adapter[shard.name]
            if shard.name in self.initial_head:
                return self.initial_head[shard.name]
            return first_value(shard.name, shard.global_shape, source, self.recipe.train.seed)

        self.model.load(source, initial_value, skip=lambda shard: not needs_initial_values and self._changes(shard))
        if isinstance(reference, StartingValues):
            reference.remember()
        elif isinstance(reference, FrozenModel):
            reference.load()
        if checkpoint:
            self._restore(checkpoint)

    def _read_init_adapter(self) -> dict[str, Tensor]:
        """Return the whole tensors of `lora.init`, if the recipe has one."""
        lora = self.recipe.lora
        if not lora or not lora.init:
            return {}
        source = self.inputs.model
        return InitAdapter.open(lora, source.architecture).read(self.shapes_on_all_ranks(self.changing), source)

    def _restore(self, checkpoint: Checkpoint) -> None:
        checkpoint = checkpoint.named_for(self.inputs.model.config.model_type)
        for name, role in self.optimizer.roles.items():
            saved_role = checkpoint.state.roles.get(name)
            if saved_role != role:
                raise InputError(f"optimizer.muon: {checkpoint.folder} has ({saved_role}) for {name}, and not ({role})")
        checkpoint.restore(self.state(live=True))
        self.optimizer.updates = checkpoint.state.updates
        self.balance.shares.copy_(torch.tensor(checkpoint.state.expert_shares))

    def state(self, live: bool = False) -> list[Shard]:
        """Return every tensor that training changes, with the optimizer state, under its name in a checkpoint."""
        return self.weights(live) + self.optimizer.state()

    def weights(self, live: bool = False) -> list[Shard]:
        """Return the tensors that training changes, with the objective's head, under their names in a checkpoint.

        A checkpoint is written while the next step runs, so weights that the reference pass overwrites are copied,
        unless `live` ones are asked for.
        """
        copied = isinstance(self.scorer.reference, StartingValues) and not live
        return [
            shard.with_tensor(MODEL + shard.name, shard.local.detach().clone() if copied else shard.local)
            for shard in self.model.shards
            if self._changes(shard)
        ]

    @property
    def changing(self) -> list[Shard]:
        """The model's trained weights and, without LoRA, its buffers. The objective's head is no part of the model."""
        return [shard for shard in self.model.shards if self._changes(shard) and shard.name not in self.initial_head]

    def _changes(self, shard: Shard) -> bool:
        if shard.name in self.initial_head:  # an export has no other source for any of it
            return True
        is_buffer = not isinstance(shard.tensor, nn.Parameter)
        return shard.tensor.requires_grad or (is_buffer and not self.recipe.lora)

    def shapes_on_all_ranks(self, shards: Sequence[Shard]) -> dict[str, tuple[int, ...]]:
        """Return the whole shape of each tensor that any rank names. All ranks call it."""
        by_rank = self.mesh.gather({shard.name: shard.global_shape for shard in shards})
        return {name: shape for shapes in by_rank for name, shape in shapes.items()}

    def frozen_wholes(self) -> dict[str, Tensor]:
        """Return the tensors that never change, as far as this rank has them whole on its device."""
        tensors = {}
        for shard in self.model.shards:
            is_whole = shard.local.shape == shard.global_shape
            if not self._changes(shard) and is_whole and shard.local.device == self.mesh.device:
                tensors[shard.name] = shard.local.detach()
        return tensors

    def discard_gradient(self) -> None:
        """Drop what the passes of a step have accumulated, so that the step can start again."""
        self.optimizer.clear_gradients()
        if self.qk_clip:
            self.qk_clip.reset()

    def skips(self, sample: Sample) -> bool:
        """Return whether a sample changes no result, and so needs no forward pass."""
        return self.objective.adds_nothing(sample) and not self.balance.counts_every_token

    def pack(self, samples: Sequence[Sample]) -> list[Pack]:
        """Return this rank's micro-batches of a step's samples, and start to decode their media."""
        packs = self.packer([sample for sample in samples if not self.skips(sample)])
        self.model.expect(packs)
        return [pack.mapped(lambda tensor: devices.pinned(tensor, self.mesh.device)) for pack in packs]
