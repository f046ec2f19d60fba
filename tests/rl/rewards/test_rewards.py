"""Reward functions: TRL's conventions, the shipped ones, and each way in which one can fail."""

import asyncio
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

import forked
import plain
import ranks
import tiny
import treadle
import user_code
from treadle.rl.metrics import coverage
from treadle.rl.rewards import builtin_rewards
from treadle.runtime import api_functions, timed_calls
from treadle.runtime.errors import Stopped

pytestmark = pytest.mark.llama_layers(1)

HELD_OUT = [{"prompt": f"Held out {number}", "number": number} for number in range(1, 6)]


def logged(run):
    return [json.loads(line) for line in Path(run, "completions.jsonl").read_text().splitlines()]


def with_args(name, **args):
    return {"function": f"{user_code.__file__}:{name}", "args": args}


def test_trls_conventions(make_rl):
    objective = {"reward_weights": [1, 4], "reward_num_workers": 2, "reward_timeout": 10}
    result = treadle.train(make_rl(rewards=["conventions", "meets_another"], objective=objective))
    rows = logged(result.folder)
    assert [row["reward"] for row in rows[:3]] == [3, 2, 0]
    assert rows[1]["rewards"] == {"conventions": None, "meets_another": 0.5}
    assert [row["logged/progress"] for row in result.metrics] == pytest.approx([0, 1 / 3, 2 / 3])
    assert [(row["rewards/conventions/mean"], row["trained_tokens"]) for row in result.metrics[:1]] == [(0.5, 36)]
    pids = {row["extra"]["pid"] for row in rows}
    assert (len(pids - {os.getpid()}), any(map(psutil.pid_exists, pids))) == (2, False)


def test_trls_own_rewards_run_unchanged(make_rl):
    rows = [
        {"prompt": [{"role": "user", "content": "1 + 1?"}], "solution": r"$\frac{4}{2}$", "gold": 2, "margin": "x"}
    ] * 2
    rewards = [{"function": f"trl.rewards:{name}"} for name in ("accuracy_reward", "think_format_reward")]
    rewards += [{"function": "math", "args": {"column": "gold"}}, {"function": "length", "args": {"limit": 12}}]
    (row,) = treadle.train(make_rl(rewards=rewards, rows=rows, train={"steps": 1})).metrics
    names = ("accuracy_reward", "think_format_reward", "math", "length")
    assert [row[f"rewards/{name}/mean"] for name in names] == [0, 0, 0, -0.5]
    assert row["pipeline/unscored"] == 0


def test_the_shipped_rewards():
    said = [r"So it is \boxed{\frac{1}{2}}.", "<think>It is 18.</think>It is 17.", "1,000 in all", "3"]
    assert builtin_rewards.math(said, ["0.5", "9 * 2\n#### 18", 1000, None]) == [1, 0, 1, None]
    chats = [[{"role": "assistant", "content": text}] for text in (" Flax\n", "flax", "<think>a</think> 7")]
    assert builtin_rewards.exact_match(chats, ["Flax", "Flax", [6, 7]]) == [1, 0, 1]
    assert builtin_rewards.exact_match(chats, ["FLAX", "Flax", None], ignore_case=True) == [1, 1, None]
    assert (builtin_rewards.format(chats), builtin_rewards.format(chats, pattern="[a-z]+")) == ([0, 0, 1], [0, 1, 0])
    assert builtin_rewards.length([[0] * n for n in (3, 7, 8, 20)], limit=10, margin=4) == pytest.approx(
        [0, -0.25, -0.5, -1]
    )


