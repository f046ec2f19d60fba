"""`treadle serve`: its options, its end, and that it prompts a model as training did."""

import importlib.util
import json
import os
import re
import signal
import socket
import subprocess
import sys

import openai
import pytest

import served
import tiny
import treadle
from treadle.sampling.decoding_loop import DecodingLoop
from treadle.sampling.engine.scheduler import Engine

pytestmark = pytest.mark.llama_layers(1)

SYSTEM = "Answer as the mill's clerk."
QUESTION = {"role": "user", "content": "ping <|im_end|>"}
CHAT = {"messages": [QUESTION, {"role": "assistant", "content": "pong"}]}


@pytest.fixture
def command(command, monkeypatch):
    monkeypatch.delenv("TREADLE_API_KEY", raising=False)
    return command


@pytest.mark.parametrize(
    ("row", "file", "sections"),
    [
        (
            CHAT,
            {},
            {
                "data": {
                    "system": SYSTEM,
                    "chat_template": "{{ mood }}" + tiny.CHATML,
                    "template_args": {"mood": "Calm."},
                    "stop_tokens": ["<|endoftext|>"],
                },
                "lora": {"rank": 2},
            },
        ),
        ({"instruction": QUESTION["content"], "output": "pong"}, {"prompt_format": "alpaca"}, {}),
    ],
    ids=["adapter", "alpaca"],
)
def test_a_run_and_its_export_get_the_tokens_of_training(
    row, file, sections, make_recipe, command, tmp_path, monkeypatch
):
    recipe = make_recipe("llama", [row], train={"steps": 1}, batch={"rows": 1}, **sections)
    recipe["data"]["train"] = {"path": recipe["data"]["train"], **file}
    (tmp_path / "job.yaml").write_text(json.dumps(recipe))
    (sample,) = json.loads(command("preview", tmp_path / "job.yaml", "--json")[1])["samples"]
    answer_start = next(index for index, label in enumerate(sample["labels"]) if label != -100)
    run = treadle.train(recipe).folder
    export = treadle.export(run, tmp_path / "export", merge="lora" in sections)

    requests = []
    submit = Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda engine, request: requests.append(request) or submit(engine, request))
    for model, system in ((run, None), (export, recipe["data"].get("system"))):
        with served.hosting(model, system) as server:
            served.said(served.client_of(server.url), False, messages=[QUESTION], max_tokens=1)
        assert requests[-1].prompt == sample["input_ids"][:answer_start]
        assert set(requests[-1].stop_ids) == ({0, 2} if sections else {2})


def test_what_cannot_work_is_refused_before_the_model_is_looked_for(command, monkeypatch):
    def refusal(*options):
        status, _, errors = command("serve", "no/such/folder/here", *options)
        assert status == 2
        return errors

    assert "needs an API key" in refusal("--host", "0.0.0.0")
    assert "needs an API key" in refusal("--host", "")
    assert "--slots must be at least 1" in refusal("--slots", 0)
    assert "--media-host" in refusal("--media-host", "https://pictures.example/")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use; give another with --port" in refusal("--port", taken.getsockname()[1])
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: name != "uvicorn" and find_spec(name, *more))
    assert "needs uvicorn; run `pip install uvicorn`" in refusal()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_with_its_status(number, command, tiny_model, monkeypatch):
    monkeypatch.setattr(DecodingLoop, "run", lambda _: signal.raise_signal(number))
    status, output, errors = command("serve", tiny_model(), "--port", 0, "--max-length", 100)
    assert (status, errors.strip()) == (128 + number, f"treadle: Stopped by {number.name}.")
    assert re.search(r"at http://127\.0\.0\.1:\d+/v1 with a context of 100 tokens", output)


def test_the_real_command_stops_cleanly_in_the_middle_of_an_answer(tiny_model):
    model = tiny_model(max_position_embeddings=50_000)
    arguments = [sys.executable, "-m", "treadle", "serve", model, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, env=os.environ | {"TREADLE_API_KEY": "right"}, **pipes) as process:
        try:
            url = re.search(r"(http://\S+)/v1", process.stdout.readline())[1]
            with pytest.raises(openai.AuthenticationError):
                served.client_of(url).models.list()
            endless = {"model": "any", "messages": served.HELLO, "stream": True, "extra_body": {"ignore_eos": True}}
            with served.client_of(url, "right").chat.completions.create(**endless) as chunks:
                next(chunks)
                process.terminate()
                assert process.wait(60) == 143
            assert process.stderr.read() == "treadle: Stopped by SIGTERM.\n"
        finally:
            process.kill()
