"""Recurrent layers compute a shared prefix once, and hand its state on to the samples that share it."""

import random
import types

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

import own_loop
import plain
import treadle
from treadle.kernels.layout import AttentionLayout
from treadle.models.families.forest import convolve, scan
from treadle.models.tiling import tiler

# Two trees and a lone root. Some segments are shorter than the convolution, and siblings differ in length.
LENGTHS = (5, 1, 2, 9, 1, 3, 4, 70, 2, 1)
PARENTS = (None, 0, 1, 2, 2, 0, None, None, 7, 7)


def dialogues():
    """Rows that share 70 tokens, then in two groups 2 or 9 more, and a row that shares nothing."""
    draw = random.Random(0)

    def tokens(first, count):
        return [first, *draw.choices(range(3, 250), k=count - 1)]

    system = tokens(3, 70)
    earlier = [tokens(4, 2), tokens(5, 9)]
    samples = [[*system, *earlier[number % 2], *tokens(10 + number, 2 + number)] for number in range(4)]
    return [{"input_ids": ids, "labels": [-100] * (len(ids) - 2) + ids[-2:]} for ids in (*samples, tokens(20, 6))]


PACK_TOKENS = 70 + 2 + 9 + (2 + 3 + 4 + 5) + 6


@pytest.fixture(scope="module")
def stock(tiny_model):
    return plain.train(plain.load(tiny_model("qwen3_5")), [dialogues()])


def test_each_token_of_a_pack_is_computed_once(make_recipe, stock, monkeypatch):
    delta_rule = modeling_qwen3_5.torch_chunk_gated_delta_rule
    computed = []

    def counted(query, key, value, **options):
        computed.append(int(value.flatten(2).any(2).sum()))  # padding is all zeros
        return delta_rule(query, key, value, **options)

    with treadle.Trainer(make_recipe("qwen3_5")) as trainer:
        monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", counted)
        found = trainer.forward_backward(dialogues())
    assert sum(computed) == PACK_TOKENS
    assert found["loss"] == pytest.approx(stock.losses[0], rel=1e-5)


@pytest.mark.parametrize("recompute", ["none", "tiled"])
def test_shared_prefixes_train_like_stock_transformers(recompute, make_recipe, stock, monkeypatch):
    monkeypatch.setattr(tiler, "TILE_TOKENS", 32)
    assert_same(own_loop.train(make_recipe("qwen3_5", train={"recompute": recompute}), [dialogues()]), stock)


def test_so_they_do_under_sequence_parallelism(make_recipe, stock):
    assert_same(own_loop.train(make_recipe("qwen3_5", parallel={"sequence": 2}), [dialogues()], processes=2), stock)


def test_a_gpu_kernel_that_transformers_calls_on_a_cpu_is_named(make_recipe, monkeypatch):
    """transformers 5.17 calls flash-linear-attention wherever that is installed."""

    def kernel(*args, **kwargs):
        raise ValueError("Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)")

    in_package = types.FunctionType(kernel.__code__, {"__name__": "fla.ops.gated_delta_rule.chunk"})
    recipe = make_recipe("qwen3_5")
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", in_package)
    with pytest.raises(treadle.InputError, match="Upgrade transformers, or uninstall flash-linear-attention"):
        treadle.train(recipe)


def assert_same(found, expected):
    """Compare the loss and the gradients. The rows have no images, so the tower's weights are not trained."""
    assert found.losses == pytest.approx(expected.losses, rel=1e-5)
    assert found.norms == pytest.approx(expected.norms, rel=1e-4)
    plain.assert_close(found.grads[0], expected.grads[0], 1e-4)


def on_each_path(function, x, layout):
    """Run a function on each segment's whole path from its root, and keep the segment's own tokens."""
    paths = x[layout.paths].split(layout.key_lengths)
    return torch.cat([function(path)[-length:] for path, length in zip(paths, LENGTHS, strict=True)])


def assert_same_function(found, expected, x):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    grad = torch.randn_like(found)
    grads = [torch.autograd.grad(output, x, grad)[0] for output in (found, expected)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reach", [0, 1, 3])
def test_any_causal_convolution_follows_the_forest(reach):
    layout = AttentionLayout.of(LENGTHS, PARENTS)
    x = torch.randn(sum(LENGTHS), 3, requires_grad=True)
    layer = torch.nn.Conv1d(3, 3, reach + 1, padding=reach)

    def convolution(row):
        return layer(row.T).T[: len(row)]

    assert_same_function(convolve(convolution, x, layout, reach), on_each_path(convolution, x, layout), x)


def test_any_recurrence_follows_the_forest():
    layout = AttentionLayout.of(LENGTHS, PARENTS)
    x = torch.randn(sum(LENGTHS), 3, requires_grad=True)

    def running_sum(rows, state, keeps_state):
        sums = rows[0].cumsum(1) + (0 if state is None else state[:, None])
        return sums, sums[:, -1] if keeps_state else None

    assert_same_function(scan(running_sum, [x], layout, chunk=2), on_each_path(lambda y: y.cumsum(0), x, layout), x)
