"""Invariant 5 with a real vLLM server and the real SmolLM2. `scripts/test-vllm.sh` runs it."""

import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import pytest

import treadle

MODEL, GAP = "HuggingFaceTB/SmolLM2-135M-Instruct", "sampling/sampling_logp_difference/max"
pytestmark = pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="needs vLLM")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = f"--model {MODEL} --host 127.0.0.1 --port {port} --dtype float32 --max-model-len 256 --enforce-eager"
    flags += " --logprobs-mode processed_logprobs --enable-lora --max-lora-rank 16 --max-loras 2"
    switches = (
        "VLLM_NO_USAGE_STATS DO_NOT_TRACK VLLM_CPU_KVCACHE_SPACE VLLM_SERVER_DEV_MODE VLLM_ALLOW_RUNTIME_LORA_UPDATING"
    )
    env = os.environ | dict.fromkeys(switches.split(), "1") | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [env["VLLM_PYTHON"], "-m", "vllm.entrypoints.launchers.api_server.entry", *flags.split()]
    log = tmp_path_factory.mktemp("vllm") / "log"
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
