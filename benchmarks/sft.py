"""treadle with its default speed settings beside TRL at its best, on the reference job. Linux, CPU, an idle machine."""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from job import MODEL, WARM_UP, Timing, treadle_runner, treadle_timing, write_job
from turns import Runner, race

# Run apart, so that this process stays small: a child's peak memory starts from its parent's.
SIZES = """
import json, sys
from transformers import AutoConfig
from treadle.models.stock import layers_of, skeleton
model = skeleton(AutoConfig.from_pretrained(sys.argv[1]), False)
body = sum(weight.numel() for weight in layers_of(model).parameters() if weight.ndim == 2)
print(json.dumps({"body": body, "head": model.get_output_embeddings().weight.numel()}))
"""


def result_of(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def trl_runner(model, rows, steps, micro_batch, precision):
    options = ["--steps", steps, "--micro-batch", micro_batch, "--precision", precision]
    return Runner([sys.executable, Path(__file__).with_name("trl_sft.py"), model, rows, *options])


def trl_timing(runner):
    found = json.loads(runner.output.splitlines()[-1])
    return Timing(found["tokens"], runner.seconds, found["losses"], runner.peak_mb)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2], help="TRL's settings to try")
    parser.add_argument("--precisions", nargs="+", help="TRL's, of fp32 and bf16; by default treadle's")
    args = parser.parse_args()

    machine, sizes = result_of(Path(__file__).with_name("gemm_peak.py")), result_of("-c", SIZES, args.model)
    dtype = "bf16" if machine["bf16"] else "fp32"
    print(f"{machine['processor']}: peak {machine['flops'] / 1e9:.0f} GFLOP/s in {dtype}")
    print(f"{'':32}{'tokens/s':>9}{'peak MB':>9}{'first step':>12}{'of peak':>9}  losses")
    with tempfile.TemporaryDirectory() as name:
        rows, recipe = write_job(Path(name), args.model, args.data, args.steps)
        settings = list(itertools.product(args.micro_batches, args.precisions or [dtype]))
        runners = [treadle_runner(recipe, Path(name) / "run")]
        runners += [trl_runner(args.model, rows, args.steps, *setting) for setting in settings]
        race(runners, args.steps)
        ours, metrics = treadle_timing(runners[0], Path(name) / "run")
        # The job needs 6 operations a weight, for each token in the body and each target in the head.
        share = statistics.mean(row["trained_tokens"] / row["tokens"] for row in metrics[WARM_UP:])
        needed = 6 * (sizes["body"] + share * sizes["head"])

        def show(label, timing):
            figures = f"{timing.rate:9.1f}{timing.peak_mb:9.0f}{timing.seconds[0]:11.1f}s"
            losses = " ".join(f"{loss:.4f}" for loss in timing.losses)
            print(f"{label:32}{figures}{timing.rate * needed / machine['flops']:9.0%}  {losses}", flush=True)

        show(f"treadle, {dtype}", ours)
        rivals = [trl_timing(runner) for runner in runners[1:]]
        for (size, precision), rival in zip(settings, rivals, strict=True):
            assert rival.tokens == ours.tokens, "the two sides trained on different tokens"
            show(f"TRL, {precision}, micro-batch {size}", rival)
    best = max(rivals, key=lambda timing: timing.rate)
    speed, memory = ours.rate / best.rate, ours.peak_mb / best.peak_mb
    by_step = " ".join(f"{theirs / mine:.2f}" for mine, theirs in zip(ours.seconds, best.seconds, strict=True))
    print(f"TRL's best time over treadle's, step by step: {by_step}")
    print(f"Against TRL's best: {speed:.2f} times the speed, {memory:.0%} of the memory")


if __name__ == "__main__":
    main()
