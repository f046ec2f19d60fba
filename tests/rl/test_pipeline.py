"""GRPO with the built-in sampler, through `treadle.train`."""

import json
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

import plain
import ranks
import tiny
import treadle
from treadle.recipe.objectives.grpo import GrpoSettings
from treadle.rl import producer
from treadle.rl.replay import Replay
from treadle.sampling.process import ProcessSampler

pytestmark = pytest.mark.llama_layers(2)

GAP = "sampling/sampling_logp_difference/max"
LORA = {"lora": {"rank": 4}}


def asked(run):
    """The prompts' numbers, in each step."""
    steps = {}
    for line in Path(run, "completions.jsonl").read_text().splitlines()[::3]:
        steps.setdefault((row := json.loads(line))["step"], []).append(int(row["prompt"].strip("Question ?")))
    return list(steps.values())


def resumed(recipe, step):
    """The same run, as if it had been killed some time after this step was saved."""
    run = Path(recipe["output"]["dir"])
    copy = shutil.copytree(run, run.with_name(f"{run.name}-from-{step}"), ignore=shutil.ignore_patterns("model"))
    for folder in (copy / "checkpoints").iterdir():
        if int(folder.name[5:]) > step:
            shutil.rmtree(folder)
    return treadle.train(recipe, [f"output.dir={copy}"]).folder


@pytest.mark.parametrize(
    ("sections", "objective"),
    [({}, {}), (LORA, {"beta": 0.1}), ({"sampler": {"rows": 2, "chunk_mb": 0.01}}, {"temperature": 0.7, "top_k": 5})],
    ids=["full", "lora", "filtered"],
)
def test_the_sampler_agrees_with_the_trainer_and_a_resume_is_exact(sections, objective, make_rl):
    recipe = make_rl(objective=objective, **sections)
    result = treadle.train(recipe)
    assert all(row[GAP] < 1e-4 and row["pipeline/lag_max"] == 0 and row["grad_norm"] > 0 for row in result.metrics)
    again = resumed(recipe, 1)
    plain.assert_identical(result.folder, again)
    assert (again / "completions.jsonl").read_text() == (result.folder / "completions.jsonl").read_text()
    if "beta" in objective:
        assert result.metrics[0]["kl"] == 0 < result.metrics[2]["kl"]


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        ("llama", {"parallel": {"shard": 2}, "sampler": {"chunk_mb": 0.05}}),
        ("llama", {"parallel": {"shard": 2}, **LORA}),
        ("llama", {"parallel": {"tensor": 2}, **LORA}),
        ("llama", {"parallel": {"pipeline": 2}}),
        ("deepseek_v3", {"parallel": {"expert": 2}, "moe": {"bias_rate": 0.05}}),
    ],
    ids=str,
)
def test_beside_a_split_trainer(family, sections, make_rl):
    alone = make_rl(
        family, ["some_flat"], objective={"beta": 0.1 if "lora" in sections else 0}, **sections | {"parallel": {}}
    )
    split = make_rl(family, ["some_flat"], objective={"beta": 0.1 if "lora" in sections else 0}, **sections)
    treadle.train(alone)
    ranks.train(2, split)
    ours, theirs = (plain.history(recipe["output"]["dir"]) for recipe in (split, alone))
    assert ours.norms == pytest.approx(theirs.norms, rel=1e-4)
    for found, expected in zip(ours.grads, theirs.grads, strict=True):
        plain.assert_close(found, expected, 1e-4) if any(grad.norm() > 1e-5 for grad in expected.values()) else None
    plain.assert_close(ours.weights, theirs.weights, 1e-5)
    assert 0 < max(row.get(GAP, 0) for row in plain.metrics(split["output"]["dir"])) < 1e-4


@pytest.mark.parametrize(
    ("staleness", "interval", "lags"),
    [(1, 1, [0, 1, 1, 1, 1, 1]), (2, 1, [0, 1, 2, 2, 2, 2]), (1, 2, [0, 1, 0, 1, 0, 1])],
)
def test_lag_is_bounded_and_a_resume_loses_and_repeats_no_prompt(staleness, interval, lags, make_rl):
    objective = {"max_staleness": staleness, "sync_interval": interval}
    recipe = make_rl(objective=objective, data={"shuffle": True}, train={"steps": 6})
    result = treadle.train(recipe)
    assert [row["pipeline/lag_max"] for row in result.metrics] == lags
    assert [row[GAP] > 1e-2 for row in result.metrics] == [lag > 0 for lag in lags]
    order = [number for step in asked(result.folder) for number in step]
    assert sorted(order[:9]) == list(range(9)) != order[:9]
    state = json.loads((result.folder / "checkpoints/step-3/state.json").read_text())
    assert len(state["position"]["pending"]) == (staleness if interval == 1 else 1)
    assert asked(resumed(recipe, 3)) == asked(result.folder)


@pytest.mark.parametrize(("family", "sections"), [("llama", {}), ("gemma2", LORA), ("qwen3_moe", {})])
def test_in_bf16_they_agree_to_its_rounding(family, sections, make_rl, tiny_model):
    model = tiny_model(family, **tiny.EVERY_EXPERT.get(family, {}))
    rows = treadle.train(make_rl(model, train={"precision": "bf16"}, **sections)).metrics
    assert max(row[GAP] for row in rows) < 0.1


