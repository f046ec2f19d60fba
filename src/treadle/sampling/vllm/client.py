"""A vLLM server as the sampler. `docs/vllm.md` says how to start one."""

import contextlib
import itertools
import math
import secrets
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from treadle.models.lora.adapters import adapted_ends
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError, TreadleError
from treadle.runtime.terminal import printable
from treadle.runtime.threads import in_thread
from treadle.sampling.sampler import Completion, Request, RequestFailed, SamplerLost, SamplingParams, resolve
from treadle.sampling.vllm.completions import read_completions, request_body
from treadle.sampling.vllm.served_model import differing_tensor, is_quantised
from treadle.sampling.vllm.server import COMPLETIONS, ErrorStatus, Server
from treadle.sampling.vllm.weight_sync import needs_unquantised_server, write_adapter, write_weights

# What the server must be started with to have each route.
FLAGS = {
    "/v1/load_lora_adapter": "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, or set sampler.adapters: false",
    "/pause?mode=keep": "VLLM_SERVER_DEV_MODE=1",
}


class VllmSampler:
    """A `SyncedSampler` on a vLLM server, which reads new weights from a folder that both can see."""

    def __init__(
        self, recipe: Recipe, source: SourceModel, folder: Path, params: SamplingParams, max_length: int
    ) -> None:
        """Check that the server can serve requests with `params`, of up to `max_length` tokens. No weight is read."""
        self.recipe = recipe
        self.source = source
        settings = recipe.sampler
        self.server = Server(str(settings.url), settings.timeout)
        self.name = f"treadle-{secrets.token_hex(4)}"  # the server caches by name and path, so neither is used twice
        self.adapters = recipe.lora is not None and settings.adapters
        self._parent = Path(settings.weights_dir or folder)
        self._folder: Path | None = None  # made in `_parent` for the first transfer
        self._lock = threading.Lock()
        self._in_flight = Counter[str]()  # requests, by the name of the model or adapter that serves them
        self._loads = 0
        if source.pieces is None and not self.adapters:
            raise InputError("sampler.url: treadle cannot write this model's tensors as vLLM reads them; use lora")
        if recipe.lora and (ends := adapted_ends(source.architecture, recipe.lora)):
            raise InputError(f"sampler.url: treadle cannot send vLLM an adapter on {min(ends)}; remove either")
        if self.adapters and (reason := source.adaptation.beyond_plain_lora):
            raise InputError(
                f"sampler.adapters: vLLM takes only plain adapters, and {reason}; set sampler.adapters: false"
            )
        try:
            models = self.server.call("/v1/models", timeout=10)["data"]
            served = next(model for model in models if not model.get("parent"))
            self.base = served["id"]
            self.model = self.base
            self._check_files(str(served.get("root") or self.base))
            self._check_length(served.get("max_model_len") or math.inf, max_length)
            self._check_log_probs(params)
        except (RequestFailed, SamplerLost) as error:
            raise InputError(f"sampler.url: no usable vLLM server at {self.server.url}: {error}") from None
        except (LookupError, TypeError, AttributeError, StopIteration):
            raise InputError(f"sampler.url: {self.server.url} does not answer as vLLM does") from None

    def _check_files(self, root: str) -> None:
        """Refuse a server with other base weights than the source model's, if adapters are to go on them.

        Whole weights of a quantised model are sent decoded, so the server must then hold it unquantised.
        """
        name = self.recipe.model.name
        if not self.adapters and needs_unquantised_server(self.source) and (root == name or is_quantised(root)):
            raise InputError(
                f"sampler.url: the server holds {printable(root)} quantised, and so cannot take whole trained weights. "
                f"Write a decoded copy with `treadle export {self.source.folder} --out DIR` and start it with "
                "`vllm serve DIR`, or use lora with sampler.adapters"
            )
        if self.source.untied and root == name:
            raise InputError(
                f"sampler.url: the server holds {printable(root)} with its head tied to its embedding, and this run's "
                "adapter has trained the two apart. Serve a merged copy of the adapter, or remove sampler.url"
            )
        if self.adapters and root != name and (tensor := differing_tensor(root, self.source)):
            raise InputError(
                f"sampler.url: the server does not serve this recipe's model: it has loaded {printable(root)}, "
                f"whose {tensor} differs. Start it again with `vllm serve {name}`."
            )

    def _check_length(self, served: float, needed: int) -> None:
        if served < needed:
            raise InputError(f"sampler.url: the server takes {served} tokens; start it with --max-model-len {needed}")

    def _check_log_probs(self, params: SamplingParams) -> None:
        """Refuse a server whose log-probabilities would not be those after the temperature and before any filter."""
        if params.temperature == 1 and not params.filters:
            return  # its raw and processed modes agree
        # With one token left by the filter, a processed log-probability is 0.
        body = {"model": self.base, "prompt": [1, 2, 3], "max_tokens": 4, "top_k": 1, "logprobs": 0, "ignore_eos": True}
        processed = not any(self.server.call(COMPLETIONS, body)["choices"][0]["logprobs"]["token_logprobs"])
        if params.filters and (processed or params.temperature != 1):
            raise InputError(
                f"objective.{params.filters[0]}: vLLM reports the log-probabilities from before a filter only at "
                "objective.temperature: 1, and with --logprobs-mode raw_logprobs"
            )
        if params.temperature != 1 and not processed:
            raise InputError(
                "objective.temperature: the server's log-probabilities ignore it; start it with "
                "--logprobs-mode processed_logprobs"
            )

    def submit(self, request: Request, is_check: bool = False) -> Future[list[Completion]]:
        """Send a request from a thread of its own. `is_check` marks it as treadle's own check in the server's log."""
        future: Future[list[Completion]] = Future()
        with self._lock:
            self._in_flight[self.model] += 1
            in_thread(self._run, future, request, self.model, is_check)
        return future

    def step(self) -> bool:
        return False

    def _run(self, future: Future[list[Completion]], request: Request, model: str, is_check: bool) -> None:
        try:
            completions = self._sample(future, request, model, is_check)
        except Exception as error:
            if future.set_running_or_notify_cancel():
                future.set_exception(error)
        else:
            resolve(future, completions)

    def _sample(
        self, future: Future[list[Completion]], request: Request, model: str, is_check: bool
    ) -> list[Completion]:
        body = request_body(request, model)
        if is_check:
            body["request_id"] = f"treadle-check-{secrets.token_hex(8)}"
        try:
            # vLLM aborts a request whose connection closes.
            with contextlib.closing(self.server.stream_completions(body)) as stream:
                events = itertools.takewhile(lambda _: not future.cancelled(), stream)
                return read_completions(events, request, self.source.config.get_text_config().vocab_size)
        except RequestFailed as error:
            if isinstance(error, ErrorStatus) and error.status == 404:  # it has restarted, and lost the adapter
                raise SamplerLost(str(error)) from None
            if not future.cancelled():
                self.server.check_health()
            raise
        finally:
            with self._lock:
                self._in_flight[model] -= 1

    def load(self, chunks: Iterable[Mapping[str, Tensor]], version: int) -> None:
        self._loads += 1
        name = f"{self.name}-{version}-{self._loads}"
        write = write_adapter if self.adapters else write_weights
        try:
            folder = self._own_folder() / name
            folder.mkdir()
            write(folder, chunks, self.source, self.recipe)
        except (OSError, SafetensorError) as error:
            raise TreadleError(f"sampler.weights_dir: cannot write to {self._parent}: {error}") from None
        try:
            self.server.wait_until_healthy()
            if self.adapters:
                self._load_adapter(name, folder)
            else:
                self._load_weights(folder)
        except RequestFailed as error:
            if isinstance(error, ErrorStatus) and error.status == 404 and error.route in FLAGS and self._loads == 1:
                raise InputError(f"sampler.url: {error}. Start the server with {FLAGS[error.route]}") from None
            raise SamplerLost(f"the weights did not arrive: {error}") from None
        finally:
            if self.model != name:
                shutil.rmtree(folder, ignore_errors=True)

    def _load_adapter(self, name: str, folder: Path) -> None:
        self.server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
        with self._lock:
            self.model = name
            self._in_flight[name] = 0
            idle = [other for other, requests in self._in_flight.items() if other != name and not requests]
        self._unload(idle)

    def _load_weights(self, folder: Path) -> None:
        self.server.call("/pause?mode=keep", {})  # it also clears the prefix cache
        self.server.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        self.server.call("/resume", {})  # never after a failure, when the next token would kill the server

    def _own_folder(self) -> Path:
        """Return a folder that nobody else has written in, so that all of it may be deleted."""
        if self._folder is None:
            self._parent.mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix=".treadle-weights-", dir=self._parent))
            with contextlib.suppress(OSError):  # the server may run as another user, who can read the parent
                self._folder.chmod(self._parent.stat().st_mode & 0o2755 | 0o700)
        return self._folder

    def _unload(self, names: Iterable[str]) -> None:
        """Remove adapters from the server, and delete their folders."""
        for name in names:
            if name == self.base:
                continue
            with self._lock:
                del self._in_flight[name]
            with contextlib.suppress(RequestFailed, SamplerLost):
                self.server.call("/v1/unload_lora_adapter", {"lora_name": name}, min(10, self.server.timeout))
            shutil.rmtree(self._own_folder() / name, ignore_errors=True)

    def close(self) -> None:
        with self._lock:
            names = list(self._in_flight)
        self._unload(names)
        self.server.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
