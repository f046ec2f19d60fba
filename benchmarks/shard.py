"""What sharding gives on the reference job: speed at one thread a rank, and memory for each rank. Linux, CPU."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from job import MODEL, treadle_runner, treadle_timing, write_job
from turns import race

# A rank that notes how far its resident memory rises above that of the bare imports, in each phase of a short run.
WATCHED = """
import json, re, sys
from pathlib import Path
import treadle
from treadle.training import policy, rank
from treadle.training.run import setup

def resident(kind):
    return int(re.findall(kind + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[0]) / 1024

def watch(owner, name, label):
    inner = getattr(owner, name)
    def outer(*args, **kwargs):
        if label == "build":
            found["bare"] = resident("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
        result = inner(*args, **kwargs)
        found[label] = resident("VmHWM") - found["bare"]
        if label == "load":
            found["state"] = sum(shard.local.nbytes for shard in args[0].state()) / 2**20
        return result
    setattr(owner, name, outer)

found = {}
watch(setup, "build_policy", "build")
watch(policy.Policy, "load", "load")
watch(rank, "train_steps", "train")
watch(rank, "export_step", "export")
treadle.train(sys.argv[1], sys.argv[2:])
print(json.dumps(found))
"""


def memory(recipe, folder, ranks):
    lean = ["parallel.reshard_after_forward=true", "parallel.reduce_every=pack", "train.steps=1", "batch.rows=1"]

    command = [sys.executable, "-c", WATCHED, str(recipe), f"output.dir={folder}", *lean]
    shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "TREADLE_STORE": f"{folder}.store", "OMP_NUM_THREADS": 1}
    places = [{key: str(value) for key, value in {**shared, "RANK": rank}.items()} for rank in range(ranks)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | place) for place in places]
    found = [json.loads(process.communicate()[0].splitlines()[-1]) for process in processes]
    most = {key: max(each.get(key, 0) for each in found) for key in ("state", "build", "load", "train", "export")}
    return most["state"], max(most["build"], most["load"]), most["train"], most["export"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--only", choices=["speed", "memory"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _, recipe = write_job(folder, args.model, args.data, args.steps)
        if args.only != "memory":
            rates, env = [], {"OMP_NUM_THREADS": "1"}
            runners = {n: treadle_runner(recipe, folder / f"speed-{n}", f"parallel.shard={n}", env=env) for n in (1, 2)}
            race(list(runners.values()), args.steps)
            for ranks, runner in runners.items():
                timing, _ = treadle_timing(runner, folder / f"speed-{ranks}")
                rates.append(timing.rate)
                losses = " ".join(f"{loss:.6f}" for loss in timing.losses)
                print(
                    f"shard {ranks}: {timing.rate:.1f} tokens/s, peak {timing.peak_mb:.0f} MB, losses {losses}",
                    flush=True,
                )
            print(f"Two ranks are {rates[1] / rates[0]:.2f} times as fast as one")
        if args.only != "speed":
            print("MB on the fullest rank:  weights + optimizer   peak loading   peak training   peak exporting")
            for ranks in (1, 2, 4):
                state, load, train, export = memory(recipe, folder / f"memory-{ranks}", ranks)
                print(f"shard {ranks}{state:37.0f}{load:15.0f}{train:16.0f}{export:17.0f}", flush=True)


if __name__ == "__main__":
    main()
