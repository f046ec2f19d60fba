"""Adapters on the embedding and the head compute what stock PEFT's do, on any layout and in every export."""

import pytest
import torch

import plain
import ranks
import tiny
import treadle
from treadle.verification.objective import GAP

pytestmark = pytest.mark.llama_layers(2)

ROWS = tiny.token_rows(10)
BOTH = ["embed_tokens", "lm_head"]


def recipe_with(make_recipe, family, targets, **sections):
    return make_recipe(family, ROWS, lora={"rank": 3, "alpha": 6, "targets": targets}, train={"steps": 2}, **sections)


@torch.no_grad()
def loss_of(model):
    return model(**plain.padded(ROWS[5:])).loss.item()


@pytest.mark.parametrize(
    ("family", "targets", "head"),
    [
        ("llama", [*BOTH, "q_proj"], "auto"),  # tied
        ("llama", ["embed_tokens"], "auto"),
        ("gemma2", BOTH, "auto"),  # scaled embeddings and capped logits
        ("phi", ["lm_head"], "auto"),  # a head with a bias
        ("qwen2", [*BOTH, "all-linear"], "reference"),
    ],
    ids=str,
)
def test_a_step_and_its_exports_equal_stock_peft(family, targets, head, make_recipe, tiny_model, tmp_path):
    result = treadle.train(recipe_with(make_recipe, family, targets, kernels={"head": head}))
    first = treadle.export(result.folder, tmp_path / "first", step=1)
    stock = plain.train(plain.with_adapter(tiny_model(family), first), [ROWS[5:]])
    found = plain.history(result.folder)
    assert found.losses[1] == pytest.approx(stock.losses[0], rel=1e-5)
    expected = {name.removesuffix(".default"): grad for name, grad in stock.grads[0].items()}
    plain.assert_close(found.grads[1], expected, 1e-4)
    assert all(any(end in name for name in stock.grads[0]) == (end in targets) for end in BOTH)
    merged = plain.load(treadle.export(result.folder, tmp_path / "merged", step=1, merge=True))
    assert loss_of(merged) == pytest.approx(stock.losses[0], rel=1e-5)


def test_two_ranks_give_the_single_process_run(make_recipe):
    sections = {"data": {"add_tokens": ["<|new|>"]}}
    expected = plain.history(treadle.train(recipe_with(make_recipe, "llama", BOTH, **sections)).folder)
    layouts = ({"tensor": 2}, {"shard": 2}, {"pipeline": 2})
    recipes = [recipe_with(make_recipe, "llama", BOTH, parallel=layout, **sections) for layout in layouts]
    runs, _ = ranks.run(2, ranks.train_each, recipes)
    for run in runs:
        plain.assert_same(plain.history(run), expected)


@pytest.mark.parametrize(("family", "targets"), [("llama", BOTH), ("qwen2", ["lm_head"])], ids=str)
def test_trained_rows_go_into_the_export_beside_the_adapter(family, targets, make_recipe, tiny_model, tmp_path):
    """PEFT refuses `trainable_token_indices` on a module that has an adapter."""
    rows = [{key: [*values, tiny.VOCABULARY, 5] for key, values in row.items()} for row in ROWS]
    lora = {"rank": 3, "targets": targets}
    result = treadle.train(make_recipe(family, rows, lora=lora, data={"add_tokens": ["<|new|>"]}, train={"steps": 2}))
    first = treadle.export(result.folder, tmp_path / "first", step=1)
    base = plain.load(tiny_model(family))
    base.resize_token_embeddings(tiny.VOCABULARY + 1)
    adapted = plain.with_adapter(tiny.save(base, tmp_path / "resized"), first)
    merged = plain.load(treadle.export(result.folder, tmp_path / "merged", step=1, merge=True))
    again = treadle.train(make_recipe(first, rows[5:], lora={}, train={"steps": 1}))
    losses = [model(**plain.padded(rows[5:])).loss.item() for model in (adapted, merged)]
    assert [*losses, again.metrics[0]["loss"]] == pytest.approx([result.metrics[1]["loss"]] * 3, rel=1e-5)
    assert treadle.generate(first, "Hi", max_tokens=4, temperature=0) == treadle.generate(
        tmp_path / "merged", "Hi", max_tokens=4, temperature=0
    )


def test_the_sampler_and_the_reference_see_them_as_the_trainer_does(make_rl):
    recipe = make_rl(lora={"rank": 3, "targets": BOTH}, objective={"beta": 0.1}, optimizer={"lr": 0.05})
    metrics = treadle.train(recipe).metrics
    assert metrics[0]["kl"] == pytest.approx(0, abs=1e-7)
    assert metrics[-1]["kl"] > 1e-4
    assert all(row[GAP] < 1e-4 for row in metrics)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"targets": ["lm_head"], "dora": True}, r"lora\.dora cannot be used with the target lm_head"),
        ({"targets": ["lm_head"], "modules_to_save": ["embed_tokens"]}, "is adapted or quantised"),
    ],
)
def test_what_they_cannot_be_combined_with_is_refused(lora, message, make_recipe):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(make_recipe("llama", lora=lora))
