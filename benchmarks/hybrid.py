"""Two hybrids of about 100M random weights beside stock transformers: training, and sampling. Linux, an idle CPU."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from job import MODEL, Timing, compare, treadle_runner, treadle_timing, write_job
from stock_sft import stock_runner
from treadle.parallel.devices import compute_dtype
from treadle.sampling.engine.build import build_engine
from treadle.sampling.loading import load_model
from treadle.sampling.sampler import Request, SamplingParams, complete
from turns import race

LINEAR = "linear_attention"
FULL = "full_attention"
CONFIGS = {
    # Qwen3.5's design: three Gated DeltaNet layers to one of attention, with heads of its own sizes.
    "deltanet": {
        "model_type": "qwen3_5_text",
        "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 4,
        "intermediate_size": 1792,
        **{"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256},
        **{"linear_num_key_heads": 8, "linear_num_value_heads": 8},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    },
    # Granite 4.0 H's design: nine Mamba-2 layers to one of attention.
    "mamba2": {
        "model_type": "granitemoehybrid",
        "layer_types": [*[LINEAR] * 5, FULL, *[LINEAR] * 4] * 2,
        **{"num_local_experts": 0, "shared_intermediate_size": 1536},
        **{"num_attention_heads": 8, "num_key_value_heads": 2, "attention_multiplier": 0.125},
        **{"mamba_n_heads": 16, "mamba_d_head": 64, "mamba_d_state": 128},
    },
}
# What stock transformers is loaded with. The chunk size changes no result, and the usual 256 is slower on a CPU.
STOCK_OPTIONS = {"deltanet": {}, "mamba2": {"mamba_chunk_size": 64}}
WIDTH = 512
LOSS_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 1e-2}  # relative
LOG_PROB_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def write_model(name, folder):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": WIDTH, "num_hidden_layers": len(CONFIGS[name]["layer_types"])}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIGS[name], **sizes, tie_word_embeddings=True))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    print(f"\n{name}: {model.num_parameters() / 1e6:.0f}M weights", flush=True)


def training(name, model, folder, args):
    """Train on the reference job's rows. A micro-batch of 1 has no padding, and the others are sorted by length."""
    recipe = write_job(folder, str(model), args.data, args.steps)[1]
    samples = folder / "samples.json"
    samples.write_bytes(subprocess.check_output([sys.executable, "-m", "treadle", "preview", recipe, "--json"]))
    runner = treadle_runner(recipe, folder / "run", f"batch.rows={args.rows}")
    rivals = {
        f"stock, micro-batch {size}": stock_runner(model, samples, size, args.steps, args.rows, **STOCK_OPTIONS[name])
        for size in args.micro_batches
    }
    race([runner, *rivals.values()], args.steps)
    ours = treadle_timing(runner, folder / "run")[0]
    compare(ours, {label: Timing(ours.tokens, r.seconds, r.result, r.peak_mb) for label, r in rivals.items()})
    tolerance = LOSS_TOLERANCE[compute_dtype("auto", torch.device("cpu"))]
    for rival in rivals.values():
        torch.testing.assert_close(ours.losses, rival.result, rtol=tolerance, atol=0)


def sampling(name, model, folder, args):
    """Answer questions greedily. All prompts differ, so the sampler gains nothing from a group that shares one."""
    loaded = load_model(model, False, torch.device("cpu"), "auto")
    stock = AutoModelForCausalLM.from_pretrained(model, dtype=loaded.dtype, **STOCK_OPTIONS[name])
    with Path(args.data).open(encoding="utf-8") as file:
        questions = [json.loads(line)["question"] for line in itertools.islice(file, args.prompts)]
    prompts = sorted(loaded.tokenizer(questions)["input_ids"], key=len)

    def ours(prompts, new_tokens):
        engine = build_engine(loaded.model, loaded.attend, loaded.dtype, len(prompts), len(prompts[-1]) + new_tokens)
        requests = [Request(prompt, new_tokens, 0, params=SamplingParams(temperature=0)) for prompt in prompts]
        return [completion for (completion,) in complete(engine, requests)]

    def theirs(prompts, new_tokens, size):
        answers = []
        for start in range(0, len(prompts), size):
            rows = {"input_ids": prompts[start : start + size]}
            batch = loaded.tokenizer.pad(rows, padding_side="left", return_tensors="pt")
            output = stock.generate(**batch, max_new_tokens=new_tokens, do_sample=False, eos_token_id=None)
            answers += output[:, -new_tokens:].tolist()
        return answers

    def timed(sampler, *options):
        sampler(prompts[:2], 2, *options)
        began = time.perf_counter()
        answers = sampler(prompts, args.new_tokens, *options)
        return answers, len(prompts) * args.new_tokens / (time.perf_counter() - began)

    completions, rate = timed(ours)
    print(f"{'the sampler':36}{rate:9.1f} new tokens/s")
    rates = []
    for size in args.batches:
        answers, stock_rate = timed(theirs, size)
        same = sum(answer == completion.tokens for answer, completion in zip(answers, completions, strict=True))
        print(
            f"{f'generate, batch {size}':36}{stock_rate:9.1f} new tokens/s, {same} of {len(prompts)} answers the same"
        )
        rates.append(stock_rate)
    gap = max(log_prob_gap(stock, prompts[index], completions[index]) for index in (0, -1))
    print(f"Against its best: {rate / max(rates):.2f} times the speed. Log-probabilities differ by up to {gap:.1e}")
    assert gap < LOG_PROB_TOLERANCE[loaded.dtype], "the sampler's log-probabilities are not the stock model's"


@torch.no_grad()
def log_prob_gap(stock, prompt, completion):
    """Return the largest difference from a whole forward pass. A random model's greedy tokens alone say little."""
    logits = stock(torch.tensor([prompt + completion.tokens]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    expected = logits.float().log_softmax(-1).gather(1, torch.tensor(completion.tokens)[:, None]).squeeze(1)
    return (expected - torch.tensor(completion.log_probs)).abs().max().item()


def main():
    parts = {"training": training, "sampling": sampling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--steps", type=int, default=4, help="of which the first is not timed")
    parser.add_argument("--rows", type=int, default=6, choices=range(1, 17), metavar="1..16", help="in a step")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2], help="the stock settings to try")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 32], help="those of `generate` to try")
    args = parser.parse_args()
    for name in args.models:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            write_model(name, folder / "model")
            for part in [args.only] if args.only else parts:
                parts[part](name, folder / "model", folder, args)


if __name__ == "__main__":
    main()
