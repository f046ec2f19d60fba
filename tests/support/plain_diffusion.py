"""The oracle for diffusion: stock models under a dense mask, with no trimming, packing or cache."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import plain

MASK = 259


def load_llada2(folder):
    """Through transformers' own mapping of another model type that has the same names and the same function."""
    pytest.importorskip("transformers.models.sarvam_moe")
    with tempfile.TemporaryDirectory() as name:
        shutil.copy(Path(folder, "model.safetensors"), name)
        config = {
            k: v
            for k, v in json.loads(Path(folder, "config.json").read_text()).items()
            if k not in ("auto_map", "use_qk_norm")
        }
        Path(name, "config.json").write_text(json.dumps(config | {"model_type": "sarvam_moe"}))
        model, report = plain.load(name, output_loading_info=True)
    assert not any(report.values())
    return model


def with_mask_row(model):
    rows = [end.weight.detach().mean(0) for end in (model.get_input_embeddings(), model.get_output_embeddings())]
    model.resize_token_embeddings(MASK + 1, mean_resizing=False)
    model.get_input_embeddings().weight.data[MASK], model.get_output_embeddings().weight.data[MASK] = rows
    return model


def run(model, tokens, positions, seen):
    mask = torch.tensor([[0.0 if seen(q, k) else -torch.inf for k in range(len(tokens))] for q in range(len(tokens))])
    inputs = {"input_ids": torch.tensor([tokens]), "position_ids": torch.tensor([positions])}
    return model(**inputs, attention_mask=mask[None, None], use_cache=False).logits[0]


def train(
    model, steps, block_size, shift=False, normalisation="sample", confidence_loss=0, confidence_temperature=1, **_
):
    """A step is a list of (tokens, masked places, start of the response, rate)."""
    (weights, optimizer), history = plain.optimizer_for(model), plain.History()
    for rows in steps:
        used = [row for row in rows if row[1]]
        counts = {
            "sample": len(used),
            "token": sum(len(row[1]) for row in rows),
            "elbo": sum(len(r[0]) - r[2] for r in rows),
        }
        loss = 0
        for tokens, masked, _, rate in used:
            length, size = len(tokens), block_size or len(tokens)

            def seen(q, k, length=length, size=size):
                (q_copy, q_at), (k_copy, k_at) = divmod(q, length), divmod(k, length)
                return (k_copy == 1 and k_at // size < q_at // size) or (
                    k_copy == q_copy and k_at // size == q_at // size
                )

            noisy = [MASK if place in masked else token for place, token in enumerate(tokens)]
            logits = run(model, noisy + tokens, [*range(length)] * 2, seen)
            logits = logits[[p if not shift else p - 1 if p % size else length + p - 1 for p in masked]]
            labels = torch.tensor(tokens)[masked]
            share = {"sample": len(masked), "token": 1, "elbo": rate}[normalisation]
            loss = loss + F.cross_entropy(logits, labels, reduction="sum") / share / counts[normalisation]
            shares = (logits[logits.argmax(-1) == labels] / confidence_temperature).softmax(-1)
            loss = loss + confidence_loss * -(shares * shares.log()).sum() / max(1, len(shares)) / len(used)
        plain.update(loss, weights, optimizer, history)
    return history


@torch.no_grad()
def decode(model, prompt, limit, size, shift, threshold, steps, stops):
    """Greedy. Returns the answer and the number of forward passes."""
    tokens, passes, size = list(prompt), 0, size or len(prompt) + limit
    while True:
        tokens += [MASK] * (size - len(tokens) % size)
        for step in range(steps):
            if not (places := [p for p in range(len(prompt), len(tokens)) if tokens[p] == MASK]):
                break
            logits = run(model, tokens, [*range(len(tokens))], lambda q, k: k // size <= q // size)
            logits, passes = logits[[place - shift for place in places]], passes + 1
            logits[:, MASK] = -torch.inf
            confidence, best = logits.softmax(-1).max(-1)
            count = max(int((confidence > threshold).sum()), size // steps + (step < size % steps))
            for index in confidence.argsort(descending=True, stable=True)[:count]:
                tokens[places[index]] = int(best[index])
            for length, token in enumerate([*tokens[len(prompt) :], MASK]):
                if length == limit or token in stops:
                    return tokens[len(prompt) :][:length], passes
                if token == MASK:
                    break
