"""`verify`'s `weights` check: it passes every sound file, and sees a missing update through any rounding."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import gguf_models
import tiny
import treadle
import verified
from treadle.runs.export.exportable import open_exportable
from treadle.verification.exports.against_checkpoint import Observed, check_against_checkpoint
from treadle.verification.exports.export import open_export, open_trained
from treadle.verification.exports.gguf_weights import gguf_errors
from treadle.verification.exports.reference import WeightReader
from treadle.verification.exports.weights import check_weights

WIDE = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.03}


def weights_check(folder, origin, adapter=None):
    with open_exportable(origin, None, None) as opened:
        return check_weights(gguf_errors(folder / "model.gguf", adapter, WeightReader(opened)))


@pytest.mark.parametrize("case", gguf_models.MODELS)
def test_a_sound_model_passes(case, tmp_path):
    gguf_models.exported(case, tmp_path)
    assert weights_check(tmp_path, tmp_path / "source").status == "pass"


@pytest.mark.parametrize("name", gguf_models.RUNS)
def test_a_sound_run_holds_its_whole_update(name, make_recipe, tmp_path):
    run, _ = gguf_models.train(name, make_recipe, tmp_path)
    gguf_models.write(run, tmp_path)
    assert "they hold 100% of the run's update" in weights_check(tmp_path, run).detail
    if name in gguf_models.UNMERGED_RUNS:
        gguf_models.write(run, tmp_path, merge=False)
        assert "they hold 100% of the run's update" in weights_check(tmp_path, run, tmp_path / "adapter.gguf").detail


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A LoRA run whose update is several times smaller than 4-bit rounding."""
    folder = tmp_path_factory.mktemp("small-update")
    return verified.train(folder, config=WIDE, steps=2, lora={}, optimizer={"lr": 1e-3, "warmup": 0})


def to_gguf(source, out, quant):
    return treadle.export(source, out, format="gguf", quant=quant, verify=False)


def test_the_source_model_is_told_from_the_trained_one_in_4_bits(run, tmp_path):
    sound = weights_check(to_gguf(run, tmp_path / "sound", "q4_0"), run)
    assert sound.status == "pass"
    assert 85 < int(re.search(r"hold (\d+)%", sound.detail)[1]) < 115
    untrained = weights_check(to_gguf(run.parent / "source", tmp_path / "untrained", "q4_0"), run)
    assert untrained.status == "fail"
    assert re.match(r"it holds only \d% of the run's update", untrained.detail)


def test_an_update_that_rounding_hides_is_no_failure(tmp_path):
    run = verified.train(tmp_path, config=WIDE, steps=1, lora={}, optimizer={"lr": 1e-6})
    check = weights_check(to_gguf(run, tmp_path / "out", "q4_0"), run)
    assert check.status == "pass"
    assert "too small to be seen" in check.detail


def test_the_weights_of_a_model_too_large_for_memory_are_still_read(run, tmp_path):
    folder = to_gguf(run, tmp_path / "out", "f16")
    head_size = WIDE["hidden_size"] // tiny.COMMON["num_attention_heads"]

    def unpermuted(name, data):
        is_rotated = ".attn_q.weight" in name
        return (
            data.reshape(-1, head_size // 2, 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
            if is_rotated
            else data
        )

    verified.change_gguf(folder / "model.gguf", tensor=unpermuted)
    with open_export(folder, False) as export, open_trained(export, None) as trained:
        observed = Observed("llama.cpp", 0, [], {}, None)
        checks = list(check_against_checkpoint(export, trained, None, observed, "too large", print))
    assert [check.status for check in checks] == ["fail", "skipped", "skipped"]
    assert "rows are not permuted" in checks[0].detail


def test_a_qlora_adapter_of_zeros_fails_although_its_base_is_not_the_trained_one(tmp_path):
    run = verified.train(tmp_path, config=WIDE, steps=2, lora={"quantize": "nf4"}, optimizer={"lr": 2e-4})
    export = treadle.export(run, tmp_path / "out")
    checks = verified.checks_of(export, rows=0)
    assert "they hold 100% of the run's update" in checks["weights"]
    assert checks["cost"].startswith("pass: F32, on a base that is not in NF4, against")
    file = export / "adapter_model.safetensors"
    save_file({name: torch.zeros_like(tensor) for name, tensor in load_file(file).items()}, file)
    assert verified.checks_of(export, rows=0)["weights"].startswith("fail")
