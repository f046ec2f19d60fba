"""Held-out losses, generation with scores, the best checkpoint, and `treadle eval`."""

import json
import shutil

import pytest

import plain
import ranks
import tiny
import treadle
import user_code
from treadle.cli import main
from treadle.training.evaluation.text_metrics import bleu, rouge

pytestmark = pytest.mark.llama_layers(2)

ASKED = {"ping": "pong", "tick": "tock é", "one": "two and three"}
CHATS = [
    {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}], "size": len(q)}
    for q, a in ASKED.items()
]


@pytest.mark.parametrize(
    ("prediction", "label", "expected"),
    [
        ("the cat sat on the mat", "the cat is on the mat", [80.0, 60.0, 83.3333, 78.392]),
        ("no no no yes", "no yes yes maybe so", [66.6667, 33.3333, 44.4444, 25.7665]),
        ("42", "42", [100.0, 0.0, 100.0, 59.4604]),
        ("", "x", [0, 0, 0, 0]),
    ],
)
def test_the_vectors(prediction, label, expected):
    assert [round(score, 4) for score in (rouge(prediction, label) | bleu(prediction, label)).values()] == expected


def copy_of(file):
    return shutil.copy(file, file.replace("rows-", "held-"))


def predictions(run):
    return list(map(json.loads, (run / "generated_predictions.jsonl").read_text(encoding="utf-8").splitlines()))


def test_each_set_has_its_loss_and_ranks_count_each_row_once(make_recipe, tiny_model, tmp_path):
    sets = {"many": tiny.token_rows(5, 1), "single": tiny.token_rows(1, 2)}
    files = [str(tiny.write_rows(tmp_path / f"{name}.jsonl", rows)) for name, rows in sets.items()]
    recipe = make_recipe(data={"eval": files})
    sets |= {"": sets["many"] + sets["single"]}

    def assert_losses(found, folder):
        for name, rows in sets.items():
            expected = plain.load(folder)(**plain.padded(rows)).loss.item()
            assert found[f"eval/{name}/loss".replace("//", "/")] == pytest.approx(expected, rel=1e-5)

    assert_losses(treadle.evaluate(recipe), tiny_model())
    result = treadle.train(recipe)
    for found in (result.metrics[-1], *ranks.run(2, treadle.evaluate, recipe)):
        assert_losses(found, result.model)
    assert_losses(treadle.evaluate(recipe, step=0), tiny_model())
    assert_losses(treadle.evaluate(recipe, step=1), treadle.export(result.folder, tmp_path / "first", step=1))
    assert plain.metrics(result.folder) == result.metrics


@pytest.mark.parametrize(("processes", "sections"), [(1, {"lora": {"rank": 16}}), (2, {})], ids=["lora", "sharded"])
def test_answers_are_generated_and_scored(processes, sections, make_recipe, tmp_path, capsys):
    evaluation = {
        "generate": True,
        "max_tokens": 20,
        "scorers": [f"{user_code.__file__}:sized", {"function": "exact_match", "args": {"column": "label"}}],
    }
    recipe = make_recipe(
        "qwen2",
        CHATS[:2],
        eval=evaluation,
        train={"steps": 40, "eval_every": 20},
        output={"save_every": None},
        **sections,
    )
    recipe["data"]["eval"] = str(tiny.write_rows(tmp_path / "held.jsonl", CHATS))
    ranks.train(processes, recipe)
    run = tmp_path / "run-0"
    lines, last = predictions(run), plain.metrics(run)[-1]
    assert lines[1] == {
        "prompt": "<|im_start|>user\ntick<|im_end|>\n<|im_start|>assistant\n",
        "predict": "tock é",
        "label": "tock é",
    }
    assert "é" in (run / "generated_predictions.jsonl").read_text(encoding="utf-8")
    assert [line["predict"] for line in lines] == [
        treadle.generate(run, question, max_tokens=20, precision="fp32") for question in ASKED
    ]
    assert [last["eval/exact_match"], last["eval/scores/sized"], last["eval/scores/exact_match"]] == pytest.approx(
        [200 / 3, 11 / 3, 2 / 3]
    )

    (path := tmp_path / "job.yaml").write_text(json.dumps(recipe))
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        main(["eval", str(path), "--json"])
    assert json.loads(capsys.readouterr().out) == pytest.approx(
        {k: v for k, v in last.items() if k.startswith(("eval/", "step"))}, rel=1e-4
    )
    assert "<h2>Held-out answers: step 40, on held.jsonl</h2>" in (run / "report.html").read_text()


