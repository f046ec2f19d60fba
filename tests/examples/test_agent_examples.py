"""The examples with the `openai` client and the OpenAI Agents SDK: trained by their recipes, and run on a server."""

import contextlib
import json
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import agents
import pytest
from agents.tracing import get_trace_provider, set_trace_provider
from agents.tracing.provider import DefaultTraceProvider

import example_agents
import served
from example_agents import EXAMPLES, made_rows, phrase_model, turns_of
from treadle.serving.handler import Handler

FINDER = ["Search: key", "Search: tin", "Answer: 37", "Answer: tin"]
TRANSFER = '{"name": "transfer_to_clerk", "arguments": {}}'
COUNT = '{"name": "count", "arguments": {"item": "hats"}}'


def run_program(monkeypatch, path, *arguments):
    monkeypatch.setattr(sys, "argv", [path, *arguments])
    runpy.run_path(str(EXAMPLES / "agents" / path), run_name="__main__")


class Replies(served.Script):
    """A `submit` that gives some texts in turn, and keeps the prompts."""

    def __init__(self, model, texts):
        super().__init__(model)
        self.texts = iter(texts)

    async def __call__(self, request):
        self.text = next(self.texts)
        return await super().__call__(request)

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt)


def test_the_finder_is_trained(tmp_path):
    rows = [{"thing": "key", "containers": ["tin"], "room": 37}]
    model = phrase_model(tmp_path / "model", FINDER)
    changes = {"data.train": rows, "data.eval": rows}
    steps, episodes = example_agents.train("openai_client/recipe.yaml", model, tmp_path / "run", changes)

    found = {"Search: key": "It is in the tin.", "Search: tin": "It is in room 37."}
    for episode in episodes:
        said = [message["content"] for message in episode["completion"]]
        assert said[1::2] == [found[search] for search in said[:-1:2]]
        assert episode["reward"] == (said[-1] == "Answer: 37")
    assert max(len(turns_of(episode)) for episode in episodes) >= 3
    assert [step["agent/branches"] for step in steps] == [1, 1]
    # These are what seeds.py reads.
    assert {"eval/initial_reward", "eval/initial_unscored"} <= set(steps[0])
    assert {"eval/reward", "eval/pipeline/unscored"} <= set(steps[-1])


def test_the_finders_held_out_rows_are_new_and_no_constant_answer_fits_two(tmp_path):
    train, held_out = made_rows("openai_client", tmp_path)

    def words(rows):
        return {word for row in rows for word in (row["thing"], *row["containers"], row["room"])}

    assert words(held_out).isdisjoint(words(train) | {"pen", "bag", 14})  # those three are in the instructions
    assert len({row["room"] for row in held_out}) == len(held_out) == 48
    assert {len(row["containers"]) for row in held_out} == {1, 2, 3}


def test_the_finder_runs_on_a_server(tmp_path, monkeypatch, capsys):
    with served.hosting(phrase_model(tmp_path, ["Answer: 37"])) as server:
        run_program(monkeypatch, "openai_client/finder.py", f"{server.url}/v1", "key", "{}")
    assert capsys.readouterr().out.splitlines()[-1] == "Answer: 37"


@pytest.mark.parametrize(("after", "unscored", "passes"), [(0.61, 0, True), (0.59, 0, False), (1.0, 1, False)])
def test_the_seeds_script_fails_on_a_small_rise_or_an_unscored_episode(monkeypatch, after, unscored, passes):
    def run(command, **options):
        if "train" in command:
            folder = Path(command[-1].removeprefix("output.dir="))
            folder.mkdir()
            metrics = {"eval/initial_reward": 0.3, "eval/initial_unscored": unscored}
            metrics |= {"eval/reward": after, "eval/pipeline/unscored": 0}
            (folder / "metrics.jsonl").write_text(json.dumps(metrics))

    monkeypatch.setattr(subprocess, "run", run)
    with contextlib.nullcontext() if passes else pytest.raises(SystemExit, match="seed"):
        run_program(monkeypatch, "openai_client/seeds.py", "1")


def test_the_shop_is_trained_across_its_handoff(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)  # without which the SDK could not upload a trace anyway
    train, _ = made_rows("agents_sdk", tmp_path)
    rows = [train[0] | {"item": "hats", "amount": 42}]
    model = phrase_model(tmp_path / "model", [TRANSFER, COUNT, "We have 42."])
    changes = {"data.train": rows, "data.eval": None}
    _, episodes = example_agents.train("agents_sdk/recipe.yaml", model, tmp_path / "run", changes)

    rewards = {("answer",): 0.8, ("transfer_to_clerk", "answer"): 1, ("transfer_to_clerk", "count", "answer"): 1}
    counted = 0
    for episode in episodes:
        turns = turns_of(episode)
        actions = tuple(
            turn["tool_calls"][0]["function"]["name"] if "tool_calls" in turn else "answer" for turn in turns
        )
        assert episode["reward"] == rewards.get(actions, 0)
        # The handoff starts a branch, and the tool's result continues that one.
        assert episode.get("branches", 1) == 1 + (actions[0] == "transfer_to_clerk")
        if actions[:2] == ("transfer_to_clerk", "count"):
            assert episode["completion"][3] == {"role": "tool", "content": "42"}
            counted += 1
    assert counted
    assert {episode["reward"] for episode in episodes} == {0, 0.8, 1}


@pytest.fixture
def traces():
    """Give the SDK a provider that has no exporter, and return the mock that gets its traces instead."""
    usual = get_trace_provider()
    processor = mock.create_autospec(agents.TracingProcessor, instance=True)
    set_trace_provider(DefaultTraceProvider())
    agents.set_trace_processors([processor])
    yield processor
    set_trace_provider(usual)


@pytest.fixture
def hosts(monkeypatch):
    """The hosts that this process looks up or connects to. Any but loopback is refused."""
    asked = set()
    connect = socket.socket.connect
    getaddrinfo = socket.getaddrinfo

    def allow(host):
        asked.add(host.decode() if isinstance(host, bytes) else host)
        if asked != {"127.0.0.1"}:
            raise PermissionError(host)

    monkeypatch.setattr(socket.socket, "connect", lambda self, address: allow(address[0]) or connect(self, address))
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *rest, **more: allow(host) or getaddrinfo(host, *rest, **more)
    )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return asked


@pytest.mark.parametrize("tracing_left_on", [False, True])
def test_the_shop_runs_on_a_server_and_makes_no_trace(traces, hosts, monkeypatch, capsys, tracing_left_on):
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING", raising=False)
    if tracing_left_on:  # the planted fault
        monkeypatch.setattr(agents, "set_tracing_disabled", lambda disabled: None)
    model = served.model_with()
    calls = [f"<tool_call>\n{call}\n</tool_call>" for call in (TRANSFER, COUNT)]
    model.encoder.tokenizer.add_tokens(calls)  # or they would not fit in the agent's `max_tokens`
    replies = Replies(model, [*calls, "We have 42."])
    with served.serving(Handler(model, replies)) as url:
        run_program(monkeypatch, "agents_sdk/shop.py", f"{url}/v1", "How many hats do we have?", '{"hats": 42}')
    assert capsys.readouterr().out == "We have 42.\n"
    assert "<tool_response>\n42\n" in replies.last_prompt
    assert hosts == {"127.0.0.1"}
    assert bool(traces.method_calls) == tracing_left_on
