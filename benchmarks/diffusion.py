"""Block diffusion on GSM8K's rows, beside a plain loop: whole padded rows, a dense mask and full logits. An idle CPU.

They run one after the other, since the plain loop alone takes about 11 GB.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from job import LR, MODEL

BLOCK = 32


def plain_loop(path):
    """On the noise that treadle draws, so the two losses must agree."""
    import torch
    import torch.nn.functional as F
    from transformers import AutoModelForCausalLM

    import treadle
    from treadle.parallel.devices import compute_dtype, peak_memory_mb
    from treadle.training.inputs.run_data import RunData

    recipe, cpu = treadle.load_recipe(path), torch.device("cpu")
    data, length = RunData.read(recipe), recipe.data.max_length
    model = AutoModelForCausalLM.from_pretrained(recipe.model.name, dtype=torch.float32)
    mean = model.get_input_embeddings().weight.detach().mean(0)
    model.resize_token_embeddings(data.encoder.vocabulary, mean_resizing=False).weight.data[data.encoder.mask] = mean
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=True)
    positions, clean = torch.arange(length).repeat(2), torch.arange(2 * length) >= length
    block = positions // BLOCK
    seen = (clean & (block < block[:, None])) | ((clean == clean[:, None]) & (block == block[:, None]))
    mask = torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)[None, None]
    for index, sample in enumerate(data.train.samples):
        began, (draw,) = time.perf_counter(), data.transform.draws(sample, 0, index)
        tokens, masked = torch.tensor(draw.tokens).long(), torch.tensor(draw.masked)
        ids = torch.cat([tokens.masked_fill(masked, data.encoder.mask), tokens])[None]
        with torch.autocast("cpu", enabled=compute_dtype("auto", cpu) != torch.float32):
            logits = model(input_ids=ids, position_ids=positions[None], attention_mask=mask, use_cache=False).logits
        loss = F.cross_entropy(logits[0, :length].float(), tokens.where(masked, -100))
        del logits
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(
            json.dumps(
                {"loss": loss.item(), "seconds": time.perf_counter() - began, "peak_memory_mb": peak_memory_mb(cpu)}
            )
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=2, help="of one row each; the first is not timed")
    parser.add_argument("--max-length", type=int, default=2048)
    parser.add_argument("--plain", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.plain:
        return plain_loop(args.data)

    def show(label, lines):
        rows = list(map(json.loads, lines.splitlines()))
        seconds, losses = (
            sum(row["seconds"] for row in rows[1:]) / (len(rows) - 1),
            [f"{row['loss']:.4f}" for row in rows],
        )
        print(
            f"{label:28}{seconds:7.1f} s a row {rows[-1]['peak_memory_mb']:7.0f} MB  losses {' '.join(losses)}",
            flush=True,
        )
        return seconds

    with tempfile.TemporaryDirectory() as name, Path(args.data).open(encoding="utf-8") as file:
        (folder := Path(name)).joinpath("rows.jsonl").write_text("".join(itertools.islice(file, args.steps)), "utf-8")
        columns = {"user": "question", "assistant": "answer"}
        recipe = {
            "model": {"name": args.model},
            "data": {"train": "rows.jsonl", "columns": columns, "shuffle": False, "max_length": args.max_length},
            "objective": {"name": "diffusion", "block_size": BLOCK, "fill": "max_length"},
            "optimizer": {"lr": LR},
            "batch": {"rows": 1},
            "train": {"device": "cpu"},
        }
        (job := folder / "job.yaml").write_text(json.dumps(recipe))
        theirs = show("The plain loop", subprocess.check_output([sys.executable, __file__, job, "--plain"], text=True))
        for fill in ("max_length", "block"):
            overrides = [f"objective.fill={fill}", f"output.dir={folder / fill}"]
            subprocess.check_output([sys.executable, "-m", "treadle", "train", job, *overrides])
            ours = show(f"treadle, {fill} fill", (folder / fill / "metrics.jsonl").read_text())
            print(f"  {theirs / ours:.2f} times as fast" + (", but a different objective" if fill == "block" else ""))


if __name__ == "__main__":
    main()
