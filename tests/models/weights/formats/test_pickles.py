"""`pytorch_model.bin`, in each way that torch has written it."""

import json
import os
import shutil
import zipfile

import pytest
import torch

import plain
import treadle
from treadle.models.weights.formats import pickles
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.sections.model import ModelSettings

pytestmark = pytest.mark.llama_layers(2)


def as_views(tensors):
    """All in one storage, as DeepSpeed saves them, and with the matrices column by column."""
    flat = torch.cat([tensor.t().flatten() for tensor in tensors.values()])
    parts = flat.split([tensor.numel() for tensor in tensors.values()])
    return {key: part.view(tensors[key].t().shape).t() for key, part in zip(tensors, parts, strict=True)}


def zip_again(path, compression):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def pickled(source, folder, how="whole"):
    """Return a copy of the model in `source`, with its weights as pickles. A tied head shares its storage."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = plain.load(source).state_dict()
    if "views" in how:
        tensors = as_views(tensors)
    files = dict.fromkeys(tensors, "pytorch_model.bin")
    if "shards" in how:
        files = {key: f"pytorch_model-0000{number % 2 + 1}-of-00002.bin" for number, key in enumerate(tensors)}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    for name in set(files.values()):
        own = {key: tensors[key] for key in files if files[key] == name}
        torch.save(own, folder / name, _use_new_zipfile_serialization="old" not in how)
        if how in ("deflated", "stored"):
            zip_again(folder / name, zipfile.ZIP_DEFLATED if how == "deflated" else zipfile.ZIP_STORED)
    return folder


@pytest.mark.parametrize("how", ["whole", "shards", "views", "old", "old views in shards", "deflated", "stored"])
def test_each_kind_of_file_loads_and_exports_as_safetensors(how, tiny_model, tmp_path):
    folder = pickled(tiny_model(), tmp_path / "source", how)
    expected = plain.load(tiny_model()).state_dict()
    source = SourceModel.open(ModelSettings(name=str(folder)))
    assert {entry.file.parent == folder for entry in source.entries} == {how in ("whole", "shards", "views")}
    assert source.fingerprint
    part = torch.empty(5, 7)
    source.fill([("model.layers.1.mlp.up_proj.weight", part, (3, 11))])
    assert torch.equal(part, expected["model.layers.1.mlp.up_proj.weight"][3:8, 11:18])
    torch.testing.assert_close(source.load_whole(torch.float32).state_dict(), expected, rtol=0, atol=0)

    export = treadle.export(folder, tmp_path / "export")
    assert not list(export.glob("*.bin*"))
    torch.testing.assert_close(plain.load(export).state_dict(), expected, rtol=0, atol=0)


def test_a_run_equals_stock_transformers(make_recipe, tiny_model, tmp_path, steps):
    folder = pickled(tiny_model(), tmp_path / "source", "shards")
    result = treadle.train(make_recipe(folder))
    stock = plain.load(folder)
    plain.assert_same(plain.history(result.folder), plain.train(stock, steps))
    plain.assert_close(plain.load(result.model).state_dict(), stock.state_dict(), 1e-5)


def test_safetensors_are_preferred_unless_only_their_index_is_there(tiny_model, tmp_path):
    folder = pickled(tiny_model(), tmp_path / "source")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "model-1.safetensors"}}))
    settings = ModelSettings(name=str(folder))
    assert SourceModel.open(settings).load_whole(torch.float32)
    shutil.copy(tiny_model() / "model.safetensors", folder)
    assert {entry.file.name for entry in SourceModel.open(settings).entries} == {"model.safetensors"}


def test_a_file_that_is_saved_again_is_read_from_its_new_bytes(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    torch.save({"weight": torch.ones(4)}, path)
    (entry,) = pickles.read_entries(path)
    torch.save({"before": torch.zeros(100), "weight": torch.ones(4)}, path)
    assert entry.read().tolist() == [1] * 4


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_pickle_never_runs(zipped, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": MakesFolder()}, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(treadle.InputError, match="could run code"):
        pickles.read_entries(tmp_path / "pytorch_model.bin")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("how", ["whole", "old", "shards"])
def test_a_cut_or_missing_file_is_named(how, tiny_model, tmp_path):
    folder = pickled(tiny_model(), tmp_path / "source", how)
    file = min(folder.glob("*.bin"))
    if how == "shards":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:-5000])
    with pytest.raises(treadle.InputError, match=file.name):
        SourceModel.open(ModelSettings(name=str(folder)))
