"""What is taken from a source model's folder: its tensors, its config with overrides, and its other files."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import plain
import tiny
import treadle
from treadle.cli import main

ROWS = tiny.token_rows(5)
ONE_STEP = {"train": {"steps": 1}}


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def add_tensors(folder, *names):
    tensors = load_file(folder / "model.safetensors") | {name: torch.ones(64) for name in names}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def loss_of(model):
    return model(**plain.padded(ROWS)).loss.item()


@pytest.mark.parametrize(
    ("wrong", "right", "named"),
    [
        ({"num_hidden_layers": 3}, {"num_hidden_layers": 4}, r"model\.layers\.3\."),
        ({"mlp_bias": False}, {"mlp_bias": True}, r"down_proj\.bias"),
    ],
)
def test_tensors_without_a_place_are_refused_until_the_config_is_right(wrong, right, named, make_recipe, tmp_path):
    source = tiny.save(model := tiny.build("llama"), tmp_path / "source")
    edit_config(source, **wrong)
    recipe = make_recipe(source, ROWS, **ONE_STEP)
    with pytest.raises(treadle.InputError, match=rf"no place for: .*{named}.*model\.config"):
        treadle.train(recipe)
    result = treadle.train(recipe, [f"model.config={json.dumps(right)}"])
    assert result.metrics[0]["loss"] == pytest.approx(loss_of(model), rel=1e-5)


@pytest.mark.parametrize("lora", [{}, {"lora": {}}], ids=["full", "lora"])
def test_the_patterns_that_the_refusal_offers_let_tensors_through(lora, make_recipe, tmp_path):
    source = tiny.save(tiny.build("qwen2"), tmp_path / "source")
    add_tensors(source, *(f"draft.{number}.weight" for number in range(5)))
    recipe = make_recipe(source, **ONE_STEP, **lora)
    with pytest.raises(treadle.InputError, match=r"draft\.0\.weight.* and 2 more") as refusal:
        treadle.train(recipe)
    offered = str(refusal.value).rpartition("model.extra_tensors: ")[2]
    assert offered == '["draft.*.weight"]'
    result = treadle.train(recipe, [f"model.extra_tensors={offered}"])
    assert treadle.generate(result.model, "Hi", max_tokens=3)


def test_known_extras_pass(make_recipe, tmp_path):
    source = tiny.save(tiny.build("qwen2", num_nextn_predict_layers=1), tmp_path / "source")
    extras = [
        "model.layers.2.enorm.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.mtp_layers.0.weight",
    ]
    add_tensors(source, *extras)
    result = treadle.train(make_recipe(source, **ONE_STEP))
    assert load_file(result.model / "model.safetensors").keys() >= set(extras)
    add_tensors(source, "model.layers.3.enorm.weight")
    with pytest.raises(treadle.InputError, match=r"no place for: model\.layers\.3\.enorm\.weight\. "):
        treadle.train(make_recipe(source))


@pytest.mark.parametrize("lora", [{}, {"lora": {}}], ids=["full", "lora"])
def test_config_overrides_are_trained_with_and_exported(lora, make_recipe, tiny_model, tmp_path):
    recipe = make_recipe("qwen2", ROWS, train={"steps": 2}, **lora)
    overrides = recipe["model"]["config"] = {"rope_scaling": {"type": "linear", "factor": 4.0}}
    result = treadle.train(recipe)
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
    merged = plain.load(treadle.export(result.folder, tmp_path / "merged", step=1, merge=True))
    expected = [loss_of(tiny.build("qwen2", rope_parameters=rope)), loss_of(merged)]
    assert [row["loss"] for row in result.metrics] == pytest.approx(expected, rel=1e-5)
    assert expected[0] != pytest.approx(loss_of(plain.load(tiny_model("qwen2"))), rel=1e-4)
    if lora:
        onward = make_recipe("qwen2", ROWS, lora={"init": str(result.model)}, **ONE_STEP)
        with pytest.raises(treadle.InputError, match=r"was trained with model\.config: .*rope_scaling"):
            treadle.train(onward)
        assert treadle.train(onward, [f"model.config={json.dumps(overrides)}"]).metrics[0]["loss"] < expected[1]


def test_an_export_has_the_licence_and_the_models_code_and_no_other_file(make_recipe, tmp_path):
    source = tiny.save(tiny.build("qwen2"), tmp_path / "source")
    wanted = {
        "LICENSE": "Terms",
        "NOTICE.txt": "Credits",
        "own.py": "from .layers import Block\n",
        "layers.py": "from . import kernels\nBlock = None\n",
        "kernels.py": "",
    }
    private = dict.fromkeys(["credentials.json", "notes.txt", "upload.py", "license_key.txt"], '"a secret"')
    for name, text in (wanted | private).items():
        (source / name).write_text(text)
    edit_config(source, auto_map={"AutoModel": "own.Model"})
    result = treadle.train(make_recipe(source, lora={}, **ONE_STEP))
    merged = treadle.export(result.folder, tmp_path / "merged", merge=True)
    converted = treadle.export(source, tmp_path / "converted", dtype="bf16")
    for folder in (merged, converted):
        assert {file.name for file in folder.iterdir()} & {*wanted, *private} == set(wanted)
    assert {file.name for file in result.model.iterdir()} & {*wanted, *private} == {"LICENSE", "NOTICE.txt"}


def test_generate_is_told_of_spare_tensors_in_its_own_terms(tmp_path, capsys):
    source = tiny.save(tiny.build("qwen2"), tmp_path / "source")
    add_tensors(source, "score.weight")
    arguments = ["generate", str(source), "--prompt", "Hi", "--max-tokens", "1"]
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (source / "extra_tensors.json").write_text(
        capsys.readouterr().err.partition("extra_tensors.json in that folder:")[2]
    )
    with pytest.raises(SystemExit, match="0"):
        main(arguments)


def test_an_adapter_is_asked_after_its_base_has_moved(make_recipe, tmp_path):
    source = tiny.save(tiny.build("qwen2"), tmp_path / "source")
    run = treadle.train(recipe := make_recipe(source, lora={"rank": 2}, **ONE_STEP)).folder
    expected = treadle.generate(run, "Hi", max_tokens=3)
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(treadle.InputError, match="treadle export RUN --model PLACE"):
        treadle.generate(run, "Hi")
    assert treadle.generate(treadle.export(run, tmp_path / "out", model=moved), "Hi", max_tokens=3) == expected
    treadle.train(recipe, [f"model.name={moved}"])
    assert treadle.generate(run, "Hi", max_tokens=3) == expected
