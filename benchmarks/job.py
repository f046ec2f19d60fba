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
WARM_UP = 2  # steps left out of every rate


@dataclass(frozen=True)
class Timing:
    tokens: list[int]
    seconds: list[float]  # of each step; the first counts from the start of the process
    losses: list[float]
    peak_mb: float

    @property
    def rate(self):
        return sum(self.tokens[WARM_UP:]) / sum(self.seconds[WARM_UP:])


def write_job(folder, model, data, steps):
    """Both sides get a file of just the rows that they train on. Returns it, and treadle's recipe."""
    with Path(data).open(encoding="utf-8") as file:
        (folder / "rows.jsonl").write_text("".join(itertools.islice(file, steps * ROWS)), encoding="utf-8")
    recipe = {
        "model": {"name": model},
        "data": {"train": "rows.jsonl", "columns": {"user": "question", "assistant": "answer"}, "shuffle": False},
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
