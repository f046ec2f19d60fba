"""The memory that `train.recompute: tiled` saves against `full`, on one long sample.

The model is random, with Llama-8B's proportions at an eighth of its width, and two layers. The figure is the resident
peak of a run, less that of a run whose sample has 64 tokens. The long sample is the second step, which has the
optimizer state.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from job import treadle_runner
from turns import race

SHORT = 64
SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": 16032,
    "max_position_embeddings": 131072,
}


def save_model(folder):
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**SHAPE)).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2}, "<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)


def run(model, mode, length, overrides):
    """Return the peak in MB, and the long sample's loss and gradient norm."""
    with tempfile.TemporaryDirectory() as name:
        rows = ({"input_ids": [3 + 7 * index % 16000 for index in range(size)]} for size in (SHORT, length))
        Path(name, "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        job = {
            "model": {"name": model},
            "data": {"train": "rows.jsonl", "shuffle": False, "max_length": length},
            "batch": {"rows": 1},
            "train": {"recompute": mode, "device": "cpu", "precision": "fp32"},
            "parallel": {"reshard_after_forward": True},  # with it, freed memory goes back to the system at once
        }
        Path(name, "job.yaml").write_text(json.dumps(job))
        runner = treadle_runner(f"{name}/job.yaml", f"{name}/run", *overrides)
        race([runner], 2)
        last = json.loads(Path(name, "run", "metrics.jsonl").read_text().splitlines()[-1])
        return runner.peak_mb, last["loss"], last["grad_norm"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("overrides", nargs="*", help="of the recipe, such as lora.rank=16")
    args = parser.parse_args()

    beyond = {}
    with tempfile.TemporaryDirectory() as model:
        save_model(model)
        base, *_ = run(model, "full", SHORT, args.overrides)
        for mode in ("full", "tiled"):
            peak, loss, norm = run(model, mode, args.length, args.overrides)
            beyond[mode] = peak - base
            print(f"{mode:6}{beyond[mode]:6.0f} MB beyond {base:.0f}; loss {loss:.6f}, norm {norm:.6f}", flush=True)
    print(f"Tiling saves {1 - beyond['tiled'] / beyond['full']:.0%}")


if __name__ == "__main__":
    main()
