"""The built-in sampler in a process of its own, so that it works while the trainer does."""

import contextlib
import dataclasses
import functools
import itertools
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from treadle.data.workers import Loader
from treadle.models.probe import probe
from treadle.models.weights.source_model import SourceModel
from treadle.parallel import devices
from treadle.runtime.background import Child, in_thread, parent, promise
from treadle.runtime.errors import InputError
from treadle.sampling.builtin import BuiltinSampler, SamplerConfig
from treadle.sampling.sampler import Completion, Request, SamplerLost

STARTING = 1800  # seconds in which the model must load
HEARTBEAT = 0.25


class _Link:
    """One life of the process."""

    def __init__(self, config: SamplerConfig, device: str) -> None:
        self.child = Child("treadle.sampling.process")
        self.timeout = config.recipe.sampler.timeout
        self.end: Exception | None = None
        self._waiting: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()
        self._sending = threading.Lock()
        self._ending = threading.Lock()
        in_thread(self._listen)
        self.ready = self.ask("start", (config, device))

    def ask(self, kind: str, payload: Any) -> Future[Any]:
        future = promise()
        with self._ending:
            if self.end:
                future.set_exception(self.end)
                return future
            self._waiting[number := next(self._numbers)] = future
        with self._sending, contextlib.suppress(OSError):  # the listener finds out why
            self.child.connection.send((number, kind, payload))
        return future

    def _listen(self) -> None:
        patience = max(STARTING, self.timeout)
        end = None
        try:
            while self.child.connection.poll(patience):
                (number, answer) = self.child.connection.recv()
                patience = self.timeout
                if isinstance(answer, Exception):
                    end = answer
                    break
                if number is not None:
                    self._waiting.pop(number).set_result(answer)
            end = end or SamplerLost(f"its process was silent for {patience:g} seconds")
        except (EOFError, OSError):
            pass
        how = self.child.kill()
        with self._ending:
            self.end = end or SamplerLost(f"its process ended with {how}")
            for future in self._waiting.values():
                future.set_exception(self.end)


class ProcessSampler:
    def __init__(self, config: SamplerConfig, device: str) -> None:
        self.config = config
        self.device = device
        self.link = _Link(config, device)

    def submit(self, request: Request) -> Future[list[Completion]]:
        future = self.link.ask("sample", dataclasses.replace(request, on_tokens=None))  # a callback stays here
        if request.on_tokens:
            future.add_done_callback(functools.partial(_stream_whole, request.on_tokens))
        return future

    def step(self) -> bool:
        return False

    def load(self, chunks: Iterable[Mapping[str, Tensor]], version: int) -> None:
        if self.link.end and not isinstance(self.link.end, InputError):
            self.link = _Link(self.config, self.device)
        self.link.ready.result()
        for chunk in chunks:
            self.link.ask("weights", safetensors.torch.save({n: t.contiguous() for n, t in chunk.items()})).result()
        self.link.ask("resume", None).result()

    def close(self) -> None:
        self.link.child.kill()


def _stream_whole(on_tokens: Callable[[int, Sequence[int]], object], future: Future[list[Completion]]) -> None:
    if not future.cancelled() and not future.exception():
        for index, completion in enumerate(future.result()):
            on_tokens(index, completion.tokens)


def _messages(connection: Connection, wait: float) -> Iterator[tuple[int, str, Any]]:
    while connection.poll(wait):
        yield connection.recv()
        wait = 0


def _serve(connection: Connection) -> None:
    number, _, (config, name) = connection.recv()
    kind, _, index = name.partition(":")
    try:
        if int(index or 0) >= devices.count(devices.kind_of(kind)):
            raise InputError("there is no such device")
    except InputError:
        raise InputError(f"sampler.device: this machine has no {name}") from None
    device = devices.claim(kind, int(index or 0))
    source = SourceModel.open(config.recipe.model)
    source = source.prepared(config.new_tokens, config.recipe.quantised, config.frozen).adapted(config.adaptation)
    if kind == "cpu":  # the other half is the trainer's
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    traits = probe(source.config, source.trust_remote_code, config.max_length, device)
    sampler = BuiltinSampler(config, source, traits, device, {}, config.processor and Loader(config.processor))
    paused = True
    heard = 0.0
    connection.send((number, None))
    while True:
        for number, kind, payload in _messages(connection, 0 if not paused and sampler.step() else HEARTBEAT):
            if kind == "sample":
                sampler.submit(payload).add_done_callback(lambda done, n=number: connection.send((n, done.result())))  # type: ignore[misc]
                continue
            if paused := kind == "weights":
                sampler.load([safetensors.torch.load(payload)], 0)
            connection.send((number, None))
        if time.monotonic() > heard + HEARTBEAT:
            connection.send((None, None))
            heard = time.monotonic()


if __name__ == "__main__":
    trainer = parent()
    try:
        _serve(trainer)
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        cause = SamplerLost(f"its process failed:\n{traceback.format_exc().rstrip()}")
        trainer.send((None, error if isinstance(error, InputError) else cause))
