"""LoRA SFT and then DPO with default settings: how much of DPO's gain is left in the merged export?

The margins are measured by stock transformers and PEFT, which share no code with treadle.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from job import MODEL

ORDERS = Path(__file__).parents[1] / "examples" / "quickstart" / "train.jsonl"
LEAST_KEPT = 0.9


def treadle(*arguments):
    subprocess.run([sys.executable, "-m", "treadle", *map(str, arguments)], check=True)


def train(folder, name, rows, **sections):
    """Train one stage on `rows`, and return its run folder."""
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {"data": {"train": f"{name}.jsonl"}, "output": {"dir": name}, **sections}
    (folder / f"{name}.yaml").write_text(json.dumps(recipe))
    treadle("train", folder / f"{name}.yaml")
    return folder / name


def as_ultrafeedback(row):
    """Return an order as a pair in UltraFeedback's layout. The rejected answer has the same facts, as a sentence."""
    question, answer = row["messages"]
    sentence = "That is {count} of {colour} {fibre}.".format(**json.loads(answer["content"]))
    return {
        "prompt": question["content"],
        "chosen": [question, answer],
        "rejected": [question, {"role": "assistant", "content": sentence}],
        "messages": [question, answer],
        "score_chosen": 8.0,
        "score_rejected": 3.0,
    }


@torch.no_grad()
def answer_log_prob(model, tokenizer, messages):
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    answer = tokenizer(messages[-1]["content"], add_special_tokens=False)["input_ids"] + [tokenizer.eos_token_id]
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(-1)[range(len(answer)), answer].sum().item()


def margin(model, tokenizer, pairs):
    """Return the mean of log p(chosen) - log p(rejected)."""
    chosen = sum(answer_log_prob(model, tokenizer, pair["chosen"]) for pair in pairs)
    rejected = sum(answer_log_prob(model, tokenizer, pair["rejected"]) for pair in pairs)
    return (chosen - rejected) / len(pairs)


def with_adapter(name, run):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), run / "model")


def measure(folder, name):
    rows = [json.loads(line) for line in ORDERS.read_text().splitlines()]
    half = len(rows) // 2
    pairs = [as_ultrafeedback(row) for row in rows[half:]]
    sft = train(folder, "sft", rows[:half], model={"name": name}, lora={})
    dpo = train(folder, "dpo", pairs, model={"name": name}, lora={"init": "sft/model"}, objective={"name": "dpo"})
    treadle("export", dpo, "--merge", "--out", folder / "default")
    treadle("export", dpo, "--merge", "--out", folder / "bf16", "--dtype", "bf16")

    first_loss = json.loads((dpo / "metrics.jsonl").read_text().splitlines()[0])["loss"]
    print(f"The first DPO loss is {first_loss:.4f}.")
    tokenizer = AutoTokenizer.from_pretrained(folder / "default")
    start = margin(with_adapter(name, sft), tokenizer, pairs)
    gain = margin(with_adapter(name, dpo), tokenizer, pairs) - start
    print(f"The margin is {start:.3f} after SFT, and DPO adds {gain:.3f}.")
    kept = {}
    for export in ("default", "bf16"):
        model = AutoModelForCausalLM.from_pretrained(folder / export)
        stored = model.dtype
        merged = margin(model.float(), tokenizer, pairs)
        kept[export] = (merged - start) / gain
        print(f"The {export} merge loads as {stored}. Its margin is {merged:.3f}: {kept[export]:.1%} of that gain.")
    return math.isclose(first_loss, math.log(2), abs_tol=5e-4) and gain > 0 and kept["default"] >= LEAST_KEPT


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if measure(Path(scratch), parser.parse_args().model) else 1)
