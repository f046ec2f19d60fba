"""LoRA's variants, QLoRA and 8-bit moments, against stock PEFT and bitsandbytes."""

import json
import shutil

import pytest
import torch

import plain
import plain_nf4
import ranks
import tiny
import treadle
from treadle.training import rank

pytestmark = pytest.mark.llama_layers(2)

WIDE = {"intermediate_size": 128, "hidden_size": 128}  # two blocks in a row, for tensor parallelism to split
TOKENS = torch.arange(3, 30)[None]


def start_of(make_recipe, model, lora, **sections):
    return treadle.train(make_recipe(model, lora=lora, optimizer={"lr": 0}, train={"steps": 1}, **sections)).model


def resumed(recipe, tmp_path):
    again = shutil.copytree(
        recipe["output"]["dir"], tmp_path / "again", ignore=shutil.ignore_patterns("step-[23]", "model")
    )
    return treadle.train(recipe, [f"output.dir={again}"]).folder


def renamed(history):
    def names(tensors):
        return {name.replace(".modules_to_save", ""): tensor for name, tensor in tensors.items()}

    return plain.History(history.losses, history.norms, list(map(names, history.grads)), names(history.weights))


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen2", {"rslora": True}),
        ("qwen2", {"dora": True}),
        ("qwen2", {"lr_ratio": 4}),
        ("qwen2", {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "targets": ["v_proj"]}),
    ],
    ids=str,
)
def test_a_variant_trains_exports_and_merges_as_in_peft(family, lora, make_recipe, tiny_model, steps, tmp_path):
    lora = {"rank": 4, "alpha": 6, **lora}
    model = plain.with_adapter(tiny_model(family), start_of(make_recipe, family, lora))
    torch.testing.assert_close(model(TOKENS).logits, plain.load(tiny_model(family))(TOKENS).logits)
    weights, optimizer = plain.optimizer_for(model)
    faster = [weight for name, weight in weights.items() if "lora_B" in name]
    optimizer.param_groups[0]["params"] = [w for w in optimizer.param_groups[0]["params"] if w not in set(faster)]
    optimizer.add_param_group({"params": faster, "lr": plain.ADAM["lr"] * lora.get("lr_ratio", 1), "weight_decay": 0.1})
    expected = renamed(plain.train(model, steps, optimizer=optimizer))

    ranks.train(2, recipe := make_recipe(family, lora=lora))
    run = recipe["output"]["dir"]
    plain.assert_same(plain.history(run), expected)
    merged = plain.load(treadle.export(run, tmp_path / "merged", merge=True))
    for exported in (merged, plain.with_adapter(tiny_model(family), f"{run}/model")):
        torch.testing.assert_close(exported(TOKENS).logits, model(TOKENS).logits, rtol=1e-3, atol=1e-3)

    onward = treadle.train(make_recipe(family, lora={**lora, "init": f"{run}/model"}, optimizer={"lr": 0}))
    torch.testing.assert_close(plain.saved(onward.folder, 3, "model/"), plain.saved(run, 3, "model/"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("processes", "sections"),
    [(1, {"train": {"recompute": "selective"}}), (2, {}), (2, {"parallel": {"tensor": 2}})],
    ids=["one", "shard", "tensor"],
)
def test_qlora_is_lora_on_the_dequantised_model(processes, sections, make_recipe, tiny_model, steps, tmp_path):
    source, lora = tiny_model(**WIDE), {"rank": 4, "targets": ["q_proj", "down_proj"]}
    base = plain_nf4.dequantised(source, tmp_path / "base")
    model = plain.with_adapter(base, start_of(make_recipe, base, lora))
    ranks.train(processes, recipe := make_recipe(source, lora={**lora, "quantize": "nf4"}, **sections))
    plain.assert_same(plain.history(run := recipe["output"]["dir"]), plain.train(model, steps))

    merged = treadle.export(run, tmp_path / "merged", merge=True)
    adapted = plain.with_adapter(base, f"{run}/model")(TOKENS).logits
    torch.testing.assert_close(plain.load(merged)(TOKENS).logits, adapted, rtol=1e-5, atol=1e-5)
    assert (plain.with_adapter(source, f"{run}/model")(TOKENS).logits - adapted).abs().max() > 0.1
    if processes == 1:
        assert len({treadle.generate(model, "Hi", max_tokens=12, precision="fp32") for model in (run, merged)}) == 1
        plain.assert_identical(run, resumed(recipe, tmp_path))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_quantised_layers_take_under_30_percent_and_the_sampler_has_the_same(
    precision, make_rl, tiny_model, monkeypatch
):
    held, loop = {}, rank.train_steps
    monkeypatch.setattr(
        rank,
        "train_steps",
        lambda run: held.update({s.name: s.local.nbytes for s in run.trainer.policy.model.shards}) or loop(run),
    )
    recipe = make_rl(
        tiny_model(**WIDE), objective={"beta": 0.1}, lora={"quantize": "nf4"}, train={"precision": precision}
    )
    rows, weights = treadle.train(recipe).metrics, dict(plain.load(tiny_model(**WIDE)).named_parameters())
    names = [name for name in weights if name.endswith("proj.weight")]
    assert sum(held[name] for name in names) / sum(2 * weights[name].numel() for name in names) == 4.25 / 16
    assert max(row["sampling/sampling_logp_difference/mean"] for row in rows) < (1e-4 if precision == "fp32" else 0.1)
    assert rows[0]["kl"] == 0 < rows[-1]["kl"]


def test_8_bit_moments_follow_fp32_ones_and_resume_on_any_layout(make_recipe, tiny_model, tmp_path):
    source, optimizer = tiny_model(**WIDE), {"lr": 1e-3, "eps": 1e-8, "betas": [0.9, 0.999]}
    wide = treadle.train(make_recipe(source, optimizer=optimizer)).folder
    narrow = treadle.train(recipe := make_recipe(source, optimizer={**optimizer, "bits": 8})).folder
    before = dict(plain.load(source).named_parameters())
    moved = [
        {n: w - before[n] for n, w in plain.saved(run, 3, "model/").items() if w.ndim == 2} for run in (narrow, wide)
    ]
    plain.assert_close(*moved, 0.05)
    state = [
        sum(part.nbytes for n, parts in plain.pieces(run, 3).items() if n.startswith("exp") for *_, part in parts)
        for run in (narrow, wide)
    ]
    assert state[0] / state[1] < 0.28
    plain.assert_identical(narrow, again := resumed(recipe, tmp_path))

    shutil.rmtree(again / "checkpoints/step-3")
    ranks.train(2, recipe | {"output": {**recipe["output"], "dir": str(again)}, "parallel": {"tensor": 2}})
    ends = [
        {n: w - before[n] for n, w in plain.saved(run, 3, "model/").items() if w.ndim == 2} for run in (again, narrow)
    ]
    plain.assert_close(*ends, 1e-3)


@pytest.mark.parametrize("sections", [{}, {"lora": {"rank": 16}}], ids=["full", "lora"])
def test_added_tokens_are_learned_and_stop_an_answer(sections, make_recipe, tmp_path):
    (template := tmp_path / "new.jinja").write_text(tiny.CHATML.replace("<|im_end|>", "<|done|>"))
    rows = [{"messages": [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "<big>pong"}]}]
    data = {"add_tokens": ["<|done|>", "<big>"], "chat_template": str(template)}
    result = treadle.train(
        make_recipe("qwen2", rows, data=data, train={"steps": 40}, output={"save_every": None}, **sections)
    )
    assert result.metrics[0]["trained_tokens"] == 6
    merged = treadle.export(result.folder, tmp_path / "merged", merge=True)
    assert [treadle.generate(model, "ping") for model in (result.folder, merged)] == ["<big>pong"] * 2
    assert json.loads((merged / "config.json").read_text())["vocab_size"] == 261


