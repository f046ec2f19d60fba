"""Fetching media from a server of the test's own."""

import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from treadle.data.media import downloads
from treadle.data.rows import BadRow


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", "/there")
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(self.path.encode())
            while self.path == "/endless":
                self.wfile.write(bytes(1 << 16))

    def log_message(self, *_):
        pass


@pytest.fixture
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_stops_one_byte_over_the_limit(address):
    assert len(downloads.download(f"{address}/endless", 1000)) == 1001


def test_a_redirect_is_followed(address):
    assert downloads.download(f"{address}/moved", 1000) == b"/there"


def test_a_url_may_be_typed_with_spaces_and_accents(address):
    assert downloads.download(f"{address}/thé 1.png", 1000) == b"/th%C3%A9%201.png"


@pytest.mark.parametrize(("code", "attempts"), [(socket.EAI_NONAME, 1), (socket.EAI_AGAIN, 3)])
def test_only_a_transient_failure_to_find_the_host_is_retried(address, monkeypatch, code, attempts):
    lookups = []

    def fail(*arguments):
        lookups.append(arguments)
        raise socket.gaierror(code, "no answer")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    monkeypatch.setattr(downloads, "WAITS", (0, 0))
    with pytest.raises(BadRow, match=r"cannot be fetched: .*no answer"):
        downloads.download(address, 1000)
    assert len(lookups) == attempts
