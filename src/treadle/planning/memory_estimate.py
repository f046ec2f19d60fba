"""The one estimate of a rank's memory: it walks through a step, and finds the fullest moment."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from treadle.models.moe import experts_of
from treadle.models.stock import layers_of
from treadle.optim import eight_bit
from treadle.optim.muon.step import BATCH_ELSEWHERE, BATCH_ON_CPU
from treadle.optim.optimizer import muon_dtype
from treadle.parallel.fsdp import FsdpPolicy
from treadle.parallel.mesh import MeshSizes
from treadle.parallel.pipeline import stage_layers
from treadle.planning.fake_model import FakeModel
from treadle.planning.memory_trace import Stretch, Trace
from treadle.planning.workload import Load, Workload

# A CPU's peak is the resident size, which counts more than tensors.
INTERPRETER = 480 * 2**20  # Python, torch, transformers and a tokenizer
# In a heap that is never trimmed, for each byte that a forward pass allocates, by the size of its numbers. In fp32 the
# kernels' results fill most of them.
HOLES = {4: 0.15, 2: 0.3}


@dataclass(frozen=True)
class Peak:
    parts: dict[str, float]  # bytes
    moment: str
    stage: int = 0

    @property
    def total(self) -> float:
        return sum(self.parts.values())


@dataclass(frozen=True)
class _Weight:
    count: int  # in this rank's cut
    shards: int
    stored: int  # bytes for each number
    trained: bool
    state: float  # the optimizer's bytes for each number
    whole: int
    muon: bool


class _Unit:
    """Weights that FSDP gathers and reduces together."""

    def __init__(self, weights: Iterable[_Weight]) -> None:
        self.weights = list(weights)
        self.count = sum(w.count for w in self.weights)
        self.trained = sum(w.count for w in self.weights if w.trained)
        self.trained_shard = sum(w.count / w.shards for w in self.weights if w.trained)
        self.stored = sum(w.count / w.shards * w.stored for w in self.weights)
        self.state = sum(w.count / w.shards * w.state for w in self.weights)


@dataclass(frozen=True)
class _Stage:
    index: int
    root: _Unit  # all but the layers
    head: _Unit  # of the root, what gets its gradient first
    layers: dict[int, _Unit]  # by their places in a trace
    places: list[int]  # all that it runs
    ahead: int  # stages after it

    @property
    def units(self) -> list[_Unit]:
        return [self.root, *self.layers.values()]


class MemoryEstimator:
    def __init__(self, work: Workload, sizes: MeshSizes) -> None:
        self.work = work
        self.sizes = sizes
        self.low = work.dtype.itemsize
        self.on_cpu = work.device.type == "cpu"
        self.fsdp = sizes.replicate * sizes.weight_shards > 1 or work.recipe.parallel.offload
        self.resident = self.on_cpu or not work.recipe.parallel.offload  # the shards are on the device
        self.dummy = FakeModel(work, sizes, self.fsdp)
        self._stages = list(self._cut())

    def peak(self, capacity: int, recompute: str | None, fsdp_policy: FsdpPolicy) -> Peak:
        """On the fullest rank. Without `recompute` activations are left out, which gives a lower bound at once."""
        load = self.work.load(self.sizes, capacity)
        nothing = [Stretch()] * (len(layers_of(self.dummy.model)) + 2)
        trace = self.dummy.trace(load.tokens, recompute) if recompute else Trace(nothing, nothing)
        peaks = []
        for stage in self._stages:
            moment, passing = max(
                self._moments(stage, load, trace, fsdp_policy), key=lambda each: sum(each[1].values())
            )
            parts = self._lasting(stage, load) | passing
            if self.on_cpu:
                parts["allocator"] = 0 if fsdp_policy.reshard else self._holes(stage, load, trace)
                parts["interpreter"] = INTERPRETER
            peaks.append(Peak({name: size for name, size in parts.items() if size > 0}, moment, stage.index))
        return max(peaks, key=lambda peak: peak.total)

    def least(self) -> float:
        """Weights, gradients and optimizer state over all ranks, which no layout lessens."""
        units = (unit for stage in self._stages for unit in stage.units)
        return sum(w.whole * (w.stored + 4 * w.trained + w.state) for unit in units for w in unit.weights)

    def _cut(self) -> Iterator[_Stage]:
        dummy = self.dummy
        sizes = self.sizes
        model = self.dummy.model
        experts = {weight for stack in experts_of(model).values() for weight in stack.parameters()}

        def described(name: str, weight: nn.Parameter) -> _Weight:
            narrow = self.work.recipe.optimizer.bits == 8 and weight.ndim > 1 and not weight.shape[-1] % eight_bit.BLOCK
            state = 4 if name in dummy.muon else 2 + 8 / eight_bit.BLOCK if narrow else 8
            shards = sizes.expert_shards if weight in experts else sizes.weight_shards
            trained = weight.requires_grad
            given = dummy.stored[name], trained, state * trained, dummy.whole[name], name in dummy.muon
            return _Weight(weight.numel(), shards, *given)

        known = {weight: described(name, weight) for name, weight in model.named_parameters()}
        layers = [_Unit(known[weight] for weight in layer.parameters()) for layer in layers_of(model)]
        outside = known.keys() - set(layers_of(model).parameters())
        embedding, head = (
            set(end.parameters()) for end in (model.get_input_embeddings(), model.get_output_embeddings())
        )
        for index in range(sizes.pipeline):
            ahead = sizes.pipeline - 1 - index
            last = set() if ahead else head | (outside - embedding)
            root = _Unit(known[weight] for weight in last | (set() if index else embedding))
            mine = {place + 1: layers[place] for place in stage_layers(len(layers), index, sizes.pipeline)}
            places = [*[0] * (index == 0), *mine, *[len(layers) + 1] * (ahead == 0)]
            yield _Stage(index, root, _Unit(known[weight] for weight in head & last), mine, places, ahead)

    def _lasting(self, stage: _Stage, load: Load) -> dict[str, float]:
        return {
            "weights": self.resident * sum(unit.stored for unit in stage.units),
            "optimizer state": self.resident * sum(unit.state for unit in stage.units),
            "reference model": self._reference(stage, load),
            "sampler": 0 if stage.index else self._sampler,
        }

    def _moments(
        self, stage: _Stage, load: Load, trace: Trace, fsdp_policy: FsdpPolicy
    ) -> Iterator[tuple[str, dict[str, float]]]:
        """Each with what is in memory beside the lasting parts."""
        for first, last in [(True, True)] if load.packs == 1 else [(True, False), (False, False), (False, True)]:
            if first or last or load.packs > 2:
                yield from self._pack(stage, load, trace, fsdp_policy, first, last)
        gradients = 4 * self.resident * sum(unit.trained_shard for unit in stage.units)
        yield "the optimizer's step", {"gradients": gradients, "optimizer's work": self._update(stage)}
        if self.work.reference:
            held = self._of_reference * self._gathered(stage, fsdp_policy)
            waiting = self._reference_weights(stage) * self.work.needs.cached
            yield "the reference's pass", {"gathered weights": held, "reference model's pass": waiting}

    def _pack(
        self, stage: _Stage, load: Load, trace: Trace, fsdp_policy: FsdpPolicy, first: bool, last: bool
    ) -> Iterator[tuple[str, dict[str, float]]]:
        head = len(trace.forward) - 1
        wire = 2 if self.work.recipe.parallel.reduce_dtype == "bf16" else 4
        places = stage.places
        ahead = stage.ahead
        reduces = self.fsdp and (last or fsdp_policy.reduce_each_pack)

        def gradient(unit: _Unit, reduced: bool) -> float:
            return 4 * self.resident * unit.trained_shard if reduced or not self.fsdp else wire * unit.trained

        def before(unit: _Unit) -> float:
            return 0 if first else gradient(unit, fsdp_policy.reduce_each_pack)

        def fresh(unit: _Unit) -> float:
            """Its whole gradient, unless that is added to an earlier one as it is made."""
            adds = not first and (not self.fsdp or (not fsdp_policy.reduce_each_pack and self.low == wire))
            return 0 if adds else unit.trained * (self.low if self.fsdp else 4)

        def parts(activations: float, buffers: float = 0) -> dict[str, float]:
            found = {"gradients": gradients, "activations": activations, "gathered weights": gathered}
            return found | {"communication": buffers}

        gradients = sum(map(before, stage.units))
        gathered = self._gathered(stage, fsdp_policy)
        kept = sum(trace.forward[place].end - trace.forward[place].lapsing for place in places)
        lapsing = sum(trace.forward[place].lapsing for place in places)
        # A stage starts a pack for each later one before its first backward pass.
        held = kept * min(ahead, load.packs - 1 - (not first)) * (not last)
        for place in places:
            held -= lapsing * (place == head)
            yield "the head" if place == head else "the forward pass", parts(held + trace.forward[place].peak)
            held += trace.forward[place].end
        held -= lapsing * (ahead > 0)
        sending = 0.0
        for place in reversed(places):
            yield "the backward pass", parts(held + trace.backward[place].peak, sending)
            held += trace.backward[place].end
            if place == head:
                gradients += fresh(stage.head)
            elif unit := stage.layers.get(place):
                sending = wire * unit.trained * reduces  # FSDP keeps it until the next layer's is ready
                yield "the backward pass", parts(held, sending + fresh(unit))
                gradients += gradient(unit, reduces) - before(unit)
                gathered -= self.fsdp * self.low * unit.count * (last and not fsdp_policy.reshard)
        gradients += fresh(stage.root) - fresh(stage.head)
        yield "the end of the backward pass", parts(held, (sending + wire * stage.root.trained) * reduces)

    def _holes(self, stage: _Stage, load: Load, trace: Trace) -> float:
        """glibc cannot put an aligned block into a hole of just its size, and the largest buffers fit in none."""
        made = sum(trace.forward[place].made for place in stage.places) * min(stage.ahead + 1, load.packs)
        sent = 8 * self.fsdp * max(unit.trained for unit in stage.units)  # gloo copies what it is given
        return HOLES[self.low] * made + max(sent, trace.backward[stage.places[0]].peak * (stage.index == 0))

    def _gathered(self, stage: _Stage, fsdp_policy: FsdpPolicy) -> float:
        """With resharding, the layer in use and the next. Another is on its way in either case."""
        layers = sorted(unit.count for unit in stage.layers.values())
        arriving = sum(layers[-1:]) * (self.sizes.weight_shards > 1)
        return (
            self.fsdp * self.low * (stage.root.count + sum(layers[-2:] if fsdp_policy.reshard else layers) + arriving)
        )

    def _update(self, stage: _Stage) -> float:
        weights: Sequence[_Weight] = [weight for unit in stage.units for weight in unit.weights if weight.trained]
        # One weight's two 8-bit moments are widened at a time, and narrowed through two more copies.
        widened = max((16 * w.count / w.shards for w in weights if w.state < 4), default=0) * self.resident
        muon = self.work.recipe.optimizer.muon
        mine = [weight for weight in weights if weight.muon]
        if not muon or not mine:
            return widened
        ranks = self.sizes.processes // self.sizes.pipeline
        share = sum(w.count / w.shards for w in mine)
        batch = max(max(w.count for w in mine), min(share, BATCH_ON_CPU if self.on_cpu else BATCH_ELSEWHERE))
        copies = 5  # the direction, its batch, and the iteration's products
        if ranks > 1:  # chunks come and go meanwhile, each with a buffer at either end
            batch = min(share, max(w.count for w in mine) * (muon.chunk_size or 4 * ranks) / ranks)
            copies += 2 * (muon.warmup_step + 1)
        return max(widened, copies * batch * muon_dtype(muon, self.work.dtype).itemsize)

    @functools.cached_property
    def _of_reference(self) -> float:
        """Its size, as a multiple of the model's."""
        if not (other := self.work.other):
            return 1
        return float(other.skeleton().num_parameters() / self.work.model.skeleton().num_parameters())

    def _reference_weights(self, stage: _Stage) -> float:
        shards = sum(w.count / w.shards for unit in stage.units for w in unit.weights)
        return self.resident * self._of_reference * self.low * shards

    def _reference(self, stage: _Stage, load: Load) -> float:
        """Its weights, a copy of its head, and its last hidden states for the whole step."""
        if not self.work.needs.reference or self.work.needs.cached:
            return 0
        width = self.dummy.model.get_output_embeddings().weight.shape[1] * bool(stage.head.count)
        kept = self.low * (stage.head.count + width * load.total / self.sizes.sequence)
        if self.work.reference_is_init:  # the trained tensors' first values, and a copy of their present ones
            kept += 2 * 4 * self.resident * sum(unit.trained_shard for unit in stage.units)
        return kept + (self._reference_weights(stage) if self.work.reference else 0)

    @functools.cached_property
    def _sampler(self) -> float:
        """On rank 0's device: its own weights, and its keys and values."""
        work = self.work
        recipe = self.work.recipe
        sampling = self.work.recipe.objective.sampling
        elsewhere = recipe.sampler.url or recipe.sampler.device not in (None, work.device.type, f"{work.device.type}:0")
        if not (recipe.eval.generate or (sampling and not elsewhere)):
            return 0
        length = work.rows.longest + (0 if sampling else recipe.eval.max_tokens)
        slots = min(work.bundles if sampling else 64, work.traits.slots_in(work.memory, length, work.dtype))
        slots = recipe.sampler.rows if sampling and recipe.sampler.rows != "auto" else slots
        cache = slots * length * sum(call.key_heads * (call.key_size + call.value_size) for call in work.traits.calls)
        # It uses the trainer's frozen weights, where those are whole.
        borrows = recipe.sampler.backend == "builtin" and self.sizes.processes == self.sizes.replicate and self.resident
        own = (name for name, w in self.dummy.model.named_parameters() if w.requires_grad or not borrows)
        return self.low * (cache + sum(self.dummy.whole[name] for name in own))
