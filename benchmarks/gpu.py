"""A dense 1B model on one GPU, beside a plain transformers loop. It is built from a config, so no network is needed."""

import argparse
import contextlib
import gc
import io
import json
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import treadle
from job import LR, WARM_UP
from treadle.training.run import Run

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}


class Timed(Exception):
    """Ends a run at its last step, since its checkpoint of 15 GB takes longer than its steps."""


def write_model(folder):
    config = LlamaConfig(**SHAPE, **HEADS, tie_word_embeddings=True, max_position_embeddings=8192, eos_token_id=0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["<end>", *"abcdefgh"])}, "<end>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)


def draw_rows(count, shortest, longest):
    """Random tokens; the second half of each row is supervised."""
    draw = np.random.default_rng(0)
    for length in draw.integers(shortest, longest + 1, count):
        ids = draw.integers(1, SHAPE["vocab_size"], length).tolist()
        yield {"input_ids": ids, "labels": [-100] * (length // 2) + ids[length // 2 :]}


def plain_loop(folder, steps, micro_batch):
    """fp32 weights under bf16 autocast, SDPA, fused AdamW, and rows sorted by length to save padding."""
    torch.cuda.reset_peak_memory_stats()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).cuda().train()
    optimizer, rates, losses = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0, fused=True), [], []
    for rows in steps:
        rows, batches = sorted(rows, key=lambda row: len(row["input_ids"])), []
        for start in range(0, len(rows), micro_batch):
            part = rows[start : start + micro_batch]
            width = len(part[-1]["input_ids"])  # padding on the right needs no mask, so flash attention is used
            fills = {"input_ids": 0, "labels": -100}
            batches.append(
                {k: torch.tensor([r[k] + [v] * (width - len(r[k])) for r in part]) for k, v in fills.items()}
            )
        targets, total = sum(int((batch["labels"] != -100).sum()) for batch in batches), 0
        began = time.perf_counter()
        for batch in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(
                    **{k: v.cuda() for k, v in batch.items()}, use_cache=False, num_items_in_batch=targets
                ).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())
        rates.append(sum(len(row["input_ids"]) for row in rows) / (time.perf_counter() - began))
    return statistics.median(rates[WARM_UP:]), torch.cuda.max_memory_allocated() / 2**20, losses[-1]


def show(label, rate, memory, loss):
    print(f"  {label:30}{rate:9,.0f} tokens/s{memory / 1024:7.1f} GiB   last loss {loss:.4f}", flush=True)
    gc.collect()
    torch.cuda.empty_cache()
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model")
        for count, shortest, longest, micro_batches in ((16, 4096, 4096, (1, 2)), (128, 128, 1024, (4, 8))):
            print(f"{count} rows a step, of {shortest} to {longest} tokens")
            rows = list(draw_rows(count * args.steps, shortest, longest))
            (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
                recipe = {
                    "model": {"name": folder / "model"},
                    "data": {"train": folder / "rows.jsonl", "shuffle": False},
                    "optimizer": {"lr": LR},
                    "batch": {"rows": count},
                    "parallel": {"processes": 1},
                    "output": {"dir": out},
                }
                with mock.patch.object(Run, "save", side_effect=Timed), contextlib.suppress(Timed):
                    treadle.train(recipe)
                metrics = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
            rate = statistics.median(row["tokens"] / row["seconds"] for row in metrics[WARM_UP:])
            ours = show("treadle", rate, metrics[-1]["peak_memory_mb"], metrics[-1]["loss"])
            steps = [rows[start : start + count] for start in range(0, len(rows), count)]
            best = max(
                show(f"plain loop, micro-batch {n}", *plain_loop(folder / "model", steps, n)) for n in micro_batches
            )
            print(f"  {ours / best:.2f} times the plain loop's best")


if __name__ == "__main__":
    main()
