"""Trains the example once for each seed, and fails unless each run raises the held-out reward by 0.3.

python examples/agents/openai_client/seeds.py 1 2 3
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
LEAST_RISE = 0.3


def train(seed):
    """Return the held-out reward before and after a fresh run."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        command = ["treadle", "train", HERE / "recipe.yaml", f"train.seed={seed}", f"output.dir={run}"]
        subprocess.run([sys.executable, "-m", *command], check=True, stdout=sys.stderr)
        steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    if steps[0]["eval/initial_unscored"] or steps[-1]["eval/pipeline/unscored"]:
        sys.exit(f"seed {seed}: some held-out episodes have no reward")
    return steps[0]["eval/initial_reward"], steps[-1]["eval/reward"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seeds", type=int, nargs="+")
    seeds = parser.parse_args().seeds
    subprocess.run([sys.executable, HERE / "make_rows.py"], check=True)
    failed = []
    for seed in seeds:
        started = time.monotonic()
        before, after = train(seed)
        minutes = (time.monotonic() - started) / 60
        print(f"seed {seed}: before {before:.2f}, after {after:.2f}, {minutes:.1f} minutes", flush=True)
        if not after - before >= LEAST_RISE:
            failed.append(seed)
    if failed:
        sys.exit(f"The reward rose by less than {LEAST_RISE} with the seeds {failed}")


if __name__ == "__main__":
    main()
