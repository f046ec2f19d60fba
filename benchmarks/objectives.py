"""DPO beside TRL's, and how ASFT's memory grows with the tokens. Linux, an idle CPU."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from job import MODEL, treadle_runner, treadle_timing
from turns import Runner, race

PAIRS, WORDS = 8, 60  # in a step; in a prompt, and in each answer


def write_job(folder, rows, **recipe):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "job.yaml").write_text(json.dumps({"data": {"train": "rows.jsonl", "shuffle": False}, **recipe}))
    return folder / "job.yaml"


def dpo(folder, args):
    """The prompt and both answers are stretches of GSM8K's text with as many words."""
    lines = Path(args.data).read_text(encoding="utf-8").splitlines()
    words = (word for line in lines for word in json.loads(line)["question"].split())
    rows = [
        {
            name: "".join(f" {word}" for word in itertools.islice(words, WORDS))
            for name in ("prompt", "chosen", "rejected")
        }
        for _ in range(args.steps * PAIRS)
    ]
    settings = {"objective": {"name": "dpo"}, "optimizer": {"lr": 1e-6, "schedule": "linear"}, "batch": {"rows": PAIRS}}
    job = write_job(folder, rows, model={"name": args.model}, train={"device": "cpu"}, **settings)
    command = [sys.executable, Path(__file__).with_name("trl_dpo.py"), args.model, folder / "rows.jsonl"]
    command += ["--steps", args.steps, "--pairs", PAIRS, "--precision", args.precision]
    ours, rivals = (
        treadle_runner(job, folder / "run"),
        {n: Runner([*command, "--micro-batch", n]) for n in args.micro_batches},
    )
    race([ours, *rivals.values()], args.steps)

    def show(label, runner, losses):
        seconds, losses = sum(runner.seconds[1:]) / (args.steps - 1), " ".join(f"{loss:.4f}" for loss in losses)
        print(f"{label:24}{seconds:6.1f} s a step {runner.peak_mb:7.0f} MB  losses {losses}")
        return seconds

    mine = show("treadle", ours, treadle_timing(ours, folder / "run")[0].losses)
    best = min(show(f"TRL, micro-batch {n}", r, json.loads(r.output.splitlines()[-1])) for n, r in rivals.items())
    print(f"Against TRL's best: {best / mine:.2f} times")


def asft(folder, args):
    """One pack of 2,048 tokens, with more and more of them supervised. The model's own activations stay the same."""
    for targets in (256, 1024, 2040):
        rows = [
            {
                "input_ids": [*range(100, 356)],
                "labels": [-100] * (256 - targets // 8) + [*range(356 - targets // 8, 356)],
            }
        ] * 8
        sections = {"objective": {"name": "asft"}, "batch": {"micro_tokens": 2048}, "train": {"device": "cpu"}}
        job, out = write_job(folder, rows, model={"name": args.model}, **sections), folder / str(targets)
        subprocess.check_output(list(map(str, treadle_runner(job, out).command)))
        row = json.loads((out / "metrics.jsonl").read_text())
        print(f"ASFT on {row['trained_tokens']:5} targets: {row['peak_memory_mb']:6.0f} MB")


def main():
    parts = {"dpo": dpo, "asft": asft}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2], help="TRL's settings to try")
    parser.add_argument("--precision", default="fp32", help="TRL's; give bf16 where the processor has it")
    args = parser.parse_args()
    for part in [args.only] if args.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder), args)


if __name__ == "__main__":
    main()
