"""What helps to write a recipe: `init`, the schema, completion and the examples for real models."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

import plain
import tiny
import treadle
from treadle.cli import main

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests/data/samples"


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main(list(map(str, arguments)))
        return end.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("file", "objective"),
    [("alpaca.csv", "sft"), ("text.txt", "sft"), ("preference_sharegpt.json", "dpo"), ("kto_messages.jsonl", "kto")]
    + [(f"cases/{name}.jsonl", "dpo") for name in ("ultrafeedback", "openai_dpo")]
    + [(f"cases/{name}.jsonl", "sft") for name in ("gemini", "glaive", "xlam")],
)
def test_the_rows_decide_the_objective(command, file, objective):
    assert command("init", "owner/model", SAMPLES / file)[0] == 0
    assert treadle.load_recipe("recipe.yaml").objective.name == objective


def test_a_label_that_is_no_verdict_does_not_mean_kto(command, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", [{"instruction": "1 + 1?", "output": "2", "label": "sums"}])
    assert command("init", "owner/model", "rows.jsonl")[0] == 0
    assert treadle.load_recipe("recipe.yaml").objective.name == "sft"


@pytest.mark.parametrize("question", ["instruction", "question"])
def test_init_keeps_the_context_in_the_prompt(command, tiny_model, tmp_path, question):
    text = (SAMPLES / "cases/dolly_context.jsonl").read_text()
    (tmp_path / "rows.jsonl").write_text(text.replace("instruction", question))
    status, out, _ = command("init", tiny_model(), "rows.jsonl")
    assert (status, "(not used: category)" in out) == (0, True)
    ids = json.loads(command("preview", "recipe.yaml", "--json")[1])["samples"][0]["input_ids"]
    prompt = AutoTokenizer.from_pretrained(tiny_model()).decode(ids)
    assert "When did the mill open?\nThe mill at Eastbrook opened in 1871." in prompt


@pytest.mark.parametrize("name", ["sft", "dpo", "ipo", "simpo", "orpo", "kto"])
@pytest.mark.parametrize("lora", [None, {}])
def test_init_writes_the_defaults_that_a_bare_recipe_gets(command, name, lora):
    assert command("init", "a/b", "c/d", f"objective.name={name}", *["--lora"] * (lora is not None))[0] == 0
    written = treadle.load_recipe("recipe.yaml")
    least = {"model": {"name": "a/b"}, "data": {"train": "c/d"}}
    bare = treadle.load_recipe(least | {"objective": {"name": name}, "lora": lora})
    assert (written.optimizer.lr, written.objective) == (bare.optimizer.lr, bare.objective)


def test_a_bad_pair_does_not_mean_sft(command, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "chosen": "a", "rejected": 5}])
    status, _, errors = command("init", "a/b", "rows.jsonl")
    assert (status, "row 1: rejected should be" in errors) == (2, True)
    tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "5"}])
    assert "for dpo" in command("init", "a/b", "rows.jsonl")[1]


def test_the_transform_that_init_shows_works(command, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", [{"ticket": "The invoice is wrong.", "triage": "billing"}])
    status, _, errors = command("init", "a/b", "rows.jsonl")
    assert status == 2
    (tmp_path / "transform.py").write_text(errors[errors.index("def transform") :])
    assert command("init", "a/b", "rows.jsonl", "data.transform=transform.py:transform")[0] == 0
    assert yaml.safe_load((tmp_path / "recipe.yaml").read_text())["data"]["transform"] == "./transform.py:transform"


def test_a_new_recipe_trains_and_moves_with_its_folder(command, tiny_model, tmp_path):
    (first := tmp_path / "first").mkdir()
    tiny.write_rows(first / "my: rows.jsonl", [{"Question": f"{n} + 1?", "Answer": f"{n + 1}"} for n in range(4)])
    arguments = ["first/my: rows.jsonl", "--lora", "--out", "first/job.yaml", "output.dir=first/run", "train.steps=2"]
    status, out, _ = command("init", tiny_model(), *arguments, "data.system='Add: #1'")
    assert (status, "{user: Question, assistant: Answer}" in out) == (0, True)
    shutil.move(first, moved := tmp_path / "moved")
    text = (moved / "job.yaml").read_text()
    assert "  # The rank of each adapter.\n  rank: 16\n" in text
    recipe = treadle.load_recipe(moved / "job.yaml")
    assert (recipe.optimizer.lr, recipe.data.system) == (2e-4, "Add: #1")
    assert command("train", moved / "job.yaml")[0] == 0
    assert len(plain.metrics(moved / "run")) == 2
    (moved / "job.yaml").write_text(text.replace("# held_out", "held_out").replace("# eval_every", "eval_every"))
    assert treadle.load_recipe(moved / "job.yaml").train.eval_every == 100


def test_init_takes_an_objective_and_a_hub_name(command):
    assert command("init", "a/b", "c/d", "objective.name=grpo", "objective.rewards=[math]", "batch.rows=4")[0] == 0
    recipe = treadle.load_recipe("recipe.yaml")
    assert (recipe.data.train[0].path, recipe.objective.name, recipe.optimizer.lr) == ("c/d", "grpo", 1e-6)


def test_init_writes_nothing_unasked_or_wrong(command, tmp_path):
    (tmp_path / "recipe.yaml").write_text("mine")
    (tmp_path / "empty.jsonl").touch()
    rows = SAMPLES / "messages.jsonl"
    for arguments, message in [
        (["a/b", rows], "--force"),
        (["a/b", "none.jsonl", "--force"], "no file matches"),
        (["a/b", "empty.jsonl", "--force"], "has no rows"),
        (["a/b", tiny.write_rows(tmp_path / "odd.jsonl", [{"x": "y"}]), "--force"], "Its columns are: x"),
        ([tmp_path, rows, "--force"], "has no config.json"),
        (["a/b", rows, "--force", "batch.rws=1"], "batch.rows"),
        (["a/b", rows, "--force", "objective.name=dpo"], "needs a column chosen"),
        (["a/b", rows, "--out", "none/recipe.yaml"], "No such file"),
    ]:
        status, _, errors = command("init", *arguments)
        assert (status, message in errors, (tmp_path / "recipe.yaml").read_text()) == (2, True, "mine"), errors
    assert command("init", "a/b", rows, "--force")[0] == 0
    assert treadle.load_recipe("recipe.yaml").model.name == "a/b"
    assert command("init", "a/b", rows, "--out", "other.yaml", "batch.rows=1")[0] == 0


def test_the_schema_agrees_with_the_loader(command):
    jsonschema = pytest.importorskip("jsonschema")
    schema = json.loads(command("schema")[1])
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)

    class Editor(yaml.SafeLoader):
        """YAML 1.2, in which 1e-5 is a number."""

    Editor.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\de-\d$"), "123456789")
    for path in (ROOT / "examples").rglob("*.yaml"):
        validator.validate(yaml.load(path.read_text(), Editor))
    least = {"model": {"name": "a/b"}, "data": {"train": ["c/d", {"path": "e/f", "files": "*.csv"}]}}
    validator.validate(treadle.load_recipe(least).model_dump(mode="json"))
    for valid, text in [
        (True, "{lora: {targets: q_proj}, towers: {freeze: true}, objective: {z_loss: 0.1}}"),
        (True, "{objective: {name: distill, teacher: g/h}, optimizer: {qk_clip: true}}"),
        (True, "{objective: {name: grpo, rewards: [math, {function: length}], top_p: 0.5}}"),
        (True, "{output: {trackers: wandb}, recovery: {time_limit: 90m}}"),
        (False, "{objective: {name: grpo, rewards: math, top_p: 0}}"),
        (False, "{objective: {name: dpo, gamma: 1}}"),
        (False, "{optimizer: {lrr: 1}}"),
        (False, "{optimizer: {schedule: cos}}"),
        (False, "{batch: {rows: 0}}"),
        (False, "{model: a/b}"),
        (False, "{data: {train: [{path: c/d, colums: {}}]}}"),
    ]:
        tree = least | yaml.safe_load(text)
        try:
            loads = bool(treadle.load_recipe(tree))
        except treadle.InputError:
            loads = False
        assert (validator.is_valid(tree), loads) == (valid, valid), text


def test_bash_completes_commands_keys_and_values(tmp_path):
    (program := tmp_path / "treadle").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m treadle "$@"\n')
    program.chmod(0o755)
    offers = {
        "pre": "preview",
        "train job.yaml optimizer.w": "optimizer.warmup= optimizer.weight_decay=",
        "train job.yaml lora.dor": "lora.dora= lora.dora=true lora.dora=false",
        "train job.yaml optimizer.schedule = co": "constant cosine",
        "train job.yaml data.train = tr": "",  # a file's name, and not train.steps
    }
    script = ['eval "$(_TREADLE_COMPLETE=source_bash ./treadle)"']
    for line in offers:
        script += [f"COMP_WORDS=(treadle {line}); COMP_CWORD={len(line.split())}; _treadle_completion ./treadle"]
        script += ['echo "${COMPREPLY[*]}"']
    done = subprocess.run(["bash", "-c", "\n".join(script)], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == list(offers.values()), done.stderr


@pytest.mark.parametrize(
    ("name", "family", "devices", "column"),
    [
        ("llama-8b", "llama", 8, None),
        ("qwen3-30b-moe", "qwen3_moe", 32, None),
        ("qwen3-vl-8b", "qwen3_vl", 8, "images"),
        ("qwen3-omni-30b", "qwen3_omni_moe", 32, "audios"),
    ],
)
def test_a_recipe_for_a_cluster_trains_a_tiny_model_of_its_family(
    name, family, devices, column, tiny_model, media, tmp_path
):
    path = ROOT / f"examples/cluster/{name}.yaml"
    assert treadle.load_recipe(path, [f"parallel.processes={devices}"]).batch.rows % devices == 0
    row = {"instruction": "What?", "output": "That."}
    if column:
        row[column] = [str(min(media.glob("*.png" if column == "images" else "*.wav")))]
        row["instruction"] = f"<{column[:-1]}>What?"
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [row] * 2)
    small = [f"model.name={tiny_model(family)}", f"data.train={rows}", "parallel={}", f"output.dir={tmp_path / 'run'}"]
    assert treadle.train(path, [*small, "data.workers=0"]).metrics[0]["grad_norm"] > 0
