"""Recurrent layers compute a shared prefix once, and hand its state on to the samples that share it."""

import functools
import random
import types

import pytest
import torch
from transformers.models.falcon_h1 import modeling_falcon_h1
from transformers.models.qwen3_5 import modeling_qwen3_5

import own_loop
import plain
import scan_libraries
import treadle
from treadle.kernels.scans import backends
from treadle.models.tiling import tiler

# One of each kind of scan, and two whose mixers run for each sample, with what they need in their configs.
MODELS = {
    "qwen3_5": {},
    "kimi_linear": {},
    "falcon_h1": {"mamba_n_groups": 2},
    "mamba": {"state_size": 4},
    "minimax": {"num_local_experts": 2, "head_dim": 16, "block_size": 16, "router_aux_loss_coef": 0.0},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64},
}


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
def folder(tiny_model):
    return lambda family: tiny_model(family, **MODELS[family])


@pytest.fixture(scope="module")
def stock(folder):
    return functools.cache(lambda family: plain.train(plain.load(folder(family)), [dialogues()]))


def test_each_token_of_a_pack_is_computed_once(make_recipe, stock, monkeypatch):
    operation = backends.OPERATIONS["delta rule"]
    delta_rule = operation.backends["reference"]
    computed = []

    def counted(query, *others):
        computed.append(len(query))
        return delta_rule(query, *others)

    monkeypatch.setitem(operation.backends, "reference", counted)
    with treadle.Trainer(make_recipe("qwen3_5", kernels={"scan": "reference"})) as trainer:
        computed.clear()
        found = trainer.forward_backward(dialogues())
    assert computed == [PACK_TOKENS]
    assert found["loss"] == pytest.approx(stock("qwen3_5").losses[0], rel=1e-5)


@pytest.mark.parametrize("recompute", ["none", "selective", "tiled"])
@pytest.mark.parametrize("family", MODELS)
def test_shared_prefixes_train_like_stock_transformers(family, recompute, make_recipe, folder, stock, monkeypatch):
    monkeypatch.setattr(tiler, "TILE_TOKENS", 32)
    recipe = make_recipe(folder(family), train={"recompute": recompute})
    assert_same(own_loop.train(recipe, [dialogues()]), stock(family))


@pytest.mark.parametrize("family", MODELS)
def test_so_they_do_under_sequence_parallelism(family, make_recipe, folder, stock):
    recipe = make_recipe(folder(family), parallel={"sequence": 2}, train={"recompute": "full"})
    assert_same(own_loop.train(recipe, [dialogues()], processes=2), stock(family))


@pytest.mark.parametrize("family", ["falcon_h1", "mamba"])
def test_and_in_tiles_under_sequence_parallelism(family, make_recipe, folder, stock):
    recipe = make_recipe(folder(family), parallel={"sequence": 2}, train={"recompute": "tiled"})
    assert_same(own_loop.train(recipe, [dialogues()], processes=2, wrapper=own_loop.in_small_tiles), stock(family))


def test_heads_that_the_ranks_do_not_divide(make_recipe, tiny_model):
    model = tiny_model("falcon_h1", mamba_n_heads=3, mamba_d_ssm=48)
    found = own_loop.train(make_recipe(model, parallel={"sequence": 2}), [dialogues()], processes=2)
    assert_same(found, plain.train(plain.load(model), [dialogues()]))


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear", "falcon_h1", "mamba"])
def test_so_they_do_on_the_gpu_libraries(family, make_recipe, folder, stock, capsys):
    with scan_libraries.installed():
        assert_same(own_loop.train(make_recipe(folder(family)), [dialogues()]), stock(family))
    assert "convolution causal-conv1d, " in capsys.readouterr().out


@pytest.mark.parametrize("attention", ["auto", "stock"])
def test_a_fused_kernel_that_would_skip_adapters_is_never_called(attention, make_recipe, monkeypatch):
    def fused(*args, **kwargs):
        assert not torch.is_grad_enabled()  # only `probe` may

    monkeypatch.setattr(modeling_falcon_h1, "mamba2_split_conv1d_scan_combined", fused)
    own_loop.train(make_recipe("falcon_h1", kernels={"attention": attention}), [dialogues()])


def test_a_target_that_peft_refuses_is_named(make_recipe):
    with pytest.raises(treadle.InputError, match=r"lora.targets: PEFT cannot load .* out_proj"):
        treadle.Trainer(make_recipe("falcon_h1", lora={"targets": ["in_proj", "out_proj"]})).__enter__()


def test_qk_clip_takes_no_recurrent_layer_for_attention(make_recipe):
    recipe = make_recipe("kimi_linear", optimizer={"name": "muon", "qk_clip": 0.01})
    (row,) = own_loop.train(recipe, [dialogues()]).metrics
    assert row["qk/clipped_heads"] == 4  # those of its one attention layer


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
