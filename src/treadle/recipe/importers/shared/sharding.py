"""DeepSpeed's files and FSDP's options. What a DeepSpeed file says of the maths is read in `trainer.py`."""

import re

from treadle.recipe.importers.key_tracker import SPEED, KeyEntry, KeyTracker
from treadle.recipe.importers.value_types import anything, dtype, flag, one_of, text

RESHARD = "parallel.reshard_after_forward"
STAGES = one_of(**{"0": False, "1": False, "2": False, "3": True})
STRATEGIES = one_of(full_shard=True, hybrid_shard=True, shard_grad_op=False, hybrid_shard_zero2=False, no_shard=False)
DEEPSPEED_IDLE = """zero_optimization zero_allow_untested_optimizer zero_force_ds_cpu_optimizer fp16.*scale*
    fp16.hysteresis fp16.auto_cast fp16.consecutive_hysteresis steps_per_print wall_clock_breakdown flops_profiler
    tensorboard wandb csv_monitor comms_logger activation_checkpointing aio checkpoint compile communication_data_type
    data_types prescale_gradients dump_state memory_breakdown comms_config monitor_config optimizer.params.torch_adam"""


def deepspeed(ledger: KeyTracker, key: str = "deepspeed") -> None:
    """The key holds a path, or the mapping itself."""
    if key in ledger.given and not ledger.include(key, RESHARD):
        name = str(ledger.given[key]).rpartition("/")[2]
        if not (stage := re.search(r"z(?:ero)?[_-]?([0-3])", name)):
            ledger.refuse(key, "there is no such file, and its name does not tell the ZeRO stage")
            return
        ledger.settings[RESHARD] = STAGES(stage[1])
        if "offload" in name:
            ledger.settings["parallel.offload"] = True
        ledger.approximate(key, f"there is no such file; its name is taken to mean ZeRO stage {stage[1]}")
    for inner in [inner for inner, value in ledger.given.items() if inner.startswith(f"{key}.") and value == "auto"]:
        ledger.entries[inner] = KeyEntry("dropped", note="auto, so the recipe decides")
        del ledger.given[inner]
    zero = f"{key}.zero_optimization"
    ledger.copy(f"{zero}.stage", RESHARD, STAGES)
    for part in ("optimizer", "param"):
        if ledger.take(f"{zero}.offload_{part}.device", "parallel.offload", one_of(cpu=True, nvme=True, none=False)):
            ledger.settings["parallel.offload"] = True
    ledger.settle("dropped", {SPEED: " ".join(f"{key}.{pattern}" for pattern in DEEPSPEED_IDLE.split())})


def fsdp(ledger: KeyTracker) -> None:
    """`fsdp` has words, and the keys of `fsdp_config` may start with `fsdp_`."""

    def spellings(name: str) -> str:
        return f"fsdp_config.{name} fsdp_config.fsdp_{name}"

    def strategy(value: object) -> bool:
        return flag(value) if isinstance(value, bool) else bool(STRATEGIES(value))

    words = re.findall(r"\w+", str(ledger.take("fsdp", RESHARD, anything, "")).lower())
    if sharding := next((word for word in words if "shard" in word), None):
        ledger.settings[RESHARD] = sharding in ("full_shard", "hybrid_shard")
    ledger.copy(spellings("sharding_strategy"), RESHARD, STRATEGIES)
    ledger.copy(spellings("reshard_after_forward"), RESHARD, strategy)
    ledger.copy(spellings("offload_params"), "parallel.offload", flag, "offload" in words or None)
    if ledger.take(spellings("activation_checkpointing"), "train.recompute", flag):
        ledger.settings["train.recompute"] = "full"
    if ledger.take(spellings("mixed_precision_policy"), "train.precision", text):
        ledger.approximate(spellings("mixed_precision_policy"), "the recipe's bf16 and fp16 decide the precision")
    ledger.settle("dropped", {SPEED: "fsdp_*"})


def reduce_dtype(ledger: KeyTracker, key: str) -> None:
    if ledger.copy(key, "parallel.reduce_dtype", dtype) == "fp16":
        ledger.settings["parallel.reduce_dtype"] = "fp32"
        ledger.approximate(key, "gradients are added up in fp32")
