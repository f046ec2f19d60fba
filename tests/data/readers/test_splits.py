"""Splits by file name, and rows that are in both the training and the held-out set."""

import json
import os
from pathlib import Path

import pytest
from datasets.data_files import DataFilesDict, get_data_patterns

import tiny
import treadle
from treadle.data.readers.files import find
from treadle.recipe.sections.data import DataFile
from treadle.training.inputs.run_data import RunData


@pytest.fixture
def folder(tmp_path):
    """Makes a folder of files, each with one row that holds its name."""

    def make(*names):
        for name in names:
            (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"text": name}) + "\n")
        return tmp_path / "set"

    return make


@pytest.fixture
def read(tiny_model):
    def run(**data):
        steps = {"train": {"steps": 1}}
        return RunData.read(treadle.load_recipe({"model": {"name": tiny_model()}, "data": data} | steps))

    return run


def names(path, key="data.train", **more):
    return [Path(name).name for found in find(DataFile(path=str(path), **more), key) for name in found.paths]


@pytest.mark.parametrize(
    "layout",
    [
        "train.jsonl test.jsonl validation.jsonl dev.jsonl",
        "my-train-1.jsonl my_training2.jsonl my.val.jsonl eval_set.jsonl contest.jsonl",
        "train/a.jsonl train/deep/cases.jsonl testing/a.jsonl valid-1/b.jsonl",
        "notes.json data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl data/test-00000-of-00001.jsonl",
        "data/train_sft-00000-of-00001.jsonl data/train_gen-00000-of-00001.jsonl data/test_sft-00000-of-00001.jsonl",
        "latest.jsonl device.jsonl part-00000-of-00001.jsonl",
    ],
    ids=range(6),
)
def test_a_folder_has_the_splits_that_datasets_finds(folder, layout):
    root = folder(*layout.split())
    expected = DataFilesDict.from_patterns(get_data_patterns(str(root)), str(root))
    for split, paths in expected.items():
        (found,) = find(DataFile(path=str(root), split=str(split)), "data.eval")
        assert list(found.paths) == sorted(paths)
    if "train" in expected:
        assert names(root) == names(root, split="train")
    else:
        with pytest.raises(treadle.InputError, match=r"a split.*: test_sft, train_gen, train_sft"):
            names(root)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_data_train.jsonl", "training_data_test.jsonl"),
        ("train_test_split_train.jsonl", "train_test_split_test.jsonl"),
        ("train_data/train.jsonl", "train_data/test.jsonl"),
        ("train/a.jsonl", "test/training_questions.jsonl"),
    ],
)
def test_a_file_is_in_one_split(folder, train, test):
    root = folder(train, test)
    assert names(root) == names(root, split="train") == [Path(train).name]
    assert names(root, "data.eval", split="test") == [Path(test).name]


def test_a_folder_trains_on_its_training_files_and_says_which_it_left(folder, read):
    root = folder("train.jsonl", "Test.jsonl", "dev.jsonl")
    data = read(train=root, eval={"path": root, "split": "dev"})
    assert list(data.train.digests) == [str(root / "train.jsonl")]
    assert list(data.held_out.digests) == [str(root / "dev.jsonl")]
    assert "not of this split: Test.jsonl, dev.jsonl" in "\n".join(data.train.summary())
    with pytest.raises(treadle.InputError, match=r"data\.eval: give .* a split.*test"):
        read(train=root, eval=root)


def test_files_that_are_named_for_no_split(folder):
    root = folder("a.jsonl", "b.jsonl", "test.jsonl", "runs/train-1/metrics.jsonl")
    assert names(root) == names(root / "*.jsonl", split="train") == ["a.jsonl", "b.jsonl"]
    assert names(root / "*.jsonl") == names(root, files="*.jsonl") == ["a.jsonl", "b.jsonl", "test.jsonl"]
    assert names(root / "test.jsonl", split="train[:1]") == names(root / "*", split="test") == ["test.jsonl"]


def test_a_folder_of_several_data_sets_is_not_mixed(folder):
    root = folder("main/train.jsonl", "main/test.jsonl", "socratic/train.jsonl")
    with pytest.raises(treadle.InputError, match=r"several data sets; name one.*main, .*socratic"):
        names(root)
    assert names(root / "main") == ["train.jsonl"]


@pytest.mark.parametrize("way", ["path", "symlink", "hard link", "glob", "folder", "linked folder", "stream"])
def test_a_file_in_both_sets_is_refused(folder, read, tmp_path, way):
    root = folder("a.jsonl", "b.jsonl")
    (tmp_path / "soft.jsonl").symlink_to(root / "b.jsonl")
    (tmp_path / "linked").symlink_to(root)
    os.link(root / "b.jsonl", tmp_path / "hard.jsonl")
    train = {
        "symlink": tmp_path / "soft.jsonl",
        "hard link": tmp_path / "hard.jsonl",
        "glob": root / "*.jsonl",
        "folder": root,
        "linked folder": tmp_path / "linked",
    }.get(way, [root / "a.jsonl", root / "b.jsonl"])
    with pytest.raises(treadle.InputError, match=r"data\.eval: .*b\.jsonl, row 1, is in data\.train too.*own files"):
        read(train=train, eval=root / "b.jsonl", stream=way == "stream")
    assert read(train=root / "a.jsonl", eval=root / "b.jsonl", stream=way == "stream").held_out


def test_slices_of_one_file_may_not_meet(read, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": str(number)} for number in range(20)])
    with pytest.raises(treadle.InputError, match=r"row 19, is in data\.train too"):
        read(train={"path": path, "rows": 19}, eval={"path": path, "split": "train[90%:]"})
    sliced = read(train={"path": path, "split": "train[:90%]"}, eval={"path": path, "split": "train[90%:]"})
    for data in (sliced, read(train=path, held_out=0.1)):
        assert (len(data.train.samples), len(data.held_out.samples)) == (18, 2)


def test_the_held_out_digest_follows_the_rows_and_not_their_files(tiny_model, tmp_path):
    def digest(*files, **sections):
        paths = [tiny.write_rows(tmp_path / f"{len(files)}-{n}.jsonl", rows) for n, rows in enumerate(files)]
        data = {"train": tiny.write_rows(tmp_path / "rows.jsonl", files[0]), "eval": paths}
        return RunData.read(
            treadle.load_recipe({"model": {"name": tiny_model()}, "data": data} | sections)
        ).held_out_digest

    a, b = {"text": "a"}, {"text": "b"}
    assert digest([a, b]) == digest([a], [b]) != digest([a, a])
    grpo = {"objective": {"name": "grpo", "rewards": ["math"], "max_completion_length": 8}}
    one, other = {"prompt": "q", "answer": "1"}, {"prompt": "q", "answer": "2"}
    assert digest([one, other], **grpo) == digest([one], [other], **grpo) != digest([one, one], **grpo)
