"""Bad requests, limits, who is let in, and clients that leave or do not read. A script plays the model."""

import base64
import contextlib
import http.server
import io
import json
import socket
import threading
from dataclasses import replace

import openai
import pytest
from PIL import Image

import served
from served import HELLO, HTTP, said, wait_until
from treadle.data.chat.tokenising import TextTokenizer
from treadle.data.messages.conversation import Conversation, Message
from treadle.data.messages.parts import MediaReference
from treadle.sampling.sampler import RequestFailed
from treadle.serving import media, server
from treadle.serving.errors import ApiError
from treadle.serving.handler import Handler
from treadle.serving.limits import Limits
from treadle.serving.media import MediaSources, Spool

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
JSON = {"Content-Type": "application/json"}
TOOL = {"type": "function", "function": {"name": "f"}}
MODEL = served.model_with(max_length=2048, limits=Limits(requests=2, body_bytes=1 << 20))


def png(width=4, height=4):
    file = io.BytesIO()
    Image.new("1", (width, height)).save(file, "PNG")
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def showing(*urls):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": u}} for u in urls]}]}


@pytest.fixture(scope="module")
def site():
    handlers = {}
    with served.serving(handlers.get) as url:
        yield url, handlers


@pytest.fixture
def url(site, script):
    return site[0]


@pytest.fixture
def script(site):
    script = served.Script(MODEL)
    site[1][""] = script.handler = Handler(MODEL, script)
    yield script
    script.held = False
    wait_until(lambda: not open_requests(site[0]))


def open_requests(url):
    return HTTP.get(f"{url}/health").json()["requests"]


def error_of(response):
    error = response.json()["error"]
    assert list(error) == ["message", "type", "param", "code"]
    return response.status_code, error


@contextlib.contextmanager
def raw_request(url, body, length=None):
    """Send a chat request on a socket with a small buffer, and read nothing."""
    data = json.dumps(body).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
        yield connection


