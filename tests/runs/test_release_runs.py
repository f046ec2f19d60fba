"""Run folders that release d267f52 stopped at step 2 of 4. `samples/make_release_runs.py` made them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import old_runs
import plain
import treadle

RUNS = ["full", "qlora", "muon", "grpo", "stream"]


@pytest.fixture(autouse=True)
def old_folder(tmp_path, monkeypatch):
    old_runs.unpack("release_runs", tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_stock_libraries_load(export, weights):
    """Assert that transformers, or PEFT for an adapter, loads exactly `weights` from the folder `export`."""
    is_adapter = Path(export, "adapter_config.json").exists()
    model = plain.with_adapter("wide", export) if is_adapter else plain.load(export)
    trained = {name.replace(".default.", "."): w for name, w in model.named_parameters() if w.requires_grad}
    torch.testing.assert_close(trained, weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_equals_the_releases_unbroken_one(name):
    steps = []
    result = treadle.train(f"{name}.yaml", callbacks=[lambda row: steps.append(row["step"])])
    assert steps == [3, 4]

    for row, unbroken in zip(result.metrics, plain.metrics(f"unbroken/{name}"), strict=True):
        for key in ("step", "lr", "tokens", "trained_tokens"):
            assert row[key] == unbroken[key]
        # GRPO's advantages sum to zero, so its loss is rounding noise around zero.
        assert row["loss"] == pytest.approx(unbroken["loss"], rel=1e-5, abs=1e-6)
        assert row["grad_norm"] == pytest.approx(unbroken["grad_norm"], rel=1e-4)
        for key in unbroken:
            if key.startswith(("data/", "qk/", "reward")):
                assert row[key] == pytest.approx(unbroken[key], rel=1e-4), key

    [expected] = Path("unbroken", name).glob("*.safetensors")
    # Another processor may round a value of the 8-bit optimizer state the other way.
    tolerance = 1e-3 if name == "qlora" else 1e-4
    plain.assert_close(load_file(result.model / expected.name), load_file(expected), tolerance)
    assert_stock_libraries_load(result.model, plain.saved(result.folder, 4, "model/"))


@pytest.mark.parametrize("name", RUNS)
def test_its_checkpoint_is_exported(name):
    assert_stock_libraries_load(treadle.export(f"runs/{name}", "out"), plain.saved(f"runs/{name}", 2, "model/"))