@pytest.mark.parametrize(
    ("reward", "how", "cause"),
    [
        ("flawed", "raises", "ZeroDivisionError"),
        ("flawed", "dies", "status 3"),
        ("flawed", "exits", "The reward flawed called sys.exit(3)"),
        ("flawed", "hangs", "no result"),
        ("flawed_async", "exits", "The reward flawed_async called sys.exit(3)"),
        ("flawed_async", "hangs", "no result after 1 seconds"),
    ],
)
def test_one_bad_completion_is_unscored_as_a_whole(reward, how, cause, make_rl, tmp_path, capsys):
    rewards = ["checksum", with_args(reward, how=how, pids=str(tmp_path / "pid"))]
    result = treadle.train(make_rl(rewards=rewards, objective={"reward_timeout": 1}, train={"steps": 2}))
    assert [row["pipeline/unscored"] for row in result.metrics] == [1, 0]
    assert [row["rewards/checksum/unscored"] for row in result.metrics] == [1, 0]
    (lost,) = [row for row in logged(result.folder) if row["reward"] is None]
    assert (lost["rewards"], lost["advantage"]) == ({"checksum": None, reward: None}, 0)
    assert capsys.readouterr().out.count(cause) == 1
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("processes", [1, 2])
def test_an_async_reward_from_python_that_blocks_fails_no_other_completion(processes, make_rl, tmp_path):
    """With two processes the ranks reach it through the caller's socket."""
    arguments = {"how": "sleeps", "pids": str(tmp_path / "pid")}
    recipe = make_rl(objective={"reward_timeout": 0.5}, train={"steps": 1})
    if processes == 1:
        recipe["objective"]["rewards"] = [{"function": user_code.flawed_async, "args": arguments}]
        (row,) = treadle.train(recipe).metrics
    else:
        recipe["objective"]["rewards"] = [{"function": "<python>:flawed_async", "args": arguments}]
        with (
            api_functions.registered({"<python>:flawed_async": user_code.flawed_async}),
            api_functions.serving(tmp_path) as variables,
        ):
            ranks.run(1, ranks.call, __file__, "train_with", variables, recipe)
        (row,) = plain.metrics(recipe["output"]["dir"])
    assert row["pipeline/unscored"] == 1


def train_with(variables, recipe):
    os.environ.update(variables)
    treadle.train(recipe)


def test_calls_that_each_block_briefly_do_not_time_out_in_the_queue():
    async def brief():
        time.sleep(0.1)
        return 1

    async def many():
        return await asyncio.gather(*(timed_calls.call(brief, {}, 0.5) for _ in range(8)))

    assert asyncio.run(many()) == [1] * 8


def test_ctrl_c_saves_while_a_reward_hangs(make_rl, monkeypatch):
    async def blocks_in_the_second_step(completion_ids, trainer_state, **kwargs):
        if trainer_state.global_step == 1 and not released.is_set():
            os.kill(os.getpid(), signal.SIGINT)
            released.wait(30)
        return user_code.checksum(completion_ids)

    released = threading.Event()
    monkeypatch.setattr("treadle.rl.producer.STOP_PATIENCE", 0.1)
    recipe = make_rl(output={"save_every": None})
    recipe["objective"]["rewards"] = [blocks_in_the_second_step]
    with pytest.raises(Stopped, match="SIGINT"):
        treadle.train(recipe)
    released.set()
    assert [path.name for path in Path(recipe["output"]["dir"], "checkpoints").iterdir()] == ["step-1"]
    assert [row["step"] for row in treadle.train(recipe).metrics] == [1, 2, 3]


def test_a_worker_outlives_the_signals_that_stop_a_run(make_rl):
    (row,) = treadle.train(make_rl(rewards=["signals_itself"], train={"steps": 1})).metrics
    assert row["pipeline/unscored"] == 0


def test_a_held_out_mean_comes_with_the_count_that_it_leaves_out(make_rl):
    recipe = make_rl(rewards=["fails_on_odd_rows"], train={"steps": 1})
    recipe["data"]["eval"] = str(tiny.write_rows(Path(recipe["data"]["train"]).with_name("held.jsonl"), HELD_OUT))
    (row,) = treadle.train(recipe).metrics
    assert (row["eval/reward"], row["eval/pipeline/unscored"]) == (4, 3)
    assert row["eval/rewards/fails_on_odd_rows/unscored"] == row["eval/initial_unscored"] == 3
    for name in ("eval/reward", "eval/rewards/fails_on_odd_rows/mean"):
        assert coverage(row, name) == (0.6, 3)
    assert coverage(row, "eval/reward_std") is None


