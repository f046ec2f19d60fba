"""The HTTP calls to vLLM, against a server that echoes each request."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from treadle import InputError, load_recipe
from treadle.sampling.vllm.server import COMPLETIONS, Server


class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        event = {"path": self.path, "key": self.headers["Authorization"], "body": body}
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def echoed(address, body):
    with closing(Server(address, timeout=30)) as server:
        (event,) = server.stream_completions(body)
    return json.loads(event)


def test_an_event_is_read_whatever_its_size_and_content_type(address):
    body = {"prompt": [150_000] * 200_000, "text": "a\u2028b\x85c"}
    assert echoed(address, body)["body"] == body


def test_proxies_and_a_missing_certificate_file_are_ignored(address, monkeypatch):
    monkeypatch.setenv("all_proxy", address.replace("http", "socks5"))
    monkeypatch.setenv("http_proxy", address)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("SSL_CERT_FILE", "gone")
    assert echoed(address, {})["path"] == COMPLETIONS  # a proxy is sent the whole URL


@pytest.mark.parametrize("key", ["s3cret ", "s3cret\r\n"])
def test_space_around_the_key_is_dropped(address, monkeypatch, key):
    monkeypatch.setenv("VLLM_API_KEY", key)
    assert echoed(address, {})["key"] == "Bearer s3cret"


@pytest.mark.parametrize("key", ["s3cret\u2019", "s3cret\nmore"])
def test_a_key_that_cannot_be_sent_is_refused_without_being_shown(address, monkeypatch, key):
    monkeypatch.setenv("VLLM_API_KEY", key)
    with pytest.raises(InputError, match=r"^VLLM_API_KEY") as refusal:
        echoed(address, {})
    assert "s3cret" not in str(refusal.value)


def test_a_url_with_a_password_is_refused_without_showing_it():
    with pytest.raises(InputError, match=r"sampler\.url: .* without a user name or password") as refusal:
        load_recipe(
            {"model": {"name": "a/b"}, "data": {"train": "c/d"}, "sampler": {"url": "http://me:s3cret@127.0.0.1"}}
        )
    assert "s3cret" not in str(refusal.value)
