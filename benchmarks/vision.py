"""The job of `examples/vision` beside TRL: its first two epochs, with the towers frozen. Linux, an idle CPU."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from job import Timing, compare, treadle_runner, treadle_timing
from turns import Runner, race

EXAMPLE = Path(__file__).parents[1] / "examples" / "vision"
RECIPE = yaml.safe_load((EXAMPLE / "recipe.yaml").read_text())
EPOCH = 96 // RECIPE["batch"]["rows"]  # steps


def trl(folder, steps, micro_batch):
    import datasets
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTTrainer

    from announce import Announce
    from treadle.parallel.devices import compute_dtype
    from trl_sft import settings

    rows = [
        {
            "images": [f"{folder}/{row['image']}"],
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in map(json.loads, Path(folder, "train.jsonl").read_text().splitlines())
    ]
    model = AutoModelForImageTextToText.from_pretrained(RECIPE["model"]["name"], dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    bf16 = compute_dtype("auto", torch.device("cpu")) == torch.bfloat16
    trainer = SFTTrainer(
        model,
        args=settings(f"{folder}/{micro_batch}", int(steps), int(micro_batch), bf16, RECIPE["batch"]["rows"]),
        train_dataset=datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image())),
        processing_class=AutoProcessor.from_pretrained(RECIPE["model"]["name"], **RECIPE["media"]["processor"]),
        callbacks=[Announce()],
    )
    trainer.train()
    print(json.dumps([entry for entry in trainer.state.log_history if "loss" in entry]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2 * EPOCH)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[4, 8], help="TRL's settings to try")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        subprocess.run([sys.executable, EXAMPLE / "make_rows.py", name], check=True)
        job = {key: RECIPE[key] for key in ("model", "towers", "media", "batch")} | {"optimizer": {"lr": 1e-4}}
        job |= {"data": RECIPE["data"] | {"eval": None, "shuffle": False}, "train": {"steps": args.steps}}
        Path(name, "job.yaml").write_text(json.dumps(job))
        runner = treadle_runner(Path(name, "job.yaml"), Path(name, "run"), "train.device=cpu")
        rivals = {n: Runner([sys.executable, __file__, "--side", name, args.steps, n]) for n in args.micro_batches}
        race([runner, *rivals.values()], args.steps)
        ours = treadle_timing(runner, Path(name, "run"))[0]
    assert all(r.result[-1]["num_tokens"] == sum(ours.tokens) for r in rivals.values()), "the tokens differ"
    losses = {n: [float(entry["loss"]) for entry in r.result] for n, r in rivals.items()}
    compare(
        ours, {f"TRL, micro-batch {n}": Timing(ours.tokens, r.seconds, losses[n], r.peak_mb) for n, r in rivals.items()}
    )
    first = min(sum(r.seconds[1:EPOCH]) for r in rivals.values()) / sum(ours.seconds[1:EPOCH])
    print(f"In the first epoch alone, where no picture comes twice: {first:.2f} times")


if __name__ == "__main__":
    trl(*sys.argv[2:]) if sys.argv[1:2] == ["--side"] else main()
