"""The oracle for GRPO: fixed rollouts, and a plain fp64 loop that scores one completion at a time on full logits."""

import copy
import random
import statistics
from dataclasses import dataclass, field

import torch
from torch.overrides import TorchFunctionMode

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


@dataclass
class History(plain.History):
    # For each step, the norm of the loss's derivative by all the log-probabilities that it reads. An independent error
    # of standard deviation s in each of them gives the loss an error of standard deviation s * sensitivity.
    sensitivities: list = field(default_factory=list)


class InFp64(TorchFunctionMode):
    """Turns each cast to fp32 into one to fp64. transformers makes such casts in norms, RoPE and softmax."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, args), **{name: widened(value) for name, value in (kwargs or {}).items()})


def train(model, steps, loss_type, beta=0, temperature=1, iterations=2, **settings):
    """Train on `batches`, with the reward `checksum`."""
    episodes = [
        [[([rollout], *user_code.checksum([rollout[1]])) for rollout in group] for group in groups] for groups in steps
    ]
    return train_episodes(model, episodes, loss_type, beta, temperature, iterations, **settings)


def train_episodes(model, steps, loss_type, beta=0, temperature=1, iterations=2, **settings):
    """Train on steps of groups of (calls, reward). A call is (prompt, tokens, log-probabilities), scored alone."""
    model = model.double()
    frozen = copy.deepcopy(model).requires_grad_(False)
    history = History()
    weights, optimizer = plain.optimizer_for(model, 2e-3)

    def score(scorer, rollouts):
        with InFp64():
            return [
                torch.cat([log_probs(scorer, prompt, tokens, temperature) for prompt, tokens, _ in calls])
                for calls, _, _, _ in rollouts
            ]

    for groups in steps:
        rollouts = [rollout for group in groups for rollout in with_advantages(group)]
        references = score(frozen, rollouts) if beta else [None] * len(rollouts)
        for iteration in range(iterations):
            lps = score(model, rollouts)
            if iteration == 0:
                olds = [lp.detach() for lp in lps]

            lp_leaves = _leaves(lps)
            old_leaves = _leaves(olds) if iteration else lp_leaves  # at first they are one number, with one error
            reference_leaves = _leaves(references) if beta else references
            value = loss(rollouts, lp_leaves, old_leaves, reference_leaves, loss_type, beta, torch.clone, **settings)
            value.backward()
            leaves = {*lp_leaves, *old_leaves, *reference_leaves} - {None}
            history.sensitivities.append(torch.cat([leaf.grad for leaf in leaves]).norm().item())

            plain.update(
                loss(rollouts, lps, olds, references, loss_type, beta, **settings), weights, optimizer, history
            )
    return history


def with_advantages(group):
    rewards = [reward for _, reward in group]
    mean, scale = statistics.mean(rewards), statistics.stdev(rewards) + 1e-4
    return [
        (calls, None, [value for _, _, sampled in calls for value in sampled], (reward - mean) / scale)
        for calls, reward in group
    ]


def _leaves(tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def loss(rollouts, lps, olds, references, loss_type, beta=0, stop_gradient=torch.detach, **settings):
    count = sum(map(len, lps))
    total = 0
    for (_, _, sampled, advantage), lp, old, reference in zip(rollouts, lps, olds, references, strict=True):
        gaps = torch.stack([0 * o if s is None else o - s for o, s in zip(old, sampled, strict=True)])
        costs = _costs(loss_type, lp, old, advantage, gaps.exp().clamp(max=3), stop_gradient, **settings)
        if beta:
            gap = reference - lp
            costs = costs + beta * (gap.exp() - gap - 1) * (lp - old).exp()
        each = len(rollouts) * len(lp)
        divisors = {"grpo": each, "sapo": each, "luspo": len(rollouts), "dr_grpo": len(rollouts) * 6}
        total = total + costs.sum() / divisors.get(loss_type, count)
    return total


def _costs(kind, lp, old, advantage, weight, stop_gradient, importance_sampling_level="token"):
    whole = kind == "luspo" or importance_sampling_level == "sequence"
    ratio = (lp - old).mean().exp().expand(len(lp)) if whole else (lp - old).exp()
    if kind == "cispo":
        return -stop_gradient(ratio.clamp(max=5)) * advantage * lp * weight
    if kind == "sapo":
        tau = 1 if advantage > 0 else 1.05
        return -advantage * 4 / tau * torch.sigmoid(tau * (ratio - 1)) * weight
    if kind == "vespo":
        power, decay = (2, 3) if advantage >= 0 else (3, 2)
        product = stop_gradient((ratio * weight).prod())
        return -(product**power) * (decay * (1 - product)).exp() * advantage * lp
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) * weight
