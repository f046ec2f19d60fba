"""`objective.agent` through `treadle.train`. The oracles see only what the sampler was asked, and what it answered."""

import base64
import contextlib
import importlib.util
import json
import os
import re
import shutil
import socket
import time
from collections import defaultdict
from pathlib import Path

import psutil
import pytest
import torch

import plain
import plain_grpo
import ranks
import tiny
import tiny_media
import treadle
from standin import Standin
from treadle.rl import batches, producer
from treadle.rl.agents.runner import AgentRunner
from treadle.runtime.errors import Stopped

pytestmark = pytest.mark.llama_layers(1)

SUPPORT = Path(plain.__file__).parent
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TOKENIZER = tiny.tokenizer()
GAP = "sampling/sampling_logp_difference/max"
NUMBERS = [{"number": number} for number in range(4)]


@pytest.fixture
def make_agent(make_rl):
    def make(agent, rows=NUMBERS, objective=None, model="llama", rewards=(), **sections):
        objective = {"agent": f"{SUPPORT}/{agent}", **(objective or {})}
        sections["batch"] = {"rows": 1, **sections.get("batch", {})}
        return make_rl(model, rewards, rows, objective, **sections)

    return make


@pytest.fixture
def sampled(monkeypatch):
    """Every completion that the sampler gives, as (step, prompt, tokens, log-probabilities)."""
    calls = []
    sample = producer.Producer._sample

    async def watched(self, request):
        completions = await sample(self, request)
        calls.extend((self.step, list(request.prompt), one.tokens, one.log_probs) for one in completions)
        return completions

    monkeypatch.setattr(producer.Producer, "_sample", watched)
    return calls


@pytest.fixture
def trained(monkeypatch):
    """Every sample that a step gets."""
    samples = []
    sample_of = batches.sample_of
    monkeypatch.setattr(batches, "sample_of", lambda rollout: samples.append(sample_of(rollout)) or samples[-1])
    return samples


def logged(run):
    return [json.loads(line) for line in (Path(run) / "completions.jsonl").read_text().splitlines()]


def family():
    return set(psutil.Process().children(recursive=True))


def assert_ended(processes):
    """Wait until they have all ended. Nothing may be there to reap one whose parent has ended first."""
    assert processes
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for _ in range(1000):
                if process.status() == psutil.STATUS_ZOMBIE:
                    break
                time.sleep(0.01)
            else:
                pytest.fail(f"{process} is still running")


def assert_each_token_is_trained_once_in_its_context(calls, samples):
    expected = [(*prompt, *tokens[: at + 1]) for _, prompt, tokens, _ in calls for at in range(len(tokens))]
    found = [(*one.tokens[: at + 1].tolist(), one.targets[at]) for one in samples for at in one.weights.nonzero()[0]]
    assert sorted(found) == sorted(expected)


@torch.no_grad()
def largest_gap(model, calls, step):
    """Return how far the sampler's log-probabilities in a step are from those of stock transformers."""
    return max(
        (plain_grpo.log_probs(model, prompt, tokens, 0.8) - torch.tensor(log_probs)).abs().max()
        for sampled_in, prompt, tokens, log_probs in calls
        if sampled_in == step
    )


