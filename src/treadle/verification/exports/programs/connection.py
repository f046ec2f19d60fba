"""JSON calls to a model's server."""

import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx2

from treadle.runtime.errors import TreadleError, first_line
from treadle.runtime.terminal import printable

TIMEOUT = 600.0  # seconds for one call, which may have to load a large model first


class ProgramFailed(TreadleError):
    """The program did not start, or stopped answering."""


class Refused(ProgramFailed):
    """The program is running, but has refused one request."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    """A server's routes. `name` stands for it in messages, since its address or `key` may be secret."""

    def __init__(self, url: str, name: str, key: str = "") -> None:
        self.url = url
        self.name = name
        self._secrets = [secret for secret in (key, urlsplit(url).path) if secret]
        self._client = httpx2.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # The key and the prompts go to this server alone: not to a proxy, and not to where a redirect points.
            trust_env=False,
            follow_redirects=False,
            verify=ssl.create_default_context(),
            limits=httpx2.Limits(max_keepalive_connections=0),
        )

    def call(self, route: str, body: Any = None, timeout: float = TIMEOUT) -> Any:
        """Return a route's JSON answer. Without a body the call is a GET."""
        try:
            response = self._client.request(
                "GET" if body is None else "POST", self.url + route, json=body, timeout=timeout
            )
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise ProgramFailed(f"{self.name} does not answer: {self._redacted(first_line(error))}") from None
        if not response.is_success:
            reason = self._redacted(_reason_of(response))
            raise Refused(f"{route} answered {response.status_code}: {reason}", response.status_code)
        try:
            return response.json()
        except ValueError:
            raise Refused(f"{route} did not answer with JSON", response.status_code) from None

    def _redacted(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return printable(text[:300])


def _reason_of(response: httpx2.Response) -> str:
    """Return the message of an error, which OpenAI's protocol nests and Ollama's does not."""
    with suppress(ValueError, LookupError, TypeError):
        error = response.json()["error"]
        return str(error["message"] if isinstance(error, dict) else error).strip()
    return response.text.strip()
