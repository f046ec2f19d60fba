"""Muon and QK-clip through `treadle.train`: against the plain loop, on every layout, and resumed."""

import math

import pytest
import torch

import own_loop
import plain
import plain_muon
import ranks
import tiny
import treadle
from treadle.optim.muon import clip

pytestmark = pytest.mark.llama_layers(2)

MUON = {"name": "muon"}
ROWS = tiny.token_rows(11)  # step 3 is one row, so that most ranks have only padding


def middle(make_recipe, model):
    """A threshold that some heads pass and others do not."""
    pilot = own_loop.train(make_recipe(model, optimizer={"qk_clip": 1e9}), [ROWS[:5]]).metrics[0]
    assert pilot["qk/clipped_heads"] == 0
    return pilot["qk/mean_max_logit"]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"num_key_value_heads": 4}),
        *((family, {}) for family in ("mistral", "gemma2", "gpt_oss", "deepseek_v3", "qwen3")),
    ],
    ids=str,
)
def test_it_is_the_plain_loop(family, changes, make_recipe, tiny_model, steps, capsys):
    model = tiny_model(family, **changes)
    threshold = middle(make_recipe, model)
    recipe = make_recipe(model, optimizer=MUON | {"qk_clip": threshold}, batch={"micro_tokens": 40})
    result = own_loop.train(recipe | {"moe": {"balance_loss": 0}}, steps)
    oracle = plain_muon.Muon(stock := plain.load(model), threshold)
    plain.assert_same(result, plain.train(stock, steps, optimizer=oracle))
    for row, maxima in zip(result.metrics, map(torch.stack, oracle.maxima), strict=True):
        assert row["qk/max_logit"] == pytest.approx(maxima.max().item(), rel=1e-4)
        assert row["qk/mean_max_logit"] == pytest.approx(maxima.mean().item(), rel=1e-4)
        assert row["qk/clipped_heads"] == (0 if family == "qwen3" else (maxima > threshold).sum())
    assert ("have QK-norm" in capsys.readouterr().out) == (family == "qwen3")
    assert family == "qwen3" or result.metrics[0]["qk/clipped_heads"] > 0


@pytest.mark.parametrize(
    ("family", "layout", "more"),
    [
        ("llama", {"replicate": 2}, {}),
        ("llama", {"replicate": 2, "shard": 2, "offload": True}, {"share_replicas": False, "chunk_size": 1}),
        ("phi3", {"shard": 3, "tensor": 2}, {}),
        ("llama", {"tensor": 2, "sequence": 2, "pipeline": 2}, {}),
        ("deepseek_v3", {"replicate": 2, "shard": 2, "tensor": 2, "expert": 2}, {"include": "routers"}),
        ("gpt_oss", {"shard": 2, "sequence": 4, "expert": 2}, {}),  # FSDP cuts inside the experts
    ],
    ids=str,
)
def test_every_layout_gives_the_single_process_run(family, layout, more, make_recipe, tiny_model, tmp_path):
    sections = {
        "optimizer": MUON | {"qk_clip": middle(make_recipe, tiny_model(family)), "muon": more},
        "data": {"eval": str(tiny.write_rows(tmp_path / "held.jsonl", tiny.token_rows(20, seed=5)))},
    }
    alone = treadle.train(make_recipe(family, ROWS, **sections))
    train = {"recompute": "full" if family == "gpt_oss" else "selective", "eval_every": 1}
    recipe = make_recipe(family, ROWS, parallel=layout, batch={"micro_tokens": 32}, train=train, **sections)
    ranks.train(math.prod(size for kind, size in layout.items() if kind != "expert"), recipe)
    plain.assert_same(plain.history(recipe["output"]["dir"]), plain.history(alone.folder))
    keys = "qk/max_logit", "qk/mean_max_logit", "qk/clipped_heads"
    for ours, theirs in zip(plain.metrics(recipe["output"]["dir"]), alone.metrics, strict=True):
        assert [ours[key] for key in keys] == pytest.approx([theirs[key] for key in keys], rel=1e-4)
    assert alone.metrics[0]["qk/clipped_heads"] > 0


def test_adapters_can_get_muon(make_recipe):
    sections = {"lora": {"rank": 3}, "optimizer": MUON | {"muon": {"include": "lora"}}}
    recipe, alone = make_recipe(parallel={"shard": 2, "tensor": 2}, **sections), treadle.train(make_recipe(**sections))
    ranks.train(4, recipe)
    plain.assert_same(plain.history(recipe["output"]["dir"]), plain.history(alone.folder))
    assert {name.partition("/")[0] for name in plain.pieces(alone.folder, 3)} == {"model", "momentum_buffer"}


