"""The reference job: the rows of a GSM8K file in order, 16 a step, AdamW at 1e-4, loss on the answer."""

import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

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
        return statistics.median(t / s for t, s in list(zip(self.tokens, self.seconds, strict=True))[WARM_UP:])


def peak_memory_mb():
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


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


def run_treadle(recipe, out, *overrides, env=None):
    """Through the command line. Peak memory is the largest process's, over the whole run with its save and export."""
    command = [sys.executable, "-m", "treadle", "train", str(recipe), f"output.dir={out}", *overrides]
    start, first = time.time(), None
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, **(env or {})}) as process:
        for line in process.stdout:
            first = first or (line.startswith("step 1/") and time.time() - start)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    seconds = [first, *(row["seconds"] for row in rows[1:])]
    timing = Timing([r["tokens"] for r in rows], seconds, [r["loss"] for r in rows], usage.ru_maxrss / 1024)
    return timing, rows
