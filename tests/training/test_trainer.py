"""A user's own loop over `treadle.Trainer`, against the plain transformers loop and against `treadle.train`."""

import json
import math
import pickle
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import plain
import ranks
import tiny
import tiny_media
import treadle
from faults import at_call, names, poison
from treadle.cli import app
from treadle.optim.optimizer import Optimizer

pytestmark = pytest.mark.llama_layers(2)

CHATS = [tiny_media.row(f"Name fibre {number}.", fibre) for number, fibre in enumerate(["Flax.", "Wool.", "Hemp."])]
PAIRS = [{"prompt": f"Fibre {number}?", "chosen": " Flax.", "rejected": f" Door {number}."} for number in range(4)]


@pytest.fixture
def own_recipe(make_recipe):
    """A recipe with no rows, and none of the built-in loop's keys."""

    def make(model="llama", data=None, **sections):
        recipe = make_recipe(model, **sections)
        del recipe["batch"]["rows"], recipe["data"], recipe["output"]["save_every"]
        return recipe | ({"data": data} if data else {})

    return make


def own_loop(recipe, steps, out=None, **export):
    """Train, saving after each step. Returns each step's metrics."""
    history = []
    with treadle.Trainer(recipe) as trainer:
        for rows in steps[trainer.step :]:
            history.append(trainer.forward_backward(rows) | trainer.optim_step())
            trainer.save()
        if out:
            trainer.export(out, **export)
    return history


def on_ranks(count, name, *arguments):
    if count == 1:
        return [globals()[name](*arguments)]
    return ranks.run(count, ranks.call, __file__, name, *arguments, reuse=True)


@pytest.mark.parametrize("layout", [{}, {"shard": 2}, {"tensor": 2}, {"pipeline": 2}], ids=str)
def test_an_own_loop_equals_the_plain_transformers_loop(layout, own_recipe, tiny_model, steps, tmp_path):
    recipe = own_recipe(parallel=layout, batch={"micro_tokens": 40})
    first, *others = on_ranks(2 if layout else 1, "own_loop", recipe, steps, tmp_path / "out")
    model = plain.load(tiny_model())
    expected = plain.train(model, steps)
    assert [row["loss"] for row in first] == pytest.approx(expected.losses, rel=1e-5)
    assert [row["grad_norm"] for row in first] == pytest.approx(expected.norms, rel=1e-4)
    assert all(other == first for other in others)
    plain.assert_same(plain.history(recipe["output"]["dir"]), expected)
    plain.assert_close(plain.load(tmp_path / "out").state_dict(), model.state_dict(), 1e-5)


@pytest.mark.parametrize(
    ("family", "rows", "sections"),
    [
        ("llama", CHATS, {"lora": {"dropout": 0.2}, "data": {"system": "Be brief."}}),
        ("llama", PAIRS, {"objective": {"name": "dpo"}}),
        ("qwen3_moe", CHATS, {"optimizer": {"name": "muon"}, "moe": {"counts": "exact"}}),
        ("llama", CHATS, {"train": {"precision": "fp16"}, "optimizer": {"schedule": "cosine", "warmup": 1}}),
    ],
    ids=["lora", "dpo", "muon-moe", "fp16"],
)
def test_it_equals_the_built_in_loop_and_resumes_to_the_bit(family, rows, sections, make_recipe, own_recipe):
    built_in = treadle.train(make_recipe(family, rows, **sections))
    recipe = own_recipe(family, **sections)
    history = own_loop(recipe, [rows]) + own_loop(recipe, [rows] * 3)
    assert [row["step"] for row in plain.metrics(recipe["output"]["dir"])] == [1, 2, 3]
    for ours, theirs in zip(history, built_in.metrics, strict=True):
        assert ours.pop("dropped_rows") == 0
        assert ours == {name: theirs[name] for name in ours}
    torch.testing.assert_close(plain.saved(recipe["output"]["dir"], 3), plain.saved(built_in.folder, 3), rtol=0, atol=0)


def test_diffusion_draws_new_noise_in_each_step_and_the_same_for_an_evaluation(own_recipe):
    recipe = own_recipe(objective={"name": "diffusion", "block_size": 4, "shift": True}, data={"max_length": 64})
    with treadle.Trainer(recipe) as trainer:
        before = trainer.evaluate(CHATS)["loss"]
        losses = [(trainer.forward_backward(CHATS), trainer.optim_step(lr=0))[0]["loss"] for _ in range(2)]
        assert losses[0] != losses[1]
        assert trainer.evaluate(CHATS)["loss"] == before


