"""The reference job: the rows of a GSM8K file in order, 16 a step, AdamW at 1e-4, loss on the answer."""

import itertools
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from turns import Runner

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 16
LR = 1e-4
WARM_UP = 1  # steps left out of every rate
LORA = {"rank": 16, "alpha": 32}  # on every linear layer


@dataclass(frozen=True)
class Timing:
    tokens: list[int]
    seconds: list[float]  # of each step; the first counts from the start of the process
    losses: list[float]
    peak_mb: float

    @property
    def rate(self):
        return sum(self.tokens[WARM_UP:]) / sum(self.seconds[WARM_UP:])


def compare(ours, rivals):
    print(f"{'':36}{'tokens/s':>9}{'peak MB':>9}{'first step':>12}  losses")
    for label, timing in {"treadle": ours, **rivals}.items():
        assert timing.tokens == ours.tokens, "the two sides trained on different tokens"
        losses = " ".join(f"{loss:.4f}" for loss in timing.losses)
        print(f"{label:36}{timing.rate:9.1f}{timing.peak_mb:9.0f}{timing.seconds[0]:11.1f}s  {losses}")
    best = max(rivals.values(), key=lambda timing: timing.rate)
    by_step = " ".join(f"{theirs / mine:.2f}" for mine, theirs in zip(ours.seconds, best.seconds, strict=True))
    print(f"The best rival's time over treadle's, step by step: {by_step}")
    print(f"Against it: {ours.rate / best.rate:.2f} times the speed, {ours.peak_mb / best.peak_mb:.0%} of the memory")


def with_system_prompt(rows, model):
    """All have the same 500 tokens of GSM8K's text first, and then about 100 of their own."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))

    def cut(text, count):
        return tokenizer.decode(tokenizer.encode(text * 9).ids[:count]).strip()

    system = cut(" ".join(row["question"] for row in rows), 492)  # the template adds eight
    return [{"system": system, "question": cut(r["question"], 42), "answer": cut(r["answer"], 50)} for r in rows]


def write_job(folder, model, data, steps, system=False):
    """Both sides get a file of just the rows that they train on. Returns it, and treadle's recipe."""
    with Path(data).open(encoding="utf-8") as file:
        rows = list(map(json.loads, itertools.islice(file, steps * ROWS)))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, with_system_prompt(rows, model) if system else rows)))
    columns = {"user": "question", "assistant": "answer"} | ({"system": "system"} if system else {})
    recipe = {
        "model": {"name": model},
        "data": {"train": "rows.jsonl", "columns": columns, "shuffle": False},
        "optimizer": {"lr": LR},
        "batch": {"rows": ROWS},
        "train": {"steps": steps, "device": "cpu"},
    }
    (folder / "job.yaml").write_text(json.dumps(recipe))
    return folder / "rows.jsonl", folder / "job.yaml"


def treadle_runner(recipe, out, *overrides, env=None):
    return Runner([sys.executable, "-m", "treadle", "train", recipe, f"output.dir={out}", *overrides], env or {})


def treadle_timing(runner, out):
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return Timing([r["tokens"] for r in rows], runner.seconds, [r["loss"] for r in rows], runner.peak_mb), rows
