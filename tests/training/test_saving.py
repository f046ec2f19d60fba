"""No finished step is lost: to a closed terminal, an error, a kill, or the checkpoints of a run that has diverged."""

import json
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import plain
import ranks
import tiny
import treadle
from faults import at_call, folder_of, listing, names, poison
from treadle.training.evaluation.evaluator import Evaluator
from treadle.training.run import stopping

pytestmark = pytest.mark.llama_layers(1)


class Killed(BaseException):
    """Like a kill, it leaves the run no chance to save."""


def throw(error):
    raise error


@pytest.fixture
def hangup():
    """Sets what SIGHUP does at the start of a run, whatever started the tests."""
    before = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, before)


def test_a_closed_terminal_saves_but_under_nohup_the_run_goes_on(make_recipe, monkeypatch, hangup):
    at_call(monkeypatch, [1, 2], lambda loss: signal.raise_signal(signal.SIGHUP) or loss)
    recipe = make_recipe(output={"save_every": None})
    hangup(lambda *_: throw(Killed()))
    with pytest.raises(treadle.Stopped, match=r"SIGHUP\. Step 1 is saved") as stop:
        treadle.train(recipe)
    assert (stop.value.status, names(folder_of(recipe))) == (129, ["step-1"])
    hangup(signal.SIG_IGN)
    assert len(treadle.train(recipe).metrics) == 3


@pytest.mark.parametrize("error", [treadle.InputError("a bad row"), MemoryError(), ZeroDivisionError()])
def test_an_error_saves_the_last_finished_step(error, make_recipe, monkeypatch, capsys):
    unbroken = treadle.train(make_recipe()).folder
    recipe = make_recipe(output={"save_every": None}, recovery={"out_of_memory": "stop"})
    at_call(monkeypatch, [3], lambda loss: throw(error))
    with pytest.raises((treadle.TreadleError, ZeroDivisionError)):
        treadle.train(recipe)
    assert names(folder_of(recipe)) == ["step-2"]
    assert "Step 2 is saved" in capsys.readouterr().out
    plain.assert_identical(treadle.train(recipe).folder, unbroken)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_bad_row_late_in_a_stream_loses_nothing_and_can_be_mended(processes, make_recipe):
    sections = {"data": {"stream": True, "buffer": 100}, "batch": {"rows": 100}, "train": {"steps": 5}}
    recipe = make_recipe(rows=[{"input_ids": [5, 6]}] * 500, output={"save_every": None}, **sections)
    data = Path(recipe["data"]["train"])
    lines = data.read_text().splitlines(keepends=True)
    data.write_text("".join([*lines[:450], "{broken\n", *lines[451:]]))
    if processes == 1:
        with pytest.raises(treadle.InputError, match="451"):
            treadle.train(recipe)
    else:
        assert all(isinstance(error, treadle.InputError) for error in ranks.run(2, treadle.train, recipe))
    done = len(plain.metrics(folder_of(recipe)))
    assert done > 0
    assert names(folder_of(recipe)) == [f"step-{done}"]
    data.write_text("".join(lines))
    assert [row["step"] for row in treadle.train(recipe).metrics] == list(range(1, 6))


def test_the_clock_saves_too_and_such_checkpoints_do_not_pile_up(make_recipe, monkeypatch):
    """On this clock a step takes 1,000 seconds."""
    recipe, passed = make_recipe(train={"steps": 9}, output={"save_every": 6}), []
    monkeypatch.setattr(stopping, "time", SimpleNamespace(time=lambda: time.time() + sum(passed)))
    at_call(monkeypatch, range(99), lambda loss: passed.append(1000) or loss)
    with pytest.raises(Killed):
        treadle.train(recipe, callbacks=[lambda row: row["step"] == 5 and throw(Killed())])
    assert names(folder_of(recipe)) == ["step-4"]
    assert names(treadle.train(recipe).folder) == ["step-6", "step-9"]


def test_a_kill_during_the_last_evaluation_loses_only_that(make_recipe, monkeypatch, tmp_path):
    sections = {"data": {"eval": str(tiny.write_rows(tmp_path / "held.jsonl", tiny.token_rows(2, 1)))}}
    unbroken, recipe = treadle.train(make_recipe(**sections)).folder, make_recipe(**sections)
    recipe["output"]["save_every"] = None
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Evaluator, "__call__", lambda *_: throw(Killed()))
        treadle.train(recipe)
    assert names(folder_of(recipe)) == ["step-3"]
    at_call(monkeypatch, range(2, 9), lambda loss: throw(AssertionError("a step was trained again")))
    result = treadle.train(recipe)
    plain.assert_identical(result.folder, unbroken)
    assert "eval/loss" in result.metrics[-1]
    assert (result.model / "model.safetensors").is_file()


def test_a_run_that_diverges_keeps_its_last_sound_checkpoint(make_recipe, tmp_path):
    recipe = make_recipe(optimizer={"weight_decay": 1e6}, train={"steps": 30}, output={"save_every": 2, "keep": 2})
    for _ in range(2):  # nor does the same command again push it out
        with pytest.raises(treadle.TreadleError, match="not finite"):
            treadle.train(recipe)
        finite = [row["step"] for row in plain.metrics(folder_of(recipe)) if not row.get("skipped")]
        sound = (finite[-1] - 1) // 2 * 2
        assert f"step-{sound}" in names(folder_of(recipe))
    assert (
        json.loads((treadle.export(folder_of(recipe), tmp_path / "out") / "treadle.json").read_text())["step"] == sound
    )


def test_a_run_whose_last_steps_were_skipped_fails(make_recipe, monkeypatch):
    at_call(monkeypatch, [3, 4], poison)
    recipe = make_recipe(train={"steps": 4}, output={"keep": 1})
    for _ in range(2):
        with pytest.raises(treadle.TreadleError, match=r"last 2 steps.*writes step 1, the last that a finite step"):
            treadle.train(recipe)
    assert names(folder_of(recipe)) == ["step-1", "step-4"]
    assert "model" not in listing(folder_of(recipe))
    assert names(treadle.train(recipe, overwrite=True).folder) == ["step-4"]
