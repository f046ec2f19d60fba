"""Run the GPU tests and benchmarks, in parts of under nine minutes, and merge their results into one JSON file."""

import argparse
import os
import signal
import sys
from pathlib import Path

from gpu import summary
from gpu.parts import PARTS, selected
from gpu.results import Results
from gpu.runner import Runner


def parse_arguments():
    parser = argparse.ArgumentParser(prog="benchmarks/gpu.sh", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}, or a job; by default all parts")
    parser.add_argument("--list", action="store_true", help="show the parts and their jobs, and run nothing")
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"), help="the file to merge the results into")
    parser.add_argument("--merge", type=Path, action="append", default=[], help="take in another such file first")
    parser.add_argument("--show", action="store_true", help="show the results so far, and run nothing")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU with toy models, to try the scripts")
    args = parser.parse_args()
    try:
        parts = selected(args.names)
        results = None if args.list else Results(args.out, args.rehearse, args.merge)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return args, parts, results


def main():
    args, parts, results = parse_arguments()
    if args.list:
        for name, jobs in parts.items():
            print(f"{name}: {', '.join(job.name for job in jobs)}")
        return 0
    if args.show:
        print(summary.describe(results.data, results.jobs))
        return 0

    if args.rehearse:
        os.environ["TORCH_COMPILE_DISABLE"] = "1"  # generating a CPU's code takes minutes, and shows nothing of a GPU
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the running job is ended too
    with Runner(results, args.rehearse) as runner:
        try:
            for name, jobs in parts.items():
                if not runner.run_part(name, jobs):
                    break
        finally:
            print(f"\n{summary.describe(results.data, runner.started)}\n\nAll of it is in {args.out}")
    return int(any(results.went_wrong(name) for name in runner.started))


if __name__ == "__main__":
    sys.exit(main())
