"""The oracle for GRPO: fixed rollouts, and a plain loop that scores one completion at a time on full logits."""

import copy
import math
import random
import statistics

import torch

import plain
import user_code


def script(prompt, seed, most):
    """Completions of uneven length, whose recorded log-probabilities are off, and sometimes missing."""
    draw = random.Random(f"{prompt} {seed}")
    tokens = [*(draw.randrange(3, 259) for _ in range(draw.randint(0, most))), 2][:most]
    return tokens, [None if draw.random() < 0.15 else draw.uniform(-7, -5) for _ in tokens]


def batches(server, prompts, size):
    """What the server was asked for, as steps of groups of (prompt, tokens, log-probabilities)."""
    asked = {
        tuple(body["prompt"]): body for route, body in server.calls if route == "/v1/completions" and "seed" in body
    }
    groups = [
        [(prompt, *script(prompt, body["seed"] + index, body["max_tokens"])) for index in range(body["n"])]
        for prompt in prompts
        if (body := asked.get(tuple(prompt)))
    ]
    return [groups[start : start + size] for start in range(0, len(groups), size)]


def log_probs(model, prompt, tokens, temperature):
    logits = model(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens]


def train(model, steps, loss_type, beta=0, temperature=1, iterations=2, **settings):
    frozen, history = copy.deepcopy(model), plain.History()
    weights, optimizer = plain.optimizer_for(model, 2e-3)
    for groups in steps:
        rollouts, olds = [], {}
        for group in groups:
            rewards = user_code.checksum([tokens for _, tokens, _ in group])
            scale = statistics.stdev(rewards) + 1e-4
            rollouts += [(*one, (r - statistics.mean(rewards)) / scale) for one, r in zip(group, rewards, strict=True)]
        count = sum(len(tokens) for _, tokens, _, _ in rollouts)
        for _ in range(iterations):
            loss = 0
            for index, (prompt, tokens, sampled, advantage) in enumerate(rollouts):
                lp = log_probs(model, prompt, tokens, temperature)
                old = olds.setdefault(index, lp.detach())
                gaps = torch.tensor([0 if s is None else o - s for o, s in zip(old.tolist(), sampled, strict=True)])
                costs = _costs(loss_type, lp, old, advantage, gaps.exp().clamp(max=3), **settings)
                if beta:
                    gap = log_probs(frozen, prompt, tokens, temperature).detach() - lp
                    costs = costs + beta * (gap.exp() - gap - 1) * (lp - old).exp()
                each = len(rollouts) * len(tokens)
                divisors = {"grpo": each, "sapo": each, "luspo": len(rollouts), "dr_grpo": len(rollouts) * 6}
                loss = loss + costs.sum() / divisors.get(loss_type, count)
            plain.update(loss, weights, optimizer, history)
    return history


def _costs(kind, lp, old, advantage, weight, importance_sampling_level="token"):
    whole = kind == "luspo" or importance_sampling_level == "sequence"
    ratio = (lp - old).mean().exp().expand(len(lp)) if whole else (lp - old).exp()
    if kind == "cispo":
        return -ratio.clamp(max=5).detach() * advantage * lp * weight
    if kind == "sapo":
        tau = 1 if advantage > 0 else 1.05
        return -advantage * 4 / tau * torch.sigmoid(tau * (ratio - 1)) * weight
    if kind == "vespo":
        (power, decay), product = (2, 3) if advantage >= 0 else (3, 2), (ratio * weight).prod().item()
        return -(product**power) * math.exp(decay * (1 - product)) * advantage * lp
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) * weight