def test_rows_may_hold_images_and_arrays(make_recipe, own_recipe, media):
    from PIL import Image

    picture = next(media.glob("*.png"))
    row = tiny_media.row("<image>What is it?", "A square.")
    rows = [row | {"images": [str(picture)]}]
    expected = treadle.train(make_recipe("idefics3", rows, data={"workers": 0}, train={"steps": 1}))
    with treadle.Trainer(own_recipe("idefics3", data={"workers": 0})) as trainer:
        assert trainer.forward_backward([row | {"images": [Image.open(picture)]}])["loss"] == pytest.approx(
            expected.metrics[0]["loss"], rel=1e-5
        )
        trainer.optim_step()
        assert trainer.forward_backward({"input_ids": ids} for ids in torch.arange(3, 15).view(2, 6))["tokens"] == 12


def test_evaluate_has_the_stock_loss_and_leaves_a_pending_gradient_alone(own_recipe, tiny_model, steps):
    model = plain.load(tiny_model())
    with treadle.Trainer(own_recipe()) as trainer:
        trainer.forward_backward(steps[0])
        assert trainer.evaluate(steps[1])["loss"] == pytest.approx(model(**plain.padded(steps[1])).loss.item(), 1e-5)
        trainer.optim_step()
        expected = plain.train(model, steps[:2])
        assert trainer.forward_backward(steps[1])["loss"] == pytest.approx(expected.losses[1], rel=1e-5)


def test_an_export_needs_no_run_folder_and_an_adapter_merges(own_recipe, tiny_model, steps, tmp_path):
    recipe = own_recipe(lora={})
    with treadle.Trainer(recipe) as trainer:
        trainer.export(tmp_path / "out/untrained")
        trainer.forward_backward(steps[0])
        trainer.optim_step()
        loss = trainer.evaluate(steps[1])["loss"]
        adapter = trainer.export(tmp_path / "out/adapter")
        merged = trainer.export(tmp_path / "out/merged", merge=True)
    assert not Path(recipe["output"]["dir"]).exists()
    assert sorted(path.name for path in adapter.parent.iterdir()) == ["adapter", "merged", "untrained"]
    for model in (plain.with_adapter(tiny_model(), adapter), plain.load(merged)):
        assert model(**plain.padded(steps[1])).loss.item() == pytest.approx(loss, rel=1e-5)


