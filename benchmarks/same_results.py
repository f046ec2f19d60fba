"""Check that this source tree gives the same results as another, to the bit, and time each job on both.

    python benchmarks/same_results.py main                   # every tiny job, against a git revision
    python benchmarks/same_results.py ../old dpo grpo        # two jobs, against a folder that holds src/
    python benchmarks/same_results.py main quickstart        # the README's quick start, on the real model

It compares every metric but those of time and memory, the logged completions, the predictions and the exported
tensors. Each tree runs all its jobs in one process, through the public API. The exit status is 1 if anything differs.
"""

import argparse
import hashlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from same_results_jobs import JOBS, TINY_JOBS

ROOT = Path(__file__).resolve().parents[1]
JOBS_SCRIPT = Path(__file__).with_name("same_results_jobs.py").resolve()
DIFFERENCES_SHOWN = 5


def source_of(tree, scratch):
    """Return the `src` folder of `tree`, which is a folder or a git revision."""
    if Path(tree, "src", "treadle").is_dir():
        return Path(tree, "src").resolve()
    archive = subprocess.run(["git", "-C", ROOT, "archive", tree, "src"], stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"{tree} is neither a git revision nor a folder that holds src/treadle")
    subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
    return scratch / "src"


def cache_key(source):
    """Return a digest of the source, the jobs, the main libraries' versions, the host and the thread count."""
    digest = hashlib.sha256(JOBS_SCRIPT.read_bytes())
    for path in sorted(source.glob("treadle/**/*")):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(path.read_bytes())
    versions = [importlib.metadata.version(name) for name in ("torch", "transformers", "peft")]
    digest.update(repr([versions, platform.node(), os.environ.get("OMP_NUM_THREADS")]).encode())
    return digest.hexdigest()[:16]


def run_jobs(source, names):
    """Run the jobs in one process that imports treadle from `source`, and return each one's record by name."""
    if not names:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPATH": str(source)}
        command = [sys.executable, JOBS_SCRIPT, *names]
        process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"The jobs could not run on {source}:\n{process.stderr}")
        return json.loads(Path(folder, "records.json").read_text())


def cached_jobs(source, names, cache):
    """Return what `run_jobs` would, but run only the jobs that have no record in the folder `cache`."""
    folder = cache / cache_key(source)
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"{name}.json" for name in names}
    records = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    for name, record in run_jobs(source, [name for name in names if name not in records]).items():
        records[name] = record
        if "error" not in record:
            paths[name].write_text(json.dumps(record))
    return records


def differences(old, new):
    """Return a line for each value on which two records of one job disagree, or for each tree on which it failed."""
    records = {"other": old, "this": new}
    errors = [f"failed on {tree} tree:\n{record['error']}" for tree, record in records.items() if "error" in record]
    if errors:
        return errors
    lines = []
    for key in old["values"] | new["values"]:
        before = old["values"].get(key, "nothing")
        after = new["values"].get(key, "nothing")
        if before != after:
            lines.append(f"{key}: was {before}, is {after}")
    return lines


def report(old, new):
    """Print a line for each job, then its first differences. Return whether all jobs agree."""
    print(
        f"{'job':<18}{'values':>7}  {'result':<9}{'seconds: other':>15}{'this':>7}{'CPU seconds: other':>21}{'this':>7}"
    )
    agree = True
    for name, after in new.items():
        before = old[name]
        lines = differences(before, after)
        verdict = "DIFFERS" if lines else "same"
        wall = f"{before['seconds']:>15.2f}{after['seconds']:>7.2f}"
        cpu = f"{before['cpu_seconds']:>21.2f}{after['cpu_seconds']:>7.2f}"
        print(f"{name:<18}{len(after.get('values', ())):>7}  {verdict:<9}{wall}{cpu}")
        for line in lines[:DIFFERENCES_SHOWN]:
            print(f"    {line}")
        if len(lines) > DIFFERENCES_SHOWN:
            print(f"    and {len(lines) - DIFFERENCES_SHOWN} more")
        agree = agree and not lines
    return agree


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", help="a git revision, or a folder that holds src/")
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)}; by default all but quickstart")
    parser.add_argument("--cache", type=Path, help="keep the other tree's results and times here, and reuse them")
    args = parser.parse_intermixed_args()
    names = args.jobs or list(TINY_JOBS)
    for name in names:
        if name not in JOBS:
            parser.error(f"there is no job {name}; choose from {', '.join(JOBS)}")

    with tempfile.TemporaryDirectory() as scratch:
        other = source_of(args.other, Path(scratch))
        old = cached_jobs(other, names, args.cache) if args.cache else run_jobs(other, names)
    new = run_jobs(ROOT / "src", names)
    sys.exit(0 if report(old, new) else 1)


if __name__ == "__main__":
    main()
