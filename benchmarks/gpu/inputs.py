"""Models with random weights, and rows of random tokens. Zeros would not do: a GPU multiplies them faster."""

import json

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from gpu.workloads import config_of

END = "<end>"
LR = 1e-5


def model_folder(bench, model):
    return bench.folder / model


def write_model(bench, model):
    """Write a model in bf16, with a tokenizer that has a word for each token. The device draws the weights."""
    config = AutoConfig.for_model(**config_of(model, bench.rehearsal))
    folder = model_folder(bench, model)
    torch.manual_seed(0)
    with torch.device(bench.device):
        network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    network.save_pretrained(folder)
    vocabulary = {END: 0} | {_word(token): token for token in range(1, config.vocab_size)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token=END))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=END, pad_token=END).save_pretrained(folder)
    bench.report(weights=network.num_parameters())


def token_steps(bench, workload, steps, ranks=1):
    """Return the rows of each step, as lists of tokens. Every job of a workload gets the same."""
    vocabulary = config_of(workload.model, bench.rehearsal)["vocab_size"]
    draw = np.random.default_rng(0)

    def row():
        length = draw.integers(workload.shortest or workload.length, workload.length + 1)
        return draw.integers(1, vocabulary, length).tolist()

    return [[row() for _ in range(workload.rows * ranks)] for _ in range(steps)]


def write_rows(path, steps, as_prompts):
    """Write the steps' rows for treadle: as text for GRPO, and otherwise tokenised."""
    with path.open("w") as file:
        for tokens in (row for step in steps for row in step):
            row = {"prompt": " ".join(map(_word, tokens))} if as_prompts else {"input_ids": tokens}
            file.write(json.dumps(row) + "\n")
    return path


def _word(token):
    return f"w{token}"
