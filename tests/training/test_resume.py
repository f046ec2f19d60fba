"""Invariant 3 for resuming, and what happens to a run folder when things go wrong."""

import errno
import json
import re
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

import plain
import ranks
import tiny
import treadle
from faults import at_call, folder_of, names, poison
from treadle.runs.checkpoint import saver
from treadle.training.policy import Policy
from treadle.training.run import stopping

pytestmark = pytest.mark.llama_layers(2)


@pytest.mark.parametrize(("family", "more"), [("qwen3_moe", {}), ("llama", {"lora": {"rank": 2, "dropout": 0.2}})])
def test_resuming_from_every_step_of_three_epochs_gives_the_same_bits(family, more, make_recipe, tmp_path):
    recipe = make_recipe(
        family,
        tiny.token_rows(10),
        data={"shuffle": True},
        batch={"rows": 4},
        optimizer={"schedule": "cosine", "warmup": 2},
        train={"steps": None, "epochs": 3},
        **more,
    )
    unbroken = treadle.train(recipe).folder
    for step in (3, 5) if more else range(1, 9):
        later = shutil.ignore_patterns("model", *(f"step-{n}" for n in range(step + 1, 10)))
        copy = shutil.copytree(unbroken, tmp_path / f"from-{step}", ignore=later)
        plain.assert_identical(treadle.train(recipe, [f"output.dir={copy}"]).folder, unbroken)


def test_a_weight_that_never_gets_a_gradient_resumes(make_recipe, tiny_model):
    model = tiny_model("gpt2", add_cross_attention=True)
    broken, unbroken = make_recipe(model, train={"steps": 2}), treadle.train(make_recipe(model)).folder
    treadle.train(broken)
    plain.assert_identical(treadle.train(broken, ["train.steps=3"]).folder, unbroken)
    assert not plain.saved(unbroken, 3)["exp_avg/transformer.h.0.crossattention.q_attn.weight"].any()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(number, make_recipe, monkeypatch):
    unbroken, recipe = treadle.train(make_recipe()).folder, make_recipe(output={"save_every": None})
    handler = signal.getsignal(number)
    at_call(monkeypatch, [2], lambda loss: signal.raise_signal(number) or loss)
    with pytest.raises(treadle.Stopped, match="Step 2 is saved") as stop:
        treadle.train(recipe)
    assert (stop.value.status, names(folder_of(recipe))) == (128 + number, ["step-2"])
    assert signal.getsignal(number) is handler
    plain.assert_identical(treadle.train(recipe).folder, unbroken)


def test_a_finished_run_does_nothing_and_says_so(make_recipe, capsys):
    run = treadle.train(recipe := make_recipe()).folder

    def files():
        return {path: path.stat().st_mtime_ns for path in run.rglob("*") if path.is_file() and path.name != ".lock"}

    before = files()
    treadle.train(recipe)
    assert "already finished" in capsys.readouterr().out
    assert files() == before
    shutil.rmtree(run / "model")  # as after a crash between the last save and the export
    assert (treadle.train(recipe).model / "model.safetensors").exists()


def test_the_saved_recipe_has_every_setting_and_resumes_the_run(make_recipe):
    run = treadle.train(make_recipe(train={"steps": 2})).folder
    saved = yaml.safe_load((run / "recipe.yaml").read_text())
    assert (saved["version"], saved["optimizer"]["schedule"], saved["batch"]["micro_tokens"]) == (1, "constant", "auto")
    plain.assert_identical(
        treadle.train(run / "recipe.yaml", ["train.steps=3"]).folder, treadle.train(make_recipe()).folder
    )
    assert torch.equal(plain.load(run / "model").model.norm.weight, plain.saved(run, 3)["model/model.norm.weight"])


