"""Balancing a mixture of experts, against worked figures and the stock model's own routing."""

import pytest
import torch

import plain
import tiny
import treadle
from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.models.moe import Routing
from treadle.objectives.moe_balance import MoeBalance
from treadle.recipe.sections.training import MoeSettings


def balance_of(family, settings, **shape):
    model = tiny.build(family, **shape)
    return MoeBalance(Routing(model, torch.device("cpu")), MoeSettings(**settings), model.config)


def test_the_balance_loss_of_two_halves_adds_up_to_that_of_the_whole():
    balance = balance_of("qwen3_moe", {"balance_loss": 1}, num_experts=4, num_hidden_layers=1)
    logits = torch.tensor([[2.0, 1, 0, -1], [2, 0, 1, -1], [0, 1, 2, 3], [3, 2, 0, 1]])
    halves, total = [Sample.from_labels([1, 1], [1, 1])] * 2, 0
    balance.observe(torch.tensor([[3, 2, 2, 1]]), halves)
    for half, rows in zip(halves, logits.chunk(2), strict=True):
        balance.routing.logits = [rows]
        total += balance.terms(Pack.of([[half]]))["balance"] / balance.divisors(halves)["balance"]
    assert total.item() == pytest.approx(2.292156, abs=1e-6)


def test_the_bias_moves_against_the_load():
    balance = balance_of("deepseek_v3", {"bias_rate": 0.1}, n_routed_experts=4, num_hidden_layers=2)
    bias = balance.routing.biased[0].e_score_correction_bias.zero_()
    balance.move_bias(torch.tensor([[5, 1, 1, 1]]))
    assert bias.tolist() == pytest.approx([-0.15, 0.05, 0.05, 0.05])


def test_by_default_the_counts_are_the_previous_steps(make_recipe, tiny_model, steps, capsys):
    first, second, _ = treadle.train(make_recipe("qwen3_moe", optimizer={"lr": 0}, train={"recompute": "full"})).metrics
    assert "0.1 x router balance (from the model's router_aux_loss_coef; previous counts)" in capsys.readouterr().out
    model = plain.load(tiny_model("qwen3_moe"))

    def scores(rows):  # [layers, tokens, experts]
        outputs = [model(torch.tensor([row["input_ids"]]), output_router_logits=True) for row in rows]
        return torch.cat([torch.stack(output.router_logits) for output in outputs], dim=1).softmax(-1)

    counts = torch.nn.functional.one_hot(scores(steps[0]).topk(2).indices, 8).sum((1, 2))
    assert first["loss/balance"] == pytest.approx(0.1 * 2, rel=1e-5)  # even shares before there are any counts
    assert first["moe/max_load"] == pytest.approx((counts.max() / counts.float().mean()).item())
    expected = 0.1 * 8 * (2 * counts.sum(0) / counts.sum()) @ scores(steps[1]).mean((0, 1))
    assert second["loss/balance"] == pytest.approx(expected.item(), rel=1e-5)
    assert second["loss"] == pytest.approx(second["loss/balance"] + second["loss/cross_entropy"])


@pytest.mark.parametrize("rate", [0, 0.01])
def test_deepseeks_bias_is_frozen_unless_asked_and_then_exported(rate, make_recipe, tiny_model, steps):
    result = treadle.train(make_recipe("deepseek_v3", moe={"bias_rate": rate}, train={"steps": 1}))
    source, picks = plain.load(tiny_model("deepseek_v3")), []
    router = source.model.layers[1].mlp.gate
    source.model.layers[1].mlp.experts.register_forward_pre_hook(
        lambda module, inputs: picks.append(inputs[1].flatten())
    )
    for row in steps[0]:
        source(torch.tensor([row["input_ids"]]))
    counts = torch.bincount(torch.cat(picks), minlength=8).float()
    change = rate * torch.sign(counts.mean() - counts)
    found = plain.load(result.model).model.layers[1].mlp.gate.e_score_correction_bias
    torch.testing.assert_close(found, router.e_score_correction_bias + change - change.mean())
