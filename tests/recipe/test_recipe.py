import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import InputError, Recipe, load_recipe
from treadle.recipe.load import keys
from treadle.recipe.objectives.registry import OBJECTIVES
from treadle.recipe.sections.defaults import DEFAULTS

BASE = "model: {name: owner/model}\ndata: {train: rows.jsonl}\n"


@pytest.fixture
def load(tmp_path):
    def load(text="", *overrides, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_text(BASE + text, encoding=encoding)
        return load_recipe(tmp_path / "recipe.yaml", overrides)

    return load


def test_numbers_are_read_by_their_declared_type(load):
    assert load("optimizer: {lr: 1e-5}").optimizer.lr == 1e-5
    assert load("", "optimizer.lr=1e-5").optimizer.lr == 1e-5
    assert load("train: {steps: 010}").train.steps == 10  # not octal


def test_an_exponent_is_a_number_where_no_type_is_declared_unless_it_is_quoted(load):
    text = "objective: {name: grpo, rewards: [{function: math, args: {a: [1e-5], b: '1e-5'}}]}"
    recipe = load(text, "model.config.rope_theta=1e6", "model.revision=12e3")
    assert recipe.objective.rewards[0].args == {"a": [1e-5], "b": "1e-5"}
    assert (recipe.model.config, recipe.model.revision) == ({"rope_theta": 1e6}, "12e3")


def test_quoted_numbers_and_flags_reach_a_config_or_a_template_as_such(load):
    recipe = load("", "model.config={a: '2', b: 'False'}", "data.template_args={enable_thinking: 'false', c: '2'}")
    assert recipe.model.config == {"a": 2, "b": False}
    assert recipe.data.template_args == {"enable_thinking": False, "c": "2"}


def test_paths_start_from_the_recipe_and_those_of_overrides_from_here(load, tmp_path, monkeypatch):
    (here := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(here)
    recipe = load("output: {dir: out}", "data.eval=[held.jsonl]")
    assert recipe.model.name == "owner/model"
    assert (recipe.data.train[0].path, recipe.output.dir) == (str(tmp_path / "rows.jsonl"), str(tmp_path / "out"))
    assert recipe.data.eval[0].path == str(here / "held.jsonl")
    (tmp_path / "owner/model").mkdir(parents=True)
    assert load().model.name == str(tmp_path / "owner/model")


def test_null_removes_a_setting(load):
    recipe = load("lora: {rank: 2}\ntrain: {steps: 5}", "lora=null", "train.steps=null", "train.epochs=2")
    assert (recipe.lora, recipe.train.steps, recipe.train.epochs) == (None, None, 2)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("eval: {show: 3}", "eval"),
        ("optimizer: {lr: 1, warmup: 3}", "optimizer"),
        ("objective: {name: dpo}", "objective"),
        ("objective: {name: dpo}", "objective.name"),
        ("eval: {max_tokens: 5}", "eval.max_tokens"),
        ("optimizer: {warmup: 3}", "optimizer.warmup"),
        ("optimizer: {name: muon}", "optimizer.name"),
        ("batch: {rows: 3}", "batch.rows"),
        ("train: {steps: 3}", "train.steps"),
        ("output: {dir: elsewhere}", "output.dir"),
        ("", "lora.rank"),
        ("", "optimizer.muon.momentum"),
        ("", "data.columns.user"),
        ("", "data.template_args.enable_thinking"),
    ],
)
def test_null_restores_a_default(load, text, key):
    assert load(text, f"{key}=null") == load()


def test_null_is_the_same_as_leaving_out_any_key(load):
    """The exceptions are those for which the docs give null a meaning."""
    meant = {"optimizer.clip", "output.keep", "output.save_every", "objective.block_size"}
    required = {"model", "model.name", "data", "data.train", "lora", "objective", "objective.name"}
    for text in ("lora: {}\nobjective: {name: simpo}", "optimizer: {name: muon}\nobjective: {name: diffusion}"):
        plain = load(text)
        for key, _ in keys():
            if key.count(".") <= 1 and key not in meant | required | {"optimizer", "optimizer.name"}:
                assert load(text, f"{key}=null") == plain, key


def test_null_in_a_file_restores_the_default_that_other_keys_imply(load):
    recipe = load("lora: {rank: null}\nobjective: {name: simpo, beta: ~}\noptimizer:\n  lr:\neval:")
    assert (recipe.lora.rank, recipe.objective.beta, recipe.optimizer.lr) == (16, 2.0, 5e-6)


def test_null_keeps_its_documented_meanings(load):
    nulls = ["optimizer.clip=null", "output.keep=null", "objective.block_size=null"]
    recipe = load("objective: {name: diffusion}", *nulls)
    assert (recipe.optimizer.clip, recipe.output.keep, recipe.objective.block_size) == (None, None, None)


def test_null_removes_the_keys_of_another_objective(load):
    recipe = load("objective: {name: dpo, beta: 0.3}", "objective.name=sft", "objective.beta=null")
    assert recipe == load()


