"""What `treadle plan` predicts, against the peak that a two-step run of the same recipe reports. Linux, CPU."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
CLUSTER = Path(__file__).parents[1] / "examples" / "cluster"
LIMIT = 0.15

# Random models with SmolLM2's tokenizer. Their tensors outweigh the interpreter at little arithmetic.
SHAPE = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
COMMON = {"vocab_size": 49152, "num_key_value_heads": 2, "max_position_embeddings": 8192, "eos_token_id": 2}
MADE = {
    "deep": dict(zip(SHAPE, ("llama", 128, 768, 32, 2), strict=True)) | {"tie_word_embeddings": True},
    "wide": dict(zip(SHAPE, ("qwen3", 768, 3072, 6, 6), strict=True)),
    "mixture": dict(zip(SHAPE, ("qwen3_moe", 256, 512, 8, 4), strict=True))
    | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384},
}
LEAN = "parallel.reshard_after_forward=true parallel.reduce_every=pack"
GRPO = "objective={name: grpo, rewards: [REWARD], num_generations: 4, max_completion_length: 8, beta: 0.1}"
# A name, then the model, the kind of rows, their number in a step, their length, and overrides.
CASES = {
    "full": (MODEL, "text", 3, 250, []),
    "lora": (MODEL, "text", 1, 1024, ["lora={}"]),
    "long": ("deep", "text", 1, 4096, []),
    "selective": ("deep", "text", 1, 4096, ["train.recompute=selective", "lora={}"]),
    "recomputed": ("deep", "text", 1, 4096, ["train.recompute=full"]),
    "shard": ("wide", "text", 4, 128, ["parallel.shard=2", "batch.micro_tokens=128", *LEAN.split()]),
    "expert": ("mixture", "text", 4, 512, ["parallel.shard=2", "parallel.expert=2"]),
    "tensor": ("wide", "text", 2, 128, ["parallel.tensor=2", "batch.micro_tokens=128"]),
    "pipeline": ("deep", "text", 4, 1024, ["parallel.pipeline=2"]),
    "sequence": ("deep", "text", 1, 4096, ["parallel.sequence=2"]),
    "qlora": (MODEL, "text", 1, 512, ["lora={quantize: nf4}"]),
    "8-bit": ("wide", "text", 1, 64, ["optimizer.bits=8"]),
    "muon": ("mixture", "text", 1, 512, ["optimizer.name=muon"]),
    "dpo": ("wide", "pairs", 1, 128, ["objective.name=dpo"]),
    "grpo": ("wide", "prompts", 2, 64, [GRPO]),
    "vision": (VISION, "pictures", 1, 16, ["media.processor={do_image_splitting: false}"]),
}


def treadle(*arguments):
    command, env = [sys.executable, "-m", "treadle", *map(str, arguments)], os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout


def model_folder(name, folder):
    """Made here, so that making it is no part of a run's peak."""
    if name in MADE and not (folder / name).exists():
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        AutoModelForCausalLM.from_config(AutoConfig.for_model(**COMMON | MADE[name])).save_pretrained(folder / name)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / name)
    return str(folder / name) if name in MADE else name


def row_of(kind, length, random, folder):
    def words(count):
        return " ".join(random.choice(["one", "two", "three", "four"], count))

    if kind == "text":
        tokens = random.integers(20, 49152, length).tolist()
        return {"input_ids": tokens, "labels": [-100] * (length // 2) + tokens[length // 2 :]}
    if kind == "pairs":
        return {"prompt": words(length // 2), "chosen": words(length // 2), "rejected": words(length // 2)}
    if kind == "prompts":
        return {"prompt": words(length)}
    from PIL import Image

    picture = folder / f"{random.integers(2**30)}.png"
    Image.fromarray(random.integers(0, 256, (64, 64, 3), dtype=np.uint8)).save(picture)
    turns = [{"role": "user", "content": "<image>What is it?"}, {"role": "assistant", "content": words(length)}]
    return {"messages": turns, "images": [str(picture)]}


def write_recipe(name, folder, precision):
    (model, kind, rows, length, overrides), random = CASES[name], np.random.default_rng(0)
    data, recipe, reward = folder / f"{name}.jsonl", folder / f"{name}.yaml", folder / "reward.py"
    data.write_text("".join(json.dumps(row_of(kind, length, random, folder)) + "\n" for _ in range(2 * rows)))
    reward.write_text("def length(completions, **_):\n    return [len(str(one)) for one in completions]\n")
    settings = {
        "model": {"name": model_folder(model, folder)},
        "data": {"train": str(data), "max_length": 8192},
        "batch": {"rows": rows},
        "train": {"steps": 2, "device": "cpu", "precision": precision},
        "output": {"dir": str(folder / f"run-{name}")},
    }
    recipe.write_text(json.dumps(settings))
    return [recipe, *(override.replace("REWARD", f"{reward}:length") for override in overrides)]


def measured(name, arguments, folder):
    if not (kept := folder / f"{name}.metrics.jsonl").exists():
        treadle("train", *arguments)
        (folder / f"run-{name}" / "metrics.jsonl").rename(kept)
        shutil.rmtree(folder / f"run-{name}")
    return max(json.loads(line)["peak_memory_mb"] for line in kept.read_text().splitlines())


def time_large():
    """From their published sizes, with neither weights nor a tokenizer."""
    for name, processes in (("llama-8b", 8), ("qwen3-30b-moe", 64)):
        model, start = f"model.name={CLUSTER / 'configs' / name}", time.perf_counter()
        layout = f"parallel={{processes: {processes}}}"
        found = json.loads(treadle("plan", CLUSTER / f"{name}.yaml", model, layout, "--memory=80", "--json"))
        print(f"{name} on {processes}: {found['peak_memory_mb']:,.0f} MB, in {time.perf_counter() - start:.0f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} and large; by default all")
    parser.add_argument("--keep", type=Path, help="a folder in which the measurements stay, and are used again")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    args, errors = parser.parse_args(), [0.0]
    with tempfile.TemporaryDirectory() as temporary:
        (folder := (args.keep or Path(temporary)).absolute() / args.precision).mkdir(parents=True, exist_ok=True)
        print(f"{'MB':<12}{'planned':>9}{'measured':>10}{'error':>8}")
        for name in args.cases or [*CASES, "large"]:
            if name == "large":
                time_large()
                continue
            arguments = write_recipe(name, folder, args.precision)
            peak = measured(name, arguments, folder)
            planned = json.loads(treadle("plan", *arguments, "--json"))["peak_memory_mb"]
            errors.append(planned / peak - 1)
            print(f"{name:<12}{planned:9,.0f}{peak:10,.0f}{errors[-1]:+8.1%}", flush=True)
    sys.exit(int(max(map(abs, errors)) > LIMIT))


if __name__ == "__main__":
    main()
