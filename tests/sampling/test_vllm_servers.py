"""Several vLLM servers, and what a request may ask of one."""

import dataclasses
import itertools
import threading
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
import torch

import plain
import plain_grpo
import tiny
import treadle
from standin import Standin
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.load import load_recipe
from treadle.rl import producer
from treadle.sampling.sampler import Request, SamplerLost, SamplingParams
from treadle.sampling.vllm import balancer
from treadle.sampling.vllm.client import VllmSampler

pytestmark = pytest.mark.llama_layers(2)

GAP = "sampling/sampling_logp_difference/max"
SAMPLE, RELOAD, LOAD_ADAPTER = "/v1/completions", "/collective_rpc", "/v1/load_lora_adapter"
KINDS = pytest.mark.parametrize("sections", [{}, {"lora": {"rank": 4}}], ids=["full", "lora"])
PROMPT = [50, 51, 52]


@pytest.fixture(autouse=True)
def no_back_off():
    with mock.patch.object(producer, "BACK_OFF", 0.01):
        yield


@pytest.fixture
def servers(tiny_model):
    with Standin(tiny_model()) as first, Standin(tiny_model()) as second:
        yield first, second


@pytest.fixture
def sampler_on(make_rl, tmp_path):
    def make(*servers):
        recipe = load_recipe(make_rl(sampler={"url": [server.url for server in servers]}))
        source = SourceModel.open(recipe.model)
        return closing(VllmSampler(recipe, source, tmp_path, SamplingParams(), 20, torch.device("cpu")))

    return make


def on_call(server, route, number, action):
    """Run `action` at that call of the route. What it returns is the call's fault."""
    server.faults = lambda called, _: action() if called == route and server.count(route) == number else None


@KINDS
def test_all_servers_sample_and_get_each_update_at_once(sections, servers, make_rl):
    together = threading.Barrier(2, timeout=30)  # sent in turn, the first would wait in vain
    for server in servers:
        server.faults = lambda route, _: together.wait() and None if route in (RELOAD, LOAD_ADAPTER) else None
    rows = treadle.train(make_rl(sampler={"url": [server.url for server in servers]}, **sections)).metrics
    assert [row["pipeline/restarts"] for row in rows] == [0, 0, 0]
    assert max(row[GAP] for row in rows) < 1e-4
    for server in servers:
        assert (server.count(RELOAD) + server.count(LOAD_ADAPTER), list(server.models)) == (3, ["policy"])
        assert server.count(SAMPLE) >= 2


def test_a_request_goes_to_its_episodes_server_or_else_to_the_least_loaded(monkeypatch):
    monkeypatch.setattr(balancer, "MAX_EPISODES", 2)
    chooser = balancer.LoadBalancer(3)

    def send(count=1, episode=None):
        return chooser.acquire(Request([1], 1, 0, count, episode=episode))

    assert [send(8, "long"), send(2, "short"), send(), send(), send()] == [0, 1, 2, 2, 1]
    assert [send(episode="short"), send(episode="long")] == [1, 0]
    chooser.release(0, Request([1], 1, 0, 9))
    assert [send(episode="third"), send(episode="long"), send(episode="short")] == [0, 0, 2]  # "short" is forgotten


def test_an_episode_stays_on_one_server_while_others_take_turns(sampler_on):
    with Standin(script=plain_grpo.script) as first, Standin(script=plain_grpo.script) as second:
        with sampler_on(first, second) as sampler:
            for episode in "abbaaba":
                sampler.submit(Request([ord(episode)], 6, 0, episode=episode)).result()
        prompts = [[body["prompt"] for route, body in one.calls if route == SAMPLE] for one in (first, second)]
    assert prompts == [[[97]] * 4, [[98]] * 3]


@KINDS
def test_a_server_that_restarts_unseen_never_samples_with_its_base_weights(sections, servers, make_rl, capsys):
    """It restarts between a transfer and a request, so no connection breaks."""
    first, second = servers
    requests = itertools.count()

    def choose_the_second(*_):
        if next(requests) == 1:
            second.restart()
        return 1

    recipe = make_rl(sampler={"url": [first.url, second.url]}, batch={"rows": 1}, **sections)
    with mock.patch.object(balancer.LoadBalancer, "acquire", choose_the_second):
        rows = treadle.train(recipe).metrics
    assert [row["pipeline/restarts"] for row in rows] == [0, 1, 0]
    assert max(row[GAP] for row in rows) < 1e-4
    assert f"gets its weights again: {second.name}: " in capsys.readouterr().out


