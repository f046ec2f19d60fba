"""GRPO on the reference RL job: beside TRL, the sampler beside `generate`, and staleness 1 beside 0. An idle CPU."""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from job import MODEL, treadle_runner, treadle_timing
from rl_job import GROUP, NEW_TOKENS, PROMPTS
from turns import Runner, race

HERE = Path(__file__).absolute().parent


def write_recipe(folder, args, steps, staleness=0, sleep=0):
    with Path(args.data).open(encoding="utf-8") as file:
        (folder / "rows.jsonl").write_text("".join(itertools.islice(file, steps * PROMPTS)), encoding="utf-8")
    reward = {"function": f"{HERE}/rl_job.py:checksum", "args": {"seconds": sleep}}
    sizes = {"num_generations": GROUP, "max_completion_length": NEW_TOKENS, "max_staleness": staleness}
    recipe = {
        "model": {"name": args.model},
        "data": {"train": "rows.jsonl", "columns": {"user": "question"}, "shuffle": False},
        "objective": {"name": "grpo", "rewards": [reward], **sizes},
        "batch": {"rows": PROMPTS},
        "train": {"steps": steps, "device": "cpu"},
    }
    (folder / "job.yaml").write_text(json.dumps(recipe))
    return folder / "job.yaml"


def against_trl(folder, args):
    """Completion tokens per second of whole steps, without the first."""
    ours = treadle_runner(write_recipe(folder, args, args.steps), folder / "run")
    command = [sys.executable, HERE / "trl_grpo.py", args.model, folder / "rows.jsonl", "--steps", args.steps]
    rivals = {
        size: Runner([*command, "--micro-batch", size, "--precision", args.precision]) for size in args.micro_batches
    }
    race([ours, *rivals.values()], args.steps)

    def show(label, runner, rows):
        rate = PROMPTS * GROUP * sum(row["completions/mean_length"] for row in rows[1:]) / sum(runner.seconds[1:])
        seconds = statistics.mean(runner.seconds[1:])
        print(f"{label:24}{rate:7.1f} completion tokens/s, {seconds:6.1f} s a step, {runner.peak_mb:6.0f} MB")
        return rate

    rate = show("treadle", ours, treadle_timing(ours, folder / "run")[1])
    best = max(show(f"TRL, micro-batch {size}", r, json.loads(r.output.splitlines()[-1])) for size, r in rivals.items())
    print(f"Against TRL's best: {rate / best:.2f} times")


def against_generate(folder, args):
    import torch
    from transformers import AutoModelForCausalLM

    from treadle.sampling.prompted_model import PromptedModel
    from treadle.sampling.sampler import Request, complete

    loaded = PromptedModel(args.model, False, device="cpu")
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(args.model, dtype=loaded.dtype), loaded.encoder.tokenizer
    with Path(args.data).open(encoding="utf-8") as file:
        chats = [
            [{"role": "user", "content": json.loads(line)["question"]}] for line in itertools.islice(file, PROMPTS)
        ]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    engine = loaded.engine(PROMPTS * GROUP, max(map(len, prompts)) + NEW_TOKENS)

    def ours():
        engine.clear_prefix_cache()  # or the second round would not read its prompts
        requests = [
            Request(prompt, NEW_TOKENS, GROUP * index, GROUP, stop_ids=loaded.encoder.stop_ids)
            for index, prompt in enumerate(prompts)
        ]
        groups = complete(engine, requests)
        return sum(len(completion.tokens) for group in groups for completion in group)

    def theirs():
        batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP, "max_new_tokens": NEW_TOKENS}
        stops = torch.isin(
            stock.generate(**batch, **options)[:, batch["input_ids"].shape[1] :], torch.tensor(loaded.encoder.stop_ids)
        )
        return int((stops.cumsum(1) - stops.long() == 0).sum())

    rates = {ours: [], theirs: []}
    for sampler in [ours, theirs] * 2:
        began = time.perf_counter()
        rates[sampler].append(sampler() / (time.perf_counter() - began))
    for mine, other in zip(*rates.values(), strict=True):
        print(f"The sampler makes {mine:.1f} tokens/s, and generate {other:.1f}: {mine / other:.2f} times")


def against_synchronous(folder, args):
    """One after the other, since a sleep goes on while a process is paused."""

    def step(staleness, sleep, steps):
        out = folder / f"run-{staleness}-{sleep}"
        command = treadle_runner(write_recipe(folder, args, steps, staleness, sleep), out).command
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        return statistics.mean(row["seconds"] for row in rows[1 : steps - staleness])  # the last have nothing to sample

    rest = step(0, 0, 2)
    waiting, overlapping = step(0, rest, 2), step(1, rest, 5)
    print(f"A step takes {rest:.1f} s. With a reward that sleeps as long: {waiting:.1f} s at staleness 0, and")
    print(f"{overlapping:.1f} s at staleness 1: {waiting / overlapping:.2f} times")


def main():
    parts = {"trl": against_trl, "staleness": against_synchronous, "sampler": against_generate}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[2, 4], help="TRL's settings to try")
    parser.add_argument("--precision", default="fp32", help="TRL's; give bf16 where the processor has it")
    args = parser.parse_args()
    for part in [args.only] if args.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder), args)


if __name__ == "__main__":
    main()
