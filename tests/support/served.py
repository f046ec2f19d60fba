"""A server on a free loopback port, and a stand-in for its sampler that says what a test tells it to."""

import asyncio
import contextlib
import importlib.util
import json
import re
import time
from pathlib import Path

import httpx2
import openai
import transformers

import tiny
from treadle.api.open_model import open_model
from treadle.data.chat.encoder import Encoder
from treadle.data.formats.prompting import Prompting
from treadle.runtime import event_loop
from treadle.runtime.threads import in_thread
from treadle.sampling.sampler import Completion
from treadle.serving.app import create_app
from treadle.serving.local import local_server
from treadle.serving.options import ServerOptions
from treadle.serving.served_model import ServedModel
from treadle.serving.server import Server, listen

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SPECIAL = re.compile(r"<[|\uff5c][^<>\s]+[|\uff5c]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]")
END = 2  # the tiny tokenizer's <|im_end|>
HELLO = [{"role": "user", "content": "Hello."}]


def model_with(template="qwen2_5", max_length=4096, **options):
    """A `ServedModel` with the tiny tokenizer, under one of the real templates that trl ships."""
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(tokenizer.chat_template))), special_tokens=True)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=END)
    nowhere = TEMPLATES / "nowhere"
    encoder = Encoder.for_inference(
        tokenizer, nowhere, config, Prompting(), weights_folder=nowhere, trust_remote_code=False
    )
    return ServedModel(encoder, max_length, **options)


class Script:
    """A `submit` whose completions are a given text, a token at a time. While `held`, it stops before the last."""

    def __init__(self, model, text="Hi."):
        self.tokenizer = model.encoder.tokenizer
        self.text = text
        self.held = False
        self.requests = []
        self.running = 0

    async def __call__(self, request):
        self.requests.append(request)
        self.running += 1
        try:
            return [await self._complete(request, index) for index in range(request.count)]
        finally:
            self.running -= 1

    async def _complete(self, request, index):
        if isinstance(self.text, Exception):
            raise self.text
        completion = Completion()
        tokens = [*self.tokenizer.encode(self.text, add_special_tokens=False), END][: request.max_tokens]
        for token in tokens:
            completion.tokens.append(token)
            completion.log_probs.append(-1.0)
            if request.on_tokens:
                request.on_tokens(index, completion)
                for _ in range(8):  # enough turns of the loop for a stream that does not pause to read it
                    await asyncio.sleep(0)
        while self.held:
            await asyncio.sleep(0.01)
        completion.truncated = tokens[-1] != END
        return completion


@contextlib.contextmanager
def serving(find, api_key=None):
    """Yield the address of a server. `find` is a handler, or the function that finds one by its prefix."""
    app = create_app(find if callable(find) else {"": find}.get, api_key)
    server = event_loop.submit(Server.start(app, listen("127.0.0.1", 0))).result()
    try:
        yield server.url
    finally:
        event_loop.submit(server.close()).result()


@contextlib.contextmanager
def hosting(model, system=None, **options):
    """Yield a `LocalServer` of a real model in fp32, which decodes in a thread."""
    with (
        open_model(str(model), False, system=system, device="cpu", precision="fp32") as loaded,
        local_server(loaded, "tiny", listen("127.0.0.1", 0), ServerOptions(**{"cache_mb": 64} | options)) as server,
    ):
        decoding = in_thread(server.decoding.run)
        try:
            yield server
        finally:
            server.decoding.stop()
            decoding.result()


HTTP = httpx2.Client(trust_env=False, timeout=300)  # one for all, since each loads the certificates


def client_of(url, api_key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0, http_client=HTTP)


def said(client, stream, **settings):
    """Return a chat answer's reasoning, content, calls and finish reason, whether it is streamed or not."""
    reply = client.chat.completions.create(**{"model": "any", "messages": HELLO} | settings, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices[:1]
    pieces = [choice.delta if stream else choice.message for choice in choices]
    calls = [call.function for piece in pieces for call in piece.tool_calls or ()]
    return (
        "".join(getattr(piece, "reasoning_content", "") for piece in pieces),
        "".join(piece.content or "" for piece in pieces),
        [(call.name, json.loads(call.arguments)) for call in calls],
        choices[-1].finish_reason,
    )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