def test_a_server_with_older_weights_is_lost(servers, sampler_on):
    with sampler_on(*servers) as sampler:
        sampler.load([], 0)
        older = servers[1].label
        sampler.load([], 1)
        servers[1].label = older
        futures = [sampler.submit(Request(PROMPT, 1, 0)) for _ in servers]
        assert futures[0].result()
        with pytest.raises(SamplerLost, match=f"^{servers[1].name}: it no longer has"):
            futures[1].result()
    assert servers[1].count(SAMPLE) == 0


def test_a_broken_transfer_to_one_server_is_repeated(servers, make_rl):
    first, second = servers
    on_call(second, RELOAD, 2, lambda: setattr(second, "mixed", True) or 500)
    rows = treadle.train(make_rl(sampler={"url": [first.url, second.url]})).metrics
    assert [row["pipeline/restarts"] for row in rows] == [0, 1, 0]
    assert max(row[GAP] for row in rows) < 1e-4


def test_each_server_is_checked_at_the_start_and_after_a_restart(servers, make_rl, tiny_model):
    first, second = servers
    recipe = make_rl(sampler={"url": [first.url, second.url]})
    second.context = 12
    with pytest.raises(treadle.InputError, match=f"{second.name} takes 12 tokens"):
        treadle.train(recipe)
    second.context = 4096

    def restart_with_another_config():
        second.folder = tiny_model(rope_theta=2.0)
        second.restart()

    on_call(second, "/health", 3, restart_with_another_config)  # no check is due after a third transfer
    with pytest.raises(treadle.InputError, match=f"{second.name} does not follow the trainer's weights"):
        treadle.train(recipe)
    assert len(treadle.train(recipe, [f"sampler.url={first.url}"]).metrics) == 3  # a resume, with another list


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ([], "at least one"),
        (["http://localhost:8000/s3cret", "http://127.0.0.1:8000/s3cret/v1/"], "addresses 1 and 2 are one server"),
        (["http://127.0.0.1:1", "http://LOCALHOST", "http://localhost:80"], "addresses 2 and 3"),
        ("http://127.0.0.1:1/s3cret,http://127.0.0.1:2", "go in a list"),
        ("http://127.0.0.1:1/s3cret http://127.0.0.1:2", "go in a list"),
        (["http://127.0.0.1:1", "127.0.0.1:2/s3cret"], "address 2 should be like"),
        ("http://127.0.0.1:99999", "out of range"),
    ],
)
def test_a_bad_list_is_refused(url, message, make_rl):
    with pytest.raises(treadle.InputError, match=rf"sampler\.url: .*{message}") as refusal:
        load_recipe(make_rl(sampler={"url": url}))
    assert "s3cret" not in str(refusal.value)


def test_one_address_stays_a_string(make_rl):
    recipe = load_recipe(make_rl(sampler={"url": "http://127.0.0.1:1"}))
    assert recipe.sampler.url == recipe.model_dump(mode="json")["sampler"]["url"] == "http://127.0.0.1:1"


def test_two_names_of_one_server_are_refused(servers, make_rl):
    alias = servers[0].url + "/."
    with pytest.raises(treadle.InputError, match="are one server"):
        treadle.train(make_rl(), [f"sampler.url=[{servers[0].url},{servers[1].url},{alias}]"])


