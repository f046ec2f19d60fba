"""Recipes in JSON."""

import json

import pytest

from treadle import InputError, load_recipe


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(tmp_path, encoding, escaped):
    tree = {"model": {"name": "a/b"}, "data": {"train": "c/d", "system": "🧶\tउ."}, "optimizer": {"lr": 1e-5}}
    (path := tmp_path / "recipe.json").write_text(
        json.dumps(tree, indent="\t", ensure_ascii=escaped), encoding=encoding
    )
    assert load_recipe(path) == load_recipe(tree)


@pytest.mark.parametrize(
    "text",
    [
        '{"model": {"name": "a/b"}, "data": {"train": "c/d",},}',
        '# a comment\n{"model": {"name": "a/b"},  # another\n\t"data": {"train": "c/d"}}',
        "model:\n  name: a/b\ndata:\n  train: c/d\n",  # as `treadle init --out recipe.json` writes it
    ],
    ids=["commas", "comments", "yaml"],
)
def test_a_file_named_json_may_hold_any_yaml(tmp_path, text):
    (path := tmp_path / "recipe.json").write_text(text)
    assert load_recipe(path) == load_recipe({"model": {"name": "a/b"}, "data": {"train": "c/d"}})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b'{"lora": {},\n"train": {"seed": 1]}', "line 2: .*expected ',' or '}'"),
        (b'{"train": {"seed": 1, "seed": 2}}', "seed is given twice"),
        (b'{"data": {"system": "th\xe9"}}', "save it as UTF-8"),
        (b'{"data": {"system": "\\ud83c"}}', "half of a character"),
        (b'{"x": ' + b"[" * 40 + b"]" * 40 + b"}", "nested more than 32"),
        (b"[" * 100_000, "nested more than 32"),
        (json.dumps({"x": [0] * 50_000}).encode(), "more than 50,000 values"),
    ],
    ids=range(7),
)
def test_a_broken_json_recipe_is_refused_with_the_cause(tmp_path, source, message):
    (path := tmp_path / "recipe.json").write_bytes(source)
    with pytest.raises(InputError, match=rf"recipe\.json.*{message}"):
        load_recipe(path)
