"""Functions that were handed to the Python API. They stay in the caller's process, where they see its variables.

A recipe names one as `<python>:name`. Ranks that the caller has started reach it through a socket in the launcher's
private folder, with the same messages as workers use.
"""

import functools
import inspect
import os
import socket
import socketserver
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from treadle.runtime import event_loop, timed_calls
from treadle.runtime.errors import InputError
from treadle.runtime.threads import in_thread
from treadle.runtime.workers.connection import Connection, encode
from treadle.runtime.workers.messages import Call, Failure, Reply, answer, send_reply

PREFIX = "<python>:"
ADDRESS = "TREADLE_CALLER"

Function = Callable[..., Any]

_registered: dict[str, Function] = {}


@contextmanager
def registered(functions: Mapping[str, Function]) -> Iterator[None]:
    """Make the functions available to `find`, each under its path, for the length of one API call."""
    before = dict(_registered)  # a callback may itself call the API
    _registered.update(functions)
    try:
        yield
    finally:
        for path in functions:
            del _registered[path]
        _registered.update(before)


def is_remote(path: str) -> bool:
    """Return whether the path names a function of another process."""
    return path.startswith(PREFIX) and path not in _registered


def find(path: str, key: str, timeout: float | None = None) -> Function:
    """Return the function, or a proxy for it. `timeout` limits each call through a proxy."""
    if path in _registered:
        return _registered[path]
    if ADDRESS not in os.environ:
        name = path.removeprefix(PREFIX)
        raise InputError(f"{key}: {name} was a function given from Python, so give it from Python again")

    def proxy(*args: Any, **kwargs: Any) -> Any:
        # An argument such as `log_metric` cannot be pickled. Its calls are recorded there, and replayed here.
        hooks = [name for name, value in kwargs.items() if callable(value)]
        result, hook_calls = _request("call", path, args, kwargs | dict.fromkeys(hooks), hooks, timeout)
        for name, hook_args, hook_kwargs in hook_calls:
            kwargs[name](*hook_args, **hook_kwargs)
        return result

    vars(proxy)["__signature__"] = _request("signature", path)
    return proxy


def _request(method: str, *args: Any) -> Any:
    """Call a method of the `_FunctionService` in the process that called treadle, over a connection of its own."""
    with socket.socket(socket.AF_UNIX) as stream:
        connection = Connection(stream)
        stream.connect(os.environ[ADDRESS])
        connection.send(encode(Call(0, method, args)))
        reply: Reply = connection.receive()
    if reply.failure:
        raise RuntimeError(f"in the process that called treadle:\n{reply.failure.traceback}")
    return reply.result


@contextmanager
def serving(folder: Path) -> Iterator[dict[str, str]]:
    """Serve the functions on a socket in this private folder. Yield the variables by which a rank finds it."""
    if not _registered:
        yield {}
        return
    address = str(folder / "caller")
    with _Server(address, _Handler) as server:
        in_thread(server.serve_forever, 0.05)
        try:
            yield {ADDRESS: address}
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN


class _Handler(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        connection = Connection(self.request)
        with suppress(OSError):  # the rank has gone
            try:
                reply = answer(_FunctionService(), connection.receive())
            except Exception as error:  # an argument could not be unpickled
                reply = Reply(0, failure=Failure.of(error))
            send_reply(connection, reply)


class _FunctionService:
    """What a rank can ask about a function."""

    def signature(self, path: str) -> inspect.Signature | None:
        """Return its signature without annotations, and with None for each default: those may not be picklable."""
        try:
            parameters = inspect.signature(_registered[path]).parameters.values()
        except ValueError:  # not everything has one
            return None
        stripped = []
        for parameter in parameters:
            default = parameter.empty if parameter.default is parameter.empty else None
            stripped.append(parameter.replace(annotation=parameter.empty, default=default))
        return inspect.Signature(stripped)

    def call(self, path: str, args: Any, kwargs: Any, hooks: list[str], timeout: float | None) -> tuple[Any, list[Any]]:
        """Return its result, and the calls that it made of the arguments named in `hooks`."""
        hook_calls: list[Any] = []

        def record(hook: str, /, *hook_args: Any, **hook_kwargs: Any) -> None:
            hook_calls.append((hook, hook_args, hook_kwargs))

        function = functools.partial(_registered[path], *args)
        arguments = kwargs | {hook: functools.partial(record, hook) for hook in hooks}
        result = event_loop.submit(timed_calls.call(function, arguments, timeout, repeatable=True)).result()
        if inspect.iscoroutine(result):  # from a plain function that wraps an async one
            coroutine = result
            result = event_loop.submit(timed_calls.call_async(lambda: coroutine, timeout)).result()
        if isinstance(result, Iterator):
            result = list(result)
        return result, hook_calls
