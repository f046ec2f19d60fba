"""A dense 1B model on one GPU, beside a stock transformers loop. It is built from a config, so no network is needed."""

import argparse
import contextlib
import gc
import importlib.util
import io
import json
import statistics
import sys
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
from treadle.parallel import devices
from treadle.training.run.saving import Checkpointer

# Llama 3.2's
SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
# Dense bf16 FLOP/s from NVIDIA's data sheets. The first name that matches counts.
PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H200 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}
SHARE, TIMES = 0.5, 1.3  # the targets: of the peak, and of the stock loop's best with Liger


class Timed(BaseException):
    """Ends a run at its last step, since its checkpoint of 15 GB takes longer than its steps.

    It is no `Exception`, because a run saves its last step before one of those ends it.
    """


def has(module):
    return importlib.util.find_spec(module) is not None


def write_model(folder, config, device):
    with device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["<end>", *"abcdefgh"])}, "<end>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)


def draw_rows(config, count, shortest, longest):
    """Random tokens. All are supervised, so that both sides form the same logits."""
    draw = np.random.default_rng(0)
    for length in draw.integers(shortest, longest + 1, count):
        ids = draw.integers(1, config.vocab_size, length).tolist()
        yield {"input_ids": ids, "labels": ids}


def flops_of_token(config, length):
    """Forward and backward. Attention counts only the causal half, and recomputation counts for nothing."""
    width, keys = config.hidden_size, config.num_key_value_heads * config.head_dim
    layer = 2 * width * (width + keys) + 3 * width * config.intermediate_size + width * length
    return 6 * (config.num_hidden_layers * layer + width * config.vocab_size)


def treadle_run(folder, count, device, overrides):
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()) as printed:
        recipe = {
            "model": {"name": folder / "model"},
            "data": {"train": folder / "rows.jsonl", "shuffle": False, "max_length": 4096},
            "optimizer": {"lr": LR},
            "batch": {"rows": count},
            "train": {"device": device.type},
            "parallel": {"processes": 1},
            "output": {"dir": out},
        }
        with mock.patch.object(Checkpointer, "save", side_effect=Timed), contextlib.suppress(Timed):
            treadle.train(recipe, overrides)
        metrics = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    for line in printed.getvalue().splitlines() if not overrides else ():
        if line.startswith(("kernels", "memory")):
            print(f"  {line}")
    rate = statistics.median(row["tokens"] / row["seconds"] for row in metrics[WARM_UP:])
    return rate, metrics[-1]["peak_memory_mb"], metrics[-1]["loss"]


def stock_loop(folder, steps, micro_batch, device):
    """fp32 weights under bf16 autocast, flash attention, fused AdamW, and rows sorted by length to save padding."""
    attention = "flash_attention_2" if has("flash_attn") else "sdpa"  # without a mask, SDPA is torch's flash kernel
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation=attention)
    if has("liger_kernel") and device.type == "cuda":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
    model.to(device).train()
    optimizer, rates = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0, fused=True), []
    for rows in steps:
        rows, batches = sorted(rows, key=lambda row: len(row["input_ids"])), []
        for start in range(0, len(rows), micro_batch):
            part = rows[start : start + micro_batch]
            width = len(part[-1]["input_ids"])  # padding on the right needs no mask
            fills = {"input_ids": 0, "labels": -100}
            batches.append(
                {k: torch.tensor([r[k] + [v] * (width - len(r[k])) for r in part]) for k, v in fills.items()}
            )
        targets, total = sum(len(row["labels"]) - 1 for row in rows), 0
        began = time.perf_counter()
        for batch in batches:
            given = {name: values.to(device, non_blocking=True) for name, values in batch.items()}
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(**given, use_cache=False, num_items_in_batch=targets).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total = total.item()
        rates.append(sum(len(row["input_ids"]) for row in rows) / (time.perf_counter() - began))
    return statistics.median(rates[WARM_UP:]), devices.peak_memory_mb(device), total


def show(label, run, *arguments):
    """The rate, or 0 if the run fails. The others still have their turn."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        rate, memory, loss = run(*arguments)
    except Exception as error:
        print(f"  {label:44}fails: {error!r:.300}", flush=True)
        return 0
    print(f"  {label:44}{rate:9,.0f} tokens/s{memory / 1024:7.1f} GiB   last loss {loss:.4f}", flush=True)
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rehearse", action="store_true", help="on a CPU with a toy model, to try this script")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit("torch finds no CUDA device")
    device, shrink = (torch.device("cpu"), 64) if args.rehearse else (torch.device("cuda"), 1)
    sizes = {name: max(1, size // shrink) for name, size in SHAPE.items()} | {"hidden_size": max(64, 2048 // shrink)}
    config = LlamaConfig(**sizes, **HEADS, tie_word_embeddings=True, max_position_embeddings=8192, eos_token_id=0)
    name = devices.describe(device)
    peak = next((flops for model, flops in PEAKS.items() if model in name), None)
    rival = "stock with Liger" if has("liger_kernel") and not args.rehearse else "stock WITHOUT Liger"
    print(name, f"torch {torch.__version__}")

    others = [["parallel.offload_activations=true"], ["lora.rank=16"]]
    others += [] if args.rehearse else [["train.compile=true"]] + [["train.precision=fp8"]] * has("torchao")
    jobs = [(16, 4096, 4096, (2, 4), others), (128, 128, 1024, (16,), [])]
    with tempfile.TemporaryDirectory() as temporary:
        folder, ours, rows, rates = Path(temporary), {}, {}, []
        write_model(folder / "model", config, device)
        # All of treadle's runs come first, since Liger changes transformers' own classes.
        for count, shortest, longest, _, variants in jobs:
            print(f"{count} rows a step, of {shortest // shrink} to {longest // shrink} tokens")
            rows[count] = list(draw_rows(config, count * args.steps, shortest // shrink, longest // shrink))
            (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[count]))
            ours[count] = show("treadle", treadle_run, folder, count, device, [])
            rates += [ours[count], *(show(f"treadle {v[0]}", treadle_run, folder, count, device, v) for v in variants)]
        for count, _, _, micro_batches, _ in jobs:
            print(f"{count} rows a step")
            steps = [rows[count][start : start + count] for start in range(0, len(rows[count]), count)]
            best = max(
                show(f"{rival}, micro-batch {n}", stock_loop, folder / "model", steps, n, device) for n in micro_batches
            )
            rates.append(best)
            target = f" (the target, with Liger, is {TIMES})" if count == jobs[0][0] else ""
            print(f"  treadle is {ours[count] / best:.2f} times as fast{target}" if best else "  no comparison")
    flops = ours[jobs[0][0]] * flops_of_token(config, 4096 // shrink)
    share = f"{flops / peak:.0%} of the bf16 peak (the target is {SHARE:.0%})" if peak else "of an unknown peak"
    print(f"On the long rows treadle does {flops / 1e12:.0f} TFLOP/s, {share}")
    sys.exit(not all(rates))


if __name__ == "__main__":
    main()
