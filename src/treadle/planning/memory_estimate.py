"""The estimate of a rank's memory: it walks through a step, and finds the moment at which most is in use."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from treadle.optim.memory import update_bytes
from treadle.optim.muon.step import BATCH_ELSEWHERE, BATCH_ON_CPU
from treadle.optim.optimizer import muon_dtype
from treadle.parallel.fsdp import FsdpPolicy
from treadle.parallel.mesh import MeshSizes
from treadle.planning.fake_model import FakeModel
from treadle.planning.memory_trace import Trace
from treadle.planning.options import Option
from treadle.planning.route_memory import routes_on_device
from treadle.planning.sampler_memory import SamplerSize, rollout_sampler
from treadle.planning.stages import FsdpUnit, Stage, stages_of
from treadle.planning.workload import RankLoad, Workload

# A CPU's peak is the resident size, which counts more than tensors.
INTERPRETER_BYTES = 480 * 2**20  # Python, torch, transformers and a tokenizer
# The bytes that an untrimmed heap loses for each byte that a forward pass allocates, by the compute dtype's size. In
# fp32 the kernels' results fill most of the holes.
FRAGMENTATION = {4: 0.15, 2: 0.3}

# A moment of a step: its name, and the bytes of each part that is in memory then, beside the persistent parts.
Moment = tuple[str, dict[str, float]]


@dataclass(frozen=True)
class Peak:
    """What is in a rank's memory when it is fullest."""

    parts: dict[str, float]  # bytes
    moment: str
    stage: int = 0

    @property
    def total(self) -> float:
        return sum(self.parts.values())


