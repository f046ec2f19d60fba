"""A small server that speaks vLLM's protocol on loopback, has its traps, and misbehaves on request."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file

import plain


class Fault(Exception):
    """A status, or `hang`, `drop` (close the connection), `cut` (end a stream early) or `garbage`."""


class Standin:
    """It samples from the model in `folder`, or else plays `script(prompt, seed, max_tokens) -> tokens, log_probs`."""

    def __init__(self, folder=None, script=None, processed=True, context=4096, root="/on/another/machine"):
        self.root = root
        self.folder, self.script, self.processed, self.context = folder, script, processed, context
        self.calls, self.sent, self.faults = [], [], lambda route, body: None
        self.lock, self.running, self.closing = threading.Lock(), threading.Event(), threading.Event()
        self.restart()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"standin": self}))
        self.url = f"http://127.0.0.1:{self.server.server_port}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.server.shutdown()
        self.server.server_close()

    def restart(self):
        self.models, self.mixed = {"policy": self.folder and self._base()}, False
        self.running.set()

    def _base(self):
        model = plain.load(self.folder)
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())  # as vLLM does on a CPU
        return model

    def count(self, route):
        return sum(called == route for called, _ in self.calls)

    def answer(self, route, body):
        if route == "/v1/models":
            return {"data": [{"id": "policy", "max_model_len": self.context, "parent": None, "root": str(self.root)}]}
        if route in ("/pause?mode=keep", "/resume"):
            self.running.set() if route == "/resume" else self.running.clear()
        elif route == "/collective_rpc":
            assert not self.running.is_set()
            files = sorted(Path(body["kwargs"]["weights_path"]).glob("*.safetensors"))
            self.sent = [load_file(file) for file in files]
            self.mixed = False
            if self.folder:
                self.models["policy"].load_state_dict(
                    {k: v for part in self.sent for k, v in part.items()}, strict=False
                )
        elif route == "/v1/load_lora_adapter":
            if body["lora_name"] in self.models:
                raise Fault(400)
            self.sent = [load_file(Path(body["lora_path"], "adapter_model.safetensors"))]
            self.models[body["lora_name"]] = self.folder and PeftModel.from_pretrained(self._base(), body["lora_path"])
        elif route == "/v1/unload_lora_adapter":
            del self.models[body["lora_name"]]
        elif route == "/v1/completions":
            if body["model"] not in self.models:
                raise Fault(404)
            assert not self.mixed
            return {"choices": [self._choice(body, index) for index in range(body.get("n", 1))]}
        elif route != "/health":
            raise Fault(404)
        return "done"

    def _choice(self, body, index):
        if body.get("top_k") == 1 and "seed" not in body:
            return {"logprobs": {"token_logprobs": [0.0 if self.processed else -0.3]}}
        stops = body["stop_token_ids"]
        play = self.script or (lambda *arguments: self._sample(body, *arguments))
        if self.script and _is_check(body):  # it has no model, and so no log-probabilities to compare
            play = _without_log_probs
        tokens, log_probs = play(body["prompt"], body["seed"] + index, body["max_tokens"])
        reason = "stop" if tokens[-1] in stops else "length"
        return {"index": index, "token_ids": tokens, "logprobs": {"token_logprobs": log_probs}, "finish_reason": reason}

    @torch.no_grad()
    def _sample(self, body, prompt, seed, most):
        tokens, log_probs, generator = [], [], torch.Generator().manual_seed(seed)
        while len(tokens) < most and not set(tokens[-1:]) & set(body["stop_token_ids"]):
            logits = self.models[body["model"]](input_ids=torch.tensor([prompt + tokens])).logits[0, -1]
            tempered = (logits / body["temperature"]).log_softmax(-1)
            tokens.append(int(torch.multinomial(tempered.exp(), 1, generator=generator)))
            log_probs.append(float((tempered if self.processed else logits.log_softmax(-1))[tokens[-1]]))
        return tokens, log_probs


def _is_check(body):
    return bool(body) and body.get("request_id", "").startswith("treadle-check")


def _without_log_probs(prompt, seed, most):
    return [2], [None]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        standin, body = self.standin, json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        fault = None
        if not _is_check(body):  # `calls` and `faults` are about the run's own requests
            with standin.lock:
                standin.calls.append((self.path, body))
                fault = standin.faults(self.path, body)
        if self.path == "/v1/completions":
            standin.running.wait(30)
        try:
            if fault and fault not in ("cut", "garbage"):
                raise Fault(fault)
            with standin.lock:
                answer = standin.answer(self.path, body)
        except Fault as error:
            if error.args[0] == "hang":
                standin.closing.wait(60)
            return self.send_error(error.args[0]) if isinstance(error.args[0], int) else None
        text = answer if isinstance(answer, str) else json.dumps(answer)
        streams = body and body.get("stream")
        if streams:
            events = [json.dumps({"choices": [part]}) for choice in answer["choices"] for part in _parts(choice)]
            events = events[:-1] if fault == "cut" else ['{"choices": 7}'] if fault == "garbage" else events
            text = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
        with contextlib.suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
            self.end_headers()
            self.wfile.write(text.encode())

    do_GET = do_POST


def _parts(choice):
    tokens, log_probs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    for place, token in enumerate(tokens):
        reason = choice["finish_reason"] if place == len(tokens) - 1 else None
        yield {
            **choice,
            "token_ids": [token],
            "logprobs": {"token_logprobs": [log_probs[place]]},
            "finish_reason": reason,
        }