def test_skipping_changes_nothing_and_an_empty_step_still_steps(make_rl):
    runs = [
        treadle.train(make_rl(rewards=["some_flat"], objective={"skip_zero_advantage": skip})) for skip in (True, False)
    ]
    assert [[row["pipeline/skipped"] for row in run.metrics] for run in runs] == [[3, 3, 6], [0, 0, 0]]
    assert [row["frac_reward_zero_std"] for row in runs[0].metrics] == [0.5, 0.5, 1]
    assert [row["grad_norm"] for row in runs[0].metrics] == pytest.approx(
        [row["grad_norm"] for row in runs[1].metrics], 1e-4
    )
    plain.assert_close(*(plain.saved(run.folder, 3, "model/") for run in runs), 1e-5)
    before, after = (plain.saved(runs[0].folder, step, "exp_avg/") for step in (2, 3))
    plain.assert_close(after, {name: 0.5 * moment for name, moment in before.items()}, 1e-6)


def test_replay_and_reroll_are_kept_through_a_resume(make_rl):
    objective = {"replay_buffer_size": 2, "reroll_start_fraction": 0.5}
    recipe = make_rl(rewards=["some_flat"], objective=objective, train={"steps": 6})
    result = treadle.train(recipe)
    # Those with only zeros come again from step 3 on, and displace none. Those with only ones do not.
    assert asked(result.folder) == [[0, 1], [2, 3], [4, 1], [5, 4], [6, 1], [7, 4]]
    assert [row["pipeline/rerolled"] for row in result.metrics] == [0, 0, 1, 1, 1, 1]
    assert [row["pipeline/replayed"] for row in result.metrics] == [1, 1, 2, 2, 1, 2]
    assert (result.metrics[2]["reward"], result.metrics[2]["pipeline/skipped"]) == (0, 0)
    assert result.metrics[2]["grad_norm"] > 0
    plain.assert_identical(result.folder, resumed(recipe, 2))


def test_the_replay_buffer_evicts_expires_and_draws_by_score():
    replay = Replay(GrpoSettings(name="grpo", rewards="format", replay_buffer_size=2, replay_max_age=2), 0)

    def mix(version, *sizes):
        groups = [[{"advantage": size, "name": (version, i)}, {"advantage": -size}] for i, size in enumerate(sizes)]
        return [group[0]["name"] for group in replay.mix(groups, np.array([[[1.0], [0.0]]] * len(sizes)), version)]

    assert mix(0, 0) == [(0, 0)]
    mix(1, 1, 2, 1, 6)
    mix(2, 2)  # no higher than the lowest
    drawn = mix(3, *[0] * 2000)
    assert (set(drawn), drawn.count((1, 3)) / 2000) == ({(1, 1), (1, 3)}, pytest.approx(0.75, abs=0.04))
    assert mix(4, 0) == [(4, 0)]


def test_truncated_completions_can_be_masked(make_rl):
    (row,) = treadle.train(make_rl(objective={"mask_truncated_completions": True}, train={"steps": 1})).metrics
    assert (row["completions/clipped_ratio"], row["trained_tokens"], row["grad_norm"]) == (1, 0, 0)
    assert row["reward_std"] > 0


def test_a_checkpoint_waits_for_the_end_of_its_batch(make_rl):
    recipe = make_rl(objective={"num_iterations": 2}, train={"steps": 4})
    result = treadle.train(recipe)
    assert sorted(path.name for path in (result.folder / "checkpoints").iterdir()) == ["step-2", "step-4"]
    plain.assert_identical(result.folder, resumed(recipe, 2))


def test_held_out_prompts_are_scored_and_change_nothing(make_rl, tmp_path):
    plain_run, recipe = (
        treadle.train(make_rl()),
        make_rl(train={"eval_every": 2}, objective={"num_generations_eval": 2}),
    )
    recipe["data"]["eval"] = str(shutil.copy(recipe["data"]["train"], tmp_path / "held.jsonl"))
    result = treadle.train(recipe)
    assert ["eval/reward" in row for row in result.metrics] == [False, True, True]
    assert 0.2 < result.metrics[0]["eval/initial_reward"] < 0.8
    assert [row["grad_norm"] for row in result.metrics] == [row["grad_norm"] for row in plain_run.metrics]
    assert "<h2>Completions at step 3</h2><pre>Question 5</pre>" in (result.folder / "report.html").read_text()


def test_a_sampler_process_that_dies_or_goes_silent_is_replaced(make_rl, monkeypatch):
    expected = treadle.train(make_rl(**LORA)).metrics
    submit, pids, faults = ProcessSampler.submit, [], {3: psutil.Process.kill, 7: psutil.Process.suspend}

    def sabotaged(self, request):
        pids.append(self.worker.pid)
        faults.get(len(pids), id)(psutil.Process(pids[-1]))
        return submit(self, request)

    monkeypatch.setattr(ProcessSampler, "submit", sabotaged)
    monkeypatch.setattr(producer, "BACK_OFF", 0.01)
    rows = treadle.train(make_rl(sampler={"backend": "process", "timeout": 3}, **LORA)).metrics
    assert [row["pipeline/restarts"] for row in rows] == [0, 1, 1]
    assert [row["grad_norm"] for row in rows] == pytest.approx([row["grad_norm"] for row in expected], rel=1e-4)
    assert max(row[GAP] for row in rows) < 1e-4
    assert (len(set(pids)), any(map(psutil.pid_exists, pids))) == (3, False)
