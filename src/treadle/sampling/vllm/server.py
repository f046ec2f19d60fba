"""The HTTP calls to a vLLM server, with their failures as the sampler's two errors."""

import json
import os
import ssl
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2

from treadle.runtime.errors import InputError, first_line
from treadle.runtime.terminal import printable
from treadle.sampling.sampler import RequestFailed, SamplerLost

COMPLETIONS = "/v1/completions"


class ErrorStatus(RequestFailed):
    """The server answered with a status other than success."""

    def __init__(self, route: str, status: int, body: str) -> None:
        super().__init__(f"{route} answered {status}: {printable(body[:300])}")
        self.route = route
        self.status = status


def _authorization() -> dict[str, str]:
    """Return the header for VLLM_API_KEY, if it is set. It is checked here, because httpx2's error would quote it."""
    key = os.environ.get("VLLM_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError("VLLM_API_KEY: use a key of printable ASCII characters, here and on the server")
    return {"Authorization": f"Bearer {key}"} if key else {}


class Server:
    """A vLLM server's routes. `timeout` is the default number of seconds for which a call may be silent."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.timeout = timeout
        self._client = httpx2.Client(
            headers=_authorization(),
            # The key goes to this server alone: not to a proxy, and not to where a redirect points.
            trust_env=False,
            follow_redirects=False,
            verify=ssl.create_default_context(),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self._last_token = time.monotonic()  # of any request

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
            with self._client.stream(method, self.url + route, json=body, timeout=timeout) as response:
                if not response.is_success:
                    raise ErrorStatus(route, response.status_code, next(response.iter_text(4096), ""))
                yield response
        except httpx2.TimeoutException:
            all_silent = time.monotonic() - self._last_token >= 0.9 * timeout
            failure = SamplerLost if all_silent else RequestFailed
            raise failure(f"{route} was silent for {timeout:g} seconds") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise SamplerLost(f"{route}: {first_line(error)}") from None

    def check_health(self) -> None:
        """Raise SamplerLost unless the server says that it is healthy."""
        try:
            self.call("/health", timeout=min(10, self.timeout))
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