@pytest.mark.parametrize(
    ("backend", "lora"),
    [("builtin", None), ("builtin", {"rank": 4}), ("process", None), ("vllm", None)],
    ids=["builtin", "builtin-lora", "process", "vllm"],
)
def test_the_sampler_agrees_across_branches_updates_and_a_resume(
    backend, lora, make_agent, tiny_model, sampled, trained, tmp_path, capsys
):
    with Standin(tiny_model()) as server:
        sampler = {"url": server.url} if backend == "vllm" else {"backend": backend}
        recipe = make_agent("user_agents.py:branching", objective={"temperature": 0.8}, sampler=sampler)
        recipe["train"]["steps"] = 2
        recipe["lora"] = lora
        recipe["optimizer"] = {**plain.ADAM, "lr": 2e-2}
        run = treadle.train(recipe).folder
        unbroken = sorted(call[:3] for call in sampled if call[0] == 1)
        assert_each_token_is_trained_once_in_its_context(sampled, trained)
        assert capsys.readouterr().out.count("set temperature and top_p and seed") == 1

        again = tmp_path / "again"
        shutil.copytree(run, again, ignore=shutil.ignore_patterns("step-2", "model"))
        before = len(sampled)
        treadle.train(recipe | {"output": recipe["output"] | {"dir": str(again)}})
    assert sorted(call[:3] for call in sampled[before:]) == unbroken
    plain.assert_close(plain.saved(again, 2, "model/"), plain.saved(run, 2, "model/"), 1e-5)

    first = plain.load(tiny_model())
    updated = plain.load(treadle.export(run, tmp_path / "one", step=1, merge=bool(lora)))
    assert max(largest_gap(first, sampled, step=0), largest_gap(updated, sampled, step=1)) < 1e-4
    assert largest_gap(first, sampled, step=1) > 1e-2
    for row in (*plain.metrics(run), *plain.metrics(again)):
        assert row[GAP] < 1e-4
        assert (row["agent/calls"], row["agent/failures"]) == (8, 0)
        assert 5 <= row["agent/branches"] < 6  # a text that ends at its end-of-text token is not continued


def episodes_of(server):
    """Return what the server gave as steps of one group of (calls, reward), by the tags in the prompts."""
    found = defaultdict(lambda: defaultdict(list))
    for route, body in server.calls:
        if route == "/v1/completions" and "seed" in body:
            number, reward = re.search(r"\[(\d):(\d+)\]", TOKENIZER.decode(body["prompt"])).groups()
            for index in range(body["n"]):
                answer = plain_grpo.script(body["prompt"], body["seed"] + index, body["max_tokens"])
                found[number][int(reward) / 10000].append((body["prompt"], *answer))
    return [[[(calls, reward) for reward, calls in found[number].items()]] for number in sorted(found)]


@pytest.mark.parametrize(
    ("objective", "processes", "layout"),
    [
        ({"loss_type": "grpo", "importance_sampling_level": "sequence", "beta": 0.3}, 2, {}),
        ({"loss_type": "grpo"}, 1, {}),
        ({"loss_type": "dapo"}, 1, {}),
        ({"loss_type": "dr_grpo"}, 1, {}),
        ({"loss_type": "vespo"}, 1, {}),
        ({"loss_type": "cispo", "importance_sampling_level": "sequence"}, 1, {}),
        ({"loss_type": "luspo"}, 2, {"sequence": 2}),
        ({"loss_type": "luspo"}, 2, {"pipeline": 2}),
        ({"loss_type": "luspo"}, 2, {"tensor": 2}),
    ],
    ids=["gspo", "grpo", "dapo", "dr_grpo", "vespo", "cispo", "sequence", "pipeline", "tensor"],
)
def test_the_gradient_is_that_of_a_plain_loop_over_whole_episodes(objective, processes, layout, make_agent, tiny_model):
    model = tiny_model(num_hidden_layers=2)
    with Standin(script=plain_grpo.script) as server:
        recipe = make_agent(
            "user_agents.py:branching",
            objective={**objective, "num_iterations": 2},
            model=model,
            sampler={"url": server.url},
            batch={"micro_tokens": 150},
            train={"steps": 4},
            output={"save_every": 2},
            parallel=layout,
        )
        recipe["optimizer"] = {**plain.ADAM, "lr": 2e-3}
        treadle.train(recipe) if processes == 1 else ranks.train(processes, recipe)
    expected = plain_grpo.train_episodes(plain.load(model), episodes_of(server), **objective)
    run = recipe["output"]["dir"]
    rows = plain.metrics(run)
    assert rows[0]["agent/branches"] >= 5
    assert [row["loss"] for row in rows] == pytest.approx(expected.losses, rel=1e-4, abs=1e-5)
    assert [row["grad_norm"] for row in rows] == pytest.approx(expected.norms, rel=1e-4)
    plain.assert_close(plain.saved(run, 4, "exp_avg/"), expected.moments, 1e-4)


