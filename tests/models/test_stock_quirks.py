"""Unusual stock models: shortcuts in eval mode, tensor-parallel plans, tied layers and ways to count positions."""

import pytest
import torch

import own_loop
import plain
import tiny
import tiny_any
import treadle
from treadle.data.chat.positions import COUNTS_FROM_PADDING, positions_of
from treadle.verification import oracle

ROWS = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in (list(range(10, 30)), list(range(40, 47)))]
PAIRS = [{"prompt": "What is the colour of the sky on a clear day?", "chosen": "It is blue.", "rejected": "Green."}]
# The key of each shortcut, a value at which a tiny model takes it, and one at which it does not.
SHORTCUTS = {"rwkv": ("rescale_every", 2, 0), "xlstm": ("max_inference_chunksize", 16, 16_384)}


def saved(kind, folder, **changes):
    model = tiny_any.build(kind)
    model.config.update(changes)
    return tiny.save(model, folder / kind)


def with_and_without_shortcut(kind, folder):
    key, *values = SHORTCUTS[kind]
    return [saved(kind, folder / str(value), **{key: value}) for value in values]


@pytest.mark.parametrize(
    ("kind", "kernels"), [("rwkv", {}), ("xlstm", {}), ("xlstm", {"attention": "stock", "head": "reference"})], ids=str
)
def test_dpo_takes_no_shortcut_for_inference(kind, kernels, make_recipe, tmp_path):
    found, expected = (
        own_loop.train(make_recipe(folder, PAIRS, objective={"name": "dpo"}, kernels=kernels), [PAIRS])
        for folder in with_and_without_shortcut(kind, tmp_path)
    )
    plain.assert_close(found.grads[0], expected.grads[0], 1e-6)
    plain.assert_close(found.weights, expected.weights, 1e-6)


@pytest.mark.parametrize("kind", SHORTCUTS)
def test_nor_does_the_oracle_of_verify(kind, tmp_path):
    found, expected = (
        oracle.cross_entropy_step(oracle.load(folder, folder, False), ROWS, 0, None)
        for folder in with_and_without_shortcut(kind, tmp_path)
    )
    plain.assert_close(found.grads, expected.grads, 1e-6)


def test_an_evaluation_leaves_the_weights_of_rwkv_as_they_are(make_recipe, tmp_path):
    folder = saved("rwkv", tmp_path, rescale_every=2)
    found = own_loop.train(make_recipe(folder, optimizer={"lr": 1e-12}), [ROWS], held_out=ROWS)
    plain.assert_close(found.weights, plain.load(folder).state_dict(), 1e-6)


@pytest.mark.skipif(tiny.OLDEST, reason="it lacks these types")
@pytest.mark.parametrize("kind", ["qwen4_text", "doge", "minicpm5_moe"])
def test_an_unusual_tensor_parallel_plan_gives_the_stock_gradients(kind, make_recipe, tmp_path):
    folder = saved(kind, tmp_path)
    expected = oracle.cross_entropy_step(plain.load(folder), ROWS, 0, None)
    recipe = make_recipe(folder, parallel={"tensor": 2}, moe={"balance_loss": 0})
    found = own_loop.train(recipe, [ROWS], processes=2)
    assert found.losses[0] == pytest.approx(expected.loss, rel=1e-5)
    plain.assert_close(found.grads[0], expected.grads, 1e-4)


def test_a_rank_without_rows_has_gradients_for_the_same_weights(make_recipe, tmp_path):
    folder = saved("rwkv", tmp_path)
    expected = oracle.cross_entropy_step(plain.load(folder).train(), ROWS[:1], 0, None)
    found = own_loop.train(make_recipe(folder, parallel={"shard": 2}), [ROWS[:1]], processes=2)
    plain.assert_close(found.grads[0], expected.grads, 1e-4)


def test_an_adapter_on_a_weight_that_layers_share_is_not_merged(make_recipe, tmp_path):
    recipe = make_recipe(saved("zamba2", tmp_path), ROWS, lora={"rank": 2}, batch={"rows": 2}, train={"steps": 1})
    run = treadle.train(recipe)
    with pytest.raises(treadle.InputError, match=r"cannot be merged, because .*shared_transformer"):
        treadle.export(run.folder, tmp_path / "merged", merge=True)
    assert not (tmp_path / "merged").exists()


def test_qlora_keeps_a_weight_that_layers_share(make_recipe, tmp_path):
    folder = saved("zamba2", tmp_path)
    stock = plain.load(folder).model.layers[1].shared_transformer.self_attn.q_proj
    with treadle.Trainer(make_recipe(folder, lora={"rank": 2, "quantize": "nf4"})) as trainer:
        layers = trainer.policy.model.network.model.model.layers
        assert layers[0].mamba.in_proj.weight.dtype == torch.uint8
        for layer in (layers[1], layers[3]):
            torch.testing.assert_close(layer.shared_transformer.self_attn.q_proj.weight, stock.weight)


@pytest.mark.parametrize("kind", COUNTS_FROM_PADDING)
def test_the_context_length_leaves_out_the_positions_up_to_the_padding_token(kind):
    model = tiny_any.build(kind)
    tokens = torch.full((1, positions_of(model.config) + 1), 5)
    model(input_ids=tokens[:, 1:])
    with pytest.raises((IndexError, RuntimeError)):
        model(input_ids=tokens)


def test_a_row_with_a_token_that_has_no_position_is_a_bad_row(make_recipe, tmp_path):
    padded = {"input_ids": [5, 1, 6, 7], "labels": [-100, -100, 6, 7]}
    with pytest.raises(treadle.InputError, match="padding token 1, which has no position"):
        treadle.train(make_recipe(saved("roberta", tmp_path), [*ROWS, padded]))
