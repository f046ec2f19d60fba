"""A step that runs out of memory in one process is done again in place, and gives the unbroken run's results."""

import gc
import re
from pathlib import Path

import pytest
import torch

import plain
import tiny
import treadle
from memory_budget import MemoryBudget, around_the_loop
from treadle.objectives.grpo import Grpo
from treadle.parallel.fsdp import FsdpUnits
from treadle.runtime.errors import MEMORY_ADVICE
from treadle.training.run import setup

pytestmark = pytest.mark.llama_layers(2)

PACKING = 100  # the first allocations of a step, at most, are the host's, for its packs
RETRY_METRICS = {"memory/retries", "memory/micro_tokens"}


def rows_of(*lengths):
    return [{"input_ids": [3 + (7 * row + 5 * i * i) % 250 for i in range(n)]} for row, n in enumerate(lengths)]


def pairs_of(*lengths):
    return [{"prompt": f"{row}?" * (n // 4), "chosen": "yes" * 4, "rejected": "no"} for row, n in enumerate(lengths)]


def gradients(trainer):
    return {shard.name: shard.grad.clone() for shard in trainer.policy.changing if shard.grad is not None}


def first_step(recipe, rows, budget):
    """Return the metrics and the gradient of a new trainer's first step, and its settings afterwards."""
    with treadle.Trainer(recipe) as trainer:
        with budget:
            metrics = trainer.forward_backward(rows)
        grads = gradients(trainer)
        return metrics | trainer.optim_step(), grads, trainer.policy.retry.settings


def assert_same_step(found, expected):
    metrics = {name: value for name, value in found[0].items() if name not in RETRY_METRICS}
    assert metrics == pytest.approx(expected[0], rel=1e-5, abs=1e-6)
    assert found[1].keys() == expected[1].keys()
    plain.assert_close(found[1], expected[1], 1e-4)


def test_the_loop_goes_on_with_smaller_packs_says_so_and_keeps_them(make_recipe, monkeypatch, capsys):
    rows = rows_of(*[20] * 5, *[100] * 15)  # step 2 fails, while step 3 is being cut into packs of the old size
    unbroken = around_the_loop(monkeypatch.setattr, MemoryBudget())
    expected = treadle.train(make_recipe(rows=rows, train={"steps": 4}))
    assert "out of memory" not in capsys.readouterr().out

    budget = around_the_loop(monkeypatch.setattr, MemoryBudget(0.7 * unbroken.peak))
    recipe = make_recipe(rows=rows)
    result = treadle.train(recipe)
    said = r"warning: step 2 ran out of memory \(CUDA out of memory. Tried to allocate \d+ bytes\), .* up to 250 tokens"
    assert len(re.findall(said, capsys.readouterr().out)) == budget.failures == 1
    assert re.search(said.removeprefix("warning: "), (result.folder / "report.html").read_text())
    assert [row.get("memory/retries") for row in result.metrics] == [None, 1, None]
    assert result.metrics[1]["memory/micro_tokens"] == 250

    resumed = treadle.train(recipe, ["train.steps=4"])
    assert budget.failures == 1
    assert "to go back to the planned settings, delete" in capsys.readouterr().out
    plain.assert_same(plain.history(resumed.folder), plain.history(expected.folder))

    # What was learned holds neither for a new run in the folder, nor under other settings.
    around_the_loop(monkeypatch.setattr, MemoryBudget())
    treadle.train(recipe, ["train.steps=5", "batch.micro_tokens=400"])
    treadle.train(recipe, ["train.steps=1"], overwrite=True)
    assert "out of memory" not in capsys.readouterr().out


MOE = {"moe": {"counts": "exact"}, "optimizer": {"qk_clip": 2.5}}
CASES = {
    "moe": ("mixtral", rows_of, MOE),
    "fsdp": ("llama", rows_of, {"parallel": {"offload": True, "offload_activations": True}}),
    "bf16": ("llama", rows_of, {"train": {"precision": "bf16", "weights": "bf16"}}),
    "reference": ("llama", rows_of, {"objective": {"name": "asft"}, "lora": {"rank": 4}}),
    "dpo": ("llama", pairs_of, {"objective": {"name": "dpo"}}),
}


@pytest.mark.parametrize("moments", [3, pytest.param(40, marks=pytest.mark.extended)])
@pytest.mark.parametrize("case", CASES)
def test_a_failure_at_any_moment_of_a_step_changes_no_result(case, moments, make_recipe):
    family, make_rows, sections = CASES[case]
    if case == "fsdp" and not hasattr(torch.distributed.fsdp.FSDPModule, "reset_iter_state"):
        pytest.skip("this torch cannot reset FSDP")
    recipe = make_recipe(family, batch={"micro_tokens": 200}, **sections)
    rows = make_rows(*range(30, 42, 2))
    counted = MemoryBudget()
    expected = first_step(recipe, rows, counted)
    for moment in range(1, moments + 1):
        allocation = PACKING + round((counted.allocations - PACKING) * moment / (moments + 0.5))
        found = first_step(recipe, rows, MemoryBudget(fail_at=[allocation]))
        assert found[0]["memory/retries"] == 1
        assert_same_step(found, expected)


def test_no_tensor_of_a_failed_attempt_is_left(make_recipe, monkeypatch):
    recipe = make_recipe(objective={"name": "asft"}, batch={"micro_tokens": 200}, train={"recompute": "none"})
    rows = rows_of(*[60] * 6)
    with treadle.Trainer(recipe) as trainer:
        counted = MemoryBudget()
        with counted:
            trainer.forward_backward(rows)
        trainer.optim_step()

        budget = MemoryBudget(fail_at=[round(0.8 * counted.allocations)])
        live_at_start = []
        pack = type(trainer.policy).pack
        monkeypatch.setattr(
            type(trainer.policy), "pack", lambda *args: live_at_start.append(budget.live) or pack(*args)
        )
        gc.disable()
        try:
            with budget:
                trainer.forward_backward(rows)
        finally:
            gc.enable()
    assert len(live_at_start) == 2
    assert live_at_start[1] - live_at_start[0] < 0.01 * budget.peak  # the packs, which are on the host


def test_the_largest_logits_of_a_step_that_failed_are_forgotten(make_recipe):
    recipe = make_recipe(optimizer={"qk_clip": 2.5}, recovery={"out_of_memory": "stop"})
    counted = MemoryBudget()
    expected = first_step(recipe, rows_of(4), counted)[0]
    with treadle.Trainer(recipe) as trainer:
        with MemoryBudget(fail_at=[counted.allocations // 2]), pytest.raises(treadle.TreadleError) as error:
            trainer.forward_backward(rows_of(200, 200))
        assert str(error.value).endswith(MEMORY_ADVICE)
        assert trainer.forward_backward(rows_of(4)) | trainer.optim_step() == expected


def test_a_long_row_gets_more_recomputation_and_at_last_the_error(make_recipe, capsys):
    recipe = make_recipe("qwen3")
    rows = rows_of(500, 10)
    unbroken = MemoryBudget()
    expected = first_step(recipe, rows[:1], unbroken)
    found = first_step(recipe, rows[:1], MemoryBudget(0.55 * unbroken.peak))
    assert (found[2].recompute, found[2].micro_tokens) == ("full", expected[2].micro_tokens)
    assert_same_step(found, expected)

    with treadle.Trainer(recipe) as trainer:
        capsys.readouterr()
        with MemoryBudget(0.1 * unbroken.peak), pytest.raises(treadle.TreadleError) as error:
            trainer.forward_backward(rows)
        tried = re.findall(r"goes on with (.*)", capsys.readouterr().out)
        assert tried == ["packs of up to 255 tokens", "recompute selective", "recompute full", "recompute tiled"]
        assert re.match(rf"Out of memory \(CUDA.*bytes\)\. {MEMORY_ADVICE[:30]}.*recompute tiled\.$", str(error.value))
        assert trainer.policy.retry.settings == expected[2]
        assert trainer.forward_backward(rows[:1]) | trainer.optim_step() == expected[0]


@pytest.mark.parametrize(
    ("sections", "changes"),
    [
        ({"batch": {"micro_tokens": 600}}, "recompute selective"),
        ({"train": {"recompute": "none"}}, "packs of up to 200 tokens"),
        (
            {"batch": {"micro_tokens": 600}, "train": {"recompute": "none"}},
            "packs of up to 200 tokens (the recipe has batch.micro_tokens: 600)",
        ),
    ],
)
def test_a_setting_that_is_auto_changes_first_and_a_surprise_is_named(sections, changes, make_recipe, capsys):
    first_step(make_recipe(**sections), rows_of(*[100] * 4), MemoryBudget(fail_at=[100]))
    assert re.findall(r"goes on with (.*)", capsys.readouterr().out) == [changes]


@pytest.mark.parametrize("kind", ["lora", "attention"])
def test_with_dropout_recomputation_comes_first_and_keeps_the_masks(kind, make_recipe, tiny_model, capsys):
    recipe = make_recipe(lora={"dropout": 0.3}) if kind == "lora" else make_recipe(tiny_model(attention_dropout=0.3))
    rows = rows_of(*[100] * 4)
    expected = first_step(recipe, rows, MemoryBudget())
    found = first_step(recipe, rows, MemoryBudget(fail_at=[100, 200]))
    assert (found[2].recompute, found[2].micro_tokens) == ("full", expected[2].micro_tokens)
    assert_same_step(found, expected)

    first_step(recipe, rows, MemoryBudget(fail_at=[100, 200, 300]))
    assert capsys.readouterr().out.endswith("packs of up to 200 tokens, with which dropout draws other masks\n")


def test_evaluation_gets_smaller_packs_of_its_own_and_keeps_a_pending_gradient(make_recipe, capsys):
    held_out = rows_of(*[100] * 6)
    with treadle.Trainer(make_recipe()) as trainer:
        trainer.forward_backward(rows_of(20, 30))
        grads = gradients(trainer)
        planned = trainer.policy.packer
        with MemoryBudget() as unbroken:
            expected = trainer.evaluate(held_out)
        with MemoryBudget(0.6 * unbroken.peak):
            assert trainer.evaluate(held_out) == pytest.approx(expected, rel=1e-5)
        assert re.search("the held-out loss ran out of memory .* outside the steps", capsys.readouterr().out)
        assert (trainer.policy.packer, trainer.policy.retry.settings.recompute) == (planned, "none")
        torch.testing.assert_close(gradients(trainer), grads, rtol=0, atol=0)


def test_the_pass_that_caches_the_reference(make_recipe, monkeypatch, capsys):
    def recipe():
        return make_recipe(rows=pairs_of(*range(30, 45)), objective={"name": "dpo", "cache_reference": True})

    def budgeted(*args, **kwargs):
        with budget:
            cache(*args, **kwargs)

    cache = setup._cache_reference
    monkeypatch.setattr(setup, "_cache_reference", budgeted)
    budget = MemoryBudget()
    expected = treadle.train(recipe()).metrics
    budget = MemoryBudget(fail_at=[budget.allocations // 2])
    found = treadle.train(recipe()).metrics
    assert "the reference's pass ran out of memory" in capsys.readouterr().out
    assert [row["loss"] for row in found] == pytest.approx([row["loss"] for row in expected], rel=1e-5)


def test_grpo_keeps_a_batchs_first_log_probabilities_when_its_packs_change(make_rl, monkeypatch):
    """The first step of a batch fails in the reference's pass, and the second after the weights have moved."""

    def recipe():
        objective = {"num_iterations": 2, "beta": 0.1}
        return make_rl(objective=objective, train={"steps": 2, "recompute": "none"}, batch={"rows": 4})

    def failing(self, samples, packs, scorer):
        attempts.append(len(packs))
        with MemoryBudget(fail_at=[30] if len(attempts) == 1 else []):
            prepare(self, samples, packs, scorer)
        if len(attempts) == 3:
            with MemoryBudget(limit=0):
                scorer.visit(packs, None, reference=False)

    expected = treadle.train(recipe())
    attempts = []
    prepare = Grpo.prepare
    monkeypatch.setattr(Grpo, "prepare", failing)
    found = treadle.train(recipe())
    assert attempts[0] < attempts[1] == attempts[2] < attempts[3]
    for name in ("loss", "grad_norm", "kl"):
        assert [row[name] for row in found.metrics] == pytest.approx([row[name] for row in expected.metrics], abs=1e-5)


def test_where_fsdp_cannot_be_reset_the_process_starts_again(make_recipe, monkeypatch, capsys):
    monkeypatch.setattr(FsdpUnits, "can_reset", False)
    rows = rows_of(*[20] * 5, *[100] * 10)
    unbroken = around_the_loop(monkeypatch.setattr, MemoryBudget())
    expected = treadle.train(make_recipe(rows=rows, parallel={"offload": True}))
    around_the_loop(monkeypatch.setattr, MemoryBudget(0.7 * unbroken.peak))
    found = treadle.train(make_recipe(rows=rows, parallel={"offload": True}))
    assert capsys.readouterr().err.count("it must start again") == 1
    plain.assert_same(plain.history(found.folder), plain.history(expected.folder))


def test_a_trainer_writes_its_settings_with_its_first_save(make_recipe):
    recipe = make_recipe()
    with treadle.Trainer(recipe) as trainer:
        with MemoryBudget(fail_at=[100]):
            trainer.forward_backward(tiny.token_rows(20))
        trainer.optim_step()
        settings = trainer.policy.retry.settings
        assert settings.micro_tokens < 200
        assert not Path(recipe["output"]["dir"]).exists()
        trainer.save()
    with treadle.Trainer(recipe) as trainer:
        assert trainer.policy.retry.settings == settings
