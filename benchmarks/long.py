"""The memory that one long sample takes beyond weights, gradients and optimizer state, beside TRL.

Both checkpoint each layer's activations. The figure is a step's peak less the peak with a sample of 64 tokens. The
second step counts, since it has the optimizer state.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from job import MODEL, treadle_runner
from turns import Runner, race

SHORT = 64


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 4096, 8192], help="TRL runs only the last")
    args = parser.parse_args()

    def peak(side, length):
        with tempfile.TemporaryDirectory() as name:
            rows = (json.dumps({"input_ids": list(range(100, 100 + size))}) for size in (SHORT, length))
            Path(name, "rows.jsonl").write_text("\n".join(rows))
            data = {"train": "rows.jsonl", "shuffle": False, "max_length": length}
            job = {"model": {"name": args.model}, "data": data, "batch": {"rows": 1}}
            Path(name, "job.yaml").write_text(json.dumps(job | {"train": {"recompute": "full", "device": "cpu"}}))
            theirs = [sys.executable, Path(__file__).with_name("trl_sft.py"), args.model, f"{name}/rows.jsonl"]
            theirs += ["--steps", 2, "--rows", 1, "--micro-batch", 1, "--precision", precision, "--recompute"]
            runner = Runner(theirs) if side == "TRL" else treadle_runner(f"{name}/job.yaml", f"{name}/run")
            race([runner], 2)
            return runner.peak_mb

    peak_of = [sys.executable, Path(__file__).with_name("gemm_peak.py")]
    precision, beyond = "bf16" if json.loads(subprocess.check_output(peak_of))["bf16"] else "fp32", {}
    for side, lengths in (("treadle", args.lengths), ("TRL", args.lengths[-1:])):
        base = peak(side, SHORT)
        for length in lengths:
            beyond[side] = peak(side, length) - base
            print(f"{side:8}{length:6,} tokens: {beyond[side]:6.0f} MB beyond {base:.0f}", flush=True)
    print(f"Against TRL: {beyond['treadle'] / beyond['TRL']:.0%}")


if __name__ == "__main__":
    main()