class MemoryEstimator:
    """Estimates the memory of one workload on one layout, under any of the settings that save memory."""

    def __init__(self, workload: Workload, sizes: MeshSizes) -> None:
        offload = workload.recipe.parallel.offload
        self.workload = workload
        self.sizes = sizes
        self.compute_bytes = workload.dtype.itemsize
        self.on_cpu = workload.device.type == "cpu"
        self.uses_fsdp = sizes.replicate * sizes.weight_shards > 1 or offload
        self.shards_on_device = self.on_cpu or not offload
        self.fake_model = FakeModel(workload, sizes, self.uses_fsdp)
        self.shape = self.fake_model.shape
        self.stages = list(stages_of(self.fake_model))

    def on(self, workload: Workload) -> Self:
        """Return the estimator of the same run on other hardware of the same kind. The two share their traces."""
        estimator = copy.copy(self)
        estimator.workload = workload
        return estimator

    @property
    def rollout_sampler(self) -> SamplerSize | None:
        return rollout_sampler(self.workload, self.shape, self.sizes)

    def peak(self, option: Option, traced: bool = True) -> Peak:
        """Return the fullest rank's peak in a training step. Unless `traced`, it is a quick lower bound."""
        load = self.workload.rank_load(self.sizes, option.micro_tokens)
        fsdp_policy = option.fsdp_policy
        trace_of = self.fake_model.trace if traced else self.fake_model.lower_bound
        trace = trace_of(load.tokens, option.recompute)
        if option.offload_activations and self.workload.on_accelerator:
            trace = trace.offloaded()
        peaks = []
        for stage in self.stages:
            moments = self._moments(stage, load, trace, fsdp_policy)
            moment, transient = max(moments, key=lambda moment: sum(moment[1].values()))
            parts = self._persistent(stage, load) | transient
            if self.on_cpu:
                parts["allocator"] = 0 if fsdp_policy.reshard else self._fragmentation(stage, load, trace)
                parts["interpreter"] = INTERPRETER_BYTES
            peaks.append(Peak({name: size for name, size in parts.items() if size > 0}, moment, stage.index))
        return max(peaks, key=lambda peak: peak.total)

    def between_steps(self, rank: int) -> dict[str, float]:
        """Return the parts that the trainer keeps on a rank's device from one step to the next."""
        stage = self.stage_of(rank)
        parts = self._model_state(stage)
        if self.workload.reference and not self.workload.needs.cached:
            parts["reference model"] = self._reference_weights(stage)
        if self.on_cpu:
            parts["interpreter"] = INTERPRETER_BYTES
        return {name: size for name, size in parts.items() if size > 0}

    def stage_of(self, rank: int) -> Stage:
        """Return the pipeline stage that a rank belongs to."""
        return self.stages[rank * self.sizes.pipeline // self.sizes.processes]

    def _on_device(self, shard_bytes: float) -> float:
        """Return how many of these bytes of shards are on the device: none if the shards are offloaded."""
        return shard_bytes if self.shards_on_device else 0

    def _model_state(self, stage: Stage) -> dict[str, float]:
        return {
            "weights": self._on_device(sum(unit.weight_bytes for unit in stage.units)),
            "optimizer state": self._on_device(sum(unit.state_bytes for unit in stage.units)),
        }

    def _persistent(self, stage: Stage, load: RankLoad) -> dict[str, float]:
        """Return the parts that stay in memory for the whole step. Evaluation's sampler is not among them."""
        parts = self._model_state(stage) | {"reference model": self._reference(stage, load)}
        parts["routes"] = routes_on_device(self.workload, self.sizes, load)
        sampler = self.rollout_sampler
        rank = self.workload.cluster.sampler_rank
        if sampler and rank is not None and self.stage_of(rank) is stage:
            parts["sampler"] = sampler.total
        return parts

    def _moments(self, stage: Stage, load: RankLoad, trace: Trace, fsdp_policy: FsdpPolicy) -> Iterator[Moment]:
        """Yield the moments of a step at which memory may peak."""
        pack_moments = functools.partial(self._pack_moments, stage, load, trace, fsdp_policy)
        yield from pack_moments(first=True, last=load.packs == 1)
        if load.packs > 2:
            yield from pack_moments(first=False, last=False)
        if load.packs > 1:
            yield from pack_moments(first=False, last=True)
        gradients = self._on_device(stage.gradient_bytes)
        yield "the optimizer's step", {"gradients": gradients, "optimizer's work": self._optimizer_buffers(stage)}
        if self.workload.reference:
            gathered = self.workload.reference_bytes_ratio * self._gathered(stage, fsdp_policy)
            # A reference whose scores are cached is dropped after its pass, so it is no persistent part.
            weights = self._reference_weights(stage) if self.workload.needs.cached else 0
            yield "the reference's pass", {"gathered weights": gathered, "reference model's pass": weights}

    def _pack_moments(
        self, stage: Stage, load: RankLoad, trace: Trace, fsdp_policy: FsdpPolicy, first: bool, last: bool
    ) -> Iterator[Moment]:
        """Yield the moments of one pack's forward and backward pass. `first` and `last` place it in the step."""
        head_phase = len(trace.forward) - 1
        reduce_bytes = 2 if self.workload.recipe.parallel.reduce_dtype == "bf16" else 4
        reduces = self.uses_fsdp and (last or fsdp_policy.reduce_each_pack)

        def gradient_bytes(unit: FsdpUnit, reduced: bool) -> float:
            if reduced or not self.uses_fsdp:
                return self._on_device(unit.gradient_bytes)
            return reduce_bytes * unit.trained_count

        def earlier_gradient(unit: FsdpUnit) -> float:
            return 0 if first else gradient_bytes(unit, fsdp_policy.reduce_each_pack)

        def new_gradient(unit: FsdpUnit) -> float:
            """Return the bytes of its whole gradient, or 0 if that is added to an earlier one as it is made."""
            if not self.uses_fsdp:
                return unit.gradient_bytes if first else 0
            accumulates = not first and not fsdp_policy.reduce_each_pack and self.compute_bytes == reduce_bytes
            return 0 if accumulates else self.compute_bytes * unit.trained_count

        def reduce_buffer(unit: FsdpUnit) -> float:
            return reduce_bytes * unit.trained_count if reduces else 0

        def parts(activations: float, buffers: float = 0) -> dict[str, float]:
            return {
                "gradients": gradients,
                "activations": activations,
                "gathered weights": gathered,
                "communication": buffers,
            }

        gradients = sum(map(earlier_gradient, stage.units))
        gathered = self._gathered(stage, fsdp_policy)
        activations = 0.0
        if not last:  # under 1F1B, a stage starts one pack for each later stage before its first backward pass
            other_packs = load.packs - 1 if first else load.packs - 2
            saved_per_pack = sum(trace.forward[phase].retained for phase in stage.phases)
            activations = saved_per_pack * min(stage.later_stages, other_packs)

        # FSDP keeps a pack's last reduce buffer until the next pack's first. A CPU's estimate is tuned without it.
        sending = 0.0
        if self.uses_fsdp and fsdp_policy.reduce_each_pack and not first and not self.on_cpu:
            sending = reduce_buffer(stage.root)
        for phase in stage.phases:
            name = "the head" if phase == head_phase else "the forward pass"
            yield name, parts(activations + trace.forward[phase].peak, sending)
            activations += trace.forward[phase].retained

        for phase in reversed(stage.phases):
            yield "the backward pass", parts(activations + trace.backward[phase].peak, sending)
            activations += trace.backward[phase].retained
            if phase == head_phase:
                gradients += new_gradient(stage.head)
            elif unit := stage.layers.get(phase):
                sending = reduce_buffer(unit)  # FSDP keeps it until the next layer's is ready
                yield "the backward pass", parts(activations, sending + new_gradient(unit))
                gradients += gradient_bytes(unit, reduces) - earlier_gradient(unit)
                if self.uses_fsdp and last and not fsdp_policy.reshard:
                    gathered -= unit.gathered_bytes
        gradients += new_gradient(stage.root) - new_gradient(stage.head)
        yield "the end of the backward pass", parts(activations, sending + reduce_buffer(stage.root))

    def _fragmentation(self, stage: Stage, load: RankLoad, trace: Trace) -> float:
        """Return the bytes lost to holes in a CPU's heap.

        glibc cannot put an aligned block into a hole of just its size, and the largest buffers fit in no hole.
        """
        packs_in_flight = min(stage.later_stages + 1, load.packs)
        allocated = sum(trace.forward[phase].allocated for phase in stage.phases) * packs_in_flight
        # gloo copies the buffer that it is given.
        reduce_buffers = 8 * max(unit.trained_count for unit in stage.units) if self.uses_fsdp else 0
        embedding_gradient = trace.backward[0].peak if stage.index == 0 else 0
        return FRAGMENTATION[self.compute_bytes] * allocated + max(reduce_buffers, embedding_gradient)

    def _gathered(self, stage: Stage, fsdp_policy: FsdpPolicy) -> float:
        """Return the bytes of the weights that FSDP holds whole, and of the layer that is being all-gathered."""
        if not self.uses_fsdp:
            return 0
        layers = sorted(unit.gathered_bytes for unit in stage.layers.values())
        unsharded = layers[-2:] if fsdp_policy.reshard else layers  # with resharding, the layer in use and the next
        arriving = layers[-1:] if self.sizes.weight_shards > 1 else []
        return stage.root.gathered_bytes + sum(unsharded) + sum(arriving)

    def _optimizer_buffers(self, stage: Stage) -> float:
        """Return the bytes of the optimizer's temporary tensors."""
        trained = [weight for weight in stage.weights if weight.trained]
        bits = self.workload.recipe.optimizer.bits
        updates = (update_bytes(w.shard_count, w.element_bytes, bits, self.workload.device) for w in trained)
        updating = self._on_device(max(updates, default=0))
        muon = self.workload.recipe.optimizer.muon
        matrices = [weight for weight in trained if weight.muon]
        if not muon or not matrices:
            return updating
        ranks = self.sizes.processes // self.sizes.pipeline
        own_count = sum(weight.shard_count for weight in matrices)
        largest = max(weight.count for weight in matrices)
        copies = 5  # the update direction, its batch, and the Newton-Schulz iteration's matmuls
        if ranks == 1:
            batch = max(largest, min(own_count, BATCH_ON_CPU if self.on_cpu else BATCH_ELSEWHERE))
        else:  # chunks are sent and received meanwhile, each with a buffer at either end
            batch = min(own_count, largest * (muon.chunk_size or 4 * ranks) / ranks)
            copies += 2 * (muon.warmup_step + 1)
        return max(updating, copies * batch * muon_dtype(muon, self.workload.dtype).itemsize)

    def _reference_weights(self, stage: Stage) -> float:
        frozen_policy = sum(
            weight.shard_count * min(weight.element_bytes, self.compute_bytes) for weight in stage.weights
        )
        return self._on_device(self.workload.reference_bytes_ratio * frozen_policy)

    def _reference(self, stage: Stage, load: RankLoad) -> float:
        """Return the bytes of the reference's weights, a copy of its head, and its hidden states for the whole step."""
        workload = self.workload
        if not workload.needs.reference or workload.needs.cached:
            return 0
        width = self.fake_model.model.get_output_embeddings().weight.shape[1] if stage.head.count else 0
        total = self.compute_bytes * (stage.head.count + width * load.total_tokens / self.sizes.sequence)
        if workload.reference_is_init:  # the trained tensors' first values, and a copy of their present ones
            total += self._on_device(2 * stage.gradient_bytes)
        if workload.reference:
            total += self._reference_weights(stage)
        return total
