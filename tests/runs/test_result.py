"""Every command means the same step by a run, and scores are compared only where they can be."""

import json
import shutil
import signal

import pytest

import plain
import tiny
import treadle
from faults import at_call, folder_of, names
from treadle.cli import main

pytestmark = pytest.mark.llama_layers(1)

# A model learns this row's start first, and then overfits to its end.
TRAINED, SIMILAR = ({"input_ids": [5, 6, 7, 8, 9, 10, last]} for last in (11, 12))
CHATS = [{"messages": [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]}]


def step_of(export):
    return json.loads((export / "treadle.json").read_text())["step"]


def test_export_writes_the_best_step_unless_another_is_named(make_recipe, tmp_path, capsys):
    held = tiny.write_rows(tmp_path / "held.jsonl", [SIMILAR])
    sections = {"eval": {"best": "loss", "patience": 1}, "train": {"steps": 60, "eval_every": 2}}
    result = treadle.train(make_recipe("qwen2", [TRAINED], data={"eval": str(held)}, **sections))
    last = len(result.metrics)
    assert step_of(treadle.export(result.folder, tmp_path / "best")) == step_of(result.model) == last - 2
    assert f"Exported step {last - 2}, the best by held-out loss" in capsys.readouterr().out
    assert step_of(treadle.export(result.folder, tmp_path / "last", step=last)) == last


@pytest.mark.parametrize("same_path", [False, True])
def test_the_best_step_is_chosen_among_scores_on_one_set(same_path, make_recipe, tmp_path):
    easy = tiny.write_rows(tmp_path / "easy.jsonl", [TRAINED, TRAINED])
    sections = {"eval": {"best": "loss"}, "train": {"steps": 4, "eval_every": 2}}
    treadle.train(recipe := make_recipe("qwen2", [TRAINED], data={"eval": str(easy)}, **sections))
    moved = shutil.copy(easy, tmp_path / "moved.jsonl")
    hard = tiny.write_rows(easy if same_path else tmp_path / "hard.jsonl", tiny.token_rows(3))
    result = treadle.train(recipe, [f"data.eval={hard}", "train.steps=8"])
    losses = {row["step"]: row["eval/loss"] for row in result.metrics if "eval/loss" in row}
    assert losses[4] < min(losses[6], losses[8])
    best = min([6, 8], key=losses.get)
    assert step_of(result.model) == step_of(treadle.export(result.folder, tmp_path / "out")) == best
    assert treadle.evaluate(recipe, [f"data.eval={moved}", "train.steps=8"])["step"] == best


def test_a_set_that_has_only_moved_is_the_same_set(make_recipe, tmp_path):
    held = tiny.write_rows(tmp_path / "held.jsonl", tiny.token_rows(3))
    sections = {"eval": {"best": "loss"}, "train": {"steps": 8, "eval_every": 8}}
    treadle.train(recipe := make_recipe("qwen2", [TRAINED], data={"eval": str(held)}, **sections))
    result = treadle.train(recipe, [f"data.eval={held.rename(tmp_path / 'moved.jsonl')}", "train.steps=16"])
    assert result.metrics[7]["eval/loss"] < result.metrics[15]["eval/loss"]
    assert step_of(result.model) == 8


def test_failing_more_never_looks_better(make_recipe, tmp_path):
    """At step 2 the scorer raises on the answers that would score lowest."""

    def fragile(completions, size, trainer_state, **kwargs):
        if trainer_state.global_step == 2 and min(size) < 3:
            raise ValueError("cannot score")
        return [value - 5 for value in size]

    held = tiny.write_rows(tmp_path / "held.jsonl", [CHATS[0] | {"size": size} for size in (1, 2, 9)])
    settings = {"generate": True, "max_tokens": 1, "scorers": [fragile], "best": "scores/fragile"}
    result = treadle.train(make_recipe(rows=CHATS, data={"eval": str(held)}, eval=settings, train={"eval_every": 1}))
    assert [row["eval/scores/fragile"] for row in result.metrics] == [-1, 4, -1]
    assert [row["eval/scores/fragile/unscored"] for row in result.metrics] == [0, 2, 0]
    assert step_of(result.model) == 1


