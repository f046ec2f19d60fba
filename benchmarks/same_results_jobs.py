"""The jobs of `same_results.py`, which runs this file in an empty folder, once for each source tree.

It uses only treadle's public API, so it runs on any tree. Heavy imports wait, since the parent needs only the names.
"""

import hashlib
import json
import os
import sys
import time
import traceback
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROMPTS = ["Name a fibre.", "What is 2 plus 3?"]
REWARD = """
import zlib


def checksum(completion_ids, **_):
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]
"""
DEFAULTS = {
    "model": {"name": "./llama"},
    "data": {"train": "chats.jsonl", "cache": "cache"},
    "optimizer": {"lr": 1e-2, "schedule": "cosine", "warmup": 1, "weight_decay": 0.1},
    "batch": {"rows": 4, "micro_tokens": 160},  # several micro-batches in a step
    "train": {"steps": 4, "precision": "fp32", "device": "cpu"},
}
LORA = {"rank": 4, "alpha": 8}
HELD_OUT = {"eval": "held_out.jsonl"}
ROLLOUTS = {"num_generations": 3, "max_completion_length": 8}
GRPO = {"name": "grpo", "rewards": ["reward.py:checksum"], "max_staleness": 0, "beta": 0.1, "temperature": 0.9}
RECIPES = {
    "sft": {"data": HELD_OUT, "train": {"eval_every": 2}, "eval": {"generate": True, "max_tokens": 8}},
    "lora": {
        "lora": LORA | {"dropout": 0.1},
        "data": HELD_OUT,
        "train": {"recompute": "full"},
        "eval": {"generate": True, "max_tokens": 8, "temperature": 0.8, "scorers": ["reward.py:checksum"]},
    },
    "qlora": {"lora": LORA | {"quantize": "nf4"}, "optimizer": {"bits": 8}},
    "dpo": {"objective": {"name": "dpo"}, "data": {"train": "pairs.jsonl", "held_out": 2}},
    "kto": {"objective": {"name": "kto"}, "lora": LORA, "data": {"train": "labelled.jsonl"}},
    "grpo": {"objective": GRPO | ROLLOUTS, "data": {"train": "prompts.jsonl", "held_out": 2}},
    "distill": {
        "objective": {"name": "distill", "teacher": "./qwen3", "on_policy": True} | ROLLOUTS,
        "data": {"train": "prompts.jsonl"},
    },
    "diffusion": {
        "objective": {"name": "diffusion", "block_size": 4, "shift": True},
        "data": HELD_OUT,
        "eval": {"generate": True, "max_tokens": 8},
    },
    "muon": {"optimizer": {"name": "muon", "qk_clip": 1.5}},
    "moe": {"model": {"name": "./qwen3_moe"}, "data": HELD_OUT},
    "fp16": {"train": {"precision": "fp16", "steps": 8}},
    "stream": {"data": {"stream": True, "buffer": 5}},
    "two_ranks": {"parallel": {"processes": 2}, "data": HELD_OUT},
}


def write_inputs():
    """Write the tiny models, the rows and the reward function into the working directory."""
    sys.path.append(str(ROOT / "tests/support"))
    import tiny

    for family in ("llama", "qwen3", "qwen3_moe"):
        tiny.save(tiny.build(family, num_hidden_layers=2), Path(family))
    files = {"chats": [], "pairs": [], "labelled": [], "prompts": []}
    for number in range(12):
        prompt = [{"role": "user", "content": f"Count to {number}{'!' * (number % 5)}"}]
        right = [{"role": "assistant", "content": " ".join(map(str, range(number + 1)))}]
        wrong = [{"role": "assistant", "content": "No" + "o" * (number % 3)}]
        is_good = number % 3 > 0
        files["chats"].append({"messages": prompt + right})
        files["pairs"].append({"prompt": prompt, "chosen": right, "rejected": wrong})
        files["labelled"].append({"prompt": prompt, "completion": right if is_good else wrong, "label": is_good})
        files["prompts"].append({"prompt": prompt})
    files["held_out"] = files["chats"][2:5]
    for name, rows in files.items():
        tiny.write_rows(Path(f"{name}.jsonl"), rows)
    Path("reward.py").write_text(REWARD)


def is_measurement(key):
    """Return whether a metric is one of time or memory, which no two runs share."""
    return key in ("seconds", "peak_memory_mb") or key.startswith("time/")


def run_values(folder):
    """Return a run's metrics, completions, predictions and exported tensors as texts, equal only for equal bits."""
    import torch
    from safetensors.torch import load_file

    values = {}
    for path in sorted(folder.glob("*.jsonl")):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            for key, value in json.loads(line).items():
                if not is_measurement(key):
                    values[f"{path.name}, line {number}, {key}"] = repr(value)
    for path in sorted(folder.glob("model/*.safetensors")):
        for name, tensor in load_file(path).items():
            digest = hashlib.sha256(tensor.flatten().view(torch.uint8).numpy()).hexdigest()[:16]
            values[f"{path.name}, {name}"] = f"{tensor.dtype} {list(tensor.shape)} {digest}"
    return values


def train(name, sections):
    """Train the default recipe with `sections` merged in, and return the run's values."""
    import treadle

    recipe = {key: DEFAULTS.get(key, {}) | sections.get(key, {}) for key in DEFAULTS | sections}
    return run_values(treadle.train(recipe, {"output.dir": f"runs/{name}"}).folder)


def generate(temperature):
    """Return a tiny model's answer to each prompt."""
    import torch

    import treadle

    torch.manual_seed(0)  # `generate` draws its seeds from torch's generator
    ask = partial(treadle.generate, "./llama", max_tokens=24, temperature=temperature, precision="fp32")
    return {prompt: repr(ask(prompt)) for prompt in PROMPTS}


def quickstart():
    """Do what `scripts/quickstart.sh` does, and return the run's values and the answers before and after."""
    import treadle

    prompt = "Please put aside 14 skeins of turquoise cashmere for me."
    before = treadle.generate("HuggingFaceTB/SmolLM2-135M-Instruct", prompt, max_tokens=40)
    overrides = {"output.dir": "runs/quickstart", "data.cache": "cache"}
    folder = treadle.train(ROOT / "examples/quickstart/recipe.yaml", overrides).folder
    after = treadle.generate(folder, prompt, max_tokens=40)
    return run_values(folder) | {"answer before": repr(before), "answer after": repr(after)}


TINY_JOBS = {name: partial(train, name, sections) for name, sections in RECIPES.items()}
TINY_JOBS["generate_greedy"] = partial(generate, 0.0)
TINY_JOBS["generate_sampled"] = partial(generate, 1.0)
JOBS = TINY_JOBS | {"quickstart": quickstart}


def cpu_seconds():
    """Return the processor time of this process and of its children that have ended."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def record_of(job):
    """Run a job, and return its values or its traceback, with its times."""
    began = time.perf_counter()
    cpu_began = cpu_seconds()
    try:
        record = {"values": job()}
    except Exception:
        record = {"error": traceback.format_exc()}
    return record | {"seconds": time.perf_counter() - began, "cpu_seconds": cpu_seconds() - cpu_began}


def main():
    import treadle

    if not Path(treadle.__file__).is_relative_to(os.environ["PYTHONPATH"]):
        sys.exit(f"treadle was imported from {treadle.__file__}, not from PYTHONPATH")
    write_inputs()
    train("warm_up", {"lora": LORA, "train": {"steps": 1}})  # so that no job's time includes the imports
    records = {name: record_of(JOBS[name]) for name in sys.argv[1:]}
    Path("records.json").write_text(json.dumps(records))


if __name__ == "__main__":
    main()
