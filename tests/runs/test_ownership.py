"""treadle never replaces or deletes a file that it did not write."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest
import yaml

import plain
import ranks
import tiny
import treadle
from faults import folder_of, listing
from treadle.cli import main
from treadle.runs import ownership
from treadle.runs.export import exportable
from treadle.runs.folder import RunFolder

pytestmark = pytest.mark.llama_layers(1)

CHATS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": q * 2}]} for q in "abc"]


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def command(*words):
    with pytest.raises(SystemExit) as end:
        main(list(map(str, words)))
    return end.value.code


def test_eval_leaves_its_own_data_file_alone(make_recipe, capsys):
    recipe = make_recipe()
    data = put(folder_of(recipe) / "eval.json", text := json.dumps(CHATS))
    found = treadle.evaluate(recipe, [f"data.eval={data}"])
    assert data.read_text() == text
    kept = Path(capsys.readouterr().out.partition("is yours, so it stays as it is. The metrics are in ")[2].strip())
    assert json.loads(kept.read_text()) == found | {"data": "eval.json"}


def test_extending_a_run_keeps_the_users_files_in_its_model(make_recipe):
    recipe = make_recipe(output={"keep": 1})
    run = treadle.train(recipe).folder
    names = ["model/Modelfile", "model/gguf/q4.gguf", "model/README.md", "checkpoints/step-3/notes", ".model.old/notes"]
    mine = [put(run / name) for name in names]
    edited = put(run / "model/generation_config.json", "{}")
    with pytest.raises(treadle.InputError, match=r"generation_config\.json is in the way.*Move it elsewhere"):
        treadle.train(recipe, ["train.steps=4"])
    assert (edited.read_text(), len(plain.metrics(run))) == ("{}", 3)

    edited.rename(run / "model/my_generation_config.json")
    treadle.train(recipe, ["train.steps=4"])
    assert [path.read_text() for path in mine] == ["mine"] * len(names)
    assert plain.load(run / "model").model.norm.weight.equal(plain.saved(run, 4)["model/model.norm.weight"])
    assert listing(run / "checkpoints/step-3") == ["notes"]


def test_an_edited_recipe_is_not_lost(make_recipe):
    run = treadle.train(recipe := make_recipe(train={"steps": 1})).folder
    saved = put(
        run / "recipe.yaml", text := (run / "recipe.yaml").read_text().replace("  steps: 1", "  steps: 2 # more")
    )
    treadle.train(saved)
    assert saved.read_text() == text
    treadle.train(recipe, ["train.steps=3"])
    assert (run / "recipe.edited-1.yaml").read_text() == text
    assert yaml.safe_load(saved.read_text())["train"]["steps"] == 3


@pytest.mark.parametrize("name", ["adapter_config.json", "checkpoint-500/optimizer.pt", "generated_predictions.jsonl"])
def test_another_programs_results_are_refused(name, make_recipe, tmp_path):
    recipe = make_recipe(train={"steps": 1})
    theirs = put(folder_of(recipe) / name)
    for overwrite in (False, True):
        with pytest.raises(treadle.InputError, match="holds another program's results"):
            treadle.train(recipe, overwrite=overwrite)
    assert listing(folder_of(recipe)) == [name.partition("/")[0]]
    assert theirs.read_text() == "mine"
    (folder_of(recipe) / name.partition("/")[0]).rename(tmp_path / "away")
    assert len(treadle.train(recipe).metrics) == 1


def test_overwrite_starts_again_and_clears_only_what_treadle_wrote(make_recipe, tmp_path):
    recipe = make_recipe(lora={"rank": 2}, output={"export_every_save": True, "profile": 1})
    run = treadle.train(recipe).folder
    mine = [put(run / name) for name in ("notes", "model/notes", "exports/step-3/notes", "checkpoints/step-1/notes")]
    with pytest.raises(treadle.InputError, match=r"lora\.init: --overwrite would delete"):
        treadle.train(recipe, [f"lora.init={run / 'model'}"], overwrite=True)
    with pytest.raises(treadle.InputError, match="row 1"):
        treadle.train(recipe, [f"data.train={put(tmp_path / 'bad.jsonl', '{')}"], overwrite=True)
    assert len(plain.metrics(run)) == 3

    again = make_recipe(train={"steps": 2})
    job = put(tmp_path / "again.yaml", json.dumps(again))
    with pytest.raises(treadle.InputError, match="start again with --overwrite"):
        treadle.train(job, [f"output.dir={run}"])
    assert command("train", job, f"output.dir={run}", "--overwrite") == 0
    plain.assert_identical(run, fresh := treadle.train(again).folder)

    def files(folder):
        return {
            path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and ".treadle" not in path.parts
        }

    assert files(run) == files(fresh) | {path.relative_to(run) for path in mine}


def test_overwrite_spares_data_that_a_glob_names(make_recipe, tmp_path):
    chats = [{"messages": [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]}]
    held = {"eval": str(tiny.write_rows(tmp_path / "held.jsonl", chats))}
    recipe = make_recipe("qwen2", chats, data=held, eval={"generate": True, "max_tokens": 1}, train={"steps": 1})
    run = treadle.train(recipe).folder
    own = {"data.train": {"path": f"{run}/generated_*.jsonl", "columns": {"prompt": "prompt", "completion": "label"}}}
    with pytest.raises(treadle.InputError, match=r"data\.train: --overwrite would delete .*generated_predictions"):
        treadle.train(recipe, own, overwrite=True)


def test_a_run_that_began_with_overwrite_is_not_told_to_do_so_again(make_recipe, capsys):
    recipe = make_recipe()
    treadle.train(recipe, callbacks=[lambda row: "stop"], overwrite=True)
    assert "the same command without --overwrite goes on" in capsys.readouterr().out
    with pytest.raises(treadle.TreadleError, match="leave out --overwrite"):
        treadle.train(recipe, callbacks=[lambda row: 1 / 0], overwrite=True)
    assert len(treadle.train(recipe).metrics) == 3
    assert "Resuming from" in capsys.readouterr().out


def test_ranks_that_start_again_do_not_overwrite_again(make_recipe, monkeypatch):
    recipe = make_recipe()
    seen = []
    treadle.train(recipe, overwrite=True, callbacks=[lambda row: "stop"])
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    treadle.train(recipe, overwrite=True, callbacks=[lambda row: seen.append(row["step"])])
    assert seen == [2, 3]


def overwrite(recipe):
    return len(treadle.train(recipe, ["train.steps=1"], overwrite=True).metrics)


def test_two_ranks_overwrite(make_recipe):
    treadle.train(recipe := make_recipe())
    assert ranks.run(2, ranks.call, __file__, "overwrite", recipe) == [1, 1]
    assert listing(folder_of(recipe) / "checkpoints") == ["step-1"]


def test_a_folder_that_is_not_this_runs_is_left_alone(make_recipe, tmp_path):
    recipe = make_recipe()
    (tmp_path / "recipe.yaml").write_text(text := yaml.safe_dump(recipe))
    with pytest.raises(treadle.InputError, match=r"output\.dir: .* has a recipe\.yaml that is not from a run"):
        treadle.train(tmp_path / "recipe.yaml", [f"output.dir={tmp_path}"], overwrite=True)
    assert (tmp_path / "recipe.yaml").read_text() == text
    with RunFolder(folder_of(recipe)).locked(), pytest.raises(treadle.InputError, match="another run is using"):
        treadle.train(recipe)
    shutil.rmtree(treadle.train(recipe).folder / "checkpoints")
    with pytest.raises(treadle.InputError, match=r"has a model but no checkpoint.*--overwrite"):
        treadle.train(recipe)
    assert len(treadle.train(recipe, overwrite=True).metrics) == 3


def test_a_report_replaces_only_a_report(make_recipe, tmp_path, capsys):
    run = treadle.train(make_recipe(train={"steps": 1})).folder
    page = put(tmp_path / "index.html", "<!doctype html>mine")
    assert command("report", run, "--out", page) == 2
    assert "name another page with --out" in capsys.readouterr().err
    assert page.read_text() == "<!doctype html>mine"
    assert [command("report", run, "--out", tmp_path / "other.html") for _ in range(2)] == [0, 0]


def test_an_export_fills_the_folder_that_it_is_given(make_recipe, tmp_path, monkeypatch):
    """A mount point cannot be renamed, and a shell's working directory must not be."""
    run = treadle.train(make_recipe(train={"steps": 1})).folder
    (out := tmp_path / "mounted").mkdir()
    (out / "lost+found").mkdir()
    inode = out.stat().st_ino
    monkeypatch.chdir(out)
    assert command("export", run, "--out", ".") == 0
    assert (Path.cwd(), out.stat().st_ino) == (out, inode)
    assert sorted(listing(out)) == sorted(["lost+found", *listing(run / "model")])


