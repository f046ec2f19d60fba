"""The estimate of a step's time on accelerators, from a card's peak, its memory's bandwidth and the links' speeds.

The constants below are assumptions. They are round figures, and none was fitted to a measurement.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from treadle.kernels.sparse_attention import entries_per_token
from treadle.models.mixers.finding import scanned_elements
from treadle.parallel.mesh import MeshSizes
from treadle.planning.model_shape import ModelShape
from treadle.planning.options import Option
from treadle.planning.sampler_memory import rollouts_at_once
from treadle.planning.traffic import Payloads, Transfer, activation_traffic, weight_traffic
from treadle.planning.workload import Workload

MATMUL_EFFICIENCY = 0.7  # of the card's peak
ATTENTION_EFFICIENCY = 0.5  # of the card's peak
BANDWIDTH_EFFICIENCY = 0.75  # of the speed of its memory, and of each link
FP32_SPEED = 1 / 16  # of the 16-bit peak, since matmuls in fp32 or emulated bf16 do not use tensor cores
FP8_SPEED = 1.5  # twice the peak, less the casts
# How often a forward pass reads or writes each output of a matmul, in norms, rotations, activations and sums.
ELEMENTWISE_TRAFFIC = 4
LAUNCH_SECONDS = 1e-3  # the host's time to launch one layer's forward pass, which a small pack cannot hide
EXPOSED = 0.2  # of a transfer that overlaps with compute, the share that still delays it
HOST_BANDWIDTH = 100e9  # bytes/s at which one machine's processors update offloaded weights
GB = 1e9


@dataclass(frozen=True)
class StepTime:
    """Where the time of one optimizer step goes."""

    parts: dict[str, float]  # seconds

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def training_seconds(self) -> float:
        """The seconds without the wait for rollouts, which would hide what a setting or a layout saves."""
        return sum(seconds for name, seconds in self.parts.items() if name != "sampling")


@dataclass(frozen=True)
class _PackWork:
    """The seconds that one rank's device computes on one pack."""

    forward: float
    backward: float
    repeated: float  # by activation checkpointing