THOUGHT = "<think>\nAdd.\n</think>\n\n"
CALL = '<tool_call>{"arguments":{"a":2,"b":3},"name":"add"}</tool_call>'  # not as the template would write it


@pytest.mark.parametrize(
    ("row", "branches"), [({}, 1), ({"follow_up": True}, 2), ({"forget": True}, 2)], ids=["echo", "user", "forget"]
)
def test_tool_calls_under_qwen3s_template(row, branches, make_agent, tiny_model, sampled, trained):
    def script(prompt, seed, most):
        said = "It is 5." if "<tool_response>" in TOKENIZER.decode(prompt) else THOUGHT + CALL
        return [*TOKENIZER.encode(said), 2], [-1.0] * (len(said) + 1)

    with Standin(script=script) as server:
        recipe = make_agent(
            "user_agents.py:with_tool",
            [{"follow_up": False, **row}],
            {"max_completion_length": 200, "num_generations": 2},
            tiny_model(max_position_embeddings=4096),
            data={"chat_template": str(TEMPLATES / "qwen3.jinja")},
            sampler={"url": server.url},
            train={"steps": 1},
        )
        run = treadle.train(recipe).folder
    assert_each_token_is_trained_once_in_its_context(sampled, trained)
    assert len(trained) == 2 * branches
    last = TOKENIZER.decode(trained[-1].tokens)
    assert (THOUGHT + CALL in last, "Add.\n" in last) == (branches == 1, branches == 1)
    assert trained[-1].tokens.tolist().count(2) == 5 + 2 * row.get("follow_up", 0)  # the result has forged no turn
    turns = logged(run)[0]["completion"]
    assert [turn["role"] for turn in turns[:3]] == ["assistant", "tool", "assistant"]
    assert (turns[0]["content"], turns[0]["tool_calls"][0]["function"]["arguments"]) == (THOUGHT, {"a": 2, "b": 3})


def test_images_in_two_turns(make_agent, media, trained, tmp_path):
    url = "data:image/png;base64," + base64.b64encode(sorted(media.glob("*.png"))[0].read_bytes()).decode()
    model = tiny_media.save("qwen3_vl", tmp_path / "model")
    run = treadle.train(make_agent("user_agents.py:with_image", [{"url": url}], model=model, train={"steps": 2})).folder
    assert [len(sample.media) for sample in trained] == [2] * 6
    for row in plain.metrics(run):
        assert (row["agent/branches"], row["agent/failures"], row[GAP] < 1e-4) == (1, 0, True)


FAULTS = {
    "raise": "KeyError: 'planted'",
    "await": "agent_timeout",
    "block": "agent_timeout",
    "spin": "agent_timeout",
    "exit": "sys.exit(3)",
    "crash": "ended with status 7",
    "text": "must return a finite number or None, not '1'",
    "infinite": "not inf",
    "none": "",
    "stdout": "KeyError: 'stdout'",
    "stale": "needs its own client",
}


def test_a_fault_costs_one_episode(make_agent, tmp_path):
    rows = [{"fault": fault, "folder": str(tmp_path)} for fault in FAULTS]
    children = family()
    objective = {"agent_timeout": 3, "num_generations": 3}
    recipe = make_agent("faulty_agents.py:faulty", rows, objective, batch={"rows": len(rows)}, train={"steps": 1})
    run = treadle.train(recipe).folder
    (row,) = plain.metrics(run)
    assert (row["pipeline/unscored"], row["agent/failures"], row["agent/timeouts"]) == (11, 10, 3)
    unscored = {record["row"]["fault"]: record.get("error", "") for record in logged(run) if record["reward"] is None}
    assert [fault for fault, text in FAULTS.items() if text in unscored[fault]] == list(FAULTS)
    assert "does not have: started at import" in unscored["await"]
    assert family() <= children
    sleeper = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(sleeper) or psutil.Process(sleeper).status() == psutil.STATUS_ZOMBIE


