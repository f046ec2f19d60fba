"""The parts, the most telling first, and the jobs of each. A comparison has both of its sides in one part."""

from dataclasses import dataclass, field

from gpu.workloads import (
    DENSE_1B,
    FULL_8B,
    GRPO,
    HYBRID_GRPO,
    HYBRIDS,
    LORA_16K,
    MOE,
    QLORA_128K,
    QWEN3_8K,
    SHORT_ROWS,
    Workload,
)

# The GiB that the published runs took. treadle plans as for a card of that size, and its allocator is held to it.
QWEN3_8K_GIB = 31.7
LORA_16K_GIB = 23.3
SMALL_CARD_GIB = 23  # what a 24 GB card, such as an RTX 4090, leaves beside CUDA's own context


@dataclass(frozen=True)
class Job:
    """One measurement, which runs in a process of its own as `function(bench, **arguments)`."""

    name: str
    function: str  # module:name, so that the runner itself imports no torch
    seconds: int  # after which it is ended. The part's own limit may come first
    arguments: dict = field(default_factory=dict)
    workload: Workload | None = None
    fallback: "Job | None" = None  # runs if this one fails


def treadle_job(name, workload, *overrides, seconds=100, **options):
    return Job(name, "gpu.treadle_runs:train", seconds, {"overrides": overrides, **options}, workload)


def stock_job(name, workload, micro_batches, seconds=80, **options):
    """Return the stock loop's job with Liger, and without it if Liger fails on these versions."""
    function = "gpu.stock_loops:grpo" if workload.generations else "gpu.stock_loops:supervised"
    arguments = {"micro_batches": micro_batches, **options}
    without_liger = Job(f"{name}-without-liger", function, seconds, arguments | {"liger": False}, workload)
    return Job(name, function, seconds, arguments, workload, without_liger)


def rank_job(name, world):
    return Job(name, "gpu.one_rank:train", 90, {"world": world}, FULL_8B)


def model_job(model):
    return Job(f"model/{model}", "gpu.inputs:write_model", 150, {"model": model})


MACHINE = Job("machine", "gpu.machine:describe", 150)  # begins each part, so it waits for the first imports
COMPILED = "train.compile=true"
BF16_WEIGHTS = "train.weights=bf16"
ATTENTION = ("varlen", "cudnn", "flash2", "flash3", "flash4", "flex", "sdpa")

# A job's name is its workload, a slash, and then who trains it and how. `targets.py` relies on that.
PARTS = {
    "basics": [
        Job("tests", "gpu.gpu_tests:run_all", 300),
        treadle_job("dense-1b/treadle", DENSE_1B, profile=True),
        stock_job("dense-1b/stock", DENSE_1B, (1, 2, 4, 8)),
    ],
    "targets": [
        treadle_job("qwen3-8k/treadle", QWEN3_8K, card_gib=QWEN3_8K_GIB, profile=True),
        treadle_job("lora-16k/treadle", LORA_16K, card_gib=LORA_16K_GIB, profile=True),
        treadle_job("moe/treadle", MOE, profile=True),
        # transformers' grouped matmuls are fast only on bf16 weights.
        stock_job("moe/stock", MOE, (2, 4, 8, 16), bf16_weights=True, liger_experts=False),
        treadle_job("grpo/treadle", GRPO),
        stock_job("grpo/stock", GRPO, (16, 32)),
        stock_job("qwen3-8k/stock", QWEN3_8K, (1, 2, 4)),
        stock_job("lora-16k/stock", LORA_16K, (1, 2), bf16_weights=True),
        stock_job("moe/stock-liger-experts", MOE, (4, 8, 16), bf16_weights=True),
    ],
    "large": [
        treadle_job("dense-1b/treadle-compiled", DENSE_1B, COMPILED, seconds=120, profile=True),
        treadle_job("full-8b/treadle", FULL_8B, BF16_WEIGHTS, card_gib=79),
        treadle_job("qlora-128k/treadle", QLORA_128K, "lora.quantize=nf4", seconds=220, card_gib=SMALL_CARD_GIB),
        rank_job("rank-of-8/treadle", world=8),
        rank_job("rank-of-64/treadle", world=64),
        stock_job("full-8b/stock", FULL_8B, (1, 2, 4), bf16_weights=True),
    ],
    "attention": [
        Job("remaining-tests", "gpu.gpu_tests:run_remaining", 200),
        *(
            treadle_job(f"qwen3-8k/treadle-{name}", QWEN3_8K, attention=name, card_gib=QWEN3_8K_GIB)
            for name in ATTENTION
        ),
        *(treadle_job(f"dense-1b/treadle-{name}", DENSE_1B, attention=name) for name in ATTENTION),
    ],
    "compile": [
        treadle_job("qwen3-8k/treadle-compiled", QWEN3_8K, COMPILED, seconds=130, card_gib=QWEN3_8K_GIB, profile=True),
        treadle_job("lora-16k/treadle-compiled", LORA_16K, COMPILED, seconds=150, card_gib=LORA_16K_GIB, profile=True),
        treadle_job("moe/treadle-compiled", MOE, COMPILED, seconds=130),
        treadle_job("dense-1b-fp8/treadle", DENSE_1B, "train.precision=fp8", seconds=150, needs="torchao"),
    ],
    "hybrids": [
        job
        for model in HYBRIDS
        for job in (
            treadle_job(f"{model}/treadle", HYBRIDS[model], profile=True),
            stock_job(f"{model}/stock", HYBRIDS[model], (2, 4, 8)),
            treadle_job(f"{model}-grpo/treadle", HYBRID_GRPO[model]),
            stock_job(f"{model}-grpo/stock", HYBRID_GRPO[model], (16, 32)),
        )
    ],
    "settings": [
        treadle_job("short-rows/treadle", SHORT_ROWS),
        stock_job("short-rows/stock", SHORT_ROWS, (8, 16, 32)),
        *(
            treadle_job(f"dense-1b/treadle-{mode}", DENSE_1B, f"train.recompute={mode}")
            for mode in ("selective", "full", "tiled")
        ),
        treadle_job("dense-1b/treadle-offload", DENSE_1B, "train.recompute=full", "parallel.offload_activations=true"),
        treadle_job("dense-1b-bf16/treadle", DENSE_1B, BF16_WEIGHTS),
        treadle_job("moe/treadle-bf16", MOE, BF16_WEIGHTS),
        treadle_job("dense-1b-muon/treadle", DENSE_1B, "optimizer.name=muon"),
        Job("muon-step", "gpu.machine:muon_step", 90),
    ],
}


def selected(names):
    """Return the jobs of each part that is named, and then as one more part the jobs that are. No names give all."""
    jobs = {job.name: job for part in PARTS.values() for job in part}
    for name in names:
        if name not in PARTS and name not in jobs:
            raise ValueError(f"{name} is neither a part nor a job; the parts are {', '.join(PARTS)} (see --list)")
    parts = {name: PARTS[name] for name in names or PARTS if name in PARTS}
    if single_jobs := [jobs[name] for name in names if name in jobs]:
        parts["single jobs"] = single_jobs
    return parts
