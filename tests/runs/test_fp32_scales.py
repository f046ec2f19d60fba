"""QLoRA runs of formats 1 and 2 whose NF4 has fp32 scales. `samples/make_fp32_scales.py` made them."""

import json

import pytest
import torch
from safetensors.torch import load_file

import old_runs
import plain
import plain_nf4
import treadle
from treadle.sampling.loading import load_model

RELEASES = ["d267f52", "f99e171"]
TOKENS = torch.arange(3, 30)[None]


@pytest.fixture(autouse=True)
def old_folder(tmp_path, monkeypatch):
    old_runs.unpack("fp32_scales", tmp_path)
    monkeypatch.chdir(tmp_path)


def recorded_scales(run, step):
    state = json.loads((run / "checkpoints" / f"step-{step}" / "state.json").read_text())
    return state["inputs"]["adaptation"]["nf4_scales"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_resumed_run_keeps_its_scales(release):
    treadle.train(f"{release}.yaml", callbacks=[lambda row: "stop"])  # so that the next start reads today's record
    result = treadle.train(f"{release}.yaml")
    assert recorded_scales(result.folder, 4) == "fp32"
    unbroken = plain.metrics(f"unbroken/{release}")
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in result.metrics] == pytest.approx([row[key] for row in unbroken], rel=1e-5)
    weights = "adapter_model.safetensors"
    plain.assert_close(load_file(result.model / weights), load_file(f"unbroken/{release}/model/{weights}"), 1e-5)


def test_a_new_run_records_16_bit_scales_and_differs():
    result = treadle.train("f99e171.yaml", ["output.dir=new"])
    assert recorded_scales(result.folder, 4) == "fp16"
    old = [row["grad_norm"] for row in plain.metrics("unbroken/f99e171")]
    assert [row["grad_norm"] for row in result.metrics] != pytest.approx(old, rel=1e-5)


@pytest.mark.parametrize("release", RELEASES)
def test_its_exports_merge_and_generate_with_its_scales(release, tmp_path):
    base = plain_nf4.dequantised("source", tmp_path / "base", scale_dtype=torch.float32)
    merged = plain.load(treadle.export(f"runs/{release}", "merged", merge=True))
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(merged.get_parameter(name), plain.load(base).get_parameter(name))
    for adapter in (treadle.export(f"runs/{release}", "adapter"), tmp_path / "unbroken" / release / "model"):
        loaded = load_model(adapter, False, torch.device("cpu"), "fp32").model
        expected = plain.with_adapter(base, adapter)(TOKENS).logits
        torch.testing.assert_close(loaded(TOKENS).logits, expected, rtol=1e-5, atol=1e-5)


def test_a_run_that_goes_on_from_an_earlier_adapter_has_its_scales():
    result = treadle.train("f99e171.yaml", ["output.dir=new", "lora.init=unbroken/f99e171/model", "train.steps=1"])
    assert recorded_scales(result.folder, 1) == "fp32"