class TimeEstimator:
    """Estimates the time of one workload on one layout, under any option. It is arithmetic, and traces nothing."""

    def __init__(self, workload: Workload, shape: ModelShape, sizes: MeshSizes) -> None:
        card = workload.cluster.card
        self.workload = workload
        self.shape = shape
        self.sizes = sizes
        self.payloads = payloads_of(workload, shape, sizes)
        self.peak = card.teraflops * 1e12 * (1 if workload.uses_tensor_cores else FP32_SPEED)
        self.bandwidth = card.bandwidth * GB * BANDWIDTH_EFFICIENCY
        self.pcie = card.pcie * GB * BANDWIDTH_EFFICIENCY
        self._attention_flops = _attention_flops(workload)

    def step_time(self, option: Option, offloaded: float = 0) -> StepTime:
        """Return the time of a typical step. `offloaded` is the bytes for each token that a rank sends to its host."""
        load = self.workload.typical_load(self.sizes, option.micro_tokens)
        work = self._pack_work(load.tokens, option.recompute)
        parts: dict[str, float] = defaultdict(float)
        for count, first, last in _places_in_step(load.packs):
            for backward in (False, True):
                one_pass = self._pass(option, work, load.tokens, offloaded, backward, first, last)
                for name, seconds in one_pass.items():
                    parts[name] += count * seconds
        if self.workload.needs.reference and not self.workload.needs.cached:
            parts["reference model"] = self.workload.reference_ratio * load.packs * work.forward
        parts["pipeline bubble"] = sum(parts.values()) * (self.sizes.pipeline - 1) / load.packs
        parts["optimizer"] = self._optimizer_seconds()
        parts["sampling"] = self._sampling_seconds(training=sum(parts.values()))
        return StepTime({name: seconds for name, seconds in parts.items() if seconds > 0})

    def _pass(
        self, option: Option, work: _PackWork, tokens: float, offloaded: float, backward: bool, first: bool, last: bool
    ) -> dict[str, float]:
        """Return the parts of one pack's forward or backward pass. Only what delays the device is counted."""
        parts = {"compute": work.forward}
        launches = 1
        if backward:
            parts = {"compute": work.backward, "recomputation": work.repeated}
            launches = 2 if option.recompute == "none" else 3
        parts["kernel launches"] = max(0, launches * self.payloads.layers * LAUNCH_SECONDS - sum(parts.values()))
        busy = sum(parts.values())

        # A layer waits for the collectives of its activations. FSDP's, and the copies to the host, run beside it.
        repeats = option.recompute in ("full", "tiled")
        blocking = activation_traffic(self.payloads, self.sizes, tokens, backward=backward, repeats_forward=repeats)
        fsdp = weight_traffic(self.payloads, self.sizes, option.fsdp_policy, backward=backward, first=first, last=last)
        parts["communication"] = self._link_seconds(blocking) + _delay(self._link_seconds(fsdp), busy)
        host_bytes = offloaded * tokens + self._offloaded_shard_bytes(option, backward, first, last)
        parts["offload"] = _delay(host_bytes / self.pcie, busy)
        return parts

    def _pack_work(self, tokens: float, recompute: str) -> _PackWork:
        """Return the device's time on a pack, in which every token is a target."""
        shape = self.shape
        sizes = self.sizes
        payloads = self.payloads
        share = tokens / (sizes.sequence * sizes.tensor * sizes.pipeline)  # of the tokens times the layers' weights
        fp8 = FP8_SPEED if self.workload.recipe.train.precision == "fp8" else 1

        def matmuls(dense: float, experts: float, speed: float = fp8) -> float:
            return 2 * (dense + shape.expert_share * experts) * share / (self.peak * speed * MATMUL_EFFICIENCY)

        layers = matmuls(shape.dense.count, shape.experts.count)
        weight_gradients = matmuls(shape.dense.trained_count, shape.experts.trained_count)
        head = matmuls(shape.head.count, 0, speed=1)
        head_gradient = matmuls(shape.head.trained_count, 0, speed=1)
        attention = self._attention_flops * share / (self.peak * ATTENTION_EFFICIENCY)
        elementwise = ELEMENTWISE_TRAFFIC * shape.outputs * self.workload.dtype.itemsize * share / self.bandwidth
        # Whatever a pack's size, each pass reads the weights, and a gradient is written, read and added to the sum.
        reading = (payloads.layer_weights + payloads.expert_weights) / self.bandwidth
        accumulating = 3 * (payloads.dense_gradients + payloads.expert_gradients) / self.bandwidth

        layers_forward = layers + attention + elementwise + reading
        repeated = {
            "none": 0,
            "selective": elementwise,
            "full": layers_forward - matmuls(shape.dense_mlp_count / 3, 0),  # it stops before an MLP's last matmul
            "tiled": layers_forward + elementwise,  # the tiles are also copied
        }
        # Attention's backward pass has five matmuls to its forward's two.
        layers_backward = layers + weight_gradients + 2.5 * attention + 2 * elementwise + reading
        return _PackWork(
            forward=layers_forward + head,
            backward=layers_backward + head + head_gradient + accumulating,
            repeated=repeated[recompute],
        )

    def _link_seconds(self, transfers: Iterable[Transfer]) -> float:
        return sum(transfer.sent / self._speed(transfer) for transfer in transfers)

    def _speed(self, transfer: Transfer) -> float:
        """Return the bytes/s at which a rank sends in this collective."""
        cluster = self.workload.cluster
        group = transfer.group
        on_one_machine = max(1, cluster.ranks_per_machine // group.stride)  # of the group's members
        if on_one_machine >= group.size:
            speed = cluster.card.link
        elif transfer.kind == "send":
            speed = cluster.network
        elif transfer.kind == "all_to_all":  # only the parts for other machines cross the network
            speed = min(cluster.card.link, cluster.network * (group.size - 1) / (group.size - on_one_machine))
        else:  # NCCL runs a ring through the network port of each member
            speed = min(cluster.card.link, cluster.network * on_one_machine)
        return speed * GB * BANDWIDTH_EFFICIENCY

    def _offloaded_shard_bytes(self, option: Option, backward: bool, first: bool, last: bool) -> float:
        """Return the bytes of weights and gradients that cross PCIe in one pass, under `parallel.offload`."""
        if not self.workload.recipe.parallel.offload:
            return 0
        policy = option.fsdp_policy
        total = 0.0
        if policy.reshard or (first and not backward):
            total += sum(group.stored_bytes for group in self.shape.groups)
        if backward and (last or policy.reduce_each_pack):
            total += sum(group.gradient_bytes for group in self.shape.groups)
        return total * self.sizes.replicate / self.sizes.processes

    def _optimizer_seconds(self) -> float:
        """Return the time of an update. It reads and writes weights and state, and reads gradients for a norm too."""
        traffic = sum(4 * group.gradient_bytes + 2 * group.state_bytes for group in self.shape.groups)
        bandwidth = self.bandwidth
        if self.workload.recipe.parallel.offload:
            bandwidth = HOST_BANDWIDTH / self.workload.cluster.ranks_per_machine
        iteration = self.shape.muon_flops / self.sizes.processes / (self.peak * MATMUL_EFFICIENCY)
        return traffic * self.sizes.replicate / self.sizes.processes / bandwidth + iteration

    def _sampling_seconds(self, training: float) -> float:
        """Return how long a step waits for the built-in sampler, if every rollout is as long as it may be."""
        workload = self.workload
        sampling = workload.recipe.objective.sampling
        if not sampling or workload.recipe.sampler.url:
            return 0
        # Decoding is bound by memory: each token of a batch reads all the weights and the batch's KV cache, and reads
        # and writes its recurrent states.
        slots = rollouts_at_once(workload)
        cached_tokens = slots * max(0, workload.rows.mean - sampling.max_completion_length / 2)
        kv_cache = cached_tokens * workload.traits.kv_elements_per_token * workload.dtype.itemsize
        recurrent = 2 * slots * workload.traits.recurrent_bytes
        weights = sum(group.gathered_bytes for group in self.shape.groups)
        decoding_steps = math.ceil(workload.bundles / slots) * sampling.max_completion_length
        seconds = decoding_steps * (weights + kv_cache + recurrent) / self.bandwidth / sampling.num_iterations
        overlaps = workload.cluster.sampler_rank is None and sampling.max_staleness > 0
        return max(0, seconds - training) if overlaps else seconds


def payloads_of(workload: Workload, shape: ModelShape, sizes: MeshSizes) -> Payloads:
    """Return the sizes on one rank, if tensor parallelism splits all weights evenly and the stages are alike."""
    itemsize = workload.dtype.itemsize
    reduce_bytes = 2 if workload.recipe.parallel.reduce_dtype == "bf16" else 4
    parts = sizes.tensor * sizes.pipeline
    attention = 0.0
    for call in workload.traits.calls:
        # Ulysses repeats the key-value heads until every rank gets some.
        key_heads = math.lcm(max(1, call.key_heads // sizes.tensor), sizes.sequence)
        attention += (call.heads / sizes.tensor + key_heads) * (call.key_size + call.value_size) * itemsize
    attention += scanned_elements(workload.model.architecture, workload.traits.mixers) * itemsize

    layer_weights = shape.dense.gathered_bytes / parts
    expert_weights = shape.experts.gathered_bytes / parts / sizes.expert
    dense_gradients = (shape.dense.trained_count + shape.root.trained_count) * reduce_bytes / parts
    expert_gradients = shape.experts.trained_count * reduce_bytes / parts / sizes.expert
    apart = sizes.expert > 1
    return Payloads(
        root_weights=shape.root.gathered_bytes / parts,
        layer_weights=layer_weights if apart else layer_weights + expert_weights,
        expert_weights=expert_weights if apart else 0,
        dense_gradients=dense_gradients if apart else dense_gradients + expert_gradients,
        expert_gradients=expert_gradients if apart else 0,
        hidden=shape.width * itemsize,
        attention=attention / sizes.pipeline,
        layers=math.ceil(shape.layers / sizes.pipeline),
        moe_layers=math.ceil(shape.moe_layers / sizes.pipeline),
        top_k=shape.top_k,
    )


def _attention_flops(workload: Workload) -> float:
    """Return the FLOPs of all layers' attention for an average token, in the forward pass."""
    rows = workload.rows
    length = rows.mean + rows.deviation**2 / rows.mean  # of the average token's sample: long ones have more tokens
    total = 0.0
    for call in workload.traits.calls:
        reach = min(length, call.rule.reach or length)
        keys = reach / 2 if call.rule.chunk else reach * (1 - reach / length / 2)
        keys += entries_per_token(call.rule) * length / 2
        total += 2 * keys * call.heads * (call.key_size + call.value_size)
    return total


def _places_in_step(packs: int) -> Iterator[tuple[int, bool, bool]]:
    """Yield how many of a step's packs have each place, and whether that place is the first and the last."""
    yield 1, True, packs == 1
    if packs > 1:
        yield packs - 2, False, False
        yield 1, False, True


def _delay(transfer: float, busy: float) -> float:
    """Return the seconds that a transfer adds to a pass that it overlaps with."""
    return max(0, transfer - busy) + EXPOSED * min(transfer, busy)