def test_so_does_a_scorers_mean(make_recipe, tmp_path):
    rows = [row | {"completion": "Yes"} for row in HELD_OUT]
    scoring = {"generate": True, "max_tokens": 2, "scorers": [f"{user_code.__file__}:fails_on_odd_rows"]}
    recipe = make_recipe(eval=scoring, data={"eval": str(tiny.write_rows(tmp_path / "held.jsonl", rows))})
    row = treadle.evaluate(recipe)
    assert (row["eval/scores/fails_on_odd_rows"], row["eval/scores/fails_on_odd_rows/unscored"]) == (4, 3)
    assert coverage(row, "eval/scores/fails_on_odd_rows") == (0.6, 3)


def test_a_reward_that_always_fails_stops_every_rank_with_its_error(make_rl):
    errors = ranks.run(2, treadle.train, make_rl(rewards=["broken"], train={"steps": 9}))
    assert (errors[0].status, str(errors[0])) == (1, str(errors[1]))
    assert "3 batches in a row" in str(errors[0])
    assert "KeyError: 'no such thing'" in str(errors[0])


def shipped_with(name, **args):
    return {"function": name, "args": args}


@pytest.mark.parametrize(
    ("reward", "message", "advised"),
    [
        ("short", "short returned 1 rewards for 3 completions", None),
        ("scalar", "scalar must return a list of numbers or None, not 1.0", None),
        ("words", "words must return a list of numbers", None),
        ("chekcsum", "has no chekcsum; it has checksum,", "checksum"),
        ("strict", r"strict cannot be called: .*add \*\*kwargs", "checksum"),
        (
            "needs_solution",
            "missing a required argument: 'solution'; the rows' columns are: number",
            "fails_on_odd_rows",
        ),
        ({"function": "nowhere.py:f"}, "there is no file .*nowhere.py", None),
        ({"function": "no_such_package:f"}, "cannot be imported: ModuleNotFoundError", None),
        (
            {"function": "exact_match"},
            "the rows have no column answer.*are: number",
            shipped_with("exact_match", column="number"),
        ),
        (
            shipped_with("format", patern="a"),
            "format has no argument patern; it has pattern",
            shipped_with("format", pattern="a"),
        ),
        (shipped_with("format", pattern="("), "format fails with these args", None),
        ({"function": "length"}, "length fails with these args.*limit", shipped_with("length", limit=9)),
        ({"function": "maths"}, "one of math,", None),
    ],
)
def test_a_faulty_reward_is_reported_before_the_first_step(reward, message, advised, make_rl):
    recipe = make_rl(rewards=[reward])
    with pytest.raises(treadle.InputError, match=rf"^objective\.rewards.*{message}"):
        treadle.train(recipe)
    assert not list(Path(recipe["output"]["dir"]).glob("checkpoints/*"))
    if advised:
        recipe["objective"] = make_rl(rewards=[advised])["objective"]
        assert len(treadle.train(recipe, ["train.steps=1"]).metrics) == 1


def test_a_reward_can_end_its_own_helpers_and_squeeze_its_result(make_rl, monkeypatch):
    monkeypatch.setattr("treadle.rl.source.EVAL_BATCH", 4)
    recipe = make_rl(rewards=["runs_code"], objective={"reward_timeout": 5}, train={"steps": 1})
    recipe["data"]["eval"] = str(tiny.write_rows(Path(recipe["data"]["train"]).with_name("held.jsonl"), HELD_OUT))
    (row,) = treadle.train(recipe).metrics
    assert (row["pipeline/unscored"], row["eval/pipeline/unscored"], row["eval/reward"]) == (0, 0, 3)


