"""The oracle: a plain transformers loop, and a reader of run folders. It shares no code with treadle."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM

import tiny

# Adam divides by the size of the gradient, so with its usual eps rounding noise around zero becomes a whole step.
ADAM = {"lr": 1e-2, "eps": 1e-3, "betas": [0.5, 0.9], "weight_decay": 0.1, "clip": 0.5}


@dataclass
class History:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    grads: list = field(default_factory=list)  # before clipping, by name
    weights: dict = field(default_factory=dict)
    moments: dict = field(default_factory=dict)


def load(folder, **options):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager", **options}
    config = AutoConfig.from_pretrained(folder)
    if hasattr(config, "thinker_config"):
        return AutoModelForImageTextToText.from_pretrained(folder, config=config.thinker_config, **options)
    if config.model_type == "gemma4" and tiny.OLDEST:  # there, eager attention inverts the audio tower's mask
        options["attn_implementation"] = {"text_config": "eager", "vision_config": "eager", "audio_config": "sdpa"}
    has_towers = hasattr(config, "vision_config") or hasattr(config, "audio_config")
    return (AutoModelForMultimodalLM if has_towers else auto_class(config)).from_pretrained(folder, **options)


def auto_class(config):
    """Of a model without towers. transformers lists Mistral 4's decoder only among the models that take images."""
    return AutoModelForImageTextToText if config.model_type == "mistral4" else AutoModelForCausalLM


def with_adapter(base, adapter):
    from peft import PeftModel

    return PeftModel.from_pretrained(load(base), adapter, is_trainable=True).get_base_model()


def padded(rows):
    longest = max(len(row["input_ids"]) for row in rows)

    def column(values, fill):
        return torch.tensor([value + [fill] * (longest - len(value)) for value in values])

    return {
        "input_ids": column([row["input_ids"] for row in rows], 0),
        "labels": column([row["labels"] for row in rows], -100),
        "attention_mask": column([[1] * len(row["input_ids"]) for row in rows], 0),
    }


def optimizer_for(model, lr=ADAM["lr"]):
    weights = {name.replace(".default.", "."): w for name, w in model.named_parameters() if w.requires_grad}
    spared = {w for name, w in weights.items() if w.ndim < 2 or name.endswith("bias")}
    groups = [
        {"params": [w for w in weights.values() if w not in spared], "weight_decay": ADAM["weight_decay"]},
        {"params": [w for w in weights.values() if w in spared], "weight_decay": 0},
    ]
    return weights, torch.optim.AdamW(groups, lr=lr, betas=tuple(ADAM["betas"]), eps=ADAM["eps"])


def update(loss, weights, optimizer, history):
    loss.backward()
    history.losses.append(loss.item())
    history.grads.append({name: w.grad.clone() for name, w in weights.items() if w.grad is not None})
    history.norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), ADAM["clip"]).item())
    optimizer.step()
    optimizer.zero_grad()
    history.weights = {name: weight.detach() for name, weight in weights.items()}
    states = getattr(optimizer, "state", {})
    history.moments = {name: states[w]["exp_avg"] for name, w in weights.items() if "exp_avg" in states.get(w, ())}


def train(model, steps, balance=False, schedule=None, optimizer=None):
    """Each step is one padded batch, scored by the model's own loss."""
    weights, adam = optimizer_for(model)
    optimizer = optimizer or adam
    scheduler, history = schedule and schedule(optimizer), History()
    for rows in steps:
        loss = model(**padded(rows), use_cache=False, **({"output_router_logits": True} if balance else {})).loss
        update(loss, weights, optimizer, history)
        if scheduler:
            scheduler.step()
    return history


def pieces(run, step, prefix=""):
    """For each tensor of a checkpoint, the (rank, offset, values) of each piece."""
    found = {}
    for path in sorted(Path(run, "checkpoints", f"step-{step}").glob("rank-*.safetensors")):
        with safe_open(path, "pt") as file:
            for name, offset in json.loads(file.metadata()["offsets"]).items():
                if name.startswith(prefix):
                    found.setdefault(name, []).append((int(path.stem[5:]), offset, file.get_tensor(name)))
    return found


def joined(name, parts):
    """The whole tensor of these pieces, which must cover it exactly once."""
    shape = [max(at[d] + part.shape[d] for _, at, part in parts) for d in range(parts[0][2].ndim)]
    whole = torch.full(shape, torch.nan)
    for _, at, part in parts:
        whole[tuple(slice(start, start + size) for start, size in zip(at, part.shape, strict=True))] = part
    assert sum(part.numel() for _, _, part in parts) == whole.numel(), f"{name} is stored more or less than once"
    return whole


def saved(run, step, prefix=""):
    return {name.removeprefix(prefix): joined(name, parts) for name, parts in pieces(run, step, prefix).items()}


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def history(run):
    """Of a run that kept every step. A step's gradient is what it added to the momentum, unclipped."""
    rows, result, before, beta = metrics(run), History(), {}, ADAM["betas"][0]
    for row in rows:
        adam, muon = (saved(run, row["step"], prefix) for prefix in ("exp_avg/", "momentum_buffer/"))
        added = {n: (m - beta * before.get(n, 0)) / (1 - beta) for n, m in adam.items()}
        added |= {n: m - 0.95 * before.get(n, 0) for n, m in muon.items()}
        result.grads.append({n: g * max(1, (row["grad_norm"] + 1e-6) / ADAM["clip"]) for n, g in added.items()})
        result.losses.append(row["loss"])
        result.norms.append(row["grad_norm"])
        before = adam | muon
    result.weights = saved(run, rows[-1]["step"], "model/")
    return result


def assert_close(found, expected, tolerance):
    """Each tensor by itself. One that is zero but for rounding (a key's bias) is measured against the largest."""
    floor = 1e-2 * max(tensor.norm() for tensor in expected.values())
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= tolerance * max(tensor.norm(), floor), name


def assert_same(found, expected):
    assert found.losses == pytest.approx(expected.losses, rel=1e-5)
    assert found.norms == pytest.approx(expected.norms, rel=1e-4)
    for ours, theirs in zip(found.grads, expected.grads, strict=True):
        assert_close(ours, theirs, 1e-4)
        assert not any(ours[name].any() for name in ours.keys() - theirs.keys())
    assert_close(found.weights, expected.weights, 1e-5)


def assert_identical(run, other):
    """Bit for bit: the metrics that do not measure the machine, and the last checkpoint."""
    machine = ("seconds", "peak_memory_mb", "time/")
    ours, theirs = (
        [{k: v for k, v in row.items() if not k.startswith(machine)} for row in metrics(r)] for r in (run, other)
    )
    assert ours == theirs
    torch.testing.assert_close(saved(run, len(ours)), saved(other, len(ours)), rtol=0, atol=0)