def test_a_failing_scorer_never_stops_the_run(make_recipe, capsys):
    evaluation = {"generate": True, "max_tokens": 2, "scorers": f"{user_code.__file__}:broken"}
    recipe = make_recipe("qwen2", CHATS, eval=evaluation, train={"eval_every": 1})
    recipe["data"]["eval"] = copy_of(recipe["data"]["train"])
    assert [row["eval/scores/broken"] for row in treadle.train(recipe).metrics] == [None] * 3
    assert capsys.readouterr().out.count("3 such answers count as unscored") == 3


def test_a_diffusion_model_answers_by_blocks(make_recipe):
    objective = {"name": "diffusion", "block_size": 4, "shift": True, "noise_high": 1}
    recipe = make_recipe("qwen2", CHATS, objective=objective, eval={"generate": True, "max_tokens": 10, "rows": 2})
    recipe["data"]["eval"] = copy_of(recipe["data"]["train"])
    run = treadle.train(recipe).folder
    expected = [
        (treadle.generate(run, question, max_tokens=10, precision="fp32"), ASKED[question])
        for question in ("ping", "tick")
    ]
    assert [(line["predict"], line["label"]) for line in predictions(run)] == expected


def test_the_best_step_is_kept_and_the_run_stops_early(make_recipe, tmp_path, capsys):
    """It learns the held-out row's start first, and then overfits its own end."""
    rows = [{"input_ids": [5, 6, 7, 8, 9, 10, last]} for last in (11, 12)]
    sections = {
        "eval": {"best": "loss", "patience": 3},
        "train": {"steps": 60, "eval_every": 1},
        "output": {"save_every": 2, "keep": 1},
    }
    recipe = make_recipe("qwen2", rows[:1], **sections)
    recipe["data"]["eval"] = str(tiny.write_rows(tmp_path / "held.jsonl", rows[1:]))
    with pytest.raises(treadle.InputError, match=r"eval\.best: there is no los; there are loss"):
        treadle.train(recipe, ["eval.best=los"])
    result = treadle.train(recipe)
    losses = [row["eval/loss"] for row in result.metrics]
    best = losses.index(min(losses)) + 1
    assert 1 < best == len(losses) - 3 < 57
    assert {path.name for path in (result.folder / "checkpoints").iterdir()} == {f"step-{best}", f"step-{best + 3}"}
    assert json.loads((result.model / "treadle.json").read_text())["step"] == treadle.evaluate(recipe)["step"] == best
    assert treadle.train(recipe).metrics == result.metrics
    assert "already finished" in capsys.readouterr().out
    assert len(treadle.train(recipe, ["eval.patience=4"]).metrics) > len(losses)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["eval.rows=3"], r"eval\.rows has no effect without eval\.generate"),
        (["eval.patience=3"], r"needs eval\.best"),
        (["eval.generate=true", "data.eval=null"], r"need data\.eval"),
        (["eval.generate=true", "eval.scorers=json:nothing"], r"^eval\.scorers: json has no nothing"),
        (["data.eval=null"], r"data\.eval is required"),
    ],
)
def test_bad_settings_are_refused(overrides, message, make_recipe):
    recipe = make_recipe()
    recipe["data"]["eval"] = copy_of(recipe["data"]["train"])
    with pytest.raises(treadle.InputError, match=message):
        treadle.evaluate(recipe, overrides)
