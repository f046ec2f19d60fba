"""An export keeps what was learned, also from a 16-bit source and after a small update."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import plain
import tiny
import treadle
from treadle.models.weights import placement

ROWS = tiny.token_rows(5)
GENTLE = {"lr": 2e-6, "eps": 1e-8, "weight_decay": 0}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save(tiny.build("qwen2", num_hidden_layers=1).bfloat16(), tmp_path_factory.mktemp("bf16"))


@torch.no_grad()
def loss_of(model):
    return model.double()(**plain.padded(ROWS)).loss.item()


def as_stock_loads(folder):
    return plain.load(folder, dtype="auto")


def dtypes_in(folder):
    return {tensor.dtype for path in folder.glob("*.safetensors") for tensor in load_file(path).values()}


def said(capsys):
    printed = capsys.readouterr()
    return " ".join((printed.out + printed.err).split())


@pytest.mark.parametrize("stored", ["bf16", "fp16", "fp32 files, bf16 config", "rearranged"])
def test_a_full_export_keeps_a_small_update(stored, source, make_recipe, tmp_path, capsys, monkeypatch):
    model = plain.load(source)
    start = loss_of(plain.load(source))
    if stored == "fp16":
        source = tiny.save(model.half(), tmp_path / "source")
        start = loss_of(plain.load(source))
    elif stored == "rearranged":
        monkeypatch.setattr(placement, "place_entries", lambda model, entries: (None, []))
    elif stored != "bf16":
        config = (source / "config.json").read_text()
        source = tiny.save(model, tmp_path / "source")
        (source / "config.json").write_text(config)
    result = treadle.train(make_recipe(source, ROWS, optimizer=GENTLE, output={"save_every": None}))
    narrow = "fp16" if stored == "fp16" else "bf16"
    assert f"rounding them to {narrow} would lose about" in said(capsys)

    trained = plain.load(source)
    trained.load_state_dict(plain.saved(result.folder, 3, "model/"))
    learned = start - loss_of(trained)
    assert start - loss_of(as_stock_loads(result.model)) == pytest.approx(learned, rel=1e-3)
    assert json.loads((result.model / "config.json").read_text())["dtype"] == "float32"

    asked = treadle.export(result.folder, tmp_path / "asked", dtype=narrow)
    assert f"Rounding to {narrow} has lost about" in said(capsys)
    assert start - loss_of(as_stock_loads(asked)) < 0.9 * learned


@pytest.mark.parametrize(("lr", "dtype"), [(1e-5, torch.float32), (1e-2, torch.bfloat16)])
def test_a_merge_is_widened_only_if_it_must_be(lr, dtype, source, make_recipe, tmp_path):
    result = treadle.train(make_recipe(source, ROWS, lora={}, optimizer=GENTLE | {"lr": lr}))
    merged = treadle.export(result.folder, tmp_path / "merged", merge=True)
    start = loss_of(plain.load(source))
    learned = start - loss_of(plain.with_adapter(source, result.model))
    assert start - loss_of(as_stock_loads(merged)) == pytest.approx(learned, rel=0.02)
    assert (dtypes_in(merged), dtypes_in(result.model)) == ({dtype}, {torch.float32})


def test_a_small_second_stage_survives_on_top_of_a_large_first(source, make_recipe, tmp_path, capsys):
    first = treadle.train(make_recipe(source, ROWS, lora={}, optimizer=GENTLE | {"lr": 1e-2})).model
    second = treadle.train(make_recipe(source, ROWS, lora={"init": str(first)}, optimizer=GENTLE))
    start = loss_of(plain.with_adapter(source, first))
    learned = start - loss_of(plain.with_adapter(source, second.model))
    merged = treadle.export(second.folder, tmp_path / "merged", merge=True)
    assert start - loss_of(as_stock_loads(merged)) == pytest.approx(learned, rel=0.02)

    treadle.export(second.folder, tmp_path / "narrow adapter", dtype="bf16")
    assert "Rounding to bf16 has lost about" in said(capsys)

    shutil.rmtree(first)
    assert dtypes_in(treadle.export(second.folder, tmp_path / "later", merge=True)) == {torch.float32}
    assert "an unknown share" in said(capsys)
