"""The oracle for routing replay: planted routes, and each family's gate weights as a formula of its logits."""

import dataclasses
import random
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

import families
import tiny
import treadle
from treadle.recipe import conflicts
from treadle.training.policy import Policy

# In transformers 5.17 Jamba's block chooses the experts, so it is refused, and Granite's router has other outputs.
NOT_IN_OLDEST = ("jamba", "granitemoehybrid") if tiny.OLDEST else ()
FAMILIES = [name for name, own in families.FAMILIES.items() if own["experts"] and name not in NOT_IN_OLDEST]
ALIKE = 8  # the routes of this many first tokens depend on those tokens alone, so rows that begin alike share them


def planted(tokens, layers, picks, experts):
    """Random routes for all but the last token, which a sampler never reads."""
    routes = []
    for place in range(len(tokens) - 1):
        draw = random.Random(str(tokens[: place + 1]) if place < ALIKE else f"{tokens} {place}")
        routes.append([draw.sample(range(experts), picks) for _ in range(layers)])
    return np.array(routes, np.uint8)


@contextmanager
def planting():
    """Let a supervised run replay routes, and give its samples the planted ones."""
    pack = Policy.pack

    def pack_with_routes(policy, samples):
        layout = policy.traits.routes
        routes = [planted(one.tokens.tolist(), layout.layers, layout.picks, layout.experts) for one in samples]
        return pack(policy, [dataclasses.replace(one, routes=own) for one, own in zip(samples, routes, strict=True)])

    with mock.patch.object(conflicts, "_check_sampling"), mock.patch.object(Policy, "pack", pack_with_routes):
        yield


def train_planted(recipe):
    with planting():
        return treadle.train(recipe, ["moe.routing_replay=true"]).folder


def _scaled(router, weights, normalised=None):
    if getattr(router, "norm_topk_prob", False) if normalised is None else normalised:
        weights = weights / weights.sum(1, keepdim=True)
    return weights * getattr(router, "routed_scaling_factor", 1)


def gate_weights(router, logits, picked):
    """The weights of the picked experts, [tokens, picks]."""
    name = type(router).__name__
    if name.startswith(("GptOss", "Granite")):
        return logits.gather(1, picked).softmax(1)
    if name.startswith("Gemma4"):  # it returns probabilities
        return _scaled(router, logits.gather(1, picked), True) * router.per_expert_scale[picked]
    if name.startswith(("Mixtral", "Qwen3_5", "Qwen3VL", "Qwen3OmniMoeText")):
        return _scaled(router, logits.softmax(1).gather(1, picked), True)
    if name.startswith("DeepseekV2"):
        return _scaled(router, logits.softmax(1).gather(1, picked), False)
    if name.startswith(("Qwen3", "Jamba", "Mistral4")):
        return _scaled(router, logits.softmax(1).gather(1, picked))
    if name.startswith("DeepseekV4"):
        return _scaled(router, F.softplus(logits).sqrt().gather(1, picked), True)
    if name.startswith("Lfm2"):
        scores = logits.sigmoid().gather(1, picked)
        return scores / (scores.sum(1, keepdim=True) + 1e-6) * router.routed_scaling_factor
    return _scaled(router, logits.sigmoid().gather(1, picked), True if name.startswith("MiniMax") else None)


def routers(model):
    names = [(type(module).__name__, module) for module in model.modules()]
    return [module for name, module in names if name.endswith("Router") and "Hash" not in name]


@torch.no_grad()
def own_routes(model, tokens):
    """The experts that a stock model picks for these tokens, sorted, as lists of [tokens, layers, picks]."""
    picks = []
    with ExitStack() as hooks:
        for router in routers(model):
            hooks.enter_context(router.register_forward_hook(lambda *call: picks.append(_picked(call[0], call[2]))))
        model(input_ids=torch.tensor([tokens]), use_cache=False)
    return torch.stack(picks, 1).sort().values.tolist()


def _picked(router, output):
    is_llama4 = len(output) == 2
    return output[1].topk(router.top_k).indices if is_llama4 else output[2]


@contextmanager
def following(model, routes_of=planted):
    """Make a stock model follow `routes_of(tokens, layers, picks, experts)`. Yields whether each choice differed."""
    differed = []
    rows = []
    layers = routers(model)

    def note_rows(module, args, kwargs):
        ids = kwargs["input_ids"]
        lengths = kwargs.get("attention_mask", torch.ones_like(ids)).sum(1)
        rows[:] = [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)]

    def follow(router, args, output):
        is_llama4 = len(output) == 2
        logits = output[1] if is_llama4 else output[0]
        own = _picked(router, output)
        picked = own.clone().view(len(rows), -1, own.shape[1])
        for row, tokens in zip(picked, rows, strict=True):
            routes = routes_of(tokens, len(layers), own.shape[1], logits.shape[1])[:, layers.index(router)].tolist()
            differed.extend(set(one) != set(other) for one, other in zip(routes, row.tolist(), strict=False))
            row[: len(routes)] = torch.tensor(routes)
        picked = picked.view_as(own)
        if is_llama4:
            return logits.sigmoid() * F.one_hot(picked, logits.shape[1]).sum(1), logits
        return logits, gate_weights(router, logits, picked), picked

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(note_rows, with_kwargs=True))
        for router in layers:
            hooks.enter_context(router.register_forward_hook(follow))
        yield differed
