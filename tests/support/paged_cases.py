"""Inputs for paged attention, and its outputs by the definition."""

import math

import torch

from treadle.kernels.attention import AttentionRule

RULES = {
    "plain": {},
    "window": {"window": 21},
    "chunk": {"chunk": 24},
    "cap": {"cap": 1.5},
    "sinks": {"sinks": True, "window": 40},
}


def attended(length, rule):
    """Return the places that the last of `length` tokens attends to."""
    last = length - 1
    places = [place for place in range(length) if not rule.window or last - place < rule.window]
    return [place for place in places if not rule.chunk or place // rule.chunk == last // rule.chunk]


def paged_case(
    lengths, rule, heads=6, key_heads=2, key_size=24, value_size=40, page_size=16, dtype=torch.float32, device="cpu"
):
    """Return the arguments of `paged_attention`. What no query attends to is NaN, or the number of no page."""
    generator = torch.Generator().manual_seed(0)
    settings = dict(RULES[rule])
    if "sinks" in settings:
        settings["sinks"] = torch.randn(heads, generator=generator).to(device, dtype)
    rule = AttentionRule(key_size**-0.5, **settings)
    width = math.ceil(max(lengths) / page_size) + 1
    count = len(lengths) * width
    numbers = torch.randperm(count, generator=generator).view(-1, width)
    table = torch.tensor([-1, 1 << 30], dtype=torch.int32).repeat(count)[:count].view(-1, width)
    keys = torch.full((count, key_heads, page_size, key_size), math.nan)
    values = torch.full((count, key_heads, page_size, value_size), math.nan)
    for sequence, length in enumerate(lengths):
        places = torch.tensor(attended(length, rule), dtype=torch.long)
        pages = numbers[sequence, places // page_size]
        table[sequence, places // page_size] = pages.int()
        keys[pages, :, places % page_size] = torch.randn(len(places), key_heads, key_size, generator=generator)
        values[pages, :, places % page_size] = torch.randn(len(places), key_heads, value_size, generator=generator)
    query = 2 * torch.randn(len(lengths), heads, key_size, generator=generator)
    floats = [tensor.to(device, dtype) for tensor in (query, keys, values)]
    return *floats, table.to(device), torch.tensor(lengths, dtype=torch.int32, device=device), rule


def expected_outputs(query, keys, values, table, lengths, rule):
    """Compute attention in float64, one head of one sequence at a time."""
    query, keys, values = (tensor.cpu().double() for tensor in (query, keys, values))
    group = query.shape[1] // keys.shape[1]
    page_size = keys.shape[2]
    outputs = torch.zeros(*query.shape[:2], values.shape[3], dtype=torch.float64)
    for sequence, length in enumerate(lengths.tolist()):
        places = torch.tensor(attended(length, rule), dtype=torch.long)
        pages = table.cpu()[sequence, places // page_size].long()
        for head in range(query.shape[1] if length else 0):
            scores = rule.scale * keys[pages, head // group, places % page_size] @ query[sequence, head]
            weights = (rule.cap * (scores / rule.cap).tanh() if rule.cap else scores).exp()
            total = weights.sum() + (0 if rule.sinks is None else math.exp(rule.sinks[head]))
            outputs[sequence, head] = weights @ values[pages, head // group, places % page_size] / total
    return outputs
