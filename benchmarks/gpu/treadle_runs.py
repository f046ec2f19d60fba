"""treadle's side of each comparison: a run of `treadle.train`, beside what `treadle.plan` said of it."""

import contextlib
import gzip
import importlib.util
import json
import statistics
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

import treadle
from gpu import inputs
from gpu.runner import Unavailable
from treadle.kernels import slots
from treadle.parallel import devices
from treadle.training.run.saving import Checkpointer

GIB = 2**30
REWARD = f"{Path(__file__).with_name('reward.py')}:checksum"
TOP_KERNELS = 30


class Measured(BaseException):
    """Ends a run after its last step, whose checkpoint would take longer than its steps.

    It is no `Exception`, because a run saves its last step before one of those ends it.
    """


def recipe_of(bench, workload, steps, ranks=1):
    """Return a workload's recipe, with its rows in a new folder. All else is left at treadle's defaults."""
    folder = Path(tempfile.mkdtemp(dir=bench.folder))
    rows = inputs.token_steps(bench, workload, steps, ranks)
    recipe = {
        "model": {"name": str(inputs.model_folder(bench, workload.model))},
        "data": {
            "train": str(inputs.write_rows(folder / "rows.jsonl", rows, as_prompts=bool(workload.generations))),
            "shuffle": False,
            "max_length": workload.length + workload.new_tokens,
            "cache": str(folder / "cache"),
        },
        "optimizer": {"lr": inputs.LR},
        "batch": {"rows": workload.rows * ranks},
        "train": {"steps": steps, "device": bench.device},
        "parallel": {"processes": ranks},
        "output": {"dir": str(folder / "run")},
    }
    if workload.lora_rank:
        recipe["lora"] = {"rank": workload.lora_rank, "alpha": 2 * workload.lora_rank}
    if workload.generations:
        recipe["objective"] = {
            "name": "grpo",
            "rewards": [REWARD],
            "num_generations": workload.generations,
            "max_completion_length": workload.new_tokens,
            "max_staleness": 0,
        }
    return recipe


def train(bench, workload, overrides=(), card_gib=None, attention=None, needs=None, profile=False):
    """Train a workload, and report after each step. With `profile`, one more step is traced.

    `card_gib` is the memory of a smaller card to act as. `attention` names a back end, and `needs` a module.
    """
    _check_available(bench, attention, "bitsandbytes" if "lora.quantize=nf4" in overrides else needs)
    steps = workload.steps + profile
    recipe = recipe_of(bench, workload, steps)
    if attention:
        recipe["kernels"] = {"attention": attention}
    if profile:
        recipe["output"]["profile"] = [steps]
    history = []

    def after_step(metrics):
        history.append(metrics)
        if len(history) <= workload.steps:
            bench.report(**measured(history, workload, bench.device))
        if len(history) == steps:
            raise Measured

    with (
        _as_card_of(card_gib, bench.device),
        mock.patch.object(Checkpointer, "saving_on_error", contextlib.nullcontext),
        contextlib.suppress(Measured),
    ):
        treadle.train(recipe, list(overrides), callbacks=[after_step])
    if any(row.get("skipped") for row in history):
        raise RuntimeError("A step's loss or gradient was not finite")
    if profile:
        (trace,) = Path(recipe["output"]["dir"], "profiles").glob("*.json.gz")
        bench.report(profile=top_kernels(trace, bench.device))

    plan = treadle.plan(recipe, list(overrides), memory=card_gib)
    found = measured(history[: workload.steps], workload, bench.device)
    bench.report(plan=plan | plan_errors(plan["peak_memory_mb"] / 1024, plan.get("step_seconds"), found))


def measured(history, workload, device):
    """Return the results of the steps so far. Rates are medians, and come once the warm-up is over."""
    found = {
        "peak_gib": round(history[-1]["peak_memory_mb"] / 1024, 4),
        "reserved_gib": round(torch.cuda.max_memory_reserved() / GIB, 2) if device == "cuda" else None,
        "retries": sum(row.get("memory/retries", 0) for row in history),
        "steps": [{name: value for name, value in row.items() if _is_kept(name)} for row in history],
    }
    if timed := history[workload.warm_up :]:
        found["step_seconds"] = statistics.median(row["seconds"] for row in timed)
        found["tokens_per_second"] = round(statistics.median(row["tokens"] / row["seconds"] for row in timed), 1)
        found["mfu"] = statistics.median(row.get("time/mfu", 0) for row in timed) or None
    return found


def _is_kept(metric):
    return metric in ("loss", "grad_norm", "tokens", "seconds") or metric.startswith(("time/", "moe/", "sampling/"))


def plan_errors(peak_gib, step_seconds, found):
    """Return how far a plan was off, as shares of what was measured. After a retry, its settings were not the run's."""
    if found["retries"]:
        return {}
    return {
        "memory_error": peak_gib and round(peak_gib / found["peak_gib"] - 1, 4),
        "time_error": step_seconds and round(step_seconds / found["step_seconds"] - 1, 4),
    }


def top_kernels(trace, device):
    """Return the kernels of a Chrome trace that took the most time. On a CPU the operators stand in for them."""
    kinds = ("kernel", "gpu_memcpy", "gpu_memset") if device == "cuda" else ("cpu_op",)
    with gzip.open(trace, "rt", errors="replace") as file:
        events = [event for event in json.load(file, strict=False)["traceEvents"] if event.get("cat") in kinds]
    if not events:
        return {"error": "the profiler recorded no kernel"}
    microseconds = Counter()
    calls = Counter()
    for event in events:
        name = event["name"][:200]
        microseconds[name] += event["dur"]
        calls[name] += 1
    span = max(event["ts"] + event["dur"] for event in events) - min(event["ts"] for event in events)
    return {
        "launches": len(events),
        "kernel_ms": round(microseconds.total() / 1000, 1),  # well below `span_ms` if the device waits for the host
        "span_ms": round(span / 1000, 1),
        "kernels": [
            {"name": name, "calls": calls[name], "ms": round(time / 1000, 2)}
            for name, time in microseconds.most_common(TOP_KERNELS)
        ],
    }


def _check_available(bench, attention, module):
    if attention in slots.PLATFORMS and (reason := slots.missing_requirement(attention, torch.device(bench.device))):
        raise Unavailable(f"{attention}: {reason}")
    if module and not importlib.util.find_spec(module):
        raise Unavailable(f"it needs {module}")


@contextlib.contextmanager
def _as_card_of(gib, kind):
    """Have the run plan for a card of this size, and hold CUDA's allocator to it."""
    if gib is None:
        yield
        return

    whole_memory = devices.memory

    def memory(device, ranks_on_host):
        if device.type != kind:  # the host's
            return whole_memory(device, ranks_on_host)
        if kind == "cuda":  # only now, when the run has set the allocator up
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, gib * GIB / total), 0)
        return min(whole_memory(device, ranks_on_host), int(devices.USABLE[kind] * gib * GIB))

    with mock.patch.object(devices, "memory", memory):
        yield
