"""`train.recompute: tiled` gives the results of stock transformers, with every feature and on every layout."""

import importlib.util
import random

import pytest
import torch

import families
import own_loop
import plain
import tiny
import treadle
from treadle.models.tiling import tiler

TILED = {"recompute": "tiled"}
EXACT = {"counts": "exact"}


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def long_row(tokens, prompt=9):
    ids = random.Random(tokens).choices(range(3, tiny.VOCABULARY), k=tokens)
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


@pytest.fixture
def small_tiles(monkeypatch):
    """Cut even a short pack into tiles, and check afterwards that something was."""
    monkeypatch.setattr(tiler, "TILE_TOKENS", 16)
    counts = []
    call = tiler.TiledFunction.__call__

    def counted(self, inputs):
        counts.append(self.tiles)
        return call(self, inputs)

    monkeypatch.setattr(tiler.TiledFunction, "__call__", counted)
    yield
    assert max(counts) > 1


USUAL = ("qwen3_moe", "gemma3_text", "gpt_oss", "bloom")


@pytest.mark.parametrize("family", [name if name in USUAL else extended(name) for name in tiny.FAMILIES])
def test_it_trains_like_stock_transformers(family, make_recipe, tiny_model, steps, small_tiles):
    found = own_loop.train(make_recipe(family, train=TILED, moe=EXACT), steps[:2])
    plain.assert_same(found, plain.train(plain.load(tiny_model(family)), steps[:2], balance=family in tiny.BALANCED))


def test_a_padded_batch_of_an_moe_model(make_recipe, steps, small_tiles):
    """DeepSeek's router takes the rows of a batch apart, and returns them end to end."""
    found, expected = (
        own_loop.train(make_recipe("deepseek_v3", train={"recompute": mode}, kernels={"attention": "stock"}), steps[:1])
        for mode in ("tiled", "none")
    )
    plain.assert_same(found, expected)
    assert found.metrics[0]["moe/max_load"] == expected.metrics[0]["moe/max_load"]


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen2", {"quantize": "nf4"}),
        ("qwen2", {"dora": True}),
        extended("qwen3_moe", {"targets": ["all-linear", "experts"]}),
        extended("gpt2", {}),
    ],
    ids=str,
)
def test_adapters_train_as_without_tiles(family, lora, make_recipe, steps, small_tiles):
    found, expected = (
        own_loop.train(make_recipe(family, lora={"rank": 4} | lora, train={"recompute": mode}), steps[:2])
        for mode in ("tiled", "none")
    )
    plain.assert_same(found, expected)


def test_the_backward_pass_draws_the_same_dropout(make_recipe, steps, small_tiles):
    """With the masks fixed by a seed, the gradient must be the slope of the loss."""
    recipe = make_recipe("qwen2", lora={"rank": 4, "dropout": 0.5}, train=TILED | {"steps": 9}, optimizer={"lr": 0})
    with treadle.Trainer(recipe) as trainer:
        shards = [shard for shard in trainer.policy.model.shards if shard.tensor.requires_grad]

        def step_after(moves):
            with torch.no_grad():
                for shard, move in zip(shards, moves, strict=True):
                    shard.local.add_(move)
            loss = trainer.forward_backward(steps[0])["loss"]
            grads = [shard.grad.clone() for shard in shards]
            trainer.optim_step()
            return loss, grads

        trainer.policy.model.network.register_forward_pre_hook(lambda *_: torch.manual_seed(0) and None)
        _, grads = step_after([0.05 * torch.randn_like(shard.local) for shard in shards])
        norm = torch.cat([grad.flatten() for grad in grads]).norm().item()
        step = 2.5e-4  # the difference's error grows with its square, and can be 0.6% at 1e-3
        above, _ = step_after([step / norm * grad for grad in grads])
        below, _ = step_after([-2 * step / norm * grad for grad in grads])
    assert (above - below) / (2 * step) == pytest.approx(norm, rel=2e-3)


@pytest.mark.parametrize(
    "precision",
    [{"precision": "bf16", "weights": "bf16"}, extended({"precision": "bf16"}), extended({"precision": "fp16"})],
    ids=str,
)
def test_low_precision_is_close_to_fp32(precision, make_recipe, small_tiles):
    low, high = (
        treadle.train(make_recipe("qwen2", train=train | {"steps": 1})).metrics[0] for train in (TILED | precision, {})
    )
    assert low["loss"] != high["loss"]
    assert low["loss"] == pytest.approx(high["loss"], rel=0.01)
    assert low["grad_norm"] == pytest.approx(high["grad_norm"], rel=0.03)


@pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")
def test_fp8_is_near_fp32_in_tiles(make_recipe, steps, small_tiles):
    low, high = (
        own_loop.train(make_recipe("qwen2", train=train), steps[:1]) for train in (TILED | {"precision": "fp8"}, {})
    )
    assert low.losses == pytest.approx(high.losses, rel=0.02)
    ours, theirs = (torch.cat([run.grads[0][name].flatten() for name in high.grads[0]]) for run in (low, high))
    assert 0.95 < torch.cosine_similarity(ours, theirs, 0) < 0.999


@pytest.mark.extended
def test_images_and_a_trained_tower(make_recipe, media, small_tiles):
    rows = families.rows("qwen3_vl")
    sections = {"media": {"dir": str(media)}, "data": {"workers": 0}}
    found, expected = (
        own_loop.train(make_recipe("qwen3_vl", rows, train={"recompute": mode}, **sections), [rows[:3]])
        for mode in ("tiled", "none")
    )
    plain.assert_same(found, expected)


@pytest.mark.extended
@pytest.mark.parametrize("objective", ["dpo", "grpo", "diffusion"])
def test_other_objectives(objective, make_recipe, make_rl, small_tiles):
    def run(mode):
        train = {"recompute": mode, "steps": 2}
        if objective == "grpo":
            return treadle.train(make_rl("qwen2", train=train, objective={"beta": 0.1}))
        answers = (
            {"chosen": "A good answer.", "rejected": "No."} if objective == "dpo" else {"completion": "Yes, it is."}
        )
        rows = [{"prompt": f"Is {number} a number?"} | answers for number in range(10)]
        return treadle.train(make_recipe("qwen2", rows, train=train, objective={"name": objective}))

    plain.assert_same(plain.history(run("tiled").folder), plain.history(run("none").folder))


def test_the_mlp_runs_no_third_time(make_recipe, steps, small_tiles):
    """It also shows that the mode can change between steps."""
    tokens = {}
    with treadle.Trainer(make_recipe("qwen2", kernels={"linear": "reference"})) as trainer:
        network = trainer.policy.model.network
        rows = []
        network.model.model.layers[0].mlp.up_proj.register_forward_pre_hook(
            lambda _, inputs: rows.append(inputs[0].shape[1])
        )
        for mode in ("none", "full", "tiled"):
            trainer.policy.model.checkpointing.mode = mode
            rows.clear()
            trainer.forward_backward(steps[0])
            trainer.optim_step()
            tokens[mode] = sum(rows)
    assert tokens["tiled"] == tokens["full"] == 2 * tokens["none"]


@pytest.mark.parametrize(("family", "warns"), [("opt", True), ("gpt2", False)])
def test_a_model_without_an_mlp_module_is_pointed_out(family, warns, make_recipe, capsys):
    with treadle.Trainer(make_recipe(family, train=TILED)):
        assert ("no MLP module" in "".join(capsys.readouterr())) == warns


LEAN = {"reshard_after_forward": True, "reduce_every": "pack"}


@pytest.mark.parametrize(
    ("family", "layout", "lora"),
    [
        ("deepseek_v3", {"shard": 2, "expert": 2} | LEAN, None),
        ("qwen2", {"tensor": 2, "offload_activations": True}, None),
        extended("qwen3_moe", {"shard": 2, "expert": 2}, None),
        extended("qwen3_moe", {"shard": 2, "expert": 2} | LEAN, {"rank": 4, "targets": ["all-linear", "experts"]}),
        extended("qwen3_moe", {"tensor": 2}, None),
        extended("gpt_oss", {"sequence": 2, "expert": 2}, None),
        extended("qwen3", {"pipeline": 2}, None),
        extended("qwen2", {"shard": 2} | LEAN, {"rank": 4, "quantize": "nf4"}),
    ],
    ids=str,
)
def test_layouts(family, layout, lora, make_recipe):
    """One rank has a pack of several tiles. The other has a short one, and in the second step an empty one."""
    length = tiler.TILE_TOKENS * layout.get("sequence", 1) + 40
    steps = [[long_row(length), *tiny.token_rows(1)], [long_row(length + 1)]]
    sections = {"moe": EXACT, "data": {"max_length": length + 1}} | ({"lora": lora} if lora else {})
    found = own_loop.train(make_recipe(family, parallel=layout, train=TILED, **sections), steps, processes=2)
    expected = own_loop.train(make_recipe(family, train={"recompute": "none"}, **sections), steps)
    plain.assert_same(found, expected)
    assert found.metrics[0].get("moe/max_load") == expected.metrics[0].get("moe/max_load")
