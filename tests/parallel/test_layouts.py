"""Invariant 1 on real processes: every layout gives the single-process loss, gradients, norm and weights."""

import math

import pytest
import torch
from transformers import AutoConfig

import own_loop
import plain
import ranks
import tiny
import treadle
from treadle.models.probe import ModelTraits
from treadle.parallel.fit import check_fit
from treadle.parallel.mesh import MeshSizes

# Step 2 has a sample with targets only at its end, so slices hold none. Step 3 is one row, so most ranks have none.
ROWS = [
    *tiny.token_rows(9),
    {"input_ids": list(range(3, 34)), "labels": [-100] * 30 + [33]},
    *tiny.token_rows(1, seed=2),
]
STEPS = [ROWS[:5], ROWS[5:10], ROWS[10:]]
HELD_OUT = tiny.token_rows(3, seed=5)

LAYOUTS = [
    *(("llama", {kind: size}) for kind in ("replicate", "shard", "sequence", "pipeline") for size in (2, 4)),
    ("llama", {"tensor": 2}),
    ("deepseek_v3", {"tensor": 4}),
    ("phi3", {"tensor": 2}),
    ("gpt_oss", {"sequence": 2, "expert": 2}),
    ("qwen3", {"replicate": 2, "shard": 2}),
    ("qwen3_moe", {"shard": 2, "expert": 2}),
    ("deepseek_v3", {"shard": 4, "expert": 4}),
    ("qwen3_moe", {"replicate": 2, "expert": 2}),
    ("mixtral", {"shard": 8, "expert": 2}),  # more ranks than experts
    ("lfm2", {"shard": 2}),
    ("llama", {"shard": 2, "tensor": 2, "pipeline": 2}),
    ("qwen3", {"replicate": 2, "tensor": 2, "sequence": 2}),
    ("qwen3_moe", {"shard": 2, "sequence": 2, "expert": 2, "pipeline": 2}),
    ("deepseek_v3", {"replicate": 2, "shard": 2, "tensor": 2, "expert": 2}),
]
LORA_LAYOUTS = [
    *(("llama", {kind: 2}) for kind in ("replicate", "shard", "tensor", "sequence", "pipeline")),
    ("phi3", {"tensor": 2}),
    ("llama", {"replicate": 2, "shard": 2}),
    ("qwen3_moe", {"shard": 4, "expert": 2}),
    ("deepseek_v3", {"sequence": 2, "tensor": 2, "expert": 2, "pipeline": 2}),
]


def count(layout):
    return math.prod(
        size for kind, size in layout.items() if kind in ("replicate", "shard", "tensor", "sequence", "pipeline")
    )


@pytest.fixture
def model_for(tiny_model):
    """The model to try a layout on. Only a pipeline needs more than two layers of one kind."""

    def model(family, layout):
        if family in ("llama", "qwen3", "qwen3_moe") and "pipeline" not in layout:
            return tiny_model(family, num_hidden_layers=2)
        return family

    return model


@pytest.fixture
def compare_runs(make_recipe, model_for, baselines, tmp_path):
    """Compare a whole run on a layout with one process's. Returns what each rank computed, and the two folders."""

    def compare(family, layout, **sections):
        model = model_for(family, layout)
        sections["data"] = {"eval": str(tiny.write_rows(tmp_path / "held.jsonl", HELD_OUT))}
        key = repr(("run", model, sections | {"data": None}))
        if key not in baselines:
            baselines[key] = treadle.train(make_recipe(model, ROWS, **sections)).folder
        alone = baselines[key]
        recipe = make_recipe(model, ROWS, parallel=layout, batch={"micro_tokens": 32}, **sections)
        seen = ranks.train(count(layout), recipe, ranks.observed)
        run = recipe["output"]["dir"]
        assert_same(plain.history(run), plain.history(alone))
        assert_same_metrics(plain.metrics(run), plain.metrics(alone))
        return seen, run, alone

    return compare


@pytest.fixture
def compare_steps(make_recipe, model_for, baselines):
    """Compare a `Trainer`'s steps on a layout with one process's."""

    def compare(family, layout, **sections):
        model = model_for(family, layout)
        key = repr(("steps", model, sections))
        if key not in baselines:
            baselines[key] = own_loop.train(make_recipe(model, **sections), STEPS, held_out=HELD_OUT)
        recipe = make_recipe(model, parallel=layout, batch={"micro_tokens": 32}, **sections)
        found = own_loop.train(recipe, STEPS, count(layout), HELD_OUT)
        assert_same(found, baselines[key])
        assert_same_metrics(found.metrics, baselines[key].metrics)

    return compare


def assert_same(found, expected):
    assert max(expected.norms) > plain.ADAM["clip"]
    plain.assert_same(found, expected)


