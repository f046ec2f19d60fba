"""The ASGI application: routes, limits on clients, and OpenAI's error bodies for everything."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from treadle.serving.access import check_access, check_content_type
from treadle.serving.answers.responses import Json, event, to_json
from treadle.serving.errors import ApiError
from treadle.serving.generation import Generation
from treadle.serving.handler import Handler
from treadle.serving.limits import Limits
from treadle.serving.requests.parsing import parse_chat, parse_text
from treadle.serving.served_model import ServedModel

FindHandler = Callable[[str], Handler | None]

ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
JSON_HEADERS = [(b"content-type", b"application/json")]
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
SEND_BYTES = 1 << 16  # at a time, so that a client that does not read is noticed


def create_app(find: FindHandler, api_key: str | None = None, load: Callable[[], Json] = dict) -> Starlette:
    """Return the application.

    `find` gives the handler of `/PREFIX/v1/...`, as each RL episode has one, or with "" that of `/v1/...`. `load` gives
    the sampler's counts for /health.
    """
    site = _Site(find, api_key, load)
    routes = [Route("/health", site.health)]
    for base in ("/v1", "/{prefix}/v1"):
        routes += [
            Route(f"{base}/chat/completions", _Completions(site, chat=True), methods=["POST"]),
            Route(f"{base}/completions", _Completions(site, chat=False), methods=["POST"]),
            Route(f"{base}/models", site.models),
            Route(f"{base}/models/{{name:path}}", site.model),
        ]
    return Starlette(routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _on_error))


@dataclass
class _Site:
    """What all routes share."""

    find: FindHandler
    api_key: str | None
    load: Callable[[], Json]
    requests: int = 0  # that are being read, queued or answered

    def handler(self, request: Request) -> Handler:
        check_access(request.headers, self.api_key)
        if handler := self.find(request.path_params.get("prefix", "")):
            return handler
        raise ApiError(404, "No model is served at this address", code="model_not_found")

    @contextlib.contextmanager
    def admitted(self, limits: Limits) -> Iterator[None]:
        if self.requests >= limits.requests:
            raise ApiError(429, f"The server has {self.requests} requests already; try again", code="queue_full")
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    async def health(self, request: Request) -> Response:
        """Answer anyone, as a load balancer needs. Only those who may use the server see its load."""
        try:
            check_access(request.headers, self.api_key)
        except ApiError:
            return _json({"status": "ok"})
        return _json({"status": "ok", "requests": self.requests} | self.load())

    async def models(self, request: Request) -> Response:
        return _json({"object": "list", "data": [_describe(self.handler(request).model)]})

    async def model(self, request: Request) -> Response:
        """Describe the model, which answers to any name."""
        return _json(_describe(self.handler(request).model))


@dataclass(frozen=True)
class _Completions:
    """The endpoint for chat completions, or that for text completions."""

    site: _Site
    chat: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        handler = self.site.handler(request)
        check_content_type(request.headers)
        limits = handler.model.limits
        with self.site.admitted(limits), contextlib.suppress(ClientDisconnect):
            data = await _read_body(request, limits)
            await _unless_client_leaves(self._answer(handler, data, _Client(send, limits.client_seconds)), receive)

    async def _answer(self, handler: Handler, data: bytes, client: "_Client") -> None:
        body, calls = await asyncio.to_thread(parse_chat if self.chat else parse_text, data, handler.model)
        with Generation(handler, self.chat) as generation:
            await generation.submit(calls, body.stream)
            keep_alive = handler.model.limits.keep_alive_seconds
            if keep_alive and not await generation.ends_within(keep_alive):
                await client.start(STREAM_HEADERS if body.stream else JSON_HEADERS)
                while not await generation.ends_within(keep_alive):
                    await client.write(b"\n")  # JSON and event streams both pass over it
            if body.stream:
                await client.stream(generation.events(body.stream_options.include_usage, lambda: self.site.requests))
            else:
                await client.send_whole(generation.whole())


@dataclass
class _Client:
    """Sends an answer. A client that takes none of it for `seconds` counts as gone."""

    send: Send
    seconds: float
    started: bool = False  # the status has gone out

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        if not self.started:
            self.started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def send_whole(self, answer: Awaitable[bytes]) -> None:
        try:
            body = await answer
        except ApiError as error:
            if not self.started:
                raise
            body = to_json(error.body)  # under the 200 that an RL episode's keep-alive has sent
        await self.start([*JSON_HEADERS, (b"content-length", b"%d" % len(body))])
        await self.write(body)
        await self._send({"type": "http.response.body"})

    async def stream(self, events: AsyncIterator[bytes]) -> None:
        await self.start(STREAM_HEADERS)
        try:
            async for piece in events:
                await self.write(piece)
        except ApiError as error:  # the status has gone out, so OpenAI's clients look for this event
            await self.write(event(error.body))
        await self._send({"type": "http.response.body"})

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), SEND_BYTES):
            await self._send(
                {"type": "http.response.body", "body": data[start : start + SEND_BYTES], "more_body": True}
            )

    async def _send(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self.seconds):
                await self.send(message)
        except TimeoutError:
            raise ClientDisconnect from None


async def _read_body(request: Request, limits: Limits) -> bytes:
    """Return the body. It is counted as it arrives, since a chunked one declares no length."""
    too_large = ApiError(413, f"The body may have at most {limits.body_bytes:,} bytes", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > limits.body_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.client_seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.body_bytes:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {limits.client_seconds:g} seconds") from None
    return bytes(body)


async def _unless_client_leaves(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run the work, and cancel it as soon as the client has left. The body must have been read."""
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(receive())  # only a disconnection follows the body
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        working.cancel()
    await asyncio.wait([working])
    if not working.cancelled():
        working.result()


async def _on_error(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
        served = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
        error = ApiError(error.status_code, f"{error.detail}. This server has {served}")
    elif not isinstance(error, ApiError):  # Starlette raises it again, and uvicorn logs it
        error = ApiError(500, "The server has failed; its log says why")
    return _json(error.body, error.status, headers | ERROR_HEADERS.get(error.status, {}))


def _describe(model: ServedModel) -> Json:
    own = {"id": model.name, "created": model.created, "max_model_len": model.max_length}
    return own | {"object": "model", "owned_by": "treadle"}


def _json(value: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, media_type="application/json")
