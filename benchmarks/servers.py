"""The servers that `serve.py` races, each with the settings to try, and a way to run one on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field

import openai
import psutil

HOST = "127.0.0.1"
START_SECONDS = 300
TORCH_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
GGML_TYPES = {"fp32": "f32", "bf16": "bf16"}


@dataclass(frozen=True)
class Setting:
    """One way to start a server. The command lacks only `--host` and `--port`."""

    label: str
    command: list
    env: dict = field(default_factory=dict)


def treadle_settings(args):
    """Return the only setting that treadle gets: its defaults, with a slot for each request."""
    command = [sys.executable, "-m", "treadle", "serve", args.model, "--slots", args.requests]
    return [Setting("defaults", [*command, "--precision", args.precision, "--device", args.device])]


def transformers_settings(args, length):
    """Return the settings of `transformers serve`. The first is the best known, and each other changes one thing."""
    best = {"attention": "sdpa", "dtype": args.precision, "batch_tokens": 256, "block": 32, "spare": 2, "threads": None}
    changes = [
        {},
        {"attention": "eager" if args.device == "cpu" else "flash_attention_2"},
        {"dtype": "bf16" if args.precision == "fp32" else "fp32"},
        {"batch_tokens": 64},
        {"batch_tokens": 1024},
        {"block": 256},
        {"spare": 8},
        {"threads": max(1, len(os.sched_getaffinity(0)) // 2)},
    ]
    common = [args.transformers_python, "-m", "transformers.cli.transformers", "serve", args.model]
    common += ["--device", args.device, "--log-level", "warning"]

    def batching(attention, dtype, batch_tokens, block, spare, threads):
        blocks = spare * args.requests * -(-length // block)
        options = ["--continuous-batching", "--attn-implementation", attention, "--dtype", TORCH_DTYPES[dtype]]
        options += ["--cb-max-batch-tokens", batch_tokens, "--cb-block-size", block, "--cb-num-blocks", blocks]
        label = f"{attention}, {dtype}, {batch_tokens} tokens a batch, {blocks} blocks of {block}"
        if threads:
            return Setting(f"{label}, {threads} threads", common + options, {"OMP_NUM_THREADS": str(threads)})
        return Setting(label, common + options)

    one_by_one = Setting("no continuous batching", [*common, "--dtype", TORCH_DTYPES[args.precision]])
    return [*(batching(**best | change) for change in changes), one_by_one]


def llama_settings(args, length):
    """Return the settings of `llama-server` in the same way. Its KV cache has the precision of the weights."""
    cores = len(os.sched_getaffinity(0))
    best = {"flash": "off", "unified": False, "micro_batch": 2048, "threads": cores}
    changes = [
        {},
        {"flash": "on"},
        {"unified": True},
        {"flash": "on", "unified": True},
        {"micro_batch": 128},
        {"micro_batch": 512},
        {"threads": max(1, cores // 2)},
    ]
    common = [args.llama_server, "--model", args.gguf, "--offline", "--cache-ram", 0]
    common += ["--parallel", args.requests, "--ctx-size", args.requests * length]
    common += ["--cache-type-k", GGML_TYPES[args.precision], "--cache-type-v", GGML_TYPES[args.precision]]
    common += ["--gpu-layers", 0 if args.device == "cpu" else "all"]

    def setting(flash, unified, micro_batch, threads):
        options = ["--flash-attn", flash, "--kv-unified" if unified else "--no-kv-unified"]
        options += ["--ubatch-size", micro_batch, "--threads", threads]
        cache = "one cache" if unified else "a cache for each slot"
        label = f"flash attention {flash}, {cache}, {micro_batch} tokens a batch, {threads} threads"
        return Setting(label, common + options)

    return [setting(**best | change) for change in changes]


class ServerFailed(Exception):
    """A server did not start. The message is the end of its log."""


@dataclass(frozen=True)
class Server:
    """A server that is paused except in its turns, so that an idle one takes no time from the others."""

    client: openai.OpenAI
    process: psutil.Popen

    @contextlib.contextmanager
    def turn(self):
        self.signal(psutil.Process.resume)
        try:
            yield
        finally:
            self.signal(psutil.Process.suspend)

    def signal(self, send):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                send(process)

    def processes(self):
        return [self.process, *self.process.children(recursive=True)] if self.process.poll() is None else []

    def cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())


@contextlib.contextmanager
def running(setting, model):
    """Start a server on a free port, and yield it once it has answered a request."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(word) for word in (*setting.command, "--host", HOST, "--port", port)]
    client = openai.OpenAI(base_url=f"http://{HOST}:{port}/v1", api_key="none", max_retries=0, timeout=1800)
    with client, tempfile.TemporaryFile("w+", errors="replace") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | setting.env)
        server = Server(client, process)
        try:
            with server.turn():
                if not _starts(server, model):
                    log.seek(0)
                    raise ServerFailed(f"{' '.join(command)} did not start:\n{log.read()[-2000:]}")
            yield server
        finally:
            server.signal(psutil.Process.kill)
            process.wait()


def _starts(server, model):
    """Wait for a server's first answer, and return whether it came."""
    deadline = time.monotonic() + START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        try:
            server.client.completions.create(model=model, prompt="Hello", max_tokens=2, temperature=0)
            return True
        except openai.APIConnectionError:
            time.sleep(0.5)
        except openai.APIStatusError as error:
            if error.status_code != 503:  # llama-server listens while it loads
                return False
            time.sleep(0.5)
    return False