def test_predictions_belong_to_a_step_and_a_set(make_recipe, tmp_path):
    held = tiny.write_rows(tmp_path / "held.jsonl", CHATS * 2)
    other = tiny.write_rows(tmp_path / "other.jsonl", CHATS * 3)
    sections = {"eval": {"generate": True, "max_tokens": 4}, "train": {"steps": 12}, "output": {"save_every": None}}
    run = treadle.train(recipe := make_recipe("qwen2", CHATS, data={"eval": str(held)}, **sections)).folder
    before = (run / "generated_predictions.jsonl").read_text()
    treadle.evaluate(recipe, step=0)
    treadle.evaluate(recipe, [f"data.eval={other}"])
    assert (run / "generated_predictions.jsonl").read_text() == before

    answers = {}
    for path in run.glob("evaluations/*.json"):
        label = json.loads(path.read_text())
        answers[label["step"], label["data"]] = path.with_suffix(".jsonl").read_text()
    assert answers.keys() == {(0, "held.jsonl"), (12, "held.jsonl"), (12, "other.jsonl")}
    assert answers[12, "held.jsonl"] == before != answers[0, "held.jsonl"]
    with pytest.raises(SystemExit, match="0"):
        main(["report", str(run)])
    assert "step 12, on held.jsonl" in (run / "report.html").read_text()
    treadle.evaluate(recipe, ["eval.rows=1"])
    assert (run / "generated_predictions.jsonl").read_text() == before


def test_generate_answers_from_the_step_that_eval_measures(make_recipe, tmp_path, monkeypatch, capsys):
    held = tiny.write_rows(tmp_path / "held.jsonl", CHATS * 2)
    recipe = make_recipe("qwen2", CHATS, data={"eval": str(held)}, train={"steps": 1}, output={"save_every": None})
    run = treadle.train(recipe).folder
    with monkeypatch.context() as patch, pytest.raises(treadle.Stopped):
        at_call(patch, [19], lambda loss: signal.raise_signal(signal.SIGTERM) or loss)
        treadle.train(recipe, ["train.steps=99"])
    assert step_of(run / "model") == 1
    assert treadle.evaluate(recipe, ["train.steps=99"])["step"] == 20
    assert "Evaluating step 20, the latest" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="0"):
        main(["generate", str(run), "--prompt", "ping", "--max-tokens", "6", "--precision", "fp32"])
    printed = capsys.readouterr()
    assert printed.out == "pong\n" != treadle.generate(run / "model", "ping", max_tokens=6) + "\n"
    assert "step 20, the latest" in printed.err


def test_a_run_that_held_rows_out_is_evaluated_on_another_file(make_recipe, tmp_path):
    rows = tiny.token_rows(4, 1)
    other = tiny.write_rows(tmp_path / "other.jsonl", rows)
    recipe = make_recipe(data={"held_out": 5}, optimizer={"schedule": "cosine"}, train={"steps": None, "epochs": 1})
    expected = plain.load(treadle.train(recipe).model)(**plain.padded(rows)).loss.item()
    for overrides in ([f"data.eval={other}"], {"data.eval": rows}, [f"data.eval={other}", "data.held_out=null"]):
        assert treadle.evaluate(recipe, overrides)["eval/loss"] == pytest.approx(expected, rel=1e-5)


def test_another_adapter_is_refused_on_resume_and_a_moved_one_is_not(make_recipe, tmp_path):
    first, second = (treadle.train(make_recipe(lora={"rank": 2}, train={"steps": steps})).model for steps in (1, 2))
    treadle.train(recipe := make_recipe(lora={"rank": 2, "init": str(first)}, train={"steps": 1}))
    for other in (second, "null"):
        with pytest.raises(treadle.InputError, match=r"lora\.init: .* is not what the run began with"):
            treadle.train(recipe, [f"lora.init={other}", "train.steps=2"])
    moved = first.rename(tmp_path / "moved")
    shutil.copytree(second, first)
    with pytest.raises(treadle.InputError, match=r"lora\.init: .* is not what the run began with"):
        treadle.train(recipe, ["train.steps=2"])
    treadle.train(recipe, [f"lora.init={moved}", "train.steps=2"])
    assert names(folder_of(recipe)) == ["step-1", "step-2"]
