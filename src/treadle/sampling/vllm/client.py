"""A vLLM server as the sampler. `docs/vllm.md` says how to start one."""

import contextlib
import http.client
import json
import math
import os
import secrets
import shutil
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from treadle.models.weights.source_model import SourceModel
from treadle.recipe.sections.rl import SamplingSettings
from treadle.runtime.background import in_thread
from treadle.runtime.errors import InputError, TreadleError, first_line
from treadle.runtime.terminal import printable
from treadle.sampling.builtin import SamplerConfig
from treadle.sampling.sampler import Completion, Request, RequestFailed, SamplerLost
from treadle.sampling.vllm.served_model import differing_tensor
from treadle.sampling.vllm.weight_sync import write_adapter, write_weights

FLAGS = {
    "/v1/load_lora_adapter": "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, or set sampler.adapters: false",
    "/pause?mode=keep": "VLLM_SERVER_DEV_MODE=1",
}


class _Refused(RequestFailed):
    def __init__(self, route: str, status: int, body: str) -> None:
        super().__init__(f"{route} answered {status}: {printable(body[:300])}")
        self.route = route
        self.status = status


class _Stay(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: Any) -> None:
        """The key goes to the recipe's server alone."""


class VllmSampler:
    def __init__(self, order: SamplerConfig, source: SourceModel, folder: Path) -> None:
        """Checks the server, so it is made before any weight is read."""
        self.order = order
        self.source = source
        self.settings = order.recipe.sampler
        self.url = str(self.settings.url).rstrip("/").removesuffix("/v1")
        self.name = f"treadle-{secrets.token_hex(4)}"  # the server caches by name and path, so neither is used twice
        self._parent = Path(self.settings.weights_dir or folder)
        self._folder: Path | None = None  # made in `_parent` for the first transfer
        self.adapters = order.recipe.lora is not None and self.settings.adapters
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _Stay)
        self._lock = threading.Lock()
        self._users = Counter[str]()
        self._loads = 0
        self._heard = time.monotonic()  # of any completion
        if source.pieces is None and not self.adapters:
            raise InputError("sampler.url: treadle cannot write this model's tensors as vLLM reads them; use lora")
        if self.adapters and (why := source.adaptation.beyond_plain_lora):
            raise InputError(
                f"sampler.adapters: vLLM takes only plain adapters, and {why}; set sampler.adapters: false"
            )
        try:
            served = next(model for model in self._call("/v1/models", timeout=10)["data"] if not model.get("parent"))
            self.base = self.model = served["id"]
            self._check_files(str(served.get("root") or self.base))
            self._check(served.get("max_model_len") or math.inf)
        except (RequestFailed, SamplerLost) as error:
            raise InputError(f"sampler.url: no usable vLLM server at {self.url}: {error}") from None
        except (LookupError, TypeError, AttributeError, StopIteration):
            raise InputError(f"sampler.url: {self.url} does not answer as vLLM does") from None

    def _check_files(self, root: str) -> None:
        """Adapters go on the server's own weights, so those must be the source model's."""
        name = self.order.recipe.model.name
        if self.adapters and root != name and (tensor := differing_tensor(root, self.source)):
            raise InputError(
                f"sampler.url: the server does not serve this recipe's model: it has loaded {printable(root)}, "
                f"whose {tensor} differs. Start it again with `vllm serve {name}`."
            )

    def _check(self, context: float) -> None:
        if context < self.order.length:
            raise InputError(
                f"sampler.url: the server takes {context} tokens; start it with --max-model-len {self.order.length}"
            )
        settings = self.order.settings
        if settings.temperature == 1 and not settings.filters:
            return  # the two modes agree
        # With one token left by the filter, a processed log-probability is 0.
        trial = {
            "model": self.base,
            "prompt": [1, 2, 3],
            "max_tokens": 4,
            "top_k": 1,
            "logprobs": 0,
            "ignore_eos": True,
        }
        processed = not any(self._call("/v1/completions", trial)["choices"][0]["logprobs"]["token_logprobs"])
        if settings.filters and (processed or settings.temperature != 1):
            raise InputError(
                f"objective.{settings.filters[0]}: vLLM reports the log-probabilities from before a filter only at "
                "objective.temperature: 1, and with --logprobs-mode raw_logprobs"
            )
        if settings.temperature != 1 and not processed:
            raise InputError(
                "objective.temperature: the server's log-probabilities ignore it; start it with "
                "--logprobs-mode processed_logprobs"
            )

    def submit(self, request: Request, is_check: bool = False) -> Future[list[Completion]]:
        """A check is marked as such, for whoever reads the server's log."""
        with self._lock:
            self._users[self.model] += 1
            return in_thread(self._sample, request, self.model, is_check)

    def work(self) -> bool:
        return False

    def _sample(self, request: Request, model: str, is_check: bool) -> list[Completion]:
        body = {
            **{"model": model, "prompt": list(request.prompt), "n": request.count, "max_tokens": request.max_tokens},
            **{"seed": request.seed, "stop_token_ids": self.order.stops, "logprobs": 0, "return_token_ids": True},
            # All of them, or the server would take its own from the model's generation_config.json.
            **self.order.settings.model_dump(include=set(SamplingSettings.model_fields)),
            "stream": True,  # otherwise one NaN fails the whole request, and a long one looks like silence
        }
        if is_check:
            body["request_id"] = f"treadle-check-{secrets.token_hex(8)}"
        try:
            return self._collect(self._lines("/v1/completions", body, self.settings.timeout), request)
        except RequestFailed as error:
            if isinstance(error, _Refused) and error.status == 404:  # it has restarted, and lost the adapter
                raise SamplerLost(str(error)) from None
            self._call_health()
            raise
        finally:
            with self._lock:
                self._users[model] -= 1

    def _call_health(self) -> None:
        try:
            self._call("/health", timeout=min(10, self.settings.timeout))
        except RequestFailed as error:
            raise SamplerLost(str(error)) from None

    def _collect(self, lines: Iterable[bytes], request: Request) -> list[Completion]:
        completions = [Completion() for _ in range(request.count)]
        reasons = dict[int, Any]()
        try:
            for line in lines:
                if not line.startswith(b"data: {"):
                    continue
                if "error" in (event := json.loads(line[6:])):
                    raise RequestFailed(f"the server says: {printable(str(event['error'])[:300])}")
                for choice in event["choices"]:
                    tokens = choice["token_ids"] or []
                    given = (choice.get("logprobs") or {}).get("token_logprobs") or []
                    completion = completions[choice["index"]]
                    completion.tokens += tokens
                    completion.log_probs += map(_log_prob, given if len(given) == len(tokens) else [None] * len(tokens))
                    reasons[choice["index"]] = choice.get("finish_reason") or reasons.get(choice["index"])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RequestFailed(f"its answer cannot be read ({type(error).__name__}: {first_line(error)})") from None
        vocabulary = self.source.config.get_text_config().vocab_size
        for index, completion in enumerate(completions):
            completion.truncated = reasons.get(index) == "length"
            if reasons.get(index) not in ("stop", "length"):
                raise RequestFailed(f"a completion ended with the reason {reasons.get(index)!r}")
            known = all(type(token) is int and 0 <= token < vocabulary for token in completion.tokens)
            if not known or not 0 < len(completion.tokens) <= request.max_tokens:
                raise RequestFailed("a completion has too few or too many tokens, or ids that this model lacks")
        return completions

    def load(self, chunks: Iterable[Mapping[str, Tensor]], version: int) -> None:
        self._loads += 1
        name = f"{self.name}-{version}-{self._loads}"
        try:
            folder = self._own_folder() / name
            folder.mkdir()
            (write_adapter if self.adapters else write_weights)(folder, chunks, self.source, self.order.recipe)
        except (OSError, SafetensorError) as error:
            raise TreadleError(f"sampler.weights_dir: cannot write to {self._parent}: {error}") from None
        try:
            self._await_health()
            if self.adapters:
                self._call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
                with self._lock:
                    self.model = name
                    self._users[name] = 0
                self._unload(keep=name)
            else:
                self._call("/pause?mode=keep", {})  # it also clears the prefix cache
                self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
                self._call("/resume", {})  # never after a failure, when the next token would kill the server
        except RequestFailed as error:
            if isinstance(error, _Refused) and error.status == 404 and error.route in FLAGS and self._loads == 1:
                raise InputError(f"sampler.url: {error}. Start the server with {FLAGS[error.route]}") from None
            raise SamplerLost(f"the weights did not arrive: {error}") from None
        finally:
            if self.model != name:
                shutil.rmtree(folder, ignore_errors=True)

    def _own_folder(self) -> Path:
        """Return a folder that nobody else has written in, so that all of it may be deleted."""
        if self._folder is None:
            self._parent.mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix=".treadle-weights-", dir=self._parent))
            with contextlib.suppress(OSError):  # the server may run as another user, who can read the parent
                self._folder.chmod(self._parent.stat().st_mode & 0o2755 | 0o700)
        return self._folder

    def _await_health(self) -> None:
        """A server that is being restarted takes a minute or two."""
        deadline = time.monotonic() + self.settings.timeout
        while True:
            try:
                return self._call_health()
            except SamplerLost:
                if time.monotonic() > deadline:
                    raise
                time.sleep(min(1, self.settings.timeout / 10))

    def _unload(self, keep: str | None) -> None:
        with self._lock:
            idle = [
                name for name, users in self._users.items() if name not in (keep, self.base) and not (keep and users)
            ]
            for name in idle:
                del self._users[name]
        for name in idle:
            with contextlib.suppress(RequestFailed, SamplerLost):
                self._call("/v1/unload_lora_adapter", {"lora_name": name}, timeout=min(10, self.settings.timeout))
            shutil.rmtree(self._own_folder() / name, ignore_errors=True)

    def close(self) -> None:
        self._unload(keep=None)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _call(self, route: str, body: Any = None, timeout: float | None = None) -> Any:
        text = b"".join(self._lines(route, body, timeout or self.settings.timeout))
        with contextlib.suppress(ValueError):  # some routes answer in plain text
            return json.loads(text)

    def _lines(self, route: str, body: Any, timeout: float) -> Iterable[bytes]:
        key = os.environ.get("VLLM_API_KEY")
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        request = urllib.request.Request(self.url + route, None if body is None else json.dumps(body).encode(), headers)
        try:
            with self._opener.open(request, timeout=timeout) as response:
                for line in response:
                    self._heard = time.monotonic() if route == "/v1/completions" else self._heard
                    yield line
        except urllib.error.HTTPError as error:
            with error:
                raise _Refused(route, error.code, error.read(4096).decode(errors="replace")) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            if not isinstance(reason, TimeoutError):
                raise SamplerLost(f"{route}: {first_line(reason)}") from None
            silent = time.monotonic() - self._heard >= 0.9 * timeout  # for the other requests too
            raise (SamplerLost if silent else RequestFailed)(f"{route} was silent for {timeout:g} seconds") from None


def _log_prob(value: Any) -> float:
    """vLLM writes NaN as null, and minus infinity as -9999."""
    return float(value) if isinstance(value, int | float) and -9999 < value < math.inf else math.nan