def test_blocking_agents_run_at_once_each_at_an_address_that_dies(make_agent, tmp_path):
    rows = [{"Number": number, "folder": str(tmp_path)} for number in range(2)]
    run = treadle.train(make_agent("faulty_agents.py:plain", rows, train={"steps": 2})).folder
    assert [row["reward"] for row in plain.metrics(run)] == [0, 3]


def test_processes_share_nothing_that_the_import_opened_and_bypass_a_proxy(make_agent, monkeypatch):
    with socket.socket() as proxy:  # it refuses every connection
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "example.com")
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
        run = treadle.train(make_agent("global_agent.py:play", train={"steps": 1})).folder
    assert [record.get("error") for record in logged(run)] == [None] * 3
    assert len({record["reward"] for record in logged(run)}) == 3


def test_neither_the_agents_time_out_nor_its_clients_counts_a_wait_for_the_sampler(make_agent):
    delays = iter([4])

    def slow(prompt, seed, most):  # the stand-in answers one call at a time, so all of them wait
        time.sleep(next(delays, 0))
        return [*TOKENIZER.encode("Hi"), 2], [-1.0] * 3

    with Standin(script=slow) as server:
        objective = {"agent_timeout": 3, "agent_num_workers": 2}
        recipe = make_agent("user_agents.py:impatient", objective=objective, sampler={"url": server.url})
        recipe["train"]["steps"] = 1
        (row,) = plain.metrics(treadle.train(recipe).folder)
    assert (row["agent/failures"], row["agent/calls"], row["agent/dropped_calls"], row["reward"]) == (0, 2, 0, 1)


@pytest.mark.parametrize("fault", ["drop", 500])
def test_an_agent_cannot_hide_a_failure_of_the_sampler(fault, make_agent, monkeypatch):
    monkeypatch.setattr(producer, "BACK_OFF", 0.01)
    with Standin(script=plain_grpo.script) as server:
        faults = iter([fault])
        server.faults = lambda route, body: next(faults, None) if "seed" in (body or {}) else None
        recipe = make_agent("user_agents.py:swallowing", sampler={"url": server.url}, train={"steps": 1})
        run = treadle.train(recipe).folder
    (row,) = plain.metrics(run)
    assert (row["pipeline/restarts"] + row["pipeline/retries"], row["pipeline/unscored"]) == (1, 0)
    assert min(record["reward"] for record in logged(run)) >= 0


def test_a_call_that_the_sampler_refuses_costs_one_episode(make_agent, capsys):
    with Standin(script=plain_grpo.script) as server:
        faults = iter([400])
        server.faults = lambda route, body: next(faults, None) if (body or {}).get("max_tokens") == 3 else None
        recipe = make_agent("user_agents.py:three_tokens", sampler={"url": server.url}, train={"steps": 1})
        (row,) = plain.metrics(treadle.train(recipe).folder)
    assert (row["pipeline/retries"], row["pipeline/unscored"], row["agent/failures"]) == (0, 1, 1)
    assert "refuses a request" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("limit", "calls", "length"), [("episode_call_limit", 3, 500), ("context_length_exceeded", 100, 70)]
)
def test_an_agent_that_meets_a_limit_is_told_and_may_still_be_scored(limit, calls, length, make_agent, trained):
    with Standin(script=lambda prompt, seed, most: ([70] * most, [-1.0] * most)) as server:
        recipe = make_agent(
            "user_agents.py:greedy",
            [{"limit": limit}],
            {"agent_max_calls": calls},
            data={"max_length": length},
            sampler={"url": server.url},
            train={"steps": 1},
        )
        (row,) = plain.metrics(treadle.train(recipe).folder)
    assert (row["completions/clipped_ratio"], row["agent/branches"], row["agent/failures"]) == (1, 1, 0)
    assert row["reward"] == row["agent/calls"] == (3 if calls == 3 else 2)
    assert max(map(len, trained)) <= length


