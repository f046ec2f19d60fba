"""The messages between a worker and the process that started it. Each is one pickle."""

import contextlib
import pickle
import traceback
from dataclasses import dataclass
from typing import Any, Self

from treadle.runtime.errors import first_line
from treadle.runtime.workers.connection import Connection, encode

START = 0  # the number of the call that builds the worker's object


@dataclass(frozen=True)
class Call:
    """A request to run a method."""

    number: int
    method: str
    args: tuple[Any, ...]
    timeout: float | None = None


@dataclass(frozen=True)
class Cancel:
    """A request to cancel a call. The call still gets its reply."""

    number: int


@dataclass(frozen=True)
class Heartbeat:
    """A sign that the worker's event loop is not blocked."""


class RemoteTraceback(Exception):
    """The traceback of an exception in another process. It is the `__cause__` of that exception's copy here."""


@dataclass(frozen=True)
class Failure:
    """An exception on its way to another process, which may be unable to rebuild it."""

    pickled: bytes
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        try:
            pickled = encode(error)
        except Exception:
            pickled = b""
        summary = f"{type(error).__name__}: {first_line(error)}"
        return cls(pickled, summary, "".join(traceback.format_exception(error)).rstrip())

    def exception(self) -> Exception:
        """Return a copy of the exception, or else a RuntimeError that quotes it."""
        error = None
        with contextlib.suppress(Exception):
            error = pickle.loads(self.pickled)
        if not isinstance(error, Exception):
            error = RuntimeError(self.summary)
        error.__cause__ = RemoteTraceback(self.traceback)
        return error


@dataclass(frozen=True)
class Reply:
    """The result of a call, or its failure."""

    number: int
    result: Any = None
    failure: Failure | None = None


def answer(service: object, call: Call) -> Reply:
    """Run a plain method, and return its result or failure."""
    try:
        return Reply(call.number, getattr(service, call.method)(*call.args))
    except Exception as error:
        return Reply(call.number, failure=Failure.of(error))


def send_reply(connection: Connection, reply: Reply) -> None:
    """Send the reply. A result that cannot be pickled becomes the failure of its call."""
    try:
        encoded = encode(reply)
    except Exception as error:
        encoded = encode(Reply(reply.number, failure=Failure.of(error)))
    connection.send(encoded)
