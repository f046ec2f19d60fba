"""The estimate of a rank's memory: it walks through a step, and finds the moment at which most is in use."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from treadle.models.stock import layers_of
from treadle.optim.muon.step import BATCH_ELSEWHERE, BATCH_ON_CPU
from treadle.optim.optimizer import muon_dtype
from treadle.parallel.fsdp import FsdpPolicy
from treadle.parallel.mesh import MeshSizes
from treadle.planning.fake_model import FakeModel
from treadle.planning.memory_trace import Phase, Trace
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
        self._stages = list(stages_of(self.fake_model))

    def peak(self, micro_tokens: int, recompute: str | None, fsdp_policy: FsdpPolicy) -> Peak:
        """Return the fullest rank's peak. With `recompute=None` activations are left out, for a quick lower bound."""
        load = self.workload.rank_load(self.sizes, micro_tokens)
        if recompute:
            trace = self.fake_model.trace(load.tokens, recompute)
        else:
            empty = [Phase()] * (len(layers_of(self.fake_model.model)) + 2)
            trace = Trace(empty, empty)
        peaks = []
        for stage in self._stages:
            moments = self._moments(stage, load, trace, fsdp_policy)
            moment, transient = max(moments, key=lambda moment: sum(moment[1].values()))
            parts = self._persistent(stage, load) | transient
            if self.on_cpu:
                parts["allocator"] = 0 if fsdp_policy.reshard else self._fragmentation(stage, load, trace)
                parts["interpreter"] = INTERPRETER_BYTES
            peaks.append(Peak({name: size for name, size in parts.items() if size > 0}, moment, stage.index))
        return max(peaks, key=lambda peak: peak.total)

    def model_state_bytes(self) -> float:
        """Return the bytes of weights, gradients and optimizer state over all ranks, which no layout reduces."""
        weights = (weight for stage in self._stages for weight in stage.weights)
        return sum(w.whole_count * (w.element_bytes + 4 * w.trained + w.state_bytes) for w in weights)

    def _on_device(self, shard_bytes: float) -> float:
        """Return how many of these bytes of shards are on the device: none if the shards are offloaded."""
        return shard_bytes if self.shards_on_device else 0

    def _persistent(self, stage: Stage, load: RankLoad) -> dict[str, float]:
        """Return the parts that stay in memory for the whole step."""
        return {
            "weights": self._on_device(sum(unit.weight_bytes for unit in stage.units)),
            "optimizer state": self._on_device(sum(unit.state_bytes for unit in stage.units)),
            "reference model": self._reference(stage, load),
            "sampler": self._sampler if stage.index == 0 else 0,
        }

    def _moments(self, stage: Stage, load: RankLoad, trace: Trace, fsdp_policy: FsdpPolicy) -> Iterator[Moment]:
        """Yield the moments of a step at which memory may peak."""
        pack_moments = functools.partial(self._pack_moments, stage, load, trace, fsdp_policy)
        yield from pack_moments(first=True, last=load.packs == 1)
        if load.packs > 2:
            yield from pack_moments(first=False, last=False)
        if load.packs > 1:
            yield from pack_moments(first=False, last=True)
        gradients = self._on_device(4 * stage.trained_shard_count)
        yield "the optimizer's step", {"gradients": gradients, "optimizer's work": self._optimizer_buffers(stage)}
        if self.workload.reference:
            gathered = self._reference_ratio * self._gathered(stage, fsdp_policy)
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
                return self._on_device(4 * unit.trained_shard_count)
            return reduce_bytes * unit.trained_count

        def earlier_gradient(unit: FsdpUnit) -> float:
            return 0 if first else gradient_bytes(unit, fsdp_policy.reduce_each_pack)

        def new_gradient(unit: FsdpUnit) -> float:
            """Return the bytes of its whole gradient, or 0 if that is added to an earlier one as it is made."""
            if not self.uses_fsdp:
                return 4 * unit.trained_count if first else 0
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
        forward = [trace.forward[phase] for phase in stage.phases]
        autocast_copies = sum(phase.autocast_copies for phase in forward)
        activations = 0.0
        if not last:  # under 1F1B, a stage starts one pack for each later stage before its first backward pass
            other_packs = load.packs - 1 if first else load.packs - 2
            saved_per_pack = sum(phase.retained - phase.autocast_copies for phase in forward)
            activations = saved_per_pack * min(stage.later_stages, other_packs)

        for phase in stage.phases:
            if phase == head_phase:
                activations -= autocast_copies
            name = "the head" if phase == head_phase else "the forward pass"
            yield name, parts(activations + trace.forward[phase].peak)
            activations += trace.forward[phase].retained
        if stage.later_stages:
            activations -= autocast_copies

        sending = 0.0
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
                    gathered -= self.compute_bytes * unit.count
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
        layers = sorted(unit.count for unit in stage.layers.values())
        unsharded = layers[-2:] if fsdp_policy.reshard else layers  # with resharding, the layer in use and the next
        arriving = layers[-1:] if self.sizes.weight_shards > 1 else []
        return self.compute_bytes * (stage.root.count + sum(unsharded) + sum(arriving))

    def _optimizer_buffers(self, stage: Stage) -> float:
        """Return the bytes of the optimizer's temporary tensors."""
        trained = [weight for weight in stage.weights if weight.trained]
        # One weight's two 8-bit states are dequantised at a time, and quantised again through two more copies.
        eight_bit = [16 * weight.shard_count for weight in trained if weight.state_bytes < 4]
        dequantised = self._on_device(max(eight_bit, default=0))
        muon = self.workload.recipe.optimizer.muon
        matrices = [weight for weight in trained if weight.muon]
        if not muon or not matrices:
            return dequantised
        ranks = self.sizes.processes // self.sizes.pipeline
        own_count = sum(weight.shard_count for weight in matrices)
        largest = max(weight.count for weight in matrices)
        copies = 5  # the update direction, its batch, and the Newton-Schulz iteration's matmuls
        if ranks == 1:
            batch = max(largest, min(own_count, BATCH_ON_CPU if self.on_cpu else BATCH_ELSEWHERE))
        else:  # chunks are sent and received meanwhile, each with a buffer at either end
            batch = min(own_count, largest * (muon.chunk_size or 4 * ranks) / ranks)
            copies += 2 * (muon.warmup_step + 1)
        return max(dequantised, copies * batch * muon_dtype(muon, self.workload.dtype).itemsize)

    @functools.cached_property
    def _reference_ratio(self) -> float:
        """The reference model's size, as a multiple of the policy's."""
        other = self.workload.other
        if not other:
            return 1
        return float(other.architecture.num_parameters() / self.workload.model.architecture.num_parameters())

    def _reference_weights(self, stage: Stage) -> float:
        policy_count = sum(weight.shard_count for weight in stage.weights)
        return self._on_device(self._reference_ratio * self.compute_bytes * policy_count)

    def _reference(self, stage: Stage, load: RankLoad) -> float:
        """Return the bytes of the reference's weights, a copy of its head, and its hidden states for the whole step."""
        workload = self.workload
        if not workload.needs.reference or workload.needs.cached:
            return 0
        width = self.fake_model.model.get_output_embeddings().weight.shape[1] if stage.head.count else 0
        total = self.compute_bytes * (stage.head.count + width * load.total_tokens / self.sizes.sequence)
        if workload.reference_is_init:  # the trained tensors' first values, and a copy of their present ones
            total += self._on_device(2 * 4 * stage.trained_shard_count)
        if workload.reference:
            total += self._reference_weights(stage)
        return total

    @functools.cached_property
    def _sampler(self) -> float:
        """The bytes of the sampler's weights and KV cache on rank 0's device."""
        workload = self.workload
        recipe = workload.recipe
        sampling = recipe.objective.sampling
        kind = workload.device.type
        elsewhere = recipe.sampler.url or recipe.sampler.device not in (None, kind, f"{kind}:0")
        if not recipe.eval.generate and (not sampling or elsewhere):
            return 0
        length = workload.rows.longest + (0 if sampling else recipe.eval.max_tokens)
        slots = min(
            workload.bundles if sampling else 64, workload.traits.slots_in(workload.memory, length, workload.dtype)
        )
        if sampling and recipe.sampler.rows != "auto":
            slots = recipe.sampler.rows
        kv_cache = slots * length * workload.traits.kv_elements_per_token
        # The built-in sampler borrows the trainer's frozen weights, where those are whole and on the device.
        unsharded = self.sizes.processes == self.sizes.replicate
        borrows = recipe.sampler.backend == "builtin" and unsharded and self.shards_on_device
        weights = self.fake_model.model.named_parameters()
        copied = [name for name, weight in weights if weight.requires_grad or not borrows]
        return self.compute_bytes * (kv_cache + sum(self.fake_model.whole_counts[name] for name in copied))
