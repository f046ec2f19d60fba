"""Runs the recipes of examples/agents on a tiny model that picks each answer from a few phrases."""

import json
import runpy
import shutil
from pathlib import Path

import torch

import tiny
import treadle

EXAMPLES = Path(__file__).parents[2] / "examples"


def phrase_model(folder, phrases):
    """Save a Llama that says one of the phrases and stops. Each is one token, whose odds depend on the context."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(phrases)
    ids = tokenizer.convert_tokens_to_ids(phrases)
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "max_position_embeddings": 2048}
    model = tiny.build("llama", tie_word_embeddings=False, **sizes)
    embedding = model.get_input_embeddings().weight
    head = model.get_output_embeddings().weight
    with torch.no_grad():  # the first feature says that a phrase is due, and the second that one was said
        embedding[:, 0] = 30
        embedding[ids, 0] = 0
        embedding[ids, 1] = 30
        head[:, :2] = 0
        head[ids, 0] = 3
        head[tokenizer.eos_token_id, 1] = 3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def made_rows(example, folder):
    """Run a copy of the example's make_rows.py, and return its training rows and its held-out rows."""
    runpy.run_path(shutil.copy(EXAMPLES / "agents" / example / "make_rows.py", folder))
    return read_lines(folder / "train.jsonl"), read_lines(folder / "eval.jsonl")


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def train(recipe, model, run, changes):
    """Train for two steps, check what holds for every example, and return the metrics and the logged episodes."""
    small = {
        "model.name": str(model),
        "data.max_length": 1024,  # a token is a byte
        "objective.num_generations": 12,
        "objective.agent_num_workers": 3,
        "optimizer.lr": 1e-4,
        "batch.rows": 1,
        "train.steps": 2,
        "train.device": "cpu",
        "train.precision": "fp32",
        "output.dir": str(run),
    }
    treadle.train(EXAMPLES / "agents" / recipe, small | changes)
    steps = read_lines(run / "metrics.jsonl")
    episodes = read_lines(run / "completions.jsonl")
    assert [episode.get("error") for episode in episodes] == [None] * 24
    for step in steps:
        played = [episode for episode in episodes if episode["step"] == step["step"]]
        calls = sum(len(turns_of(episode)) for episode in played)
        assert round(step["agent/calls"] * len(played)) == calls
        assert step["trained_tokens"] == 2 * calls  # a phrase and the stop token
        assert step["grad_norm"] > 0
        assert step["sampling/sampling_logp_difference/max"] < 1e-4
    return steps, episodes


def turns_of(episode):
    return [message for message in episode["completion"] if message["role"] == "assistant"]
