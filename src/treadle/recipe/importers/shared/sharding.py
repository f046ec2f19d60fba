"""Imports DeepSpeed's and FSDP's options. `training_arguments.py` reads a DeepSpeed file's optimizer and batch."""

import re

from treadle.recipe.importers.key_tracker import SPEED, KeyEntry, KeyTracker
from treadle.recipe.importers.value_types import anything, dtype, flag, one_of, text

RESHARD = "parallel.reshard_after_forward"
STAGES = one_of(**{"0": False, "1": False, "2": False, "3": True})
STRATEGIES = one_of(full_shard=True, hybrid_shard=True, shard_grad_op=False, hybrid_shard_zero2=False, no_shard=False)
DEEPSPEED_DROPPED = """zero_optimization zero_allow_untested_optimizer zero_force_ds_cpu_optimizer fp16.*scale*
    fp16.hysteresis fp16.auto_cast fp16.consecutive_hysteresis steps_per_print wall_clock_breakdown flops_profiler
    tensorboard wandb csv_monitor comms_logger activation_checkpointing aio checkpoint compile communication_data_type
    data_types prescale_gradients dump_state memory_breakdown comms_config monitor_config optimizer.params.torch_adam"""


def deepspeed(tracker: KeyTracker, key: str = "deepspeed") -> None:
    """Import a DeepSpeed config. The key holds its path, or the mapping itself."""
    if key in tracker.given and not tracker.include(key, RESHARD):
        name = str(tracker.given[key]).rpartition("/")[2]
        if not (stage := re.search(r"z(?:ero)?[_-]?([0-3])", name)):
            tracker.refuse(key, "there is no such file, and its name does not tell the ZeRO stage")
            return
        tracker.settings[RESHARD] = STAGES(stage[1])
        if "offload" in name:
            tracker.settings["parallel.offload"] = True
        tracker.approximate(key, f"there is no such file; its name is taken to mean ZeRO stage {stage[1]}")
    automatic = [inner for inner, value in tracker.given.items() if inner.startswith(f"{key}.") and value == "auto"]
    for inner in automatic:
        tracker.entries[inner] = KeyEntry("dropped", note="auto, so the recipe decides")
        del tracker.given[inner]
    zero = f"{key}.zero_optimization"
    tracker.copy(f"{zero}.stage", RESHARD, STAGES)
    for part in ("optimizer", "param"):
        if tracker.take(f"{zero}.offload_{part}.device", "parallel.offload", one_of(cpu=True, nvme=True, none=False)):
            tracker.settings["parallel.offload"] = True
    tracker.mark_remaining("dropped", {SPEED: " ".join(f"{key}.{pattern}" for pattern in DEEPSPEED_DROPPED.split())})


def fsdp(tracker: KeyTracker) -> None:
    """Import `fsdp`, which holds words such as `full_shard`, and `fsdp_config`, whose keys may start with `fsdp_`."""

    def spellings(name: str) -> str:
        return f"fsdp_config.{name} fsdp_config.fsdp_{name}"

    def strategy(value: object) -> bool:
        return flag(value) if isinstance(value, bool) else bool(STRATEGIES(value))

    words = re.findall(r"\w+", str(tracker.take("fsdp", RESHARD, anything, "")).lower())
    if sharding := next((word for word in words if "shard" in word), None):
        tracker.settings[RESHARD] = sharding in ("full_shard", "hybrid_shard")
    tracker.copy(spellings("sharding_strategy"), RESHARD, STRATEGIES)
    tracker.copy(spellings("reshard_after_forward"), RESHARD, strategy)
    tracker.copy(spellings("offload_params"), "parallel.offload", flag, True if "offload" in words else None)
    if tracker.take(spellings("activation_checkpointing"), "train.recompute", flag):
        tracker.settings["train.recompute"] = "full"
    if tracker.take(spellings("mixed_precision_policy"), "train.precision", text):
        tracker.approximate(spellings("mixed_precision_policy"), "the recipe's bf16 and fp16 decide the precision")
    tracker.mark_remaining("dropped", {SPEED: "fsdp_*"})


def reduce_dtype(tracker: KeyTracker, key: str) -> None:
    """Import the dtype in which gradients are summed across ranks."""
    if tracker.copy(key, "parallel.reduce_dtype", dtype) == "fp16":
        tracker.settings["parallel.reduce_dtype"] = "fp32"
        tracker.approximate(key, "gradients are added up in fp32")