def test_no_key_or_path_is_shown_or_shared(make_rl, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", "key-s3cret")
    with Standin(script=plain_grpo.script) as first, Standin(script=plain_grpo.script, prefix="/s3cret") as second:
        on_call(second, RELOAD, 1, lambda: 502)
        result = treadle.train(make_rl(sampler={"url": [first.url, second.url]}, train={"steps": 1}))
        second.faults = lambda *_: 401
        with pytest.raises(treadle.InputError, match=f"server at {second.name}: /v1/models answered 401") as refusal:
            treadle.train(make_rl(sampler={"url": [first.url, second.url]}))
    printed = capsys.readouterr().out
    assert f"{first.name}, {second.name}; weights go through a folder, since the trainer is not on a CUDA" in printed
    assert f"did not arrive at {second.name}: /collective_rpc answered 502" in printed
    assert "s3cret" not in printed + str(refusal.value)
    files = [path for path in Path(result.folder).rglob("*") if path.is_file()]
    private = {"recipe.yaml", "state.json"}  # the recipe as it was given, to resume with
    assert {path.name for path in files if b"s3cret" in path.read_bytes()} == private
    assert not any(b"key-s3cret" in path.read_bytes() for path in files)


@torch.no_grad()
def test_a_request_gets_its_penalties_likeliest_tokens_and_prompt_scores(sampler_on, tiny_model):
    stock = plain.load(tiny_model())
    params = SamplingParams(temperature=0, presence_penalty=1, frequency_penalty=2, logit_bias=((60, 9.0), (61, 7.0)))
    streamed = []
    request = Request(PROMPT, 6, -1, 2, params, top_log_probs=3, score_prompt=True)
    with Standin(tiny_model(), processed=False) as server, sampler_on(server) as sampler:
        watched = dataclasses.replace(request, on_tokens=lambda index, _: streamed.append(index))
        completion, twin = sampler.submit(watched).result()
        (scored,) = sampler.submit(dataclasses.replace(request, max_tokens=0, count=1, top_log_probs=0)).result()
    assert (twin, twin.tokens is completion.tokens, streamed) == (completion, False, [0, 1] * 6)
    assert (set(completion.tokens[:3]), completion.truncated) == ({60, 61}, True)

    tokens = PROMPT + completion.tokens
    expected = stock(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    scores = completion.prompt_scores
    chosen = expected.gather(1, torch.tensor(tokens[1:])[:, None]).flatten().tolist()
    assert scores.log_probs + completion.log_probs == pytest.approx(chosen, abs=1e-5)
    for top, row in zip(scores.top_log_probs + completion.top_log_probs, expected, strict=True):
        assert list(top) == row.topk(3).indices.tolist()
        assert list(top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=1e-5)
    assert (scored.tokens, scored.prompt_scores) == ([], dataclasses.replace(scores, top_log_probs=[]))


def test_a_stop_string_ends_a_completion_and_keeps_its_last_token(sampler_on, tiny_model):
    (letter,) = tiny.tokenizer().encode("a")
    params = SamplingParams(logit_bias=((letter, 100.0),))
    with Standin(tiny_model(), processed=False) as server, sampler_on(server) as sampler:
        (stopped,) = sampler.submit(Request(PROMPT, 3, 0, 1, params, stop_strings=("b", "aaa"))).result()
        (ended,) = sampler.submit(Request(PROMPT, 3, 0, 1, params, [letter], ("a",))).result()
    assert (stopped.before_stop, stopped.stop_string, stopped.truncated) == ([letter] * 3, "aaa", False)
    assert (ended.before_stop, ended.stop_string, ended.truncated) == ([], None, False)


def test_what_vllm_cannot_give_exactly_is_refused_by_name(sampler_on):
    cases = [
        (True, {"presence_penalty": 0.5}, "^presence_penalty: .*raw_logprobs"),
        (True, {"temperature": 0, "logit_bias": ((5, 1),)}, "^logit_bias: .*raw_logprobs"),
        (False, {"temperature": 0.5}, "^temperature: .*processed_logprobs"),
        (False, {"temperature": 0.5, "top_p": 0.5}, "^top_p: .*temperature: 1"),
        (True, {"temperature": 0.001}, "^temperature: vLLM takes values from 0.01 to 2"),
        (False, {"logit_bias": ((5, 101),)}, "^logit_bias: vLLM takes values from -100 to 100"),
        (False, {"frequency_penalty": 3}, "^frequency_penalty: vLLM takes"),
    ]
    with Standin(script=plain_grpo.script) as server:
        for server.processed, settings, message in cases:
            with sampler_on(server) as sampler, pytest.raises(treadle.InputError, match=message):
                sampler.submit(Request(PROMPT, 6, 0, params=SamplingParams(**settings))).result()
        assert not any(body.get("stream") for route, body in server.calls if route == SAMPLE)
        server.processed = True
        with sampler_on(server) as sampler:
            assert sampler.submit(Request(PROMPT, 6, 0, params=SamplingParams(temperature=0, top_p=0.5))).result()
            server.faults = lambda route, _: 400 if route == SAMPLE else None
            with pytest.raises(treadle.InputError, match=f"{server.name} refuses a request"):
                sampler.submit(Request(PROMPT, 6, 0, top_log_probs=99)).result()


def test_an_agents_calls_stay_on_one_server(servers, make_rl):
    agent = {"agent": f"{Path(plain.__file__).with_name('user_agents.py')}:branching", "temperature": 0.8}
    rows = [{"number": number} for number in range(4)]
    recipe = make_rl("llama", (), rows, agent, sampler={"url": [one.url for one in servers]}, train={"steps": 2})
    acquire = balancer.LoadBalancer.acquire
    chosen = defaultdict(list)

    def watched(self, request):
        chosen[request.episode].append(index := acquire(self, request))
        return index

    with mock.patch.object(balancer.LoadBalancer, "acquire", watched):
        assert max(row[GAP] for row in treadle.train(recipe).metrics) < 1e-4
    assert all(len(indices) > 1 for indices in chosen.values())
    assert {frozenset(indices) for indices in chosen.values()} == {frozenset([0]), frozenset([1])}