def assert_same_metrics(found, expected):
    assert "eval/loss" in expected[-1]
    for ours, theirs in zip(found, expected, strict=True):
        same = [key for key in theirs if not key.startswith(("seconds", "peak_memory_mb", "grad_norm", "time/"))]
        assert [ours[key] for key in same] == pytest.approx([theirs[key] for key in same], rel=1e-5)


@pytest.mark.parametrize(("family", "layout"), LAYOUTS, ids=str)
def test_full_tuning(family, layout, compare_runs):
    moe = {"bias_rate": 0.01} if family == "deepseek_v3" else {}
    seen, run, alone = compare_runs(family, layout, moe=moe)
    plain.assert_close(plain.load(f"{run}/model").state_dict(), plain.load(alone / "model").state_dict(), 1e-5)

    # Ranks that each did all the work would match too, so look at what each one held and computed.
    size = dict.fromkeys(["replicate", "shard", "tensor", "sequence", "expert", "pipeline"], 1) | layout
    shards, pieces = size["shard"] * size["sequence"], plain.pieces(run, 3)
    for name, parts in pieces.items():
        share = max(part.numel() for _, _, part in parts) / sum(part.numel() for _, _, part in parts)
        if name.endswith("self_attn.o_proj.weight"):
            assert share == 1 / (shards * (1 if tiny.OLDEST and family == "deepseek_v3" else size["tensor"])), name
        elif name.endswith("experts.down_proj"):
            assert share == 1 / (math.lcm(shards, size["expert"]) * size["tensor"]), name
    stages = {
        rank * size["pipeline"] // len(seen) for name in pieces if "layers" in name for rank, _, _ in pieces[name]
    }
    assert len(stages) == size["pipeline"]

    (layer,) = {name for name in seen[0] if name.endswith("DecoderLayer")}
    config, tokens = (
        AutoConfig.from_pretrained(alone / "model"),
        sum(len(row["input_ids"]) for row in ROWS + HELD_OUT),
    )
    work = [sum(shape[1] for shape in shapes[layer]) for shapes in seen]
    once = tokens * config.num_hidden_layers * size["tensor"]
    assert once <= sum(work) < 1.4 * once  # the rest is padding, and packs that only fill in
    assert max(work) < 0.8 * once


@pytest.mark.parametrize(("family", "layout"), LORA_LAYOUTS, ids=str)
def test_lora(family, layout, compare_runs):
    _, run, _ = compare_runs(family, layout, lora={"rank": 3, "alpha": 24})  # 3 rows over 4 ranks
    assert all(".lora_" in name for name in plain.pieces(run, 3))


@pytest.mark.parametrize(
    ("layout", "recompute"),
    [
        ({"shard": 2, "expert": 2, "reshard_after_forward": True, "reduce_every": "pack"}, "full"),
        ({"replicate": 2, "sequence": 2, "expert": 2, "reduce_every": "pack"}, "selective"),
        ({"shard": 2, "pipeline": 2, "reshard_after_forward": True, "reduce_every": "pack"}, "full"),
        ({"shard": 2, "tensor": 2, "offload": True}, "selective"),
        ({"offload": True}, "none"),
    ],
    ids=str,
)
def test_memory_settings_with_exact_expert_counts(layout, recompute, compare_runs, compare_steps):
    compare = compare_runs if layout.get("offload") else compare_steps  # offloading also changes how a step is saved
    compare("qwen3_moe", layout, train={"recompute": recompute}, moe={"counts": "exact"})


@pytest.mark.parametrize("reshard", [False, True])
def test_selective_recomputation_goes_on_past_split_experts(reshard, compare_steps):
    layout = {"shard": 2, "expert": 2, "reshard_after_forward": reshard}
    compare_steps("deepseek_v3", layout, train={"recompute": "selective"})  # its shared expert comes last


@pytest.mark.parametrize("experts", ["grouped", "reference"])
def test_idle_experts_and_idle_ranks(experts, compare_runs, tmp_path):
    model = tiny.build("deepseek_v3")
    for layer in model.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias[:2] = 10  # every token goes to experts 0 and 1, both on rank 0
    folder = tiny.save(model, tmp_path / "lopsided")
    seen, run, _ = compare_runs(folder, {"shard": 2, "expert": 2}, kernels={"experts": experts})
    assert [(row["moe/idle_experts"], row["moe/max_load"]) for row in plain.metrics(run)] == [(12, 4.0)] * 3
    grad = plain.history(run).grads[0]["model.layers.1.mlp.experts.down_proj"]
    assert [bool(expert.any()) for expert in grad] == [True, True] + [False] * 6
    assert len(seen) == 2


