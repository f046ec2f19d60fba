"""Fetching media from a server of the test's own."""

import gzip
import os
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from treadle import InputError
from treadle.data.media import downloads
from treadle.data.media.decoders import MediaStore
from treadle.data.rows import BadRow
from treadle.recipe.sections.media import MediaSettings

COMPRESSED = gzip.compress(bytes(100_000))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        redirects = {"/moved": "/there", "/loop": "/loop"}
        self.send_response(302 if self.path in redirects else 200)
        self.send_header("Location", redirects.get(self.path, "/unused"))
        if self.path in ("/moved", "/compressed"):  # the first is not gzip, so reading it would fail
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(COMPRESSED if self.path == "/compressed" else self.path.encode())
            while self.path == "/endless":
                self.wfile.write(bytes(1 << 16))

    def log_message(self, *_):
        pass


@pytest.fixture
def address(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_stops_one_byte_over_the_limit(address):
    assert len(downloads.download(f"{address}/endless", 1000)) == 1001


def test_a_redirect_is_followed_without_reading_its_body(address):
    assert downloads.download(f"{address}/moved", 1000) == b"/there"


def test_a_compressed_body_is_not_unpacked(address):
    assert downloads.download(f"{address}/compressed", 1000) == COMPRESSED


@pytest.mark.parametrize(("path", "cause"), [("loop", "redirects more than 10 times"), ("endless", "media.max_mb")])
def test_an_error_names_the_url_without_its_password(address, tmp_path, path, cause):
    url = address.replace("://", "://me:s3@cret@") + f"/{path}"
    with pytest.raises(BadRow, match=f"^{address}/{path} .*{cause}"):
        MediaStore(MediaSettings(max_mb=1), tmp_path).locate(url, "", [])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ALL_PROXY", "socks5://{}"),
        ("all_proxy", "socks://{}"),
        ("HTTPS_PROXY", "socks://{}"),
        ("SSL_CERT_FILE", "gone"),
    ],
)
def test_a_variable_that_a_download_does_not_need_is_ignored(address, monkeypatch, name, value):
    monkeypatch.setenv(name, value.format(address.removeprefix("http://")))
    downloads._tls.cache_clear()
    assert downloads.download(f"{address}/a", 1000) == b"/a"
    downloads._tls.cache_clear()


def test_an_http_proxy_is_used_and_any_other_is_refused_by_name(address, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", address.removeprefix("http://"))
    assert downloads.download(f"{address}/a", 1000) == f"{address}/a".encode()  # a proxy is sent the whole URL
    monkeypatch.setenv("HTTP_PROXY", address.replace("http", "socks5"))
    with pytest.raises(InputError, match=r"^HTTP_PROXY .* add 127\.0\.0\.1 to NO_PROXY"):
        downloads.download(f"{address}/a", 1000)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert downloads.download(f"{address}/a", 1000) == b"/a"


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
