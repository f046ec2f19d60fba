"""`output.hub`: access is checked before the model loads, and no failure of the hub harms the run."""

import json
import shlex
import time
from dataclasses import replace
from pathlib import Path

import pytest

import hub_standin
import old_runs
import treadle
from treadle import InputError, TreadleError
from treadle.cli import main
from treadle.hub import upload

pytestmark = pytest.mark.llama_layers(1)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(upload, "sleep", lambda seconds: None)
    with hub_standin.serving(monkeypatch, tmp_path / "hub") as hub:
        yield hub


def status_of(*arguments):
    with pytest.raises(SystemExit) as end:
        main(list(map(str, arguments)))
    return end.value.code


def written(recipe, folder):
    (folder / "recipe.json").write_text(json.dumps(recipe))
    return folder / "recipe.json"


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_training_survives_a_hub_that_dies_and_the_same_command_uploads(make_recipe, hub, tmp_path, capsys):
    recipe = make_recipe(output={"hub": "ada/loom"})
    run = Path(recipe["output"]["dir"])
    with pytest.raises(TreadleError, match="the run is finished, but cannot push to ada/loom") as failure:
        treadle.train(recipe, callbacks=[lambda metrics: hub.fail("*", "drop")])
    assert failure.value.status == 1
    assert str(failure.value).endswith(f"treadle export {run}/model --push ada/loom")
    assert sorted(folder.name for folder in (run / "checkpoints").iterdir()) == ["step-1", "step-2", "step-3"]
    result = files_of(run / "model")

    hub.faults.clear()
    assert status_of("train", written(recipe, tmp_path)) == 0
    said = capsys.readouterr().out
    assert f"Pushed to {hub.url}/ada/loom" in said
    repository = hub.repositories["ada/loom"]
    assert (repository.private, repository.titles, repository.files) == (True, ["Upload step 3 with treadle"], result)
    kept = b"".join(file.read_bytes() for file in run.rglob("*") if file.is_file())
    assert hub_standin.TOKEN.encode() not in kept + said.encode()


def test_the_command_that_a_failure_names_uploads_the_result(make_recipe, hub, tmp_path, capsys):
    hub.fail("commit", 403, times=1)
    recipe = make_recipe(output={"hub": {"name": "ada/loom", "private": False}})
    assert status_of("train", written(recipe, tmp_path)) == 1
    command = shlex.split(capsys.readouterr().err.rpartition("To try again: treadle ")[2])
    assert status_of(*command) == 0
    repository = hub.repositories["ada/loom"]
    assert (repository.private, repository.files) == (False, files_of(Path(recipe["output"]["dir"], "model")))


def test_access_is_refused_before_the_model_is_read(make_recipe, hub, tmp_path):
    hub.add("ada/open", private=False)
    recipe = make_recipe(tmp_path / "no-model", output={"hub": "ada/open"})
    with pytest.raises(InputError, match=r"(?s)output.hub: cannot push to ada/open: it is public.*output.hub=null"):
        treadle.train(recipe)
    with pytest.raises(InputError, match=r"output.hub: cannot push to ada/open: that would replace a model"):
        treadle.train(recipe, ["model.name=ada/open", "output.hub=open", "output.hub.private=false"])
    assert not Path(recipe["output"]["dir"]).exists()


def test_an_outage_refuses_a_new_run_but_not_a_resume_that_adds_the_key(make_recipe, hub, monkeypatch, capsys):
    monkeypatch.setattr(upload, "CHECKING", replace(upload.CHECKING, attempts=1))
    recipe = make_recipe()
    hub.fail("whoami", 503)
    with pytest.raises(TreadleError, match=r"output.hub: .*503") as failure:
        treadle.train(recipe, ["output.hub=ada/loom"])
    assert failure.value.status == 1
    treadle.train(recipe, ["train.steps=1"])
    treadle.train(recipe, ["output.hub=ada/loom"])
    assert "The run goes on" in capsys.readouterr().out
    assert hub.repositories["ada/loom"].titles == ["Upload step 3 with treadle"]


def test_an_old_run_can_be_given_a_repository(hub, tmp_path):
    old_runs.unpack("format1", tmp_path)
    treadle.train(tmp_path / "sft.yaml", ["output.hub=ada/loom"])
    assert hub.repositories["ada/loom"].titles == ["Upload step 4 with treadle"]