def test_an_agent_that_never_calls_stops_the_run(make_agent):
    recipe = make_agent("faulty_agents.py:no_call", rewards=[{"function": "format"}], train={"steps": 1})
    with pytest.raises(treadle.TreadleError, match="Does its client use base_url"):
        treadle.train(recipe)


def test_ctrl_c_saves_and_ends_the_agents_while_one_hangs(make_agent, tmp_path, monkeypatch):
    monkeypatch.setattr(producer, "STOP_PATIENCE", 0.1)
    children = family()
    rows = [{"number": number, "trainer": os.getpid(), "marker": str(tmp_path / "sent")} for number in range(2)]
    recipe = make_agent("faulty_agents.py:interrupting", rows, output={"save_every": None}, train={"steps": 2})
    started = []
    close = AgentRunner.close
    monkeypatch.setattr(AgentRunner, "close", lambda self: started.extend(family()) or close(self))
    with pytest.raises(Stopped, match="SIGINT"):
        treadle.train(recipe)
    assert_ended(set(started) - children)
    assert [path.name for path in Path(recipe["output"]["dir"], "checkpoints").iterdir()] == ["step-1"]
    assert [row["step"] for row in treadle.train(recipe).metrics] == [1, 2]


def test_a_replayed_group_keeps_its_episodes_whole_across_a_resume(make_agent, trained):
    recipe = make_agent("faulty_agents.py:flat_after_one_row", objective={"replay_buffer_size": 1}, train={"steps": 1})
    treadle.train(recipe)
    recipe["train"]["steps"] = 2
    assert treadle.train(recipe).metrics[1]["pipeline/replayed"] == 1
    fresh, replayed = trained[:6], trained[6:]
    assert [sample.values["branch"].item() for sample in replayed] == [0, 1] * 3
    for before, after in zip(fresh, replayed, strict=True):
        assert (before.labels, str(before.values)) == (after.labels, str(after.values))


def test_held_out_rows_and_further_rewards_with_an_agent(make_agent, tmp_path):
    held_out = tiny.write_rows(tmp_path / "eval.jsonl", [{"number": 7}, {"number": 8}])
    objective = {"max_staleness": 1}
    recipe = make_agent(
        "user_agents.py:branching", objective=objective, rewards=["checksum"], data={"eval": str(held_out)}
    )
    recipe["train"]["steps"] = 2
    run = treadle.train(recipe).folder
    first, last = plain.metrics(run)
    assert first["reward"] == pytest.approx(first["rewards/checksum/mean"] + first["rewards/branching/mean"])
    assert (first["eval/initial_reward"] > 0, last["eval/reward"] > 0, last["eval/agent/calls"]) == (True, True, 8)
    assert not json.loads((run / "model" / "prompting.json").read_text()).get("raw")


@pytest.mark.parametrize(
    ("agent", "rows", "message"),
    [
        ("needs_question", [{"question": 1}, {"other": 2}], "missing a required argument: 'question'.*columns: other"),
        ("takes_no_columns", NUMBERS, r"unexpected keyword argument 'number'.*\(base_url, \*\*row\)"),
        ("one_call", [{"base_url": "x"}], "a column named base_url"),
        ("generator", NUMBERS, "is a generator"),
        ("absent", NUMBERS, "has no absent"),
    ],
)
def test_an_agent_that_cannot_take_the_rows_is_refused_before_the_weights_load(
    agent, rows, message, make_agent, monkeypatch
):
    monkeypatch.setattr("treadle.training.policy.Policy.load", None)
    with pytest.raises(treadle.InputError, match=rf"objective\.agent: .*{message}"):
        treadle.train(make_agent(f"faulty_agents.py:{agent}", rows))


@pytest.mark.parametrize("key", ["agent", "tools", "environment_factory"])
def test_code_that_must_be_named_is_refused_as_an_object(key, make_rl):
    with pytest.raises(treadle.InputError, match=rf"objective\.{key}: .*name it as file\.py:name"):
        treadle.train(make_rl(), {f"objective.{key}": [logged] if key == "tools" else logged})
