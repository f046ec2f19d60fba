"""The HTTP calls to a vLLM server, with their failures as the sampler's two errors."""

import json
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx2

from treadle.runtime.errors import InputError, first_line
from treadle.runtime.terminal import printable
from treadle.runtime.threads import in_thread
from treadle.sampling.sampler import RequestFailed, SamplerLost

T = TypeVar("T")

COMPLETIONS = "/v1/completions"


class ErrorStatus(RequestFailed):
    """The server answered with a status other than success."""

    def __init__(self, route: str, status: int, body: str) -> None:
        super().__init__(f"{route} answered {status}: {printable(body[:300])}")
        self.route = route
        self.status = status


def _api_key() -> str:
    """Return VLLM_API_KEY, which may be empty. It is checked here, because httpx2's error would quote it."""
    key = os.environ.get("VLLM_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError("VLLM_API_KEY: use a key of printable ASCII characters, here and on the server")
    return key


class Server:
    """A vLLM server's routes. `timeout` is the default number of seconds for which a call may be silent."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._parts = urlsplit(self._url)
        self.name = self._parts.netloc  # all of the address that may be shown, since a path may hold a key
        self.model = ""  # the name of its base model, once that is known
        self.timeout = timeout
        self.short_timeout = min(10, timeout)  # for a call that takes no work
        self.restarts = 0
        self._key = _api_key()
        self._client = httpx2.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            # The key goes to this server alone: not to a proxy, and not to where a redirect points.
            trust_env=False,
            follow_redirects=False,
            verify=ssl.create_default_context(),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self._last_token = time.monotonic()  # of any request
        self._probe_lock = threading.Lock()
        self._processed: bool | None = None

    def call(self, route: str, body: Any = None, timeout: float | None = None) -> Any:
        """Return a route's JSON answer, or None if it answers in plain text. Without a body the call is a GET."""
        with self._response(route, body, timeout or self.timeout) as response:
            content = response.read()
        with suppress(ValueError):
            return json.loads(content)

    def stream_completions(self, body: Any) -> Generator[str, None, None]:
        """Yield the data of each server-sent event as it arrives."""
        with self._response(COMPLETIONS, body, self.timeout) as response:
            response.headers["Content-Type"] = "text/event-stream"  # a gateway may have changed it
            for event in httpx2.EventSource(response, max_event_size=None):  # the first echoes the prompt's token ids
                self._last_token = time.monotonic()
                yield event.data

    @contextmanager
    def _response(self, route: str, body: Any, timeout: float) -> Iterator[httpx2.Response]:
        method = "GET" if body is None else "POST"
        try:
            with self._client.stream(method, self._url + route, json=body, timeout=timeout) as response:
                if not response.is_success:
                    raise ErrorStatus(route, response.status_code, self._redacted(next(response.iter_text(4096), "")))
                yield response
        except httpx2.TimeoutException:
            all_silent = time.monotonic() - self._last_token >= 0.9 * timeout
            failure = SamplerLost if all_silent else RequestFailed
            raise failure(f"{route} was silent for {timeout:g} seconds") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise SamplerLost(f"{route}: {self._redacted(first_line(error))}") from None

    def _redacted(self, text: str) -> str:
        """Return the text without the key and the address's path, which a gateway's error page may repeat."""
        for secret in filter(None, (self._key, self._parts.path, self._parts.query)):
            text = text.replace(secret, "[hidden]")
        return text

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Put the server's name before the message of a failure."""
        try:
            yield
        except (RequestFailed, SamplerLost) as error:
            error.args = (f"{self.name}: {error}",)
            raise

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raise RequestFailed for an answer that lacks a part, or has one of another type."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
            raise RequestFailed("it does not answer as vLLM does") from None

    def models(self) -> list[dict[str, Any]]:
        """Return the records of its base model and its adapters."""
        with self.reading():
            return [dict(model) for model in self.call("/v1/models", timeout=self.short_timeout)["data"]]

    def workers(self) -> int:
        """Return the number of its workers, over tensor, pipeline and data parallelism."""
        with self.reading():
            return int(self.call("/get_world_size")["world_size"])

    def info(self) -> Any:
        """Return its configuration and environment."""
        return self.call("/server_info?config_format=json")

    def transfer_backend(self) -> str | None:
        """Return the back end in its --weight-transfer-config, if it has one."""
        with self.reading():
            return (self.info()["vllm_config"]["weight_transfer_config"] or {}).get("backend")

    def has_processed_log_probs(self) -> bool:
        """Return whether its log-probabilities come after the temperature and the filters. The first call samples."""
        # With one token left by the filter, a processed log-probability is 0.
        body = {
            "model": self.model,
            "prompt": [1, 2, 3],
            "max_tokens": 4,
            "top_k": 1,
            "logprobs": 0,
            "ignore_eos": True,
        }
        with self._probe_lock, self.reading():
            if self._processed is None:
                answer = self.call(COMPLETIONS, body | {"temperature": 1})
                self._processed = not any(answer["choices"][0]["logprobs"]["token_logprobs"])
            return self._processed

    def note_restart(self) -> None:
        """Forget what is known of the server's process, which may have other flags now."""
        self.restarts += 1
        self._processed = None

    def is_paused(self) -> bool:
        try:
            with self.reading():
                return bool(self.call("/is_paused")["is_paused"])
        except ErrorStatus as error:
            if error.status != 404:
                raise
            raise InputError(
                f"sampler.url: {self.name}: {error}. Start the server with VLLM_SERVER_DEV_MODE=1"
            ) from None

    def pause(self) -> bool:
        """Freeze its requests and clear its prefix cache. Return whether a broken transfer had left it paused."""
        was_paused = self.is_paused()
        self.call("/pause?mode=keep", {})
        return was_paused

    def end_broken_update(self) -> None:
        """Finish the update that its transfer engine may be in the middle of. It stays paused, with mixed weights.

        vLLM starts no update while one is open. One that has failed is closed, but leaves layers half counted, which
        the next would take for whole too early. Only finishing an update resets them.
        """
        try:
            self.call("/finish_weight_update", {})
        except ErrorStatus:
            self.call("/start_weight_update", {})
            with suppress(ErrorStatus):  # vLLM 0.36 ends an update that lacks weights with an error
                self.call("/finish_weight_update", {})

    def resume(self) -> None:
        """Go on sampling. Never call this after a failed update: the weights are mixed, or the server would die."""
        self.call("/resume", {})

    def weights_label(self) -> str:
        """Return what vLLM calls the weight version: any text that a trainer has set since the server started."""
        with self.reading():
            return str(self.call("/weight_info")["weight_version"])

    def set_weights_label(self, label: str) -> None:
        self.call("/update_weight_version", {"new_version": label})

    def local_address(self) -> str:
        """Return this machine's IPv4 address on the way to the server."""
        return self._route()[0]

    def is_on_this_machine(self) -> bool:
        local, remote = self._route()
        return local == remote or remote.startswith("127.")

    def _route(self) -> tuple[str, str]:
        """Return the IPv4 addresses of this machine and of the server."""
        try:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                probe.connect((self._parts.hostname, self._parts.port or 80))  # for UDP this sends nothing
                return probe.getsockname()[0], probe.getpeername()[0]
        except OSError as error:
            raise SamplerLost(f"there is no IPv4 route to it ({first_line(error)})") from None

    def check_health(self) -> None:
        """Raise SamplerLost unless the server says that it is healthy."""
        try:
            self.call("/health", timeout=self.short_timeout)
        except RequestFailed as error:
            raise SamplerLost(str(error)) from None

    def wait_until_healthy(self) -> None:
        """Wait for up to the time-out, since a server that is being restarted takes a minute or two."""
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                return self.check_health()
            except SamplerLost:
                if time.monotonic() > deadline:
                    raise
                time.sleep(min(1, self.timeout / 10))

    def close(self) -> None:
        self._client.close()


def servers_at(urls: Sequence[str], timeout: float) -> list[Server]:
    """Return a server for each address. Those behind one host and port are named by their place in the list too."""
    servers = [Server(url, timeout) for url in urls]
    names = [server.name for server in servers]
    for number, server in enumerate(servers, 1):
        if names.count(server.name) > 1:
            server.name += f" (server {number})"
    return servers


def on_each(servers: Sequence[Server], work: Callable[[Server], T]) -> list[T]:
    """Do the work for all servers at once, and return the results. The first failure is raised when all have ended."""
    return [future.result() for future in _at_once(servers, work)]


def try_each(servers: Sequence[Server], work: Callable[[Server], object]) -> dict[Server, Exception]:
    """Do the work for all servers at once, and return the errors of those that failed."""
    failures: dict[Server, Exception] = {}
    for server, future in zip(servers, _at_once(servers, work), strict=True):
        try:
            future.result()
        except (RequestFailed, SamplerLost) as error:
            failures[server] = error
    return failures


def _at_once(servers: Sequence[Server], work: Callable[[Server], T]) -> list[Future[T]]:
    def run(server: Server) -> T:
        with server.named_in_errors():
            return work(server)

    futures = [in_thread(run, server) for server in servers]
    wait(futures)
    return futures
