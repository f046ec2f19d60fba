"""Preparing chat rows: beside TRL on the same cores, at ten times the rows, and from the cache. Linux, an idle machine.

Each figure comes from a process of its own, and leaves out its imports.
"""

import argparse
import itertools
import json
import os
import random
import sys
import tempfile
from pathlib import Path

from job import MODEL
from turns import Runner, race

CORES = len(os.sched_getaffinity(0))


def write_rows(path, data, count):
    """GSM8K's rows as chats, over and over. Each pass has other numbers in it."""
    rows = [json.loads(line) for line in Path(data).read_text(encoding="utf-8").splitlines()]
    with path.open("w", encoding="utf-8") as file:
        for number, row in zip(range(count), itertools.cycle(rows)):
            digits = str.maketrans("0123456789", "".join(random.Random(number // len(rows)).sample("0123456789", 10)))
            turns = ("user", row["question"].translate(digits)), ("assistant", row["answer"].translate(digits))
            print(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=file)
    return path


def ours(rows, cache):
    from transformers import AutoTokenizer, LlamaConfig  # noqa: F401

    import treadle
    from treadle.training.inputs.run_data import RunData

    recipe = {"model": {"name": MODEL}, "data": {"train": rows, "cache": cache}, "batch": {"tokens": 4096}}
    recipe = treadle.load_recipe(recipe)
    print("step 1", flush=True)
    source = RunData.read(recipe).source(recipe)
    print("step 2", flush=True)
    tokens = int(source.lengths.sum())
    return {"tokens": tokens, "full": tokens / (source.total * 4096)}


def theirs(rows, cache, processes):
    import datasets
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, num_hidden_layers=1))
    config = SFTConfig(cache, use_cpu=True, bf16=False, report_to=[], dataset_num_proc=int(processes) or None)
    print("step 1", flush=True)
    data = datasets.Dataset.from_json(rows, cache_dir=cache)
    trainer = SFTTrainer(model, config, train_dataset=data, processing_class=AutoTokenizer.from_pretrained(MODEL))
    print("step 2", flush=True)
    return {"tokens": sum(map(len, trainer.train_dataset["input_ids"]))}


def measured(sides):
    """They take turns. A side's first step is its imports, and its second the work."""
    runners = {label: Runner([sys.executable, __file__, "--side", *arguments]) for label, arguments in sides.items()}
    race(list(runners.values()), 2)
    for label, r in runners.items():
        print(f"{label:32}{r.seconds[1]:8.2f} s after {r.seconds[0]:4.1f} s of imports{r.peak_mb:6.0f} MB", flush=True)
    return [r.result | {"seconds": r.seconds[1], "peak": r.peak_mb} for r in runners.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--rows", type=int, default=75_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        few, many = (write_rows(Path(name, f"{n}.jsonl"), args.data, n) for n in (args.rows, 10 * args.rows))
        rivals = {f"TRL, {n or 'no'} extra processes": ("theirs", few, f"{name}/{n}", n) for n in (CORES, 0)}
        first, *rivals = measured({f"treadle, {args.rows:,} rows": ("ours", few, name)} | rivals)
        assert all(rival["tokens"] == first["tokens"] for rival in rivals), "the two sides made different tokens"
        measured({"treadle, from the cache": ("ours", few, name)})
        (large,) = measured({f"treadle, {10 * args.rows:,} rows": ("ours", many, name)})
        measured({"treadle, those from the cache": ("ours", many, name)})
    print(f"Against TRL's best: {min(r['seconds'] for r in rivals) / first['seconds']:.2f} times the speed")
    print(f"Ten times the rows: {large['seconds'] / first['seconds']:.1f} times as long, ", end="")
    print(f"in {large['peak'] / first['peak']:.0%} of the memory")
    print(f"Steps of 4,096 tokens are {first['full']:.1%} full")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        main()
