"""How far the held-out loss falls with bf16 weights and in fp32, at a rate far below bf16's spacing."""

import argparse
import contextlib
import io
import json
from pathlib import Path
from unittest import mock

import torch

import treadle
from treadle.kernels.rounding_noise import RoundingNoise

ROWS = Path(__file__).parents[1] / "examples/quickstart"
RUNS = {
    "fp32": ["train.precision=fp32"],
    "mixed": ["train.precision=bf16"],
    "bf16": ["train.weights=bf16"],
    "8-bit": ["train.weights=bf16", "optimizer.bits=8"],
    "nearest": ["train.weights=bf16", "kernels.optimizer=reference"],
}


def read(name):
    return [json.loads(line) for line in (ROWS / name).read_text(encoding="utf-8").splitlines()]


def half_of_the_spacing(self, rows, columns, device):
    """Noise that makes the rounding go to the nearest value, as torch's optimizers do on bf16 weights."""
    return torch.full((rows.stop - rows.start, columns), 2**15, dtype=torch.int32, device=device)


def losses(args, overrides):
    """Return the held-out loss before and after the steps."""
    recipe = {"model": {"name": args.model}, "optimizer": {"lr": args.lr}}
    rows = read("train.jsonl")
    held_out = read("eval.jsonl")
    with contextlib.redirect_stdout(io.StringIO()), treadle.Trainer(recipe, overrides) as trainer:
        before = trainer.evaluate(held_out)["loss"]
        for step in range(args.steps):
            first = step * args.rows % len(rows)
            trainer.forward_backward(rows[first : first + args.rows])
            trainer.optim_step()
        return before, trainer.evaluate(held_out)["loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rows", type=int, default=4, help="in a step")
    args = parser.parse_args()
    for name in args.runs:
        with (
            mock.patch.object(RoundingNoise, "bits", half_of_the_spacing)
            if name == "nearest"
            else contextlib.nullcontext()
        ):
            before, after = losses(args, RUNS[name])
        print(f"{name}: {before:.4f} to {after:.4f}, a fall of {before - after:.4f}", flush=True)


if __name__ == "__main__":
    main()
