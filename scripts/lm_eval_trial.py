"""lm-eval scores three small local tasks through `treadle serve`, and through transformers. The results must agree.

The tasks' rows are model-written. Every response is compared, and not only the scores.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from served_command import treadle_serve

FACTS = [
    ("The capital of France is", ["Paris", "Rome", "São Paulo"]),
    ("Sheep are shorn for their", ["wool", "feathers", "scales"]),
    ("Two plus two makes", ["four", "nine", "a dozen eggs"]),
    ("Bees make", ["honey", "cheese", "glass"]),
    ("The opposite of hot is", ["cold", "warm", "loud"]),
    ("A week has seven", ["days", "months", "wheels"]),
    ("Flax is woven into", ["linen", "silk", "rubber"]),
    ("The largest ocean is the", ["Pacific", "Atlantic", "Arctic"]),
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{choices[0]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}
TOLERANCE = 1e-4


def write_tasks(folder):
    rows = folder / "facts.jsonl"
    rows.write_text("".join(json.dumps({"text": text, "choices": choices}) + "\n" for text, choices in FACTS))
    data = {"data_files": {"test": str(rows)}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "text"}
    for name, settings in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | shared | settings))


def evaluate(model, folder, tasks, **options):
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)


def agree(ours, theirs):
    if isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    return math.isclose(ours, theirs, rel_tol=TOLERANCE, abs_tol=TOLERANCE) if type(theirs) is float else ours == theirs


def compare(label, ours, theirs):
    """Print both sides' scores, and return whether they and all responses agree."""
    same = True
    for task, samples in theirs["samples"].items():
        pairs = zip(ours["samples"][task], samples, strict=True)
        different = [(a["resps"], b["resps"]) for a, b in pairs if not agree(a["resps"], b["resps"])]
        for key, score in theirs["results"][task].items():
            if isinstance(score, float):
                served = ours["results"][task][key]
                print(f"{label} {task} {key.partition(',')[0]}: {served:.5f} served, {score:.5f} transformers")
                same &= agree(float(served), float(score))
        print(f"{label} {task}: {len(samples) - len(different)} of {len(samples)} rows agree", *different)
        same &= not different
    return same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as scratch, treadle_serve(model) as (_, url):
        folder = Path(scratch)
        write_tasks(folder)
        stock = HFLM(model, device="cpu", dtype="float32")
        text = {"model": model, "base_url": f"{url}/v1/completions", "tokenizer_backend": "huggingface"}
        ours = evaluate("local-completions", folder, list(TASKS), model_args=text, batch_size=4)
        same = compare("text", ours, evaluate(stock, folder, list(TASKS)))
        chat = {"model": model, "base_url": f"{url}/v1/chat/completions"}
        ours = evaluate("local-chat-completions", folder, ["write"], model_args=chat, apply_chat_template=True)
        same &= compare("chat", ours, evaluate(stock, folder, ["write"], apply_chat_template=True))
    sys.exit(not same)


if __name__ == "__main__":
    main()