def test_an_export_keeps_its_checkpoint_from_a_running_job(make_recipe, tmp_path, monkeypatch):
    recipe = make_recipe(output={"keep": 1})
    run = treadle.train(recipe, ["train.steps=1"]).folder
    expected, source_of = plain.saved(run, 1)["model/model.norm.weight"], exportable.source_of

    def while_the_job_goes_on(*arguments):
        treadle.train(recipe)
        return source_of(*arguments)

    monkeypatch.setattr(exportable, "source_of", while_the_job_goes_on)
    assert plain.load(treadle.export(run, tmp_path / "out")).model.norm.weight.equal(expected)
    treadle.train(recipe, ["train.steps=4"])
    assert listing(run / "checkpoints") == ["step-4"]


def test_a_source_model_that_moves_during_the_run_is_named(make_recipe, tiny_model, tmp_path):
    recipe = make_recipe(source := shutil.copytree(tiny_model(), tmp_path / "source"), train={"steps": 1})
    with pytest.raises(treadle.TreadleError, match=r"source model was moved or deleted from .*give its new place"):
        treadle.train(recipe, callbacks=[lambda row: source.rename(tmp_path / "moved")])
    assert (treadle.train(recipe, [f"model.name={tmp_path / 'moved'}"]).model / "model.safetensors").is_file()


