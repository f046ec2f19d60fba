"""What a step leaves out, without changing its result."""

import random
from collections import defaultdict

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import plain
import ranks
import treadle
from treadle.training import rank


def dialogues():
    """Five rows: one system prompt, two earlier exchanges whose answers are learned, and an exchange of their own."""
    draw, rows = random.Random(0), []
    system, *earlier = ([first, *draw.choices(range(3, 259), k=size - 1)] for first, size in ((3, 20), (4, 9), (5, 9)))
    for number in range(5):
        ids = [*system, *earlier[number % 2], 10 + number, *draw.choices(range(3, 259), k=5)]
        rows.append({"input_ids": ids, "labels": [t if 25 <= at < 29 or at > 31 else -100 for at, t in enumerate(ids)]})
    return rows


@pytest.fixture
def lengths(monkeypatch):
    """Trains, and gives the tokens that each linear layer has seen."""

    def run(recipe):
        seen, loop = defaultdict(int), rank.train_steps

        def watched(run):
            for name, module in run.trainer.policy.model.network.model.named_modules():
                if name.endswith("up_proj"):
                    module.register_forward_pre_hook(lambda _, x, n=name: seen.update({n: seen[n] + x[0].shape[1]}))
            loop(run)

        monkeypatch.setattr(rank, "train_steps", watched)
        return treadle.train(recipe).folder, list(seen.values())

    return run


def test_shared_turns_are_computed_once_and_the_last_layer_only_at_targets(make_recipe, tiny_model, lengths):
    run, seen = lengths(make_recipe(rows=dialogues(), train={"steps": 2}))
    plain.assert_same(plain.history(run), plain.train(plain.load(tiny_model()), [dialogues()] * 2))
    assert seen == [2 * (20 + 2 * 9 + 5 * 6)] * 3 + [2 * (2 * 4 + 5 * 3)]


def test_so_they_are_on_other_layouts_and_models(make_recipe, tiny_model):
    cases = {"mistral": {"sequence": 2}, "qwen3": {"pipeline": 2}, "phi3": {"tensor": 2}, "qwen3_moe": {"expert": 2}}
    sections = {"train": {"steps": 2, "recompute": "full"}, "moe": {"counts": "exact"}}
    recipes = [make_recipe(family, dialogues(), parallel=layout, **sections) for family, layout in cases.items()]
    for family, run in zip(cases, ranks.run(2, ranks.train_each, recipes)[0], strict=True):
        expected = plain.train(plain.load(tiny_model(family)), [dialogues()] * 2, balance="moe" in family)
        plain.assert_same(plain.history(run), expected)


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_nothing_goes_backward_below_the_lowest_trained_weight(make_recipe, monkeypatch, recompute):
    def backward_work(layer):
        counter, backward = FlopCounterMode(display=False), torch.autograd.backward

        def counted(*arguments, **named):
            with counter:
                backward(*arguments, **named)

        with monkeypatch.context() as patch:
            patch.setattr(torch.autograd, "backward", counted)
            lora = {"rank": 2, "targets": [f"layers.{layer}.self_attn.q_proj"]}
            seen = {"linear": "reference"}  # the counter knows only torch's products
            treadle.train(make_recipe(lora=lora, kernels=seen, train={"steps": 1, "recompute": recompute}))
        return counter.get_total_flops()

    assert 0 < backward_work(3) < backward_work(0) / 4
