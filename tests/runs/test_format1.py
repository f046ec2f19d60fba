"""Run folders that the last release of format 1 wrote. `samples/make_format1.py` made them."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import old_runs
import plain
import treadle


@pytest.fixture(autouse=True)
def old_folder(tmp_path, monkeypatch):
    old_runs.unpack("format1", tmp_path)
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["sft", "dpo", "stream"])
def test_a_run_goes_on_with_the_settings_and_tokens_that_it_recorded(name):
    """Today's defaults would give another rate, another reference, and other tokens for a long or forged answer."""
    Path(f"runs/{name}/model/notes.txt").write_text("mine")
    treadle.train(f"{name}.yaml", callbacks=[lambda row: "stop"])  # step 3 is in today's format
    found = treadle.train(f"{name}.yaml").metrics
    for row, unbroken in zip(found, json.loads(Path(f"{name}.json").read_text()), strict=True):
        for key in {"lr", "tokens", "trained_tokens", "loss", "grad_norm", "eval/loss"} & unbroken.keys():
            assert row[key] == pytest.approx(unbroken[key], rel=1e-4)
    assert json.loads(Path(f"runs/{name}/model/treadle.json").read_text())["step"] == 4
    assert "4 of 4" in Path(f"runs/{name}/model/README.md").read_text()
    assert Path(f"runs/{name}/model/notes.txt").read_text() == "mine"
    assert not list(Path(f"runs/{name}").glob("recipe.edited*"))


def test_it_is_exported_evaluated_and_asked():
    old = load_file("runs/sft/model/adapter_model.safetensors")
    torch.testing.assert_close(load_file(treadle.export("runs/sft", "out") / "adapter_model.safetensors"), old)
    expected = plain.metrics("runs/sft")[-1]["eval/loss"]
    assert treadle.evaluate("sft.yaml")["eval/loss"] == pytest.approx(expected, rel=1e-5)
    answer = json.loads(Path("runs/sft/generated_predictions.jsonl").read_text())["predict"]
    assert treadle.generate("runs/sft", "Hey", max_tokens=2, precision="fp32") == answer


def test_overwriting_it_takes_todays_defaults():
    metrics = treadle.train("dpo.yaml", overwrite=True).metrics
    assert metrics[0]["loss"] == pytest.approx(0.6931, abs=1e-4)
    assert metrics[0]["lr"] != json.loads(Path("dpo.json").read_text())[0]["lr"]


def test_rows_that_are_read_differently_now_are_told_of_with_a_way_on():
    before = contents("runs/swift")
    with pytest.raises(treadle.InputError, match=r"mended how such rows are read.*treadle export.*model\.name=DIR"):
        treadle.train("swift.yaml")
    assert contents("runs/swift") == before

    treadle.export("runs/swift", "halfway")
    weights = load_file("halfway/model.safetensors")
    torch.testing.assert_close(weights["model.norm.weight"], plain.saved("runs/swift", 2)["model/model.norm.weight"])
    assert len(treadle.train("swift.yaml", ["model.name=./halfway", "output.dir=runs/next"]).metrics) == 4


def test_an_edited_stream_is_still_refused():
    Path("held.jsonl").write_text(Path("held.jsonl").read_text().replace("Hello", "Howdy"))
    with pytest.raises(treadle.InputError, match=r"held\.jsonl differs"):
        treadle.train("stream.yaml")


@pytest.mark.parametrize("keeps_original", [False, True])
def test_its_scores_still_count_after_its_held_out_file_has_moved(keeps_original, capsys):
    Path("moved").mkdir()
    (shutil.copy if keeps_original else shutil.move)("held.jsonl", "moved/held.jsonl")
    treadle.train("sft.yaml", ["data.eval=moved/held.jsonl"])
    assert "held-out set has changed" not in capsys.readouterr().out
    assert len(json.loads(Path("runs/sft/.treadle/held-out.json").read_text())) == 1


def test_its_scores_do_not_count_on_another_file_of_that_name(capsys):
    Path("moved").mkdir()
    Path("moved/held.jsonl").write_text(Path("held.jsonl").read_text().replace("Hello", "Howdy"))
    treadle.train("sft.yaml", ["data.eval=moved/held.jsonl"])
    assert "held-out set has changed" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "config.json"])
def test_files_that_the_user_has_added_to_its_model_or_edited_are_not_lost(name):
    model = Path("runs/stream/model")
    added = [model / "vocab.txt", model / "classifier.model"]
    for path in added:
        path.write_text("mine")
    (model / name).write_text(edited := (model / name).read_text() + "\n")
    with pytest.raises(treadle.TreadleError, match=rf"{name} is in the way.*Move it elsewhere"):
        treadle.train("stream.yaml")
    assert (model / name).rename("mine").read_text() == edited
    assert len(treadle.train("stream.yaml").metrics) == 4
    assert [path.read_text() for path in added] == ["mine", "mine"]


def test_a_copy_that_has_lost_its_files_times_goes_on():
    for path in sorted(Path("runs/stream/model").iterdir(), reverse=True):  # the stamp first, and the config later
        os.utime(path)
    assert len(treadle.train("stream.yaml").metrics) == 4


def test_its_model_is_asked_whatever_spare_tensors_it_has():
    weights = "runs/stream/model/model.safetensors"
    expected = treadle.generate("runs/stream", "Hey", max_tokens=2)
    save_file(load_file(weights) | {"score.weight": torch.ones(8)}, weights, {"format": "pt"})
    assert treadle.generate("runs/stream", "Hey", max_tokens=2) == expected


def test_columns_may_be_switched_off_as_long_as_the_tokens_stay():
    with pytest.raises(treadle.InputError, match="other tokens"):
        treadle.train("dpo.yaml", ["data.columns={prompt: prompt, chosen: rejected, rejected: chosen}"])
    assert len(treadle.train("dpo.yaml", ["data.columns.system=false", "data.columns.input=false"]).metrics) == 4


def test_a_recipe_that_now_means_other_settings_is_pointed_to_the_recorded_one():
    with pytest.raises(treadle.InputError, match=r"data\.system was None.*`treadle train (.*)`") as refusal:
        treadle.train("sft.yaml", ["data.system=Hello"])
    assert len(treadle.train(str(refusal.value).split("`")[1].removeprefix("treadle train ")).metrics) == 4