def test_a_refused_export_goes_beside_its_folder_and_changes_no_run(make_recipe, own_recipe, steps, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    run = treadle.train(make_recipe(train={"steps": 1})).folder
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with treadle.Trainer(own_recipe(output={"dir": str(run)}), overwrite=True) as trainer:
        for out, options, problem, spare in [
            (tmp_path / "out", {}, "not an empty folder", tmp_path / "out-step-0"),
            (tmp_path / "out", {"dtype": "float16"}, "dtype: float16", tmp_path / "out-step-0-2"),
            (run, {}, "belongs to the run", Path(f"{run}-step-0")),
            (run / "model", {"dtype": "bf16"}, "belongs to the run", Path(f"{run}-step-0-2")),
        ]:
            with pytest.raises(treadle.InputError, match=f"{problem}.* exported to {spare}$"):
                trainer.export(out, **options)
            assert (spare / "model.safetensors").is_file()
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["notes.txt"]


def test_exports_inside_the_run_folder_leave_it_resumable(own_recipe, steps):
    recipe = own_recipe(train={"steps": 1})  # a constant rate goes on past the planned length
    run = Path(recipe["output"]["dir"])
    for done in range(3):
        with treadle.Trainer(recipe) as trainer:
            assert trainer.step == done
            trainer.forward_backward(steps[done])
            trainer.optim_step()
            trainer.export(run / f"checkpoint-{trainer.step}")
            trainer.export(run / "model")
    torch.testing.assert_close(*(plain.load(run / name).state_dict() for name in ("model", "checkpoint-3")))


def test_a_result_without_checkpoints_is_refused_or_overwritten(make_recipe, own_recipe):
    run = treadle.train(make_recipe(train={"steps": 1})).folder
    shutil.rmtree(run / "checkpoints")
    recipe = own_recipe(output={"dir": str(run)})
    with pytest.raises(treadle.InputError, match=r"a model but no checkpoint.*overwrite=True"):
        treadle.Trainer(recipe)
    with treadle.Trainer(recipe, overwrite=True) as trainer:
        trainer.save()
    assert not (run / "model/model.safetensors").exists()


def test_ctrl_c_waits_for_an_update_and_a_failed_one_is_not_saved(own_recipe, tiny_model, steps, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    recipe = own_recipe()
    update = Optimizer.step
    with treadle.Trainer(recipe) as trainer:
        monkeypatch.setattr(Optimizer, "step", lambda *args: signal.raise_signal(signal.SIGINT) or update(*args))
        trainer.forward_backward(steps[0])
        with pytest.raises(KeyboardInterrupt):
            trainer.optim_step()
        trainer.save()
        monkeypatch.setattr(Optimizer, "step", lambda *args: 1 / 0)
        trainer.forward_backward(steps[1])
        with pytest.raises(ZeroDivisionError):
            trainer.optim_step()
        for call in (trainer.save, trainer.optim_step, lambda: trainer.forward_backward(steps[1])):
            with pytest.raises(treadle.TreadleError, match="An update failed part of the way through"):
                call()
    plain.assert_same(plain.history(recipe["output"]["dir"]), plain.train(plain.load(tiny_model()), steps[:1]))


def test_a_fractional_divisor_divides_and_bad_terms_are_named(own_recipe, steps, tmp_path):
    (tmp_path / "scaled.py").write_text(
        "import treadle\n"
        "class Scaled(treadle.Objective):\n"
        "    def __init__(self, divisor, summed=True): self.divisor, self.summed = divisor, summed\n"
        "    def divisors(self, samples): return {'nll': self.divisor}\n"
        "    def terms(self, pack, head):\n"
        "        return {'nll': head.cross_entropy(pack.weights) if self.summed else head.scores().log_probs}\n"
    )

    def losses(**args):
        objective = {"name": "custom", "path": f"{tmp_path}/scaled.py:Scaled", "args": args}
        with treadle.Trainer(own_recipe(objective=objective)) as trainer:
            return [trainer.forward_backward(steps[0])["loss"], trainer.evaluate(steps[0])["loss"]]

    assert losses(divisor=0.25) == pytest.approx([4 * loss for loss in losses(divisor=1)], rel=1e-5)
    with pytest.raises(treadle.TreadleError, match="divisor of nll is -1"):
        losses(divisor=-1)
    with pytest.raises(treadle.TreadleError, match="Return its sum over the pack"):
        losses(divisor=1, summed=False)


def test_an_answer_has_its_tokens_and_can_be_trained_on_as_it_was_sampled(own_recipe):
    with treadle.Trainer(own_recipe()) as trainer:
        (answer,) = trainer.sample(["Name a fibre."], max_tokens=5, seed=0)
        assert (answer.truncated, len(answer.token_ids)) == (True, 5)
        labels = [-100] * len(answer.prompt_ids) + answer.token_ids
        row = {"input_ids": answer.prompt_ids + answer.token_ids, "labels": labels}
        assert trainer.forward_backward([row])["trained_tokens"] == 5
    asked = tiny.tokenizer().apply_chat_template(CHATS[0]["messages"][:1], add_generation_prompt=True, tokenize=False)
    assert tiny.tokenizer().decode(answer.prompt_ids) == asked.replace("fibre 0", "a fibre")
    assert pickle.loads(pickle.dumps(answer)).token_ids == answer.token_ids


def test_the_commands_open_its_folder_and_ask_as_it_was_trained(own_recipe, tmp_path):
    recipe = own_recipe(data={"system": "Be brief."}, output={"keep": 2})
    run = recipe["output"]["dir"]
    own_loop(recipe, [CHATS] * 3)
    assert names(run) == ["step-2", "step-3"]
    assert json.loads(Path(run, "tokenizer/prompting.json").read_text())["system"] == "Be brief."
    for words in (["report", run, "--out", tmp_path / "report.html"], ["generate", run, "--prompt", "Hello"]):
        done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert done.exit_code == 0, done.output


def test_the_last_sound_checkpoint_stays_until_the_result_is_exported(own_recipe, steps):
    recipe = own_recipe(output={"keep": 1})
    run = recipe["output"]["dir"]
    own_loop(recipe, steps)
    assert names(run) == ["step-2", "step-3"]
    own_loop(recipe, steps, out=Path(run, "model"))
    assert names(run) == ["step-3"]


def test_the_runs_first_rows_say_how_it_is_prompted_also_after_a_resume(own_recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    recipe = own_recipe()
    steps = [CHATS, [{"prompt": "Fibre?", "completion": " Flax."}]]
    own_loop(recipe, steps[:1])
    own_loop(recipe, steps, out="~/exported")
    treadle.export(recipe["output"]["dir"], "~/again")
    for folder in (Path(recipe["output"]["dir"], "tokenizer"), tmp_path / "exported", tmp_path / "again"):
        assert (folder / "tokenizer.json").is_file()
        assert not any(json.loads(path.read_text()).get("raw") for path in folder.glob("prompting.json"))


def test_overwrite_starts_again_and_deletes_nothing_before_its_first_save(own_recipe, steps):
    recipe = own_recipe()
    run = recipe["output"]["dir"]
    first = own_loop(recipe, steps)
    with pytest.raises(treadle.InputError, match=r"optimizer.lr was 0.01 and is now 0.5.*overwrite=True"):
        treadle.Trainer(recipe, {"optimizer.lr": 0.5})
    with treadle.Trainer(recipe, {"optimizer.lr": 0.5}, overwrite=True) as trainer:
        assert trainer.forward_backward(steps[0])["loss"] == first[0]["loss"]
        assert trainer.optim_step()["lr"] == 0.5
        assert names(run) == ["step-1", "step-2", "step-3"]
        assert trainer.save() == Path(run, "checkpoints/step-1")
    assert (names(run), len(plain.metrics(run))) == (["step-1"], 1)


def test_neither_loop_resumes_the_others_folder(make_recipe, own_recipe, steps):
    theirs, ours = make_recipe(train={"steps": 1}), own_recipe()
    treadle.train(theirs)
    own_loop(ours, steps[:1])
    with pytest.raises(treadle.InputError, match="saved by `treadle train`, and only that can resume it"):
        treadle.Trainer(theirs)
    with pytest.raises(treadle.InputError, match=r"saved by a loop that called treadle\.Trainer"):
        treadle.train(theirs | {"output": ours["output"]})


def test_a_second_trainer_does_not_write_over_the_firsts_checkpoints(own_recipe, steps):
    recipe = own_recipe()
    with treadle.Trainer(recipe) as late:
        own_loop(recipe, steps[:1])
        with pytest.raises(treadle.InputError, match="another run has saved"):
            late.save()
    assert names(recipe["output"]["dir"]) == ["step-1"]


def test_a_recipe_with_rows_serves_too_and_says_what_is_not_used(make_recipe, steps, capsys):
    recipe = make_recipe(data={"train": CHATS}, output={"trackers": ["wandb"]})
    with treadle.Trainer(recipe) as trainer:
        assert math.isfinite(trainer.forward_backward(steps[0])["loss"])
    assert "not used: data.train, data.shuffle, output.save_every, output.trackers." in capsys.readouterr().out


def test_dropped_rows_are_counted_and_told_once(own_recipe, capsys):
    rows = [*CHATS, tiny_media.row("Long " * 40, "Flax.")]
    history = own_loop(own_recipe(data={"max_length": 64}), [rows, rows])
    assert [row["dropped_rows"] for row in history] == [1, 1]
    assert capsys.readouterr().out.count("warning: rows are dropped, too long (row 4:") == 1


def test_a_step_that_fails_or_is_not_finite_leaves_nothing_behind(own_recipe, tiny_model, steps, monkeypatch):
    def faults(loss, kinds=iter([lambda loss: 1 / 0, poison])):  # noqa: B008
        return next(kinds)(loss)

    expected = plain.train(plain.load(tiny_model()), steps[:1])
    at_call(monkeypatch, [2, 3], faults)
    with treadle.Trainer(own_recipe(batch={"micro_tokens": 40})) as trainer:
        with pytest.raises(ZeroDivisionError):
            trainer.forward_backward(steps[0])
        trainer.forward_backward(steps[0])
        assert trainer.optim_step()["skipped"]
        assert trainer.forward_backward(steps[0])["loss"] == pytest.approx(expected.losses[0], rel=1e-5)
        assert trainer.optim_step()["grad_norm"] == pytest.approx(expected.norms[0], rel=1e-4)


def test_the_callers_random_numbers_are_neither_drawn_nor_rewound(own_recipe, steps):
    torch.manual_seed(5)
    expected = torch.rand(3).tolist()
    recipe = own_recipe(lora={"dropout": 0.5})
    torch.manual_seed(5)
    with treadle.Trainer(recipe) as trainer:
        drawn = [torch.rand(1).item()]
        python_state = random.getstate()
        trainer.forward_backward(steps[0])
        trainer.optim_step()
        trainer.sample(["Hello"], max_tokens=2)
        trainer.save()
        drawn.append(torch.rand(1).item())
        assert random.getstate() == python_state
    assert [*drawn, torch.rand(1).item()] == expected


def test_bad_calls_are_refused_by_name_and_the_trainer_goes_on(own_recipe, steps):
    with treadle.Trainer(own_recipe(optimizer={"schedule": "linear"}, train={"steps": 1})) as trainer:
        for rows, message in [
            ([], "rows: the list is empty"),
            (CHATS[0], "rows: give a list with a mapping for each row"),
            ("train.jsonl", "rows: give a list with a mapping for each row"),
            (["Hello"], "rows, row 1: a row is a mapping"),
            ([CHATS[0], {"messages": 3}], "rows, row 2: "),
            ([{"colour": "red"}], "rows, row 1: "),
            ([{"text": object()}], "rows, row 1: a object cannot be stored"),
            ([{"input_ids": [5, 6], "labels": [-100, -100]}], "no sample remains of 1 rows\n  row 1: nothing in it"),
        ]:
            with pytest.raises(treadle.InputError, match=message):
                trainer.forward_backward(rows)
        with pytest.raises(treadle.InputError, match="call forward_backward first"):
            trainer.optim_step()
        trainer.forward_backward(steps[0])
        with pytest.raises(treadle.InputError, match="twice without optim_step"):
            trainer.forward_backward(steps[0])
        for lr in (-1, math.nan, "fast", True):
            with pytest.raises(treadle.InputError, match="lr: should be a number"):
                trainer.optim_step(lr)
        assert trainer.optim_step()["step"] == 1
        trainer.forward_backward(steps[1])
        with pytest.raises(treadle.InputError, match="the linear schedule ended with step 1"):
            trainer.optim_step()
        assert trainer.optim_step(lr=torch.tensor(0.5))["lr"] == 0.5
    with pytest.raises(treadle.InputError, match="This Trainer is closed"):
        trainer.save()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"parallel.shard": 2}, "needs 2 processes.*torchrun --standalone --nproc-per-node 2"),
        ({"optimizer.schedule": "cosine", "train.steps": None}, "optimizer.schedule: cosine needs the length"),
        ({"optimizer.warmup": 0.1, "train.steps": None}, "optimizer.warmup: 0.1 needs the length"),
        ({"objective": {"name": "grpo", "rewards": ["length"]}}, "grpo makes its own rollouts"),
        ({"objective": {"name": "dpo", "cache_reference": True}}, "cache_reference needs all the rows"),
    ],
)
def test_what_needs_the_built_in_loop_is_refused(overrides, message, own_recipe):
    with pytest.raises(treadle.InputError, match=message):
        treadle.Trainer(own_recipe(), overrides)


def test_the_commands_still_need_rows(own_recipe):
    for command in (treadle.train, treadle.verify, treadle.plan):
        with pytest.raises(treadle.InputError, match=r"^data\.train: is required"):
            command(own_recipe())


def with_own_share(recipe, steps):
    with treadle.Trainer(recipe) as trainer:
        with pytest.raises(treadle.InputError, match="ranks 0 and 1 were given different rows"):
            trainer.forward_backward(steps[trainer.rank])
        with pytest.raises(treadle.InputError, match="the list is empty"):
            trainer.forward_backward(steps[0] * trainer.rank)
        with pytest.raises(treadle.InputError, match="Rank 0 called save while rank 1 called evaluate"):
            trainer.evaluate(steps[0]) if trainer.rank else trainer.save()
        second = treadle.Trainer(recipe)
    with second:  # it outlives the one that made the process group
        return second.forward_backward(steps[0])["loss"]


def test_ranks_that_make_different_calls_are_all_told(own_recipe, tiny_model, steps):
    expected = plain.train(plain.load(tiny_model()), steps[:1]).losses
    assert on_ranks(2, "with_own_share", own_recipe(), steps) == pytest.approx(expected * 2, rel=1e-5)