@pytest.mark.parametrize("lora", [{}, {"lora": {"rank": 4}}], ids=["full", "lora"])
@pytest.mark.parametrize(
    "layout", [{"shard": 2, "expert": 2, "pipeline": 2, "reduce_dtype": "bf16"}, {"tensor": 2, "sequence": 2}], ids=str
)
def test_bf16_compute_is_close_to_fp32(layout, lora, make_recipe, tiny_model, steps):
    model = tiny_model("deepseek_v3", **tiny.EVERY_EXPERT["deepseek_v3"])
    recipe = make_recipe(
        model, parallel=layout, train={"precision": "bf16", "steps": 2}, batch={"micro_tokens": 32}, **lora
    )
    found = own_loop.train(recipe, steps[:2], count(layout)).metrics
    high = own_loop.train(make_recipe(model, **lora), steps[:2]).metrics
    for low, expected in zip(found, high, strict=True):
        assert low["loss"] == pytest.approx(expected["loss"], rel=0.01)
        assert low["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.03)


def test_a_run_resumes_on_one_layout_after_another(make_recipe):
    unbroken = treadle.train(make_recipe("qwen3_moe", train={"steps": 4}))
    recipe = make_recipe("qwen3_moe")
    layouts = [{"shard": 2, "tensor": 2, "expert": 2}, {"shard": 3}, {}, {"sequence": 2, "pipeline": 2}]
    for steps, layout in enumerate(layouts, 1):
        ranks.train(count(layout), recipe | {"parallel": layout, "train": recipe["train"] | {"steps": steps}})
    plain.assert_same(plain.history(recipe["output"]["dir"]), plain.history(unbroken.folder))


def test_with_dropout_a_resumed_run_repeats_bit_for_bit(make_recipe, tiny_model):
    def recipe(steps):
        train = {"steps": steps, "deterministic": True}
        return make_recipe(tiny_model("llama", attention_dropout=0.3), parallel={"shard": 2}, train=train)

    unbroken, broken = recipe(4), recipe(2)
    for each in (unbroken, broken, broken | {"train": unbroken["train"]}):
        ranks.train(2, each)
    plain.assert_identical(broken["output"]["dir"], unbroken["output"]["dir"])
    without = treadle.train(make_recipe(train={"steps": 1}))
    assert plain.metrics(unbroken["output"]["dir"])[0]["loss"] != pytest.approx(without.metrics[0]["loss"], rel=1e-4)


def test_ranks_draw_their_own_dropout(make_recipe, tiny_model):
    """Two copies of a row on two ranks: with one shared mask, their mean would be the loss of rank 0's copy."""
    model, row = tiny_model("llama", attention_dropout=0.3), tiny.token_rows(1)
    recipe = make_recipe(model, parallel={"replicate": 2})
    alone = own_loop.train(make_recipe(model), [row])
    assert own_loop.train(recipe, [row * 2], 2).losses[0] != pytest.approx(alone.losses[0], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "layout", "message"),
    [
        ("llama", {"tensor": 4}, r"parallel.tensor: 4 .* key-value heads \(2\). These do: 1, 2$"),
        ("gpt2", {"tensor": 2}, "no tensor-parallel plan. These do: 1$"),
        ("llama", {"sequence": 3}, "4 attention heads. These do: 1, 2, 4$"),
        ("falcon", {"sequence": 2}, "parallel.sequence: 2 .* cannot be split"),
        ("qwen2", {"pipeline": 3}, "it has 2 layers. These do: 1, 2$"),
        ("gpt2", {"pipeline": 2}, "parallel.pipeline: 2 .* These do: 1$"),
        ("qwen3_moe", {"shard": 3, "expert": 3}, "8 experts. These do: 1, 2, 4, 8$"),
        ("llama", {"shard": 2, "expert": 2}, "no stacked experts"),
    ],
    ids=str,
)
def test_a_layout_that_does_not_fit_is_refused_with_those_that_do(family, layout, message, make_recipe):
    with pytest.raises(treadle.InputError, match=message):
        ranks.train(count(layout), make_recipe(family, parallel=layout))


def test_models_that_a_layout_would_get_wrong_are_refused():
    def check(model, **sizes):
        check_fit(
            model, ModelTraits([], None, None, modifies_matmul_outputs=False, plain_layers=False), MeshSizes(**sizes)
        )

    model = tiny.build("llama")
    with pytest.raises(treadle.InputError, match="not just an embedding, layers and a norm"):
        check(model, pipeline=2)
    model.model.layers[0].mlp.experts = torch.nn.ModuleList([torch.nn.Linear(1, 1)])
    with pytest.raises(treadle.InputError, match="experts are separate modules"):
        check(model, replicate=2)
    model = tiny.build("gpt_oss")
    model.config.base_model_tp_plan = {"layers.*.self_attn.o_proj": "rowwise", "layers.*.self_attn.sinks": "colwise"}
    with pytest.raises(treadle.InputError, match="no tensor-parallel plan"):
        check(model, tensor=2)


def test_one_process_is_the_plain_loop_on_these_rows(make_recipe, tiny_model):
    found = plain.history(treadle.train(make_recipe("llama", ROWS)).folder)
    plain.assert_same(found, plain.train(plain.load(tiny_model()), STEPS))
    assert not torch.equal(found.grads[0]["model.norm.weight"], found.grads[1]["model.norm.weight"])
