"""LLaDA2 folders: read through the stock class, and written in both layouts."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import plain_diffusion
import tiny
import treadle
from treadle.cli import main
from treadle.hub.llada2 import translate
from treadle.models.stock import skeleton
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.sections.model import ModelSettings

EXPERTS = "model.layers.1.mlp.experts"


def loaded(folder):
    return SourceModel.open(ModelSettings(name=folder)).load_whole(torch.float32).eval()


def assert_same_files(found, expected):
    torch.testing.assert_close(
        *(load_file(folder / "model.safetensors") for folder in (found, expected)), rtol=0, atol=0
    )
    assert json.loads((found / "config.json").read_text()) == json.loads((expected / "config.json").read_text())
    assert all((found / name).is_file() for name in ("remote.py", "tokenizer.json", "chat_template.jinja"))


@pytest.fixture(scope="module")
def merged(llada2, tmp_path_factory):
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(llada2), "--out", str(out := tmp_path_factory.mktemp("merged")), "--experts", "merged"])
    return out


def test_both_layouts_load_as_transformers_own_mapping_does(llada2, merged):
    expected, tokens = plain_diffusion.load_llada2(llada2), torch.arange(3, 40)[None]
    for model in map(loaded, (llada2, merged)):
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
        model.set_attn_implementation("eager")
        model.set_experts_implementation("eager")
        assert torch.equal(model(tokens).logits, expected(tokens).logits)


def test_the_merged_layout_stacks_experts_by_number(llada2, merged):
    apart, together = (load_file(folder / "model.safetensors") for folder in (llada2, merged))
    for part in ("gate_proj", "up_proj", "down_proj"):
        assert torch.equal(
            together[f"{EXPERTS}.{part}"], torch.stack([apart[f"{EXPERTS}.{e}.{part}.weight"] for e in range(12)])
        )
    assert len(together) == len(apart) - 33
    assert json.loads((merged / "config.json").read_text())["model_type"] == "llada2_moe_veomni"


def test_load_then_save_is_bit_exact(llada2, merged, make_recipe, tmp_path):
    assert_same_files(treadle.export(merged, tmp_path / "back"), llada2)
    for source in (llada2, merged):
        result = treadle.train(
            make_recipe(source, objective={"name": "diffusion"}, optimizer={"lr": 0}, train={"steps": 1})
        )
        assert_same_files(result.model, llada2)
        assert_same_files(treadle.export(result.folder, result.folder / "merged", experts="merged"), merged)


def test_the_router_vector(tmp_path):
    router = skeleton(translate(tiny.LLADA2 | {"num_experts": 8}, ""), False).model.layers[1].mlp.gate
    router.weight = torch.nn.Parameter(torch.eye(8, 64))
    router.e_score_correction_bias[4] = 0.3
    _, weights, picked = router(torch.tensor([[3, -2, 1, 0.5, 0, 0.2, -1, 0.8] + [0] * 56]))
    assert dict(zip(picked[0].tolist(), weights[0].tolist(), strict=True)) == pytest.approx(
        {2: 1.484614, 4: 1.015386}, abs=1e-6
    )
    assert not translate(tiny.LLADA2 | {"num_experts_per_tok": 1}, "").norm_topk_prob


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"score_function": "softmax"}, {}, "score_function: 'softmax'"),
        ({"rotary_dim": 16}, {}, "rotary_dim: 16, and only 8"),
        ({"norm_head": True}, {}, "norm_head"),
        ({"rope_theta": None}, {}, "has no rope_theta"),
        ({"num_key_value_heads": 4}, {}, r"query_key_value\.weight is \(128, 64\), but its config says \(192, 64\)"),
        ({}, {f"{EXPERTS}.10.up_proj.weight": None}, rf"no tensor {EXPERTS}\.10\.up_proj"),
        ({}, {"model.extra": torch.ones(1)}, r"an unknown tensor model\.extra"),
    ],
)
def test_what_the_stock_class_would_not_compute_is_refused(config, tensors, message, llada2, tmp_path):
    folder = shutil.copytree(llada2, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(tiny.LLADA2 | config))
    changed = load_file(llada2 / "model.safetensors") | tensors
    save_file({name: tensor for name, tensor in changed.items() if tensor is not None}, folder / "model.safetensors")
    with pytest.raises(treadle.InputError, match=message):
        treadle.export(folder, tmp_path / "out")


def test_other_objectives_and_other_models_are_refused(llada2, make_recipe, tiny_model, tmp_path):
    with pytest.raises(treadle.InputError, match=r"objective\.name: .* is a diffusion model"):
        treadle.train(make_recipe(llada2))
    with pytest.raises(treadle.InputError, match="only LLaDA2"):
        treadle.export(tiny_model(), tmp_path / "out", experts="merged")
