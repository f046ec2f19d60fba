"""Invariant 5 with real vLLM servers: two of a tiny model, and one of SmolLM2. `scripts/test-vllm.sh` runs it."""

import dataclasses
import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import closing, contextmanager, suppress

import pytest
import torch

import plain
import tiny
import treadle
from treadle.models.weights.source_model import SourceModel
from treadle.sampling.sampler import Request, SamplingParams
from treadle.sampling.vllm.client import VllmSampler

MODEL, GAP = "HuggingFaceTB/SmolLM2-135M-Instruct", "sampling/sampling_logp_difference/max"
pytestmark = pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="needs vLLM")


HAS_GPUS = torch.cuda.device_count() >= 3  # one for the trainer, and one for each server


@contextmanager
def serving(model, log, more_flags, **variables):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = f"--model {model} --host 127.0.0.1 --port {port} --dtype float32 --max-model-len 256 --enforce-eager"
    flags += f" --enable-lora --max-lora-rank 16 --max-loras 2 {more_flags}"
    switches = (
        "VLLM_NO_USAGE_STATS DO_NOT_TRACK VLLM_CPU_KVCACHE_SPACE VLLM_SERVER_DEV_MODE VLLM_ALLOW_RUNTIME_LORA_UPDATING"
    )
    env = os.environ | dict.fromkeys(switches.split(), "1") | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    env |= variables
    command = [env["VLLM_PYTHON"], "-m", "vllm.entrypoints.launchers.api_server.entry", *flags.split()]
    with (
        log.open("w") as out,
        subprocess.Popen(command, env=env, stdout=out, stderr=out, start_new_session=True) as server,
    ):
        try:
            deadline, opener = time.monotonic() + 600, urllib.request.build_opener(urllib.request.ProxyHandler({}))
            while True:
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
                with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health", timeout=5):
                    break
                time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(scope="class")
def small_model(saved_model):
    return saved_model("llama", num_hidden_layers=2, head_dim=64)  # vLLM has no kernel for smaller heads


@pytest.fixture(scope="class")
def urls(small_model, tmp_path_factory):
    def server(number):
        log = tmp_path_factory.mktemp("vllm") / "log"
        if not HAS_GPUS:
            return serving(small_model, log, "")
        flags = '--weight-transfer-config {"backend":"nccl"}'
        return serving(small_model, log, flags, CUDA_VISIBLE_DEVICES=str(number))

    with server(1) as first, server(2) as second:
        yield [first, second]


class TestTwoServers:
    """What needs the base weights comes first: the other runs leave their own in the servers."""

    @torch.no_grad()
    def test_a_request_gets_what_it_asks_for(self, urls, small_model, make_rl, tmp_path):
        recipe = treadle.load_recipe(make_rl(small_model, sampler={"url": urls}))
        prompt, (a, b) = [50, 51, 52], tiny.tokenizer().encode("ab")
        params = SamplingParams(temperature=0, presence_penalty=1, frequency_penalty=2, logit_bias=((a, 19), (b, 17)))
        request = Request(prompt, 8, -1, 2, params, top_log_probs=3, score_prompt=True)
        source = SourceModel.open(recipe.model)
        with closing(VllmSampler(recipe, source, tmp_path, params, 20, torch.device("cpu"))) as sampler:

            def sample(**changes):
                return sampler.submit(dataclasses.replace(request, **changes)).result()[-1]

            whole = sample()
            text = tiny.tokenizer().decode(whole.tokens)
            stopped = sample(stop_strings=("never", "b", "ab"))
            scored = sample(max_tokens=0, top_log_probs=0)
            with pytest.raises(treadle.InputError, match=r"refuses a request.*logprobs"):
                sample(top_log_probs=99, score_prompt=False)
        assert (stopped.before_stop, stopped.stop_string) == (whole.tokens[: text.index("ab") + 2], "ab")

        tokens = prompt + whole.tokens
        logits = plain.load(small_model)(torch.tensor([tokens])).logits[0, :-1]
        expected = logits.log_softmax(-1)
        chosen = expected.gather(1, torch.tensor(tokens[1:])[:, None]).flatten().tolist()
        assert whole.prompt_scores.log_probs + whole.log_probs == pytest.approx(chosen, abs=1e-3)
        assert scored.prompt_scores.log_probs == pytest.approx(chosen[:2], abs=1e-3)
        for top, row in zip(whole.prompt_scores.top_log_probs + whole.top_log_probs, expected, strict=True):
            assert list(top) == row.topk(3).indices.tolist()
        for place, row in enumerate(logits[len(prompt) - 1 :].clone()):
            for token, bias in params.logit_bias:
                count = whole.tokens[:place].count(token)
                row[token] += bias - 2 * count - (count > 0)
            assert whole.tokens[place] == row.argmax()

    @pytest.mark.parametrize("mode", ["adapter", "folder", pytest.param("nccl", marks=pytest.mark.gpu)])
    def test_both_follow_the_trainer(self, mode, urls, small_model, make_rl):
        if mode == "nccl" and not HAS_GPUS:
            pytest.skip("needs three GPUs")
        sampler = {"url": urls, "chunk_mb": 0.1, **({} if mode == "adapter" else {"transfer": mode})}
        recipe = make_rl(small_model, sampler=sampler, **({"lora": {"rank": 8}} if mode == "adapter" else {}))
        rows = treadle.train(recipe, ["train.device=cuda", "parallel.processes=1"] if HAS_GPUS else []).metrics
        print(mode, [(row[GAP], row["time/sync"]) for row in rows])
        assert [row["pipeline/restarts"] for row in rows] == [0, 0, 0]
        assert max(row[GAP] for row in rows) < (1e-3 if HAS_GPUS else 1e-4)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with serving(MODEL, tmp_path_factory.mktemp("vllm") / "log", "--logprobs-mode processed_logprobs") as address:
        yield address


@pytest.fixture
def train(url, make_rl):
    def run(objective=None, sampler=None, **sections):
        rows = [{"prompt": [{"role": "user", "content": f"Name {count} fibres."}]} for count in range(2, 8)]
        sampler = {"url": url, "chunk_mb": 100, **(sampler or {})}
        recipe = make_rl(rows=rows, objective={"temperature": 0.8, **(objective or {})}, sampler=sampler, **sections)
        recipe |= {"model": {"name": MODEL}, "optimizer": {"lr": 1e-3 if "lora" in sections else 5e-5}}
        return treadle.train(recipe, ["output.save_every=null"]).metrics

    return run


# The adapter comes first: the other runs leave their own weights in the server.
@pytest.mark.parametrize("mode", ["adapter", "merged", "full"])
def test_the_server_follows_the_trainer(mode, train):
    rows = train(sampler={"adapters": mode != "merged"}, **({} if mode == "full" else {"lora": {"rank": 8}}))
    print(mode, [(row[GAP], row["time/sync"]) for row in rows])
    assert max(row[GAP] for row in rows) < 1e-4


def test_one_step_of_staleness_shows(train):
    """So the agreement above is not for want of an update."""
    rows = train({"max_staleness": 1})
    assert (rows[0][GAP] < 1e-4, max(row[GAP] for row in rows) > 1e-2) == (True, True)


def test_a_filter_is_refused_with_processed_log_probabilities(train):
    with pytest.raises(treadle.InputError, match="raw_logprobs"):
        train({"top_p": 0.9, "temperature": 1})