@pytest.mark.parametrize(
    ("objective", "full", "lora"),
    [
        *((f"{{name: {name}}}", 5e-7, 5e-6) for name in ("dpo", "ipo", "kto", "simpo")),
        ("{name: orpo}", 5e-6, 5e-5),
        ("{name: grpo, rewards: math}", 1e-6, 1e-5),
        ("{}", 2e-5, 2e-4),
    ],
)
def test_the_default_rate_follows_the_objective_and_lora(load, objective, full, lora):
    assert load(f"objective: {objective}").optimizer.lr == full
    assert load(f"objective: {objective}\nlora: {{}}\noptimizer: {{warmup: 2}}").optimizer.lr == lora
    assert load_recipe(load(), [f"objective={objective}", "lora={}"]).optimizer.lr == lora


def test_every_objective_has_defaults():
    assert DEFAULTS.keys() == OBJECTIVES.keys()


def test_a_rate_that_was_given_stays_when_the_objective_changes(load):
    given = load("objective: {name: dpo, beta: 0.1}\noptimizer: {lr: 2e-5}")
    recipe = load_recipe(given, ["objective.name=simpo"])
    assert (recipe.optimizer.lr, recipe.objective.beta) == (2e-5, 0.1)


def test_a_reference_is_a_word_a_hub_name_or_a_path_from_the_recipe(load, tmp_path):
    (tmp_path / "base").mkdir()
    assert load("objective: {name: dpo}").objective.reference == "start"
    assert load("objective: {name: kto, reference: base}").objective.reference == "base"
    assert load("objective: {name: asft, reference: ./base}").objective.reference.name == str(tmp_path / "base")
    assert load("objective: {name: ipo, reference: a/b}").objective.reference.name == "a/b"


def test_transforms_start_from_the_recipe(tmp_path):
    data = "{transform: all.py:f, train: [{path: a/b, transform: own.py:f}], eval: {path: a/c, transform: mine.rows:f}}"
    (tmp_path / "recipe.yaml").write_text(f"model: {{name: a/b}}\ndata: {data}")
    data = load_recipe(tmp_path / "recipe.yaml").data
    assert (data.transform, data.train[0].transform) == (f"{tmp_path}/all.py:f", f"{tmp_path}/own.py:f")
    assert data.eval[0].transform == "mine.rows:f"


@pytest.mark.parametrize("as_object", [False, True])
def test_a_callers_defaults_fill_only_the_keys_that_are_unset(as_object):
    defaults = {"optimizer.lr": 3e-5, "objective.beta": 0.7, "objective.reference": "base", "lora.rank": 4}

    def settings(**sections):
        tree = {"model": {"name": "a/b"}, "data": {"train": "c/d"}, **sections}
        recipe = load_recipe(load_recipe(tree) if as_object else tree, defaults=defaults)
        return recipe.optimizer.lr, recipe.objective.beta, getattr(recipe.objective, "reference", None), recipe.lora

    assert settings(objective={"name": "simpo"}) == (3e-5, 0.7, None, None)
    assert settings(objective={"name": "dpo"}) == (3e-5, 0.7, "base", None)
    usual = {"name": "dpo", "beta": 0.1, "reference": "start"}
    assert settings(objective=usual, optimizer={"lr": 5e-7}) == (5e-7, 0.1, "start", None)


def test_a_recipe_object_takes_overrides(load):
    recipe = load_recipe(load("lora: {}\nbatch: {tokens: 64}"), ["train.steps=3"])
    assert (recipe.lora.rank, recipe.batch.rows, recipe.batch.tokens, recipe.train.steps) == (16, None, 64, 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, encoding):
    assert load("train:\r\n  seed: 7 # é\r\n", encoding=encoding) == load("train: {seed: 7}")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_other_encodings_are_not_guessed(load, encoding):
    with pytest.raises(InputError, match="save it as UTF-8"):
        load("output: {dir: café}", encoding=encoding)


def test_json_is_a_recipe_too(tmp_path):
    tree = {"model": {"name": "a/b"}, "data": {"train": "c/d", "system": "🧶\t."}, "optimizer": {"lr": 1e-5}}
    (path := tmp_path / "recipe.json").write_text(json.dumps(tree, indent="\t"))
    assert load_recipe(path) == load_recipe(tree)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([*"{}[]:,-&*!?# \n\t'01", "train", "steps", "lora", "<<", "null", "!!int ", "!!bool ", "\0"])
    )
)
def test_any_text_gives_a_recipe_or_a_clear_error(tmp_path_factory, parts):
    (path := tmp_path_factory.getbasetemp() / "any.yaml").write_text(BASE + "".join(parts))
    try:
        assert isinstance(load_recipe(path), Recipe)
    except InputError as error:
        assert str(error).strip()


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--help"], 0), (["train", "recipe.yaml", "optimizer.lrr=1"], 2), (["train", "recipe.yaml"], 2)],
    ids=["help", "misspelt key", "missing data"],
)
def test_help_and_refusals_import_nothing_heavy(arguments, status, tmp_path):
    (tmp_path / "recipe.yaml").write_text(BASE)
    command = [sys.executable, "-X", "importtime", "-m", "treadle", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert done.returncode == status
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "huggingface_hub"}
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "examples").rglob("*.yaml")), ids=lambda p: p.name)
def test_the_examples_are_valid(path):
    assert load_recipe(path).output.dir != Recipe.model_fields["output"].default_factory().dir


def test_null_for_the_only_mapped_column_restores_detection():
    recipe = {"model": {"name": "owner/model"}, "data": {"train": "rows.jsonl", "columns": {"messages": "talk"}}}
    assert load_recipe(recipe, ["data.columns.messages=null"]).data.columns is None