def test_a_change_to_the_maths_is_refused_by_name(make_recipe):
    run = treadle.train(recipe := make_recipe(optimizer={"schedule": "linear"})).folder
    before = (run / "recipe.yaml").read_text()
    for override, message in [
        ("optimizer.lr=0.5", "optimizer.lr was 0.01 and is now 0.5"),
        ("batch.rows=4", "batch.rows was 5 and is now 4"),
        ("train.seed=1", "train.seed was 0"),
        ("data.max_length=8", "data.max_length was auto"),
        ("lora={}", "lora was None"),
        ("train.steps=5", "train.steps changes the length from 3 to 5 steps"),
        ("train.steps=2", "train.steps ends the run at step 2"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            treadle.train(recipe, [override])
        assert (run / "recipe.yaml").read_text() == before
    assert len(treadle.train(recipe, ["train.steps=2"], overwrite=True).metrics) == 2


def test_data_model_and_template_are_known_by_their_contents(make_recipe, tmp_path):
    rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": text}]} for text in "bcd"]
    treadle.train(recipe := make_recipe(rows=rows))
    data, model = shutil.copy(recipe["data"]["train"], tmp_path / "moved.jsonl"), tmp_path / "moved"
    shutil.copytree(recipe["model"]["name"], model)
    moved = [f"data.train={data}", f"model.name={model}"]
    held = tiny.write_rows(tmp_path / "held.jsonl", rows[:1])
    free = ["train.steps=4", "batch.micro_tokens=8", "output.keep=1", "train.recompute=full", f"data.eval={held}"]
    free.append("data.overlong=turns")
    assert [row["step"] for row in treadle.train(recipe, moved + free).metrics] == [1, 2, 3, 4]

    def refused(message):
        with pytest.raises(treadle.InputError, match=message):
            treadle.train(recipe, [*moved, "train.steps=5"])

    (model / "chat_template.jinja").write_text("Hello. " + tiny.CHATML)
    refused("the chat template or the tokenizer")
    tiny.write_rows(data, rows[::-1])
    refused(r"data\.train: .*moved\.jsonl differs")
    tiny.save(tiny.build("llama", initializer_range=0.2), model)
    refused(r"model\.name: .* has other weights")


def test_a_failed_save_loses_nothing(make_recipe, monkeypatch, capsys):
    unbroken, recipe, write = (
        treadle.train(make_recipe()).folder,
        make_recipe(output={"keep": 1}),
        saver.write_file,
    )

    def full_disk(path, *arguments):
        if "step-2" in str(path):
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, *arguments)

    with (
        monkeypatch.context() as patch,
        pytest.raises(treadle.TreadleError, match=r"Step 2 could not be saved.*No space"),
    ):
        patch.setattr(saver, "write_file", full_disk)
        treadle.train(recipe)
    assert names(folder_of(recipe)) == ["step-1"]
    (folder_of(recipe) / "checkpoints/step-2.partial").mkdir()  # as after a kill in the middle of a save
    with (folder_of(recipe) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    plain.assert_identical(treadle.train(recipe).folder, unbroken)
    assert "Removed step-2.partial" in capsys.readouterr().out
    assert names(folder_of(recipe)) == ["step-3"]


def test_a_slow_save_holds_the_weights_of_its_own_step(make_recipe, monkeypatch):
    """It is written while the next step runs, from the live tensors."""
    import threading

    expected, write, next_step = treadle.train(make_recipe()).folder, saver.write_file, threading.Event()
    at_call(monkeypatch, [2], lambda loss: next_step.set() or loss)

    def slow(*arguments):
        assert next_step.wait(30), "training waited for the save"
        threading.Event().wait(0.3)
        write(*arguments)

    monkeypatch.setattr(saver, "write_file", slow)
    torch.testing.assert_close(
        plain.saved(treadle.train(make_recipe()).folder, 1), plain.saved(expected, 1), rtol=0, atol=0
    )


def test_a_checkpoint_is_only_safetensors_and_json_and_has_a_version(make_recipe):
    run = treadle.train(recipe := make_recipe()).folder
    folder = run / "checkpoints/step-3"
    assert sorted(path.name for path in folder.iterdir()) == ["rank-0.json", "rank-0.safetensors", "state.json"]
    state = json.loads((folder / "state.json").read_text())
    (folder / "state.json").write_text(json.dumps(state | {"format": 3}))
    with pytest.raises(treadle.InputError, match="has format 3, and this treadle reads 1 to 2"):
        treadle.train(recipe)


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def recount(path):
    path.write_text(path.read_text().replace('"updates": 3', '"updates": 7'))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(make_recipe, tmp_path, capsys):
    unbroken = treadle.train(recipe := make_recipe()).folder
    weights = "rank-0.safetensors"
    damages = [(cut, weights), (flip, weights), (Path.unlink, weights), (cut, "state.json"), (recount, "state.json")]
    for number, (damage, file) in enumerate(damages):
        run = shutil.copytree(unbroken, tmp_path / f"damaged-{number}", ignore=shutil.ignore_patterns("model"))
        damage(run / "checkpoints/step-3" / file)
        with pytest.raises(treadle.InputError, match=r"step-3 is damaged.*--step"):
            treadle.export(run, tmp_path / "out")
        plain.assert_identical(treadle.train(recipe, [f"output.dir={run}"]).folder, unbroken)
        assert re.search(r"warning: .*step-3 is damaged .*; falling back to step-2", capsys.readouterr().out)
        assert names(run) == ["step-1", "step-2", "step-3", "step-3.damaged"]

    for file in unbroken.glob("checkpoints/*/*.safetensors"):
        flip(file)
    with pytest.raises(treadle.InputError, match="None is whole"):
        treadle.train(recipe)
    assert (names(unbroken), len(plain.metrics(unbroken))) == (["step-1", "step-2", "step-3"], 3)
    assert len(treadle.train(recipe, overwrite=True).metrics) == 3


def test_damage_that_one_rank_finds_turns_all_back(make_recipe):
    ranks.train(2, recipe := make_recipe(train={"steps": 2}))
    before = plain.saved(folder_of(recipe), 2)
    flip(folder_of(recipe) / "checkpoints/step-2/rank-1.safetensors")
    ranks.train(2, recipe)
    assert names(folder_of(recipe)) == ["step-1", "step-2", "step-2.damaged"]
    torch.testing.assert_close(plain.saved(folder_of(recipe), 2), before, rtol=0, atol=0)


def test_old_checkpoints_do_not_pile_up_and_no_export_is_missed(make_recipe):
    recipe = make_recipe(output={"keep": 2, "export_every_save": True})
    for steps in (2, 3, 4):
        run = treadle.train(recipe, [f"train.steps={steps}"]).folder
        assert names(run) == [f"step-{steps - 1}", f"step-{steps}"]
        assert len(list(run.glob("exports/step-*/model.safetensors"))) == steps
        shutil.rmtree(run / "exports" / f"step-{steps}")  # as after a kill between a save and its export

    stale = (run / "exports/step-1/model.safetensors").read_bytes()
    for name in ("model", "checkpoints"):
        shutil.rmtree(run / name)
    treadle.train(recipe, ["train.steps=1", "optimizer.lr=0.5"])
    assert (run / "exports/step-1/model.safetensors").read_bytes() != stale


def test_a_moment_that_is_missing_is_an_error(make_recipe, monkeypatch):
    state = Policy.state
    with monkeypatch.context() as patch:
        patch.setattr(Policy, "state", lambda self: state(self)[:-1])
        treadle.train(recipe := make_recipe(train={"steps": 1}))
    with pytest.raises(treadle.InputError, match="has no tensor exp_avg_sq/"):
        treadle.train(recipe, ["train.steps=2"])


def test_a_full_disk_is_named_wherever_it_strikes_and_loses_nothing(make_recipe, monkeypatch, capsys):
    unbroken, recipe = treadle.train(make_recipe()).folder, make_recipe()
    run, opened = folder_of(recipe), Path.open

    def fill(name, how):
        def full(path, mode="r", *more, **options):
            where = Path("/dev/full") if path.match(name) and mode.startswith(how) else path
            return opened(where, mode, *more, **options)

        monkeypatch.setattr(Path, "open", full)

    for name, mode, message in [
        ("*-recipe.yaml.partial", "w", r"output\.dir: cannot write"),
        ("run-*/metrics.jsonl", "a", "Step 1 could not be logged"),
        ("step-2.partial/rank-0.json", "w", "Step 2 could not be saved"),
        (".treadle-model.partial/model.safetensors", "w", "model could not be written"),
    ]:
        fill(name, mode)
        with pytest.raises(treadle.TreadleError, match=f"{message}.*No space left"):
            treadle.train(recipe)
        assert not [*run.rglob("*.partial"), *run.glob("model")]
    fill("*-report.html.partial", "w")
    plain.assert_identical(treadle.train(recipe).folder, unbroken)
    assert len(treadle.train(recipe, ["train.steps=4"]).metrics) == 4
    assert capsys.readouterr().out.count("report.html could not be written") == 1


def test_a_run_saves_and_stops_before_its_time_limit(make_recipe, monkeypatch):
    """On this clock a step takes 1,000 seconds."""
    unbroken, passed = treadle.train(make_recipe(train={"steps": 5})).folder, []
    recipe = make_recipe(train={"steps": 5}, output={"save_every": None}, recovery={"time_limit": "1h"})
    monkeypatch.setattr(stopping, "time", SimpleNamespace(time=lambda: time.time() + sum(passed)))
    at_call(monkeypatch, range(9), lambda loss: passed.append(1000) or loss)
    for step in (2, 4):
        with pytest.raises(treadle.Stopped, match=rf"recovery\.time_limit\. Step {step} is saved") as stop:
            treadle.train(recipe)
        assert (stop.value.status, names(folder_of(recipe))[-1]) == (142, f"step-{step}")
        passed.clear()
    plain.assert_identical(treadle.train(recipe, ["recovery.time_limit=1"]).folder, unbroken)  # the last step ends it


def test_lengths_of_time(make_recipe):
    recipe = make_recipe()
    for text, seconds in {"90": 90, "1.5h": 5400, "1d12h": 129600, "23:30:00": 84600, "2-00:00:05": 172805}.items():
        assert treadle.load_recipe(recipe, [f"recovery.time_limit={text}"]).recovery.time_limit == seconds
    for text in ("1:30", "soon", "0", "-5", "0h", "true"):
        with pytest.raises(treadle.InputError, match=r"recovery\.time_limit"):
            treadle.load_recipe(recipe, [f"recovery.time_limit={text}"])


@pytest.mark.parametrize("empty", [torch.empty, np.empty])
def test_running_out_of_the_hosts_memory_names_what_to_change(empty, make_recipe, monkeypatch):
    at_call(monkeypatch, range(1, 99), lambda loss: empty(2**58))
    with pytest.raises(treadle.TreadleError, match=r"Out of memory \(.*allocate.*\)\. Lower batch\.micro_tokens"):
        treadle.train(make_recipe())


def test_a_step_that_is_not_finite_is_skipped(make_recipe, monkeypatch, tiny_model, steps, capsys):
    at_call(monkeypatch, [2], poison)
    result = treadle.train(make_recipe())
    assert [(row.get("skipped"), row["grad_norm"] is None) for row in result.metrics][:2] == [
        (None, False),
        (True, True),
    ]
    assert "step 2 was skipped" in capsys.readouterr().out
    expected = plain.train(plain.load(tiny_model()), [steps[0], steps[2]])
    plain.assert_close(plain.saved(result.folder, 3, "model/"), expected.weights, 1e-5)


def test_a_run_that_stays_not_finite_ends_without_a_model(make_recipe, monkeypatch):
    at_call(monkeypatch, range(2, 9), poison)
    with pytest.raises(treadle.TreadleError, match="not finite in the last 3 steps"):
        treadle.train(recipe := make_recipe(train={"steps": 8}, output={"save_every": None}))
    assert not (folder_of(recipe) / "model").exists()
    assert all(tensor.isfinite().all() for tensor in plain.saved(folder_of(recipe), 4).values())
    assert names(folder_of(recipe)) == ["step-4"]


def test_weights_that_overflow_are_not_saved(make_recipe):
    with pytest.raises(treadle.TreadleError, match="is not finite, so step 1 was not saved"):
        treadle.train(recipe := make_recipe(optimizer={"lr": 1e30, "weight_decay": 1e30}, train={"steps": 1}))
    assert not (folder_of(recipe) / "checkpoints/step-1").exists()


def train_with_a_fault_on_rank_1(recipe, fault):
    import os

    if os.environ["RANK"] == "1" and fault == "nan":
        at_call(pytest.MonkeyPatch(), [2], poison)
    elif os.environ["RANK"] == "1":
        saver.write_file = lambda path, *_: Path("/dev/full").write_text("x")
    return treadle.train(recipe).metrics


def test_faults_on_one_rank_reach_all(make_recipe):
    for metrics in ranks.run(2, ranks.call, __file__, "train_with_a_fault_on_rank_1", recipe := make_recipe(), "nan"):
        assert [row.get("skipped") for row in metrics] == [None, True, None]
    torch.testing.assert_close(*(plain.saved(folder_of(recipe), step) for step in (1, 2)), rtol=0, atol=0)
    for error in ranks.run(2, ranks.call, __file__, "train_with_a_fault_on_rank_1", recipe := make_recipe(), "disk"):
        assert "Step 1 could not be saved" in str(error)
    assert names(folder_of(recipe)) == []
