"""Functions that were handed to the Python API. They stay in the caller's process, where they see its variables.

A recipe names one as `<python>:name`. Ranks that the caller has started reach it through a socket in the launcher's
private folder.
"""

import asyncio
import functools
import inspect
import os
import pickle
import socket
import socketserver
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from treadle.runtime import user_calls
from treadle.runtime.background import in_thread
from treadle.runtime.errors import InputError

PREFIX = "<python>:"
ADDRESS = "TREADLE_CALLER"

Function = Callable[..., Any]

_lent: dict[str, Function] = {}


@contextmanager
def lending(functions: Mapping[str, Function]) -> Iterator[None]:
    before = dict(_lent)  # a callback may itself call the API
    _lent.update(functions)
    try:
        yield
    finally:
        for path in functions:
            del _lent[path]
        _lent.update(before)


def is_remote(path: str) -> bool:
    """Return whether the path names a function of another process."""
    return path.startswith(PREFIX) and path not in _lent


def find(path: str, key: str, timeout: float | None = None) -> Function:
    """Return the function, or a proxy for it. `timeout` limits each call through a proxy."""
    if path in _lent:
        return _lent[path]
    if ADDRESS not in os.environ:
        name = path.removeprefix(PREFIX)
        raise InputError(f"{key}: {name} was a function given from Python, so give it from Python again")

    def remote(*args: Any, **kwargs: Any) -> Any:
        # An argument such as `log_metric` cannot travel. Its calls are noted there, and made here.
        hooks = [name for name, value in kwargs.items() if callable(value)]
        result, calls = _ask("call", path, args, kwargs | dict.fromkeys(hooks), hooks, timeout)
        for name, positional, named in calls:
            kwargs[name](*positional, **named)
        return result

    vars(remote)["__signature__"] = _ask("signature", path)
    return remote


def _ask(*request: Any) -> Any:
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(os.environ[ADDRESS])
        link.sendall(pickle.dumps(request))
        with link.makefile("rb") as file:
            failure, answer = pickle.load(file)
    if failure:
        raise RuntimeError(f"in the process that called treadle:\n{failure}")
    return answer


@contextmanager
def serving(folder: Path) -> Iterator[dict[str, str]]:
    """Gives the variables by which a rank finds the functions."""
    if not _lent:
        yield {}
        return

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            try:
                kind, path, *arguments = pickle.load(self.rfile)
                found = _signature(_lent[path]) if kind == "signature" else _call(_lent[path], *arguments)
                answer = pickle.dumps((None, found))
            except (Exception, SystemExit):
                answer = pickle.dumps((traceback.format_exc().rstrip(), None))
            with suppress(OSError):  # the rank has gone
                self.wfile.write(answer)

    with socketserver.ThreadingUnixStreamServer(str(folder / "caller"), Handler) as server:
        server.daemon_threads = True
        server.socket.listen(socket.SOMAXCONN)
        in_thread(server.serve_forever, 0.05)
        try:
            yield {ADDRESS: str(folder / "caller")}
        finally:
            server.shutdown()


def _signature(function: Function) -> inspect.Signature | None:
    """Without defaults and annotations, which may be anything."""
    try:
        given = inspect.signature(function).parameters.values()
    except ValueError:  # not everything has one
        return None
    return inspect.Signature(
        [p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else None) for p in given]
    )


def _call(function: Function, args: Any, kwargs: Any, hooks: list[str], timeout: float | None) -> Any:
    calls: list[Any] = []

    def note(hook: str, /, *positional: Any, **named: Any) -> None:
        calls.append((hook, positional, named))

    arguments = kwargs | {hook: functools.partial(note, hook) for hook in hooks}
    result = asyncio.run(user_calls.call(functools.partial(function, *args), arguments, timeout, repeatable=True))
    if inspect.iscoroutine(coroutine := result):  # from a plain function that wraps an async one
        result = asyncio.run(user_calls.call_async(lambda: coroutine, timeout))
    return list(result) if isinstance(result, Iterator) else result, calls
