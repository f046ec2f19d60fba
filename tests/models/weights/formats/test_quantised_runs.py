"""Each command on a quantised model, against stock transformers on the weights that its format's library decodes."""

import json
import re
import shutil

import pytest
import torch

import own_loop
import plain
import plain_grpo
import quantised
import treadle
from standin import Standin
from treadle.models.weights import placement
from treadle.models.weights.formats import scaled
from treadle.recipe.sections.model import ModelSettings
from treadle.verification.stored_weights import check_stored_weights

CASES = [
    ("nf4", "qwen3_moe"),
    ("mxfp4", "gpt_oss"),
    ("nvfp4", "qwen2"),
    ("ct-w4a16-zeros", "qwen3_moe"),
    ("ct-fp8-channel", "qwen2"),
]
LORA = {"rank": 3, "alpha": 12}


@pytest.fixture
def saved(tiny_model, tmp_path):
    def save(kind, family="qwen2"):
        sizes = quantised.WIDTHS if family == "qwen3_moe" else {"intermediate_size": 128}
        return quantised.save(kind, tiny_model(family, **sizes), tmp_path)

    return save


@pytest.mark.parametrize("kind", quantised.KINDS)
def test_the_loss_and_every_gradient_equal_stock(kind, saved, make_recipe, steps):
    packed, wide = saved(kind, "gpt_oss" if kind == "mxfp4" else "qwen2")
    found = own_loop.train(make_recipe(packed, moe={"counts": "exact"}), steps[:1])
    plain.assert_same(found, plain.train(plain.load(wide), steps[:1], balance=kind == "mxfp4"))


@pytest.mark.parametrize(("kind", "family"), CASES)
def test_full_tuning_resumes_and_exports_a_plain_model(kind, family, saved, make_recipe, steps):
    packed, wide = saved(kind, family)
    has_experts = family != "qwen2"
    recipe = make_recipe(packed, moe={"counts": "exact"} if has_experts else {})
    result = treadle.train(recipe)
    shutil.rmtree(result.folder / "checkpoints" / "step-3")
    shutil.rmtree(result.model)
    result = treadle.train(recipe)
    stock = plain.load(wide)
    plain.assert_same(plain.history(result.folder), plain.train(stock, steps, balance=has_experts))

    exported, report = plain.load(result.model, output_loading_info=True)
    assert not any(report.values())
    plain.assert_close(exported.state_dict(), stock.state_dict(), 1e-5)
    assert "quantization_config" not in json.loads((result.model / "config.json").read_text())
    assert not (result.model / "hf_quant_config.json").exists()


@pytest.mark.parametrize(
    ("kind", "family", "parallel"),
    [
        ("nf4", "qwen3_moe", {"shard": 2}),
        ("mxfp4", "gpt_oss", {"expert": 2}),
        ("ct-w4a16-order", "qwen2", {"tensor": 2}),
    ],
)
def test_each_rank_decodes_its_own_shard(kind, family, parallel, saved, make_recipe, steps):
    packed, wide = saved(kind, family)
    has_experts = family != "qwen2"
    recipe = make_recipe(packed, parallel=parallel | {"processes": 2}, moe={"counts": "exact"} if has_experts else {})
    expected = plain.train(plain.load(wide), steps[:1], balance=has_experts)
    plain.assert_same(own_loop.train(recipe, steps[:1], processes=2), expected)


@pytest.mark.parametrize(
    ("kind", "family"), [*CASES, ("nf4", "qwen2"), ("ct-w4a16", "qwen3_moe"), ("fp8-tensor", "qwen2")]
)
def test_an_adapter_merges_into_wide_weights_and_its_card_works(kind, family, saved, make_recipe, tmp_path):
    packed, wide = saved(kind, family)
    result = treadle.train(make_recipe(packed, lora=LORA, train={"steps": 2}))
    tokens = torch.arange(3, 20)[None]
    expected = plain.with_adapter(wide, result.model)(tokens).logits
    merged = treadle.export(result.folder, tmp_path / "merged", merge=True)
    plain.assert_close({"logits": plain.load(merged)(tokens).logits}, {"logits": expected}, 1e-5)
    answers = [
        treadle.generate(model, "hi", max_tokens=6, temperature=0, precision="fp32") for model in (result.model, merged)
    ]
    assert answers[0] == answers[1]

    code = re.search(r"```python\n(.*?)```", card := (result.model / "README.md").read_text(), re.DOTALL)
    if kind == "nvfp4" or (family == "qwen3_moe" and kind != "ct-w4a16"):
        assert not code
        assert "cannot load its quantised base" in card
        return
    names = {}
    exec(code[1].replace("PATH", str(result.model)).replace("BASE_FOLDER", str(packed)), names)
    found = names["model"].float()(tokens).logits
    plain.assert_close({"logits": found}, {"logits": expected}, 1e-5)


def test_a_quantised_teacher_scores_as_its_decoded_weights(saved, make_recipe):
    losses = [
        treadle.train(make_recipe("qwen2", objective={"name": "distill", "teacher": {"name": str(teacher)}})).metrics
        for teacher in saved("nvfp4")
    ]
    assert [row["loss"] for row in losses[0]] == pytest.approx([row["loss"] for row in losses[1]], rel=1e-5)


def test_a_layout_that_only_transformers_can_arrange_gets_the_decoded_tensors(saved, make_recipe, steps, monkeypatch):
    packed, wide = saved("nf4", "qwen3_moe")
    monkeypatch.setattr(placement, "place_entries", lambda model, entries: (None, []))
    result = treadle.train(make_recipe(packed, moe={"counts": "exact"}))
    stock = plain.load(wide)
    plain.assert_same(plain.history(result.folder), plain.train(stock, steps, balance=True))
    plain.assert_close(plain.load(result.model).state_dict(), stock.state_dict(), 1e-5)


def test_plan_needs_no_weights(saved, make_recipe):
    packed, wide = saved("mxfp4", "gpt_oss")
    (packed / "model.safetensors").unlink()
    ours, plain_model = (treadle.plan(make_recipe(folder)) for folder in (packed, wide))
    assert ours["peak_memory_mb"] == pytest.approx(plain_model["peak_memory_mb"], rel=0.01)


def test_verify_passes_and_its_check_of_the_stored_weights_can_fail(saved, make_recipe, monkeypatch):
    packed, _ = saved("nvfp4")
    checks = {check["name"]: check["status"] for check in treadle.verify(make_recipe(packed))}
    assert checks["decoding"] == checks["parity"] == "pass"
    assert "fail" not in checks.values()
    monkeypatch.setitem(vars(scaled.E2M1), "_table", scaled.E2M1._table.flip(1))  # the high four bits first
    assert check_stored_weights(ModelSettings(name=str(packed))).status == "fail"


def test_vllm_gets_whole_weights_decoded_and_only_if_it_holds_them_so(saved, make_rl, tmp_path):
    packed, wide = saved("nvfp4")
    with Standin(script=plain_grpo.script, root=packed) as server:
        with pytest.raises(treadle.InputError, match=f"treadle export {packed} --out DIR"):
            treadle.train(make_rl(packed, sampler={"url": server.url}))
        treadle.train(make_rl(packed, sampler={"url": server.url}, lora=LORA))
    sent = []
    for folder in (packed, wide):
        with Standin(
            script=plain_grpo.script, root=treadle.export(packed, tmp_path / f"{folder.name}-served")
        ) as server:
            treadle.train(make_rl(folder, sampler={"url": server.url, "adapters": False}, lora=LORA))
        sent.append({name: tensor for part in server.sent for name, tensor in part.items()})
    torch.testing.assert_close(*sent)