def test_what_cannot_work_is_refused_and_the_advice_works(make_recipe, tiny_model):
    narrow = tiny_model("qwen2", hidden_size=32)
    adapter = start_of(make_recipe, "qwen2", {"rank": 4, "targets": ["q_proj"]})
    init = {"init": str(adapter), "rank": 4, "targets": ["q_proj"]}
    for family, lora, message, mended in [
        (narrow, {"quantize": "nf4"}, r"no linear layer.*remove lora\.quantize", {}),
        ("gpt2", {"dora": True}, r"transposed.*remove lora\.dora", None),
        ("qwen2", {"modules_to_save": ["head"]}, "head matches no module.*lm_head", {"modules_to_save": ["lm_head"]}),
        (
            "qwen2",
            {"modules_to_save": ["mlp"]},
            r"is adapted or quantised.*out of lora\.targets",
            {"modules_to_save": ["mlp"], "targets": ["q_proj"]},
        ),
        ("qwen2", init | {"rank": 2}, r"needs lora\.rank: 4", init),
        ("qwen2", init | {"targets": ["v_proj"]}, r"q_proj\.lora_A\.weight has no place", None),
        ("qwen2", init | {"init": str(adapter.parent)}, "no adapter_config.*model/", None),
    ]:
        with pytest.raises(treadle.InputError, match=rf"^lora\..*{message}"):
            treadle.train(make_recipe(family, lora=lora))
        if mended is not None:  # else the advice leads to the same recipe as an earlier case
            assert start_of(make_recipe, family, mended).is_dir()