def test_a_large_file_is_known_by_blocks_from_all_over_it(tmp_path, monkeypatch):
    monkeypatch.setattr(ownership, "BLOCK", 4)
    path = put(tmp_path / "large", "a" * 1000)
    before = ownership.fingerprint(path)
    assert ownership.fingerprint(put(path, "a" * 600 + "b" * 20 + "a" * 380)) != before


PLACES = [
    *("eval.json", "generated_predictions.jsonl", "completions.jsonl", "report.html", "report.json", "notes.txt"),
    *("recipe.yaml.partial", "eval.json.partial", "report.html.partial", "evaluations/step-1-mine.json", ".lock"),
    *("model/README.md", "model/Modelfile", "model/sub/notes", "model/tokenizer.json", "model/adapter_config.json"),
    *("tokenizer/notes", "exports/step-1/notes", "exports/step-2/config.json", "exports/mine/model.safetensors"),
    *("checkpoints/notes", "checkpoints/step-1/notes", "checkpoints/step-2/notes", "checkpoints/step-1.partial/notes"),
    *(".model.partial/notes", ".model.old/notes", "../.out-0.partial/notes", "../comparison.html", "../out-1/notes"),
]


@pytest.mark.parametrize("seed", range(3))
def test_no_sequence_of_commands_changes_the_users_files(seed, make_recipe, tmp_path, monkeypatch, capsys):
    chance = random.Random(seed)
    recipe = make_recipe(
        rows=CHATS,
        data={"eval": str(tiny.write_rows(tmp_path / "held.jsonl", CHATS[:1]))},
        eval={"generate": True, "max_tokens": 1},
        output={"keep": 1, "export_every_save": True},
    )
    job, run = put(tmp_path / "job.yaml", json.dumps(recipe)), folder_of(recipe)
    mine = {path: path.read_text() for path in tmp_path.glob("*.*")}
    monkeypatch.chdir(tmp_path)

    def attempt(words):
        """Run the command, and move away each file that it says is in the way."""
        while True:
            status = command(*words)
            assert {path: path.read_text() for path in mine} == mine, words
            if status == 0:
                return
            message = capsys.readouterr().err
            named = re.search(r"(\S+) (is in the way|exists and is not)", message)
            assert named, message
            in_the_way = tmp_path / named[1]
            in_the_way.rename(tmp_path / f"away-{chance.random()}")
            for path in [path for path in mine if path.is_relative_to(in_the_way)]:
                del mine[path]

    attempt(["train", job, "train.steps=1"])
    for turn, kind in enumerate(chance.sample(["extend", "extend", "overwrite", "eval", "export", "report"], 6)):
        for name in chance.sample(PLACES, 6):
            path = put(Path(os.path.normpath(run / name)), f"mine, {turn}")
            mine[path] = path.read_text()
        steps = len(plain.metrics(run))
        commands = {
            "extend": ["train", job, f"train.steps={steps + 1}"],
            "overwrite": ["train", job, "train.steps=1", "--overwrite"],
            "eval": ["eval", job, f"train.steps={steps}", *chance.choice([[], ["--step", "0"]])],
            "export": ["export", run, "--out", f"out-{turn % 2}"],
            "report": ["report", run, *chance.choice([[], ["--out", "comparison.html"]])],
        }
        attempt(commands[kind])