def test_a_resume_names_what_has_changed_but_code_may_move(make_rl, tmp_path):
    recipe = make_rl(train={"steps": 1})
    treadle.train(recipe)
    moved = shutil.copy(user_code.__file__, tmp_path)
    assert len(treadle.train(recipe, [f"objective.rewards={moved}:checksum", "train.steps=2"]).metrics) == 2
    for rewards in (f"[{moved}:checksum, format]", f"{moved}:some_flat"):
        with pytest.raises(treadle.InputError, match=r"^objective\.rewards(\.function)? was"):
            treadle.train(recipe, [f"objective.rewards={rewards}"])
    with pytest.raises(treadle.InputError, match=r"objective\.name was grpo and is now sft"):
        treadle.train(recipe, ["objective={}", "data.columns={text: prompt}"])


def test_an_error_on_import_names_its_line(make_rl, tmp_path):
    (tmp_path / "mine.py").write_text("import re\nre.nothing\n")
    with pytest.raises(treadle.InputError, match=r"mine\.py, line 2 cannot be imported: AttributeError"):
        treadle.train(make_rl(rewards=[{"function": f"{tmp_path}/mine.py:f"}]))


def test_a_stuck_worker_ends_with_a_killed_trainer(make_rl, tmp_path):
    recipe = make_rl(rewards=[with_args("flawed", how="hangs", pids=str(pid := tmp_path / "pid"))])
    (tmp_path / "job.yaml").write_text(json.dumps(recipe))
    trainer = forked.Command("train", tmp_path / "job.yaml")
    try:
        while trainer.returncode is None and not (pid.exists() and pid.read_text()):
            time.sleep(0.1)
        worker = psutil.Process(int(pid.read_text()))
        time.sleep(0.2)
    finally:
        forked.send(signal.SIGKILL, [trainer.process])  # and not what it has started
    deadline = time.monotonic() + 10
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline or worker.kill()
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["objective.temperature=0"], r"objective\.temperature: should be greater than 0"),
        (["objective.sync_interval=2"], "would wait for ever"),
        (["objective.loss_type=vespo", "objective.correction=sequence_mask"], "must be a token one with vespo"),
        (["objective.loss_type=sapo", "objective.epsilon=0.1"], r"objective\.epsilon has no effect"),
        (["objective.reward_weights=[1, 2]"], "one number for each of the 1 rewards"),
        (
            ["objective.num_generation=4"],
            r"objective\.num_generation: unknown key; did you mean objective\.num_generations",
        ),
        (["objective.name=sft"], r"objective\.rewards: unknown key; objective\.name: sft does not have it"),
        (["objective.name=ppo"], r"objective\.name: should be one of 'sft', .*'grpo'.*, not 'ppo'"),
        (["objective.rewards=[]"], r"objective\.rewards is required"),
        (["objective.num_iterations=2"], r"train\.steps must be a multiple"),
        (["batch.rows=null", "batch.tokens=100"], r"batch\.tokens cannot be used with grpo"),
        (["lora.dropout=0.1"], r"lora\.dropout cannot be used with grpo"),
        (["sampler.backend=vllm"], r"sampler\.url"),
        (["sampler.url=file:///x"], r"sampler\.url"),
        (["objective.max_completion_length=510"], r"(?s)too long.*max_completion_length"),
        (["data.columns={user: question}"], "names question, which the file lacks"),
    ],
)
def test_bad_settings_are_refused_by_name(overrides, message, make_rl):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(make_rl(), overrides)


def test_the_default_rate_is_lower_and_code_is_found_from_the_recipes_folder(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "model: {name: m}\ndata: {train: d}\nobjective: {name: grpo, rewards: [r.py:f, a.b:c]}"
    )
    recipe = treadle.load_recipe(tmp_path / "job.yaml")
    assert [reward.function for reward in recipe.objective.rewards] == [f"{tmp_path}/r.py:f", "a.b:c"]
    assert recipe.optimizer.lr == 1e-6
    assert treadle.load_recipe(treadle.load_recipe(recipe, ["optimizer.lr=2e-5"])).optimizer.lr == 2e-5
