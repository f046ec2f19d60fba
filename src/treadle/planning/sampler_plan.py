"""Whether a built-in sampler fits on its device, and the refusal of one that cannot."""

from dataclasses import dataclass

from treadle.parallel.devices import USABLE
from treadle.planning.memory_estimate import MemoryEstimator, Peak
from treadle.planning.sampler_memory import SamplerSize, evaluation_sampler
from treadle.planning.workload import Workload
from treadle.runtime.errors import InputError

GIB = 2**30


@dataclass(frozen=True)
class SamplerPlan:
    """What is on a sampler's device while it decodes, which is between training steps or on a device of its own."""

    size: SamplerSize
    peak: Peak
    available: float  # the bytes of that device that may be planned with
    capacity: float  # all of its bytes
    key: str  # of the recipe, which an error names
    remedies: list[str]

    @property
    def fits(self) -> bool:
        return self.peak.total <= self.available

    def check(self) -> None:
        """Refuse a sampler that needs more than all of its device. Below that, the estimate may be too cautious."""
        if self.peak.total > self.capacity:
            raise InputError(f"{self.key}: {self.problem()}")

    def problem(self) -> str:
        """Return what does not fit, and what to do about it."""
        size = self.size
        needs = f"{size.weights / GIB:.1f} GiB for its copy of the model and {size.kv_cache / GIB:.1f} for its KV cache"
        if beside := self.peak.total - size.total:
            needs += f", beside the trainer's {beside / GIB:.1f}"
        remedies = ", or ".join(self.remedies)
        return f"the sampler needs {needs}, and its device has {self.available / GIB:.1f} usable GiB; {remedies}"


def sampler_plan(estimator: MemoryEstimator, step: Peak) -> SamplerPlan | None:
    """Return the plan of the run's sampler, or None if it has none or nothing is known of its device.

    `step` is the peak of a training step, which the sampler of an RL run must fit beside.
    """
    workload = estimator.workload
    rank = workload.cluster.sampler_rank
    kind = (workload.recipe.sampler.device or workload.device.type).partition(":")[0]
    if kind not in (workload.device.type, "cpu"):
        return None
    available = workload.memory if kind == workload.device.type else workload.cluster.host_memory
    on_host = kind in ("cpu", "mps")
    capacity = workload.cluster.host_memory / USABLE["cpu"] if on_host else available / USABLE[kind]

    trainer = {} if rank is None else estimator.between_steps(rank)
    room = available - sum(trainer.values())
    size = estimator.rollout_sampler or evaluation_sampler(workload, estimator.shape, estimator.sizes, room)
    if size is None:
        return None
    if estimator.rollout_sampler:
        key = "sampler"
        beside = 0 if rank is None else step.total - step.parts.get("sampler", 0)
        remedies = _rollout_remedies(workload, size, available - beside, available)
    else:
        key = "eval.generate"
        remedies = _evaluation_remedies(size, room)
    peak = Peak(trainer | {"sampler": size.total}, "sampling", estimator.stage_of(rank or 0).index)
    return SamplerPlan(size, peak, available, capacity, key, remedies)


def _rollout_remedies(workload: Workload, size: SamplerSize, room: float, available: float) -> list[str]:
    remedies = []
    fitting_slots = int((room - size.weights) * size.slots / max(1, size.kv_cache))
    if fitting_slots >= 1:
        remedies.append(f"lower sampler.rows to {fitting_slots} or fewer")
    if workload.on_accelerator and workload.cluster.sampler_rank is not None and size.total <= available:
        remedies.append("give the sampler a device that no rank uses, with sampler.device")
    remedies.append("sample with a vLLM server, with sampler.url")
    return remedies


def _evaluation_remedies(size: SamplerSize, room: float) -> list[str]:
    remedies = ["set eval.generate=false"]
    if size.weights < room:
        remedies.insert(0, "lower eval.max_tokens or data.max_length")
    return remedies