def test_saves_are_uploaded_while_training_goes_on(make_recipe, hub, capsys):
    """The first upload is refused, the second arrives, and the third hangs until the run ends."""
    hub.fail("commit", 403, times=1)
    output = {"hub": {"name": "ada/loom", "every_save": True}, "keep": 1}
    # With an evaluation, a step's save is whole before the callback sees that step.
    recipe = make_recipe(data={"held_out": 2}, train={"steps": 4, "eval_every": 1}, output=output)

    def pace(metrics):
        if metrics["step"] < 4:
            wait_for(lambda: len(hub.times_of("commit")) == metrics["step"])
        if metrics["step"] == 2:
            wait_for(lambda: hub.repositories["ada/loom"].titles)
            hub.fail("commit", "stall", times=1)

    result = treadle.train(recipe, callbacks=[pace])
    repository = hub.repositories["ada/loom"]
    assert repository.titles == ["Upload step 2 with treadle", "Upload step 4 with treadle"]
    assert repository.files == files_of(result.model)
    said = capsys.readouterr().out
    assert said.count("a save was not uploaded, and training goes on: cannot push to ada/loom: ") == 1
    assert f"Pushed step 2 to {hub.url}/ada/loom" in said
    assert not list(result.folder.glob(".treadle/*upload*"))


def test_on_two_ranks_one_uploads_and_both_hear_of_a_refusal(make_recipe, hub, tmp_path, capfd):
    recipe = written(make_recipe(parallel={"processes": 2}, output={"hub": "mill/loom"}), tmp_path)
    assert status_of("train", recipe) == 2
    assert capfd.readouterr().err.count("may create one only under ada") == 1
    assert status_of("train", recipe, "output.hub=ada/loom") == 0
    assert (len(hub.times_of("whoami")), len(hub.times_of("commit"))) == (2, 1)


@pytest.mark.parametrize("command", ["preview", "plan", "eval", "verify"])
def test_other_commands_leave_the_hub_alone(command, make_recipe, hub, tmp_path):
    recipe = make_recipe(data={"held_out": 2}, output={"hub": {"name": "ada/loom", "every_save": True}})
    assert status_of(command, written(recipe, tmp_path)) == 0
    assert hub.requests == []


def test_what_a_killed_upload_left_is_cleared_away(make_recipe):
    recipe = make_recipe()
    run = treadle.train(recipe, ["train.steps=1"]).folder
    (run / ".treadle/upload/.treadle-model.partial").mkdir(parents=True)
    treadle.train(recipe, ["train.steps=2"])
    assert not (run / ".treadle/upload").exists()


def test_an_override_reaches_into_a_section_that_was_given_as_a_name():
    given = {"model": {"name": "a/b"}, "objective": {"name": "distill", "teacher": "a/c"}, "output": {"hub": "a/d"}}
    recipe = treadle.load_recipe(given, ["output.hub.every_save=true", "objective.teacher.revision=v2"])
    assert (recipe.output.hub.name, recipe.output.hub.every_save) == ("a/d", True)
    assert (recipe.objective.teacher.name, recipe.objective.teacher.revision) == ("a/c", "v2")


def test_a_trainer_refuses_the_key(make_recipe):
    with pytest.raises(InputError, match=r"output.hub .*treadle.export"):
        treadle.Trainer(make_recipe(output={"hub": "ada/loom"}))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("a/b/c", "output.hub.name: should be OWNER/NAME"),
        (hub_standin.TOKEN, "output.hub.name: .*this is a token"),
        ({"name": "ada/loom", "token": hub_standin.TOKEN}, "output.hub.token: unknown key"),
        ({"private": False}, "output.hub.name: is required"),
        (True, "output.hub: should be a mapping"),
    ],
    ids=["name", "token-as-name", "token", "no-name", "flag"],
)
def test_a_bad_section_is_refused_without_showing_a_token(given, message):
    with pytest.raises(InputError, match=message) as refusal:
        treadle.load_recipe({"model": {"name": "a/b"}, "output": {"hub": given}})
    assert hub_standin.TOKEN not in str(refusal.value)
