"""Downloads an image, a video or a sound from its URL."""

import functools
import socket
import ssl
import time
import urllib.request
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor

import httpx2

from treadle.data.rows import BadRow
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.terminal import printable, without_userinfo

TIMEOUT = 30  # seconds of a server's silence
WAITS = (0.25, 1, 3)  # seconds before each further attempt
MAX_REDIRECTS = 10
TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}
TRANSIENT_ERRORS = (httpx2.TimeoutException, httpx2.NetworkError, httpx2.RemoteProtocolError, httpx2.ProxyError)


def is_address(value: str) -> bool:
    return value[:8].lower().startswith(("http://", "https://"))


def download(url: str, most: int, hosts: Collection[str] | None = None) -> bytes:
    """Return the body, or its first `most` + 1 bytes if it is longer. A transient failure is retried.

    With `hosts`, no other host is asked, also after a redirect. Each has its port if that is not the usual one.
    """
    remaining = list(WAITS)
    while True:
        try:
            return _get(url, most, hosts)
        except InputError:
            raise
        except Exception as error:  # a malformed URL raises more than httpx2's own errors
            if not remaining or not _is_transient(error):
                name = printable(without_userinfo(url)[:300])
                raise BadRow(f"{name} cannot be fetched: {printable(_describe(error))}") from None
            time.sleep(max(remaining.pop(0), _retry_after(error)))


def any_answers(urls: Iterable[str]) -> bool:
    """Return whether any of these addresses, all of which have failed before, gives its first byte now."""

    def answers(url: str) -> bool:
        try:
            download(url, most=0)
        except BadRow:
            return False
        return True

    with ThreadPoolExecutor(16) as threads:
        found = any(threads.map(answers, urls))
        threads.shutdown(cancel_futures=True)
    return found


def _get(url: str, most: int, hosts: Collection[str] | None) -> bytes:
    """Follow redirects here, because httpx2 would read and decompress the whole body of each."""
    target = httpx2.URL(url)
    for _ in range(MAX_REDIRECTS + 1):
        if hosts is not None and target.netloc.decode() not in hosts:
            raise ValueError(f"the host {target.netloc.decode()} is not allowed")
        with httpx2.stream(
            "GET",
            target,
            headers={"Accept-Encoding": "identity"},
            timeout=TIMEOUT,
            verify=_tls(),
            proxy=_proxy_for(target),
            trust_env=False,
        ) as response:
            if response.next_request is None:
                response.raise_for_status()
                return _read(response, most + 1)
            target = response.next_request.url
    raise httpx2.TooManyRedirects(f"it redirects more than {MAX_REDIRECTS} times")


def _read(response: httpx2.Response, size: int) -> bytes:
    """Return the body's first `size` bytes. They are never decompressed, since they could unpack to any size."""
    body = bytearray()
    for chunk in response.iter_raw():
        body += chunk
        if len(body) >= size:
            break
    return bytes(body[:size])


def _proxy_for(url: httpx2.URL) -> str | None:
    """Return the proxy from HTTP_PROXY, HTTPS_PROXY and NO_PROXY. httpx2 would also fail on a SOCKS ALL_PROXY."""
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    if "://" not in proxy:
        return f"http://{proxy}"
    if not is_address(proxy):
        variable = f"{url.scheme}_proxy"
        raise InputError(
            f"{variable.upper()} (or {variable}): media can be fetched only through an http:// or https:// proxy; "
            f"name one, unset the variable, or add {printable(url.host)} to NO_PROXY"
        )
    return proxy


@functools.cache
def _tls() -> ssl.SSLContext:
    """Load the trusted certificates once, since that can take longer than a download."""
    return ssl.create_default_context()  # httpx2's own fails if SSL_CERT_FILE names no file


def _is_transient(error: Exception) -> bool:
    """Return whether another attempt may succeed. It will not for an unknown host or a bad certificate."""
    if isinstance(error, httpx2.HTTPStatusError):
        return error.response.status_code in TRANSIENT_STATUSES
    cause: BaseException = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
        if isinstance(cause, socket.gaierror):
            return cause.errno == socket.EAI_AGAIN
        if isinstance(cause, ssl.SSLCertVerificationError):
            return False
    return isinstance(error, TRANSIENT_ERRORS)


def _retry_after(error: Exception) -> int:
    """Return the seconds in a Retry-After header, up to the time-out."""
    seconds = error.response.headers.get("Retry-After", "") if isinstance(error, httpx2.HTTPStatusError) else ""
    return min(int(seconds), TIMEOUT) if seconds.isdecimal() else 0


def _describe(error: Exception) -> str:
    if isinstance(error, httpx2.HTTPStatusError):
        return f"HTTP Error {error.response.status_code}: {error.response.reason_phrase}"
    if isinstance(error, httpx2.RemoteProtocolError):
        return f"the download was cut short ({first_line(error)})"
    return first_line(error)
