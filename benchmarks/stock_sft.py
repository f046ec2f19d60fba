"""A plain transformers loop on treadle's own tokens, sorted by length so that there is little padding."""

import json
import sys
from pathlib import Path

from job import LR, ROWS
from turns import Runner


def stock_runner(folder, samples, micro_batch, steps, rows=ROWS, **options):
    """`samples` is the output of `treadle preview --json`, and `options` go to `from_pretrained`."""
    settings = {"micro_batch": micro_batch, "steps": steps, "rows": rows, "options": options}
    return Runner([sys.executable, __file__, folder, samples, json.dumps(settings)])


def train(folder, samples, micro_batch, steps, rows, options):
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    from treadle.parallel.devices import compute_dtype

    model = AutoModelForCausalLM.from_pretrained(folder, **options).train()
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=True)
    all_rows = json.loads(Path(samples).read_text())["samples"]
    dtype = compute_dtype("auto", torch.device("cpu"))
    losses = []
    for start in range(0, steps * rows, rows):
        step = sorted(all_rows[start : start + rows], key=lambda row: len(row["labels"]))
        count = sum(label != -100 for row in step for label in row["labels"])
        total = 0
        for at in range(0, rows, micro_batch):
            batch = {
                name: pad_sequence([torch.tensor(row[name]) for row in step[at : at + micro_batch]], True, fill)
                for name, fill in (("input_ids", 0), ("labels", -100))
            }
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                loss = model(**batch, num_items_in_batch=count, use_cache=False).loss
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total)
        print(f"step {len(losses)}", flush=True)
    print(json.dumps(losses))


if __name__ == "__main__":
    train(*sys.argv[1:3], **json.loads(sys.argv[3]))
