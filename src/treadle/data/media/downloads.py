"""Fetching an image, a video or a sound from its address."""

import http.client
import socket
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from treadle.data.rows import BadRow, printable
from treadle.runtime.errors import first_line

PATIENCE = 30  # seconds of a server's silence
WAITS = (0.25, 1, 3)  # seconds before each further attempt
PASSING_STATUSES = {408, 425, 429, 500, 502, 503, 504}


def is_address(value: str) -> bool:
    return value[:8].lower().startswith(("http://", "https://"))


def download(url: str, most: int) -> bytes:
    """Return the body, or its first `most` + 1 bytes if it is longer. A failure that may pass is tried again."""
    remaining = list(WAITS)
    while True:
        try:
            return _get(url, most)
        except Exception as error:  # sockets, TLS and HTTP each have their own
            if not remaining or not _may_pass(error):
                raise BadRow(f"{printable(url[:300])} cannot be fetched: {printable(_explained(error))}") from None
            time.sleep(max(remaining.pop(0), _asked_wait(error)))


def any_answers(urls: Iterable[str]) -> bool:
    """Tell whether any of these addresses, all of which have failed before, gives its first byte now."""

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


def _get(url: str, most: int) -> bytes:
    with urllib.request.urlopen(url, timeout=PATIENCE) as answer:
        content: bytes = answer.read(most + 1)
        if answer.length and len(content) <= most:  # http.client checks the length only in a read without a limit
            raise http.client.IncompleteRead(content, answer.length)
    return content


def _may_pass(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code in PASSING_STATUSES
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(cause, socket.gaierror):
        return cause.errno == socket.EAI_AGAIN
    if isinstance(cause, ssl.SSLCertVerificationError | http.client.InvalidURL):
        return False
    return isinstance(cause, OSError | http.client.HTTPException)


def _asked_wait(error: Exception) -> int:
    """Return the seconds in a Retry-After header, within reason."""
    seconds = error.headers.get("Retry-After", "") if isinstance(error, urllib.error.HTTPError) else ""
    return min(int(seconds), PATIENCE) if seconds.isdecimal() else 0


def _explained(error: Exception) -> str:
    return "the download was cut short" if isinstance(error, http.client.IncompleteRead) else first_line(error)
