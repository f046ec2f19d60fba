"""A small model from random weights on GSM8K's text: Muon beside AdamW at several rates, and QK-clip at a high one."""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import treadle

SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
VOCABULARY, HELD_OUT = 1024, 200
NEVER = 1e9  # a threshold that only logs


def prepare(data, folder):
    rows = map(json.loads, Path(data).read_text(encoding="utf-8").splitlines())
    texts = [f"{row['question']}\n{row['answer']}" for row in rows]
    for name, part in (("eval", texts[:HELD_OUT]), ("train", texts[HELD_OUT:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    options = {"special_tokens": ["<end>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    core.train_from_iterator(
        texts[HELD_OUT:], trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False, **options)
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(folder / "model")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, eos_token_id=0, **SHAPE)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")


def train(folder, steps, **optimizer):
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        recipe = {
            "model": {"name": folder / "model"},
            "data": {"train": folder / "train.jsonl", "eval": folder / "eval.jsonl"},
            "optimizer": {"schedule": "wsd", "warmup": 0.1, "decay": 0.4, "betas": [0.9, 0.95], "weight_decay": 0.1}
            | optimizer,
            "batch": {"rows": 16, "micro_tokens": 4096},
            "train": {"steps": steps},
            "parallel": {"processes": 1},
            "output": {"dir": out},
        }
        return treadle.train(recipe).metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--adamw", type=float, nargs="*", default=[1e-3, 3e-3, 1e-2], help="rates")
    parser.add_argument("--muon", type=float, nargs="*", default=[3e-3, 1e-2, 3e-2], help="rates")
    parser.add_argument("--high", type=float, nargs="*", default=[0.1], help="rates at which to try QK-clip")
    parser.add_argument("--threshold", type=float, default=100)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        prepare(args.data, folder := Path(name))
        for optimizer, rates in (("adamw", args.adamw), ("muon", args.muon)):
            for rate in rates:
                rows = train(folder, args.steps, name=optimizer, lr=rate)
                print(f"{optimizer} at {rate:g}: held-out loss {rows[-1]['eval/loss']:.4f}", flush=True)
        for rate, threshold in [(rate, threshold) for rate in args.high for threshold in (NEVER, args.threshold)]:
            rows = train(folder, args.steps, name="muon", lr=rate, qk_clip=threshold)
            peaks, clips = [row["qk/max_logit"] for row in rows], sum(row["qk/clipped_heads"] for row in rows)
            print(
                f"muon at {rate:g}, {'no QK-clip' if threshold == NEVER else f'QK-clip at {threshold:g}'}: held-out "
                f"loss {rows[-1]['eval/loss']:.4f}, {clips} clips, largest logit {max(peaks):.0f}; at each tenth of "
                f"the run {' '.join(f'{peaks[len(peaks) * tenth // 10 - 1]:.0f}' for tenth in range(1, 11))}",
                flush=True,
            )


if __name__ == "__main__":
    main()
