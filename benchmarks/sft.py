"""treadle with its default speed settings beside TRL at its best, on the reference job. Linux, CPU, an idle machine."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from job import LORA, MODEL, Timing, compare, treadle_runner, treadle_timing, write_job
from turns import Runner, race


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--system", action="store_true", help="rows of 100 tokens after the same 500")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2], help="TRL's settings to try")
    parser.add_argument("--precisions", nargs="+", help="TRL's, of fp32 and bf16; by default treadle's")
    args = parser.parse_args()

    # Run apart, so that this process stays small: a child's peak memory starts from its parent's.
    machine = json.loads(subprocess.check_output([sys.executable, Path(__file__).with_name("gemm_peak.py")]))
    dtype = "bf16" if machine["bf16"] else "fp32"
    print(f"{machine['processor']}: peak {machine['flops'] / 1e9:.0f} GFLOP/s in {dtype}")
    with tempfile.TemporaryDirectory() as name:
        rows, recipe = write_job(Path(name), args.model, args.data, args.steps, args.system)
        runner = treadle_runner(recipe, Path(name, "run"), *[f"lora={json.dumps(LORA)}"] * args.lora)
        theirs = [sys.executable, Path(__file__).with_name("trl_sft.py"), args.model, rows, *["--lora"] * args.lora]
        rivals = {
            f"TRL, {kind}, micro-batch {size}": Runner(
                [*theirs, "--steps", args.steps, "--micro-batch", size, "--precision", kind]
            )
            for size, kind in itertools.product(args.micro_batches, args.precisions or [dtype])
        }
        race([runner, *rivals.values()], args.steps)
        ours = treadle_timing(runner, Path(name, "run"))[0]
    compare(ours, {label: Timing(seconds=r.seconds, peak_mb=r.peak_mb, **r.result) for label, r in rivals.items()})


if __name__ == "__main__":
    main()