BAD_CHATS = [
    ({"messages": None}, "messages", "required"),
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": HELLO * 4097}, "messages", "at most 4096"),
    ({"messages": [{"role": "human", "content": "a"}]}, "messages.0.role", "one of system"),
    ({"messages": [{"role": "user"}]}, "messages.0.content", "text or a list"),
    ({"messages": [{"role": "user", "content": [{"type": "image", "path": "a"}]}]}, "messages.0.content.0", "type"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages", ""),
    ({"messages": [*HELLO, {"role": "assistant", "tool_calls": [{}]}]}, "messages", "message 2: a tool call"),
    ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format", "not supported"),
    ({"chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs", "cannot be set"),
    ({"reasoning_effort": "high"}, "reasoning_effort", "no variable"),
    ({"temprature": 0}, "temprature", "no such setting"),
    ({"temperature": float("nan")}, "temperature", ""),
    ({"temperature": "1"}, "temperature", "number"),
    ({"n": 129}, "n", "128"),
    ({"max_tokens": 0}, "max_tokens", "1"),
    ({"stop": ["a"] * 17}, "stop", "16"),
    ({"stop": "a" * 257}, "stop.0", "256"),
    ({"logit_bias": {"99999": 1}}, "logit_bias", "not a token id"),
    ({"logit_bias": {"5": 101}}, "logit_bias", "-100 to 100"),
    ({"top_logprobs": 2}, "top_logprobs", "logprobs: true"),
    ({"tools": [{"type": "web_search"}]}, "tools.0", "type function"),
    ({"tool_choice": "required"}, "tool_choice", "no tools"),
    ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice", "the tools"),
    (showing(data_url(png())), "messages", "no processor"),
    (showing(data_url(b"text")), "messages.0.content", "not a readable image"),
    (showing(data_url(png(6000, 6000))), "messages.0.content", "6,000 x 6,000 pixels"),
    (showing(*[data_url(png())] * 33), "messages", "at most 32"),
    (showing(__file__), "messages.0.content", "opens no file"),
]
BAD_TEXTS = [
    ({}, "prompt", "required"),
    ({"prompt": ""}, "prompt", "no tokens"),
    ({"prompt": []}, "prompt", "no tokens"),
    ({"prompt": 5}, "prompt", "token ids"),
    ({"prompt": [5, -1]}, "prompt", "not a token id"),
    ({"prompt": ["fine", [True]]}, "prompt", "not a token id"),
    ({"prompt": ["a"] * 65, "n": 2}, "prompt", "128"),
    ({"prompt": "a", "suffix": "b"}, "suffix", "not supported"),
    ({"prompt": "a", "max_tokens": 0}, "max_tokens", "echo"),
]


def test_a_bad_request_is_refused_by_its_key(url, script):
    cases = [(CHAT, {"messages": HELLO} | body, *rest) for body, *rest in BAD_CHATS]
    for path, body, param, words in cases + [(TEXT, *case) for case in BAD_TEXTS]:
        status, error = error_of(HTTP.post(url + path, content=json.dumps(body), headers=JSON))
        assert (status, error["param"], error["type"]) == (400, param, "invalid_request_error"), error
        assert error["message"].startswith(param) and words in error["message"]
    assert not script.requests


def test_settings_that_ask_for_nothing_pass(url):
    neutral = {"response_format": {"type": "text"}, "user": "me", "store": False, "stop": None, "seed": -1, "tools": []}
    assert said(served.client_of(url), False, **neutral, prompt_cache_options={"mode": "implicit"})[1] == "Hi."


def test_other_errors_have_the_same_body(url, script):
    assert error_of(HTTP.get(f"{url}/v1/embeddings"))[0] == 404
    assert error_of(HTTP.get(f"{url}/unknown/v1/models"))[0] == 404
    assert error_of(HTTP.get(url + CHAT))[0] == 405
    for body in (b"{", b"[]", b"\xff\xfe\xfd", b'{"a":' * 65 + b"1" + b"}" * 65, b"[" * 100_000):
        status, error = error_of(HTTP.post(url + CHAT, content=body, headers=JSON))
        assert status == 400 and error["message"].startswith("The body")
    script.text = RequestFailed("out of memory")
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="The sampler has failed: out of memory"):
            said(served.client_of(url), stream)


def test_a_template_without_tools_refuses_them(url, script):
    script.handler.model = served.model_with("smollm2")
    with pytest.raises(openai.BadRequestError, match="tools: the chat template does not print tool calls"):
        said(served.client_of(url), False, tools=[TOOL])
    call = {"id": "1", "type": "function", "function": {"name": "get_time", "arguments": "{}"}}
    history = [{"role": "user", "content": "When?"}, {"role": "assistant", "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "1", "content": "Noon"})
    with pytest.raises(openai.BadRequestError, match="messages: the chat template does not print tool calls"):
        served.client_of(url).chat.completions.create(model="any", messages=history)


def test_a_large_body_is_refused_unread(url):
    with raw_request(url, {}, length=1 << 40) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    chunked = HTTP.post(url + CHAT, content=(b" " * (1 << 16) for _ in range(17)), headers=JSON)
    assert "content-length" not in chunked.request.headers
    assert error_of(chunked)[0] == 413


def test_a_long_prompt_is_refused_before_it_is_tokenised(url, monkeypatch):
    lengths = []
    ids = TextTokenizer.ids
    monkeypatch.setattr(TextTokenizer, "ids", lambda self, text: lengths.append(len(text)) or ids(self, text))
    for path, body in [
        (CHAT, {"messages": [{"role": "user", "content": "a" * 900_000}], "stream": True}),
        (CHAT, {"messages": HELLO, "max_completion_tokens": 2048}),
        (TEXT, {"prompt": "a" * 900_000}),
        (TEXT, {"prompt": [5] * 2048, "max_tokens": 1}),
    ]:
        status, error = error_of(HTTP.post(url + path, json=body))
        assert (status, error["code"]) == (400, "context_length_exceeded")
    assert 0 < max(lengths) < 10_000
    assert HTTP.post(url + TEXT, json={"prompt": [5] * 2047, "max_tokens": 1}).is_success


def test_web_pages_cannot_drive_a_server_without_a_key(url, script):
    def status(**headers):
        return HTTP.post(url + CHAT, content=json.dumps({"messages": HELLO}), headers=JSON | headers).status_code

    assert [status(Host="page.example"), status(Host="127.0.0.1.page.example"), status(Host="[")] == [403] * 3
    assert [status(Origin="https://page.example"), status(Origin="null")] == [403] * 2
    assert status(**{"Content-Type": "text/plain"}) == 415
    assert not script.requests
    assert [status(Host="localhost:80"), status(Host="[::1]:80")] == [200] * 2


def test_a_key_is_needed_for_all_but_health():
    with served.serving(Handler(MODEL, served.Script(MODEL)), api_key="right") as url:
        for key in ("wrong", "righ", "rightt"):
            with pytest.raises(openai.AuthenticationError):
                said(served.client_of(url, key), False)
        assert HTTP.get(f"{url}/v1/models", headers={"Authorization": b"Bearer \xff"}).status_code == 401
        assert HTTP.get(f"{url}/health").json() == {"status": "ok"}
        assert said(served.client_of(url, "right"), False, extra_headers={"Host": "gpu.example"})[1] == "Hi."


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(stream, url, script):
    script.held = True
    body = {"messages": HELLO, "stream": stream}
    with raw_request(url, body):
        with raw_request(url, body):
            wait_until(lambda: script.running == 2)
            refused = HTTP.post(url + CHAT, json=body)
            assert (error_of(refused)[0], refused.headers["Retry-After"]) == (429, "1")
        wait_until(lambda: (script.running, open_requests(url)) == (1, 1))
    wait_until(lambda: (script.running, open_requests(url)) == (0, 0))


def test_a_client_that_does_not_read_or_send_holds_up_nobody_and_is_dropped(url, script):
    script.handler.model = replace(MODEL, name="n" * 20_000_000)  # more than the sockets' buffers hold
    with raw_request(url, {"messages": HELLO}):
        wait_until(lambda: script.requests and not script.running)
        script.handler.model = MODEL
        assert said(served.client_of(url), True)[1] == "Hi."
        wait_until(lambda: open_requests(url) == 1)

    script.handler.model = replace(MODEL, name="n" * 20_000_000, limits=Limits(client_seconds=0.2))
    with raw_request(url, {"messages": HELLO}):
        wait_until(lambda: len(script.requests) == 3 and not open_requests(url))
    with raw_request(url, {}, length=100) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_a_connection_with_no_request_in_progress_is_closed(url, script, monkeypatch):
    script.held = True
    address = ("127.0.0.1", int(url.rpartition(":")[2]))
    with (
        raw_request(url, {"messages": HELLO}) as waiting,
        raw_request(url, {}, length=1 << 40) as refused,
        socket.create_connection(address, timeout=60) as silent,
        socket.create_connection(address, timeout=60) as unfinished,
    ):
        unfinished.sendall(b"POST /v1/chat")
        wait_until(lambda: script.running)
        assert refused.recv(100).startswith(b"HTTP/1.1 413")
        refused.sendall(b"more of the body")
        with monkeypatch.context() as patch:
            patch.setattr(server, "IDLE_SECONDS", 0)
            for connection in (silent, unfinished, refused):
                with contextlib.suppress(ConnectionResetError):
                    while connection.recv(1000):
                        pass
        script.held = False
        assert waiting.recv(100).startswith(b"HTTP/1.1 200")


def read(sources, value, most=1000):
    message = Message("user", "", media=(MediaReference("image", value),))
    return sources.read(Conversation((message,)), most).media[0].value


def test_files_are_read_only_inside_the_allowed_folder(tmp_path):
    folder = tmp_path / "allowed"
    folder.mkdir()
    for path in (folder / "in.png", tmp_path / "out.png"):
        path.write_bytes(png())
    (folder / "link.png").symlink_to(tmp_path / "out.png")
    sources = MediaSources(folder)
    assert read(sources, "in.png") == read(sources, (folder / "in.png").as_uri()) == png()
    for name in ("../out.png", str(tmp_path / "out.png"), "link.png", "missing.png", ".", "a\0b"):
        with pytest.raises(ApiError, match="no such file in the folder"):
            read(sources, name)
    with pytest.raises(ApiError, match="10 bytes in all"):
        read(sources, "in.png", most=10)


def test_only_allowed_hosts_are_asked_also_after_a_redirect(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    asked = []

    class Pictures(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", f"http://localhost:{self.server.server_port}/other")
            self.end_headers()
            self.wfile.write(png())

    with http.server.HTTPServer(("127.0.0.1", 0), Pictures) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        with pytest.raises(ApiError, match="fetches no address"):
            read(MediaSources(), f"http://{host}/never")
        assert read(MediaSources(hosts=(host,)), f"http://{host}/here") == png()
        for url in (f"http://{host}/moved", f"http://localhost:{server.server_port}/other"):
            with pytest.raises(ApiError, match="is not allowed"):
                read(MediaSources(hosts=(host,)), url)
        server.shutdown()
    assert asked == ["/here", "/moved"]


def test_the_files_of_ended_requests_are_deleted(tmp_path):
    sources = MediaSources(spool=Spool(tmp_path))
    held = read(sources, data_url(png(1, 1)))
    for width in range(2, media.KEPT_FILES + 12):
        read(sources, data_url(png(width, 1)))
    assert len(list(tmp_path.iterdir())) == media.KEPT_FILES + 1
    assert read(sources, data_url(png(1, 1))) is held
