"""`Generation`: the calls of one HTTP request, from their submission to the answer's last byte."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from treadle.runtime.errors import InputError, first_line
from treadle.sampling.sampler import Completion, Request
from treadle.serving.answers.choices import ChatChoice, Choice, Delta
from treadle.serving.answers.responses import Json, Shapes, event, to_json
from treadle.serving.calls import Call
from treadle.serving.errors import ApiError
from treadle.serving.handler import Handler

T = TypeVar("T")

# A stream looks for new tokens after a pause. Waking it for each one would cost the decoding thread a system call and
# its turn at the interpreter. A chunk takes about 0.2 ms to send, so the pause grows with the number of requests.
PAUSE_PER_REQUEST = 0.005  # seconds
SHORTEST_PAUSE = 0.025
LONGEST_PAUSE = 0.2
INLINE_TOKENS = 64  # more than these are read in a thread, so that other clients do not wait


@dataclass(eq=False)
class _Submitted:
    """A call that the sampler has."""

    call: Call
    request: Request
    choices: list[Choice]
    future: asyncio.Future[list[Completion]]


class Generation:
    """Runs calls, and writes their answer. Leaving its `with` block cancels whatever is still queued or running.

    Tokens stay in their completions until the client takes them, so a slow reader holds up nothing and needs no buffer.
    """

    def __init__(self, handler: Handler, chat: bool) -> None:
        self._handler = handler
        self._shapes = Shapes(handler.model, chat)
        self._loop = asyncio.get_running_loop()
        self._submitted: list[_Submitted] = []
        self._first_token: asyncio.Future[None] = self._loop.create_future()
        self._has_tokens = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for submitted in self._submitted:
            if not submitted.future.cancel() and not submitted.future.cancelled():
                submitted.future.exception()  # or asyncio would log a failure that no one is left to hear of

    async def submit(self, calls: Sequence[Call], streamed: bool) -> None:
        """Submit the calls, once all of them have proved valid."""
        requests = [await self._handler.prepare(call) for call in calls]
        count = 0
        for call, request in zip(calls, requests, strict=True):
            kind = ChatChoice if call.chat else Choice
            choices = [kind(self._handler.model, call, request, count + index) for index in range(request.count)]
            count += request.count
            watched = replace(request, on_tokens=self._watcher(choices)) if streamed else request
            future = asyncio.ensure_future(self._handler.submit(watched))
            self._submitted.append(_Submitted(call, request, choices, future))

    async def ends_within(self, seconds: float) -> bool:
        """Wait for the sampler to end all the calls, and return whether it has."""
        _, running = await asyncio.wait([submitted.future for submitted in self._submitted], timeout=seconds)
        return not running

    async def whole(self) -> bytes:
        """Return the body of an answer that is not streamed."""
        deltas = []
        for submitted in self._submitted:
            await asyncio.wait([submitted.future])
            deltas += await self._read(submitted)
        return await _run(lambda: to_json(self._shapes.whole(deltas, self._usage())), _size(deltas))

    async def events(self, include_usage: bool, open_requests: Callable[[], int]) -> AsyncIterator[bytes]:
        """Yield the events of a streamed answer, several at a time."""
        running = list(self._submitted)
        starts: list[asyncio.Future] = [self._first_token, *(submitted.future for submitted in running)]
        await asyncio.wait(starts, return_when=asyncio.FIRST_COMPLETED)
        yield b"".join(map(event, self._shapes.openings(sum(len(submitted.choices) for submitted in running))))
        while True:
            for submitted in list(running):
                if submitted.future.done():
                    running.remove(submitted)
                if deltas := await self._read(submitted):
                    yield await self._chunks(deltas)
            if not running:
                break
            pause = min(max(PAUSE_PER_REQUEST * open_requests(), SHORTEST_PAUSE), LONGEST_PAUSE)
            futures = [submitted.future for submitted in running]
            await asyncio.wait(futures, timeout=pause, return_when=asyncio.FIRST_COMPLETED)
        usage = event(self._shapes.usage_chunk(self._usage())) if include_usage else b""
        yield usage + b"data: [DONE]\n\n"

    async def _chunks(self, deltas: list[Delta]) -> bytes:
        return await _run(lambda: b"".join(event(self._shapes.chunk(delta)) for delta in deltas), _size(deltas))

    async def _read(self, submitted: _Submitted) -> list[Delta]:
        """Return what is new in a call's choices. If the call has ended, the handler records it."""
        choices = submitted.choices
        completions = _result(submitted.future) if submitted.future.done() else []
        for choice, completion in zip(choices, completions, strict=False):
            choice.progress = (completion, len(completion.tokens))
            choice.ended = True
        unread = sum(choice.unread for choice in choices)
        deltas = await _run(lambda: [choice.read() for choice in choices], unread)
        if completions:
            self._handler.record(submitted.call, submitted.request, completions, [one.message for one in choices])
        return list(filter(None, deltas))

    def _watcher(self, choices: list[Choice]) -> Callable[[int, Completion], None]:
        """Return the `on_tokens` of a request. It runs on the decoding thread, and only notes how far that has come."""

        def on_tokens(index: int, completion: Completion) -> None:
            choices[index].progress = (completion, len(completion.tokens))
            if not self._has_tokens:
                self._has_tokens = True
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self._first_token.set_result, None)

        return on_tokens

    def _usage(self) -> Json:
        prompt = sum(len(submitted.request.prompt) for submitted in self._submitted)
        answers = sum(choice.progress[1] for submitted in self._submitted for choice in submitted.choices)
        cached = sum(submitted.choices[0].progress[0].cached_tokens for submitted in self._submitted)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answers,
            "total_tokens": prompt + answers,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _result(future: asyncio.Future[list[Completion]]) -> list[Completion]:
    if future.cancelled():
        raise ApiError(503, "The sampler has dropped the request")
    try:
        return future.result()
    except ApiError:
        raise
    except InputError as error:
        raise ApiError(400, str(error)) from None
    except Exception as error:  # such as a device that is out of memory. The sampler goes on with other requests
        raise ApiError(500, f"The sampler has failed: {first_line(error)}") from None


def _size(deltas: Sequence[Delta]) -> int:
    return sum(len(delta.scored or ()) for delta in deltas)


async def _run(work: Callable[[], T], tokens: int) -> T:
    """Do work whose time grows with a number of tokens: at once if they are few, and otherwise in a thread."""
    return work() if tokens <= INLINE_TOKENS else await asyncio.to_thread(work)
