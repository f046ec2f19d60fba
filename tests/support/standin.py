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
import tiny
from vllm_nccl import Refusal

LOADING = threading.Lock()  # transformers changes its own classes while it loads a model
NCCL_ROUTES = (
    *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine"),
    *("/start_weight_update", "/update_weights", "/finish_weight_update"),
)


class Fault(Exception):
    """A status, or `hang`, `drop` (close the connection), `cut` (end a stream early) or `garbage`."""


class Standin:
    """It samples from the model in `folder`, or else plays `script(prompt, seed, max_tokens) -> tokens, log_probs`.

    With `workers` (from `vllm_nccl`) it takes weights over NCCL too. `prefix` is a gateway's path before each route.
    """

    def __init__(
        self,
        folder=None,
        script=None,
        processed=True,
        context=4096,
        root="/on/another/machine",
        workers=None,
        prefix="",
    ):
        self.root, self.workers, self.prefix = root, workers, prefix
        self.folder, self.script, self.processed, self.context = folder, script, processed, context
        self.calls, self.sent, self.faults = [], [], lambda route, body: None
        self.lock, self.running, self.closing = threading.Lock(), threading.Event(), threading.Event()
        self.restart()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"standin": self}))
        self.name = f"127.0.0.1:{self.server.server_port}"
        self.url = f"http://{self.name}{prefix}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.server.shutdown()
        self.server.server_close()

    def restart(self):
        self.models, self.mixed = {"policy": self.folder and self._base()}, False
        self.label = "default"
        if self.workers:
            self.workers.restart()
        self.running.set()

    def _base(self):
        with LOADING:
            model = plain.load(self.folder)
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())  # as vLLM does on a CPU
        return model

    def count(self, route):
        return sum(called == route for called, _ in self.calls)

    def answer(self, route, body):
        if route == "/v1/models":
            base = {"id": "policy", "max_model_len": self.context, "parent": None, "root": str(self.root)}
            return {"data": [base, *({"id": name, "parent": "policy"} for name in self.models if name != "policy")]}
        if route in (facts := self._facts()):
            return facts[route]
        if route in ("/pause?mode=keep", "/resume"):
            assert route != "/resume" or not (self.mixed or (self.workers and self.workers.active))
            self.running.set() if route == "/resume" else self.running.clear()
        elif route == "/update_weight_version":
            self.label = body["new_version"]
        elif route == "/collective_rpc":
            if self.workers and self.workers.active:
                raise Fault(500)
            files = sorted(Path(body["kwargs"]["weights_path"]).glob("*.safetensors"))
            self.sent = [load_file(file) for file in files]
            if not self.mixed:  # the first reload after a broken one only resets the layers
                self._load({name: tensor for part in self.sent for name, tensor in part.items()})
            self.mixed = False
        elif route in NCCL_ROUTES:
            self._call_workers(route, body)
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
            if body.get("n", 1) > 1 and not body["temperature"]:
                raise Fault(400)
            if "prompt_logprobs" in body:
                return {"choices": [{"prompt_logprobs": self._prompt_log_probs(body)}]}
            return {"choices": [self._choice(body, index) for index in range(body.get("n", 1))]}
        elif route != "/health":
            raise Fault(404)
        return "done"

    def _facts(self):
        workers = self.workers
        config = {
            "weight_transfer_config": workers and {"backend": "nccl"},
            "parallel_config": {
                "data_parallel_external_lb": False,
                "data_parallel_hybrid_lb": False,
                "assigned_physical_gpu_ids": workers and workers.device_ids,
            },
        }
        environment = f"NCCL_DEBUG=WARN\nCUDA_VISIBLE_DEVICES={workers.gpus}\n" if workers else ""
        return {
            "/is_paused": {"is_paused": not self.running.is_set()},
            "/weight_info": {"weight_version": self.label},
            "/version": {"version": workers.version if workers else "0.32.0"},
            "/get_world_size": {"world_size": workers.count if workers else 1},
            "/server_info?config_format=json": {"vllm_config": config, "system_env": {"env_vars": environment}},
        }

    def _load(self, tensors):
        assert not self.running.is_set()
        if self.folder:
            assert tensors.keys() <= self.models["policy"].state_dict().keys()
            self.models["policy"].load_state_dict(tensors, strict=False)

    def _call_workers(self, route, body):
        if not self.workers:
            raise Fault(500)
        assert "engine" in route or not self.running.is_set()
        try:
            loaded = getattr(self.workers, route[1:])(**body)
        except Refusal:
            raise Fault(500) from None
        if route == "/finish_weight_update":
            required = self.models["policy"].state_dict().keys() if self.folder else set()
            if self.workers.version == "0.36.0" and required - loaded.keys():
                raise Fault(500)
            self._load(loaded)
            self.sent = self.workers.chunks
            self.label = body.get("weight_version") or self.label

    def _choice(self, body, index):
        if body.get("top_k") == 1 and "seed" not in body:
            return {"logprobs": {"token_logprobs": [0.0 if self.processed else -0.3]}}
        arguments = body["prompt"], body["seed"] + index, body["max_tokens"]
        if not self.script:
            tokens, log_probs, tops = self._sample(body, *arguments)
        else:  # it has no model, and so no log-probabilities for a check to compare
            tokens, log_probs = ([2], [None]) if _is_check(body) else self.script(*arguments)
            tops = [{}] * len(tokens)
        stop = _stop_reason(tokens, body)
        return {
            "index": index,
            "token_ids": tokens,
            "logprobs": {"token_logprobs": log_probs, "top_logprobs": tops},
            "finish_reason": "length" if stop is None else "stop",
            "stop_reason": stop,
        }

    @torch.no_grad()
    def _sample(self, body, prompt, seed, most):
        """Of the filters it has only the bias and OpenAI's two penalties."""
        tokens, log_probs, tops, generator = [], [], [], torch.Generator().manual_seed(seed)
        while len(tokens) < most and (not tokens or _stop_reason(tokens, body) is None):
            raw = self.models[body["model"]](input_ids=torch.tensor([prompt + tokens])).logits[0, -1]
            logits = raw.clone()
            for token, bias in (body["logit_bias"] or {}).items():
                logits[int(token)] += bias
            for token in set(tokens):
                logits[token] -= body["presence_penalty"] + tokens.count(token) * body["frequency_penalty"]
            tempered = (logits / (body["temperature"] or 1)).log_softmax(-1)
            drawn = torch.multinomial(tempered.exp(), 1, generator=generator)
            tokens.append(int(drawn if body["temperature"] else logits.argmax()))
            reported = tempered if self.processed else raw.log_softmax(-1)
            log_probs.append(float(reported[tokens[-1]]))
            assert body["return_tokens_as_token_ids"]
            top = _with_likeliest(tokens[-1], reported, body["logprobs"])
            tops.append({f"token_id:{token}": value for token, value in top.items()})
        return tokens, log_probs, tops

    @torch.no_grad()
    def _prompt_log_probs(self, body):
        prompt = body["prompt"]
        rows = self.models[body["model"]](input_ids=torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        tops = [_with_likeliest(*pair, body["prompt_logprobs"]) for pair in zip(prompt[1:], rows, strict=True)]
        return [None, *({token: {"logprob": value} for token, value in top.items()} for top in tops)]


def _with_likeliest(chosen, log_probs, count):
    return {token: float(log_probs[token]) for token in [chosen, *log_probs.topk(count).indices.tolist()]}


def _stop_reason(tokens, body):
    if tokens[-1] in body["stop_token_ids"]:
        return tokens[-1]
    if not body["stop"]:
        return None
    text = tiny.tokenizer().decode(tokens, skip_special_tokens=body["skip_special_tokens"])
    return next((string for string in body["stop"] if string in text), None)


def _is_check(body):
    return bool(body) and body.get("request_id", "").startswith("treadle-check")


class _Handler(BaseHTTPRequestHandler):
    error_message_format = "%(explain)s"

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        standin, body = self.standin, json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        assert self.path.startswith(standin.prefix)
        whole_path, self.path = self.path, self.path.removeprefix(standin.prefix)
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
            page = f"{whole_path} {self.headers['Authorization']}"  # a gateway's page may repeat both
            return self.send_error(error.args[0], explain=page) if isinstance(error.args[0], int) else None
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
    last = len(choice["token_ids"]) - 1
    for place, token in enumerate(choice["token_ids"]):
        yield {
            **choice,
            "token_ids": [token],
            "logprobs": {name: [values[place]] for name, values in choice["logprobs"].items()},
            **({} if place == last else {"finish_reason": None, "stop_reason": None}),
        }
