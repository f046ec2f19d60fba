"""The weights of each pipeline stage, grouped as FSDP groups them, with their sizes on one rank."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import nn

from treadle.models.moe import experts_of
from treadle.models.stock import layers_of
from treadle.optim.memory import state_bytes
from treadle.parallel.pipeline import stage_layers
from treadle.planning.fake_model import FakeModel


@dataclass(frozen=True)
class WeightSize:
    """The size of one weight."""

    count: int  # elements on this rank after tensor and expert parallelism, before FSDP
    shards: int  # the ranks over which FSDP splits it
    element_bytes: int  # as it is stored, and of its gradient
    gathered_bytes: int  # for each element, as FSDP gathers it
    state_bytes: float  # of optimizer state, for each element
    trained: bool
    muon: bool

    @property
    def shard_count(self) -> float:
        """The elements in this rank's FSDP shard."""
        return self.count / self.shards


class FsdpUnit:
    """Weights that FSDP gathers and reduces together."""

    def __init__(self, weights: Iterable[WeightSize]) -> None:
        self.weights = list(weights)
        trained = [weight for weight in self.weights if weight.trained]
        self.count = sum(weight.count for weight in self.weights)
        self.trained_count = sum(weight.count for weight in trained)
        self.gathered_bytes = sum(weight.count * weight.gathered_bytes for weight in self.weights)
        self.gradient_bytes = sum(weight.shard_count * weight.element_bytes for weight in trained)
        self.weight_bytes = sum(weight.shard_count * weight.element_bytes for weight in self.weights)
        self.state_bytes = sum(weight.shard_count * weight.state_bytes for weight in self.weights)


@dataclass(frozen=True)
class Stage:
    """One pipeline stage. Without a pipeline, it is the whole model."""

    index: int
    later_stages: int
    root: FsdpUnit  # all but the layers
    head: FsdpUnit  # the part of the root that gets its gradient first
    layers: dict[int, FsdpUnit]  # by their phases
    phases: list[int]  # the indices of the phases of a `Trace` that it runs

    @property
    def units(self) -> list[FsdpUnit]:
        return [self.root, *self.layers.values()]

    @property
    def weights(self) -> list[WeightSize]:
        return [weight for unit in self.units for weight in unit.weights]

    @property
    def gradient_bytes(self) -> float:
        """The bytes of this rank's shards of the gradients, and so of the trained weights."""
        return sum(unit.gradient_bytes for unit in self.units)


def stages_of(fake_model: FakeModel) -> Iterator[Stage]:
    """Split the model's weights into pipeline stages, as `parallelize` would."""
    model = fake_model.model
    stages = fake_model.sizes.pipeline
    sizes = _weight_sizes(fake_model)

    def unit(weights: Iterable[nn.Parameter]) -> FsdpUnit:
        return FsdpUnit(sizes[weight] for weight in weights)

    layers = [unit(layer.parameters()) for layer in layers_of(model)]
    outside_layers = sizes.keys() - set(layers_of(model).parameters())
    embedding = set(model.get_input_embeddings().parameters())
    head = set(model.get_output_embeddings().parameters())
    for index in range(stages):
        own_layers = {layer + 1: layers[layer] for layer in stage_layers(len(layers), index, stages)}
        phases = list(own_layers)
        root = set()
        own_head = set()
        if index == 0:
            root |= embedding
            phases.insert(0, 0)
        if index == stages - 1:
            root |= head | (outside_layers - embedding)
            own_head = head
            phases.append(len(layers) + 1)
        yield Stage(index, stages - 1 - index, unit(root), unit(own_head), own_layers, phases)


def _weight_sizes(fake_model: FakeModel) -> dict[nn.Parameter, WeightSize]:
    model = fake_model.model
    workload = fake_model.workload
    mesh_sizes = fake_model.sizes
    experts = {weight for stack in experts_of(model).values() for weight in stack.parameters()}
    sizes = {}
    for name, weight in model.named_parameters():
        muon = name in fake_model.muon_weights
        has_state = weight.requires_grad and workload.trains
        sizes[weight] = WeightSize(
            count=weight.numel(),
            shards=mesh_sizes.expert_shards if weight in experts else mesh_sizes.weight_shards,
            element_bytes=fake_model.element_bytes[name],
            gathered_bytes=weight.element_size(),
            state_bytes=state_bytes(weight.shape, muon, workload.recipe.optimizer.bits) if has_state else 0,
            trained=weight.requires_grad,
            muon=muon,
        )
    return sizes
