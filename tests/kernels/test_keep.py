"""Selective recomputation repeats neither attention nor a collective."""

import collections
import functools
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import gpu_libraries
import plain
import ranks
import treadle
from treadle.kernels import attention, attention_choice
from treadle.kernels.cpu import attention as native
from treadle.kernels.keep import keep
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.slots import missing_requirement
from treadle.models.replacements.activation_checkpoint import run_checkpointed

pytestmark = pytest.mark.llama_layers(2)
LAYOUT = AttentionLayout.of((130, 9, 20), (None, 0, None))


@pytest.mark.parametrize("backend", ["flash4", "flash3", "flash2", "cudnn", "varlen", "ascend", "native", "sdpa"])
def test_attention_runs_once_and_gives_the_same_gradients(backend, monkeypatch):
    if backend == "native" and (reason := missing_requirement("native", torch.device("cpu"))):
        pytest.skip(reason)
    calls = mock.Mock()
    monkeypatch.setattr(gpu_libraries, "attend", counted(gpu_libraries.attend, calls))
    monkeypatch.setattr(native, "_attend", counted(native._attend, calls))
    monkeypatch.setattr(
        attention.F, "scaled_dot_product_attention", counted(attention.F.scaled_dot_product_attention, calls)
    )
    torch.manual_seed(0)
    inputs = [torch.randn(size, dtype=torch.bfloat16, requires_grad=True) for size in [(159, 16), (16, 96), (64, 16)]]

    def layer(x, first, last):
        query, key, value = (x @ first).tanh().view(159, 6, 16).split([4, 1, 1], 1)
        output = attention_choice.SELF_TESTED[backend](query, key, value, LAYOUT, attention.AttentionRule(0.25))
        return output.flatten(1) @ last

    def run(mode):
        calls.reset_mock()
        gradients = torch.autograd.grad(run_checkpointed(mode, layer, *inputs).sum(), inputs)
        return calls.call_count, gradients

    with gpu_libraries.installed():
        (once, expected), (selective, found), (full, _) = map(run, ["none", "selective", "full"])
    assert once == selective < full
    assert all(map(torch.equal, found, expected))


def counted(function, calls):
    return lambda *args, **kwargs: [calls(), function(*args, **kwargs)][1]


def test_a_kept_calls_arguments_are_recomputed_and_not_held():
    storages = []

    def layer(x):
        argument = x.cos()
        storages.append(weakref.ref(argument.untyped_storage()))
        return keep(lambda y: y[1:].T.sin(), argument).exp()

    x = torch.randn(3, 4, requires_grad=True)
    output = run_checkpointed("selective", layer, x)
    assert storages[0]() is None
    (found,) = torch.autograd.grad(output.sum(), x)
    assert storages[1]() is None
    assert torch.equal(found, torch.autograd.grad(layer(x).sum(), x)[0])


def test_a_result_that_the_model_changes_in_place_is_computed_again():
    def layer(x):
        return keep(torch.sin, x * 2).mul_(3).square()

    x = torch.randn(5, requires_grad=True)
    found, expected = (torch.autograd.grad(run_checkpointed(m, layer, x).sum(), x)[0] for m in ("selective", "none"))
    assert torch.equal(found, expected)


def test_attention_dropout_draws_its_numbers_again():
    def layer(x):
        output = attention.sdpa(x, x, x, LAYOUT, attention.AttentionRule(0.25, dropout=0.5))
        return torch.dropout(output, 0.5, True).square()

    def gradient(mode):
        torch.manual_seed(0)
        x = torch.randn(159, 2, 8, requires_grad=True)
        return torch.autograd.grad(run_checkpointed(mode, layer, x).sum(), x)[0]

    assert torch.equal(gradient("selective"), gradient("none"))


def train_counting(recipe):
    """The run's folder, and how often this rank called each collective."""
    counts = collections.Counter()
    names = ("all_reduce", "all_to_all_single")
    spies = {name: counted(getattr(dist, name), functools.partial(counts.update, [name])) for name in names}
    with mock.patch.multiple(dist, **spies):
        return treadle.train(recipe).folder, counts


@pytest.mark.parametrize(
    ("family", "axis", "collective"),
    [
        ("llama", "tensor", "all_reduce"),
        ("llama", "sequence", "all_to_all_single"),
        ("qwen3_moe", "expert", "all_to_all_single"),
    ],
)
def test_no_collective_is_repeated(family, axis, collective, make_recipe):
    def run(recompute):
        recipe = make_recipe(family, train={"steps": 1, "recompute": recompute}, parallel={axis: 2})
        return ranks.run(2, ranks.call, __file__, "train_counting", recipe, reuse=True)[0]

    (plain_run, once), (selective_run, selective), (_, full) = map(run, ["none", "selective", "full"])
    assert once[collective] == selective[collective] < full[collective]
    plain.assert_identical(selective_run, plain_run)
