"""An MoE of 64 experts, from a config, beside stock transformers. The reference job's rows; Linux, an idle CPU."""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

from job import MODEL, Timing, compare, treadle_runner, treadle_timing, write_job
from stock_sft import stock_runner
from turns import race

SIZES = {"hidden_size": 512, "num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 192, "router_aux_loss_coef": 0.0}


def build(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = Qwen3MoeConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **SIZES, **EXPERTS)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--experts", nargs="+", default=["grouped_mm", "eager"], help="the stock settings to try")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[4, 8])
    args, side = parser.parse_args(), [sys.executable, __file__, "--side"]
    with tempfile.TemporaryDirectory() as name:
        model, run, samples = Path(name, "model"), Path(name, "run"), Path(name, "samples.json")
        subprocess.run([*side, "build", model], check=True)
        recipe = write_job(Path(name), str(model), args.data, args.steps)[1]
        samples.write_bytes(subprocess.check_output([sys.executable, "-m", "treadle", "preview", recipe, "--json"]))
        rivals = {
            f"stock, {experts}, micro-batch {size}": stock_runner(
                model, samples, size, args.steps, experts_implementation=experts
            )
            for experts, size in itertools.product(args.experts, args.micro_batches)
        }
        race([runner := treadle_runner(recipe, run), *rivals.values()], args.steps)
        ours = treadle_timing(runner, run)[0]
    compare(ours, {label: Timing(ours.tokens, r.seconds, r.result, r.peak_mb) for label, r in rivals.items()})


if __name__ == "__main__":
    globals()[sys.argv[2]](*sys.argv[3:]) if sys.argv[1:2] == ["--side"] else main()
