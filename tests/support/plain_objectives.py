"""The oracle for the token and preference objectives: each sample alone, on a stock model's full logits."""

import copy

import torch
import torch.nn.functional as F

import plain


def scored(model, row):
    """The logits that predict the row's labels, and those labels."""
    labels, seen = torch.tensor(row["labels"][1:]), row["media"](len(row["labels"])) if "media" in row else {}
    logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False, **seen).logits[0, :-1]
    return logits[labels != -100], labels[labels != -100]


def total(model, row):
    logits, labels = scored(model, row)
    return -F.cross_entropy(logits, labels, reduction="sum")


def kl(p, q):
    return (p * (p / q).log()).sum()


def token_loss(model, frozen, rows, name, z_loss=0, alpha=0.1, beta=0, temperature=1, **_):
    loss = count = 0
    for row in rows:
        (logits, labels), other = scored(model, row), scored(frozen, row)[0].detach()
        p, q = (logits / temperature).softmax(-1), (other / temperature).softmax(-1)
        picked, mixed = p[range(len(labels)), labels], beta * q + (1 - beta) * p
        if name == "distill":
            loss += (
                kl(q, p) if beta == 0 else kl(p, q) if beta == 1 else beta * kl(q, mixed) + (1 - beta) * kl(p, mixed)
            )
        elif name == "custom":
            loss += -((1 - picked) ** 2 * picked.log()).sum()
        else:
            loss += -(picked.log() * (1 if name == "sft" else picked.detach())).sum()
        loss += z_loss * logits.logsumexp(-1).square().sum() + (alpha * kl(q, p) if name == "asft" else 0)
        count += len(labels)
    return loss / count


def pair_loss(model, frozen, rows, name, beta=0.1, label_smoothing=0, gamma=0.5, cpo_alpha=0, **_):
    losses, chosen_total, chosen_tokens = [], 0, 0
    for pair in zip(rows[::2], rows[1::2], strict=True):
        (good, bad), (n_good, n_bad) = (
            (total(model, row) for row in pair),
            (len(scored(frozen, row)[1]) for row in pair),
        )
        r_good, r_bad = good - total(frozen, pair[0]).detach(), bad - total(frozen, pair[1]).detach()
        odds = [(mean.exp() / (1 - mean.exp())).log() for mean in (good / n_good, bad / n_bad)]
        lead = beta * (r_good - r_bad)
        losses.append(
            {
                "dpo": -(1 - label_smoothing) * lead.sigmoid().log() - label_smoothing * (-lead).sigmoid().log(),
                "ipo": (r_good / n_good - r_bad / n_bad - 1 / (2 * beta)) ** 2,
                "simpo": -(beta * (good / n_good - bad / n_bad) - gamma).sigmoid().log(),
                "orpo": -good / n_good - beta * (odds[0] - odds[1]).sigmoid().log(),
            }[name]
        )
        chosen_total += good
        chosen_tokens += n_good
    return sum(losses) / len(losses) - cpo_alpha * chosen_total / chosen_tokens


def kto_loss(model, frozen, rows, beta=0.1, desirable_weight=1, undesirable_weight=1, **_):
    def ratio(row):
        return total(model, row) - total(frozen, row).detach()

    def crossed(first, second):
        prompt, answer = first["input_ids"][: first["labels"].count(-100)], [t for t in second["labels"] if t != -100]
        return first | {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    baseline = max(0, sum(ratio(crossed(row, rows[index - 1])).item() for index, row in enumerate(rows)) / len(rows))
    gains = [(beta * (ratio(row) - baseline), row["good"]) for row in rows]
    return sum(
        desirable_weight * (-g).sigmoid() if good else undesirable_weight * g.sigmoid() for g, good in gains
    ) / len(rows)


def train(model, frozen, steps, objective):
    loss = {"kto": kto_loss} | dict.fromkeys(["dpo", "ipo", "simpo", "orpo"], pair_loss)
    (weights, optimizer), history, frozen = plain.optimizer_for(model), plain.History(), frozen or copy.deepcopy(model)
    for rows in steps:
        plain.update(
            loss.get(objective["name"], token_loss)(model, frozen, rows, **objective), weights, optimizer, history
        )
    return history