def test_adapters_under_muon_resume_on_another_layout(make_recipe):
    sections = {"lora": {"rank": 3}, "optimizer": MUON | {"muon": {"include": "lora"}}}
    moved, unbroken = make_recipe(**sections), treadle.train(make_recipe(**sections))
    ranks.train(4, moved | {"parallel": {"shard": 2, "tensor": 2}, "train": moved["train"] | {"steps": 2}})
    ranks.train(2, moved | {"parallel": {"shard": 2}})
    plain.assert_same(plain.history(moved["output"]["dir"]), plain.history(unbroken.folder))


def test_it_resumes_bit_for_bit_and_on_other_layouts(make_recipe):
    unbroken, same, moved = (
        make_recipe("mixtral", optimizer=MUON | {"qk_clip": 2}, train={"steps": steps}) for steps in (3, 1, 1)
    )
    treadle.train(unbroken), treadle.train(same)
    for change in ("coefficients=polar", "split_fused=false", "include=routers"):
        with pytest.raises(treadle.InputError, match=rf"optimizer\.muon\.{change.partition('=')[0]} was"):
            treadle.train(same, ["train.steps=3", f"optimizer.muon.{change}"])
    treadle.train(same, ["train.steps=3", "optimizer.muon.chunk_size=2"])
    plain.assert_identical(same["output"]["dir"], unbroken["output"]["dir"])
    for steps, (count, layout) in enumerate([(4, {"shard": 4, "expert": 2}), (2, {"pipeline": 2}), (1, {})], 1):
        ranks.train(count, moved | {"parallel": layout, "train": moved["train"] | {"steps": steps}})
    plain.assert_same(plain.history(moved["output"]["dir"]), plain.history(unbroken["output"]["dir"]))


def test_a_checkpoint_with_other_blocks_is_refused(make_recipe):
    recipe = make_recipe("phi3", optimizer=MUON, train={"steps": 1})
    state = treadle.train(recipe).folder / "checkpoints" / "step-1" / "state.json"
    state.write_text(state.read_text().replace("rows of 96 + 96", "whole"))
    state.with_name("rank-0.json").unlink()  # its checksum
    with pytest.raises(treadle.InputError, match=r"has \(muon, whole\) for .*gate_up_proj"):
        treadle.train(recipe, ["train.steps=2"])


def test_a_skipped_step_clips_nothing_and_leaves_no_maximum_behind(make_recipe, monkeypatch):
    from treadle.parallel.model import ParallelModel

    second = treadle.train(make_recipe(optimizer={"qk_clip": 1e9, "lr": 0})).metrics[1]
    norms, real = iter([math.nan, 1, 1]), ParallelModel.squared_norm
    monkeypatch.setattr(ParallelModel, "squared_norm", lambda model: real(model) * next(norms))
    rows = treadle.train(make_recipe(optimizer=MUON | {"qk_clip": 0.1})).metrics
    assert [row["qk/clipped_heads"] for row in rows[:2]] == [0, 8]
    assert (rows[1]["loss"], rows[1]["qk/mean_max_logit"]) == (second["loss"], second["qk/mean_max_logit"])


@pytest.mark.parametrize(
    ("family", "sections", "message"),
    [
        ("llama", {"optimizer": MUON, "lora": {}}, "nothing would get Muon"),
        ("llama", {"optimizer": {"qk_clip": True}, "lora": {}}, "qk_clip cannot be used with lora"),
        ("llama", {"optimizer": {"muon": {"momentum": 0.9}}}, "optimizer.muon has no effect"),
        ("llama", {"optimizer": MUON | {"muon": {"include": "routers"}}}, "optimizer.muon.include: routers matches no"),
        ("llama", {"optimizer": MUON, "kernels": {"symmetric": "triton"}}, "kernels.symmetric: triton cannot run"),
        ("falcon", {"optimizer": {"qk_clip": True}}, "qk_clip: .* attention mask"),
    ],
    ids=str,
)
def test_refusals(family, sections, message, make_recipe):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(make_recipe(family, **sections))


def test_a_norm_under_an_unknown_name_is_found_by_trial(make_recipe, monkeypatch):
    monkeypatch.setattr(clip, "QUERY_NORMS", ())
    with pytest.raises(treadle.InputError, match="how to scale the heads of Qwen3Attention"):
        treadle.train(make_recipe("qwen3", optimizer={"qk_clip": 100}))


def test_muons_own_defaults():
    recipe = treadle.load_recipe(
        {"model": {"name": "m"}, "data": {"train": "d"}, "optimizer": MUON | {"qk_clip": True}}
    )
    assert (recipe.optimizer.betas, recipe.optimizer.weight_decay, recipe.optimizer.qk_clip) == ((0.9, 0.95), 0.1, 100)
