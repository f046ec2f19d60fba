"""The built-in sampler in a process of its own, so that it works while the trainer does."""

import asyncio
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from treadle.data.media.loader import MediaLoader
from treadle.models.lora.merged_model import with_adapter_merged
from treadle.models.probe import probe
from treadle.models.router_probe import with_routes
from treadle.models.weights.four_bit.selection import FrozenBase
from treadle.models.weights.source_model import SourceModel
from treadle.parallel import devices
from treadle.runtime import event_loop
from treadle.runtime.errors import InputError
from treadle.runtime.threads import in_thread
from treadle.runtime.workers.worker import Worker, WorkerLost
from treadle.sampling.builtin import BuiltinSampler, SamplerConfig
from treadle.sampling.sampler import Completion, Request, SamplerLost

START_TIMEOUT = 1800  # seconds in which the model must load
LOOP_TURNS = 3  # of the worker's event loop between two decoding steps: enough to take in a call, or to send a result


class ProcessSampler:
    """A `BuiltinSampler` in a worker process. If that is lost, the next `load` starts another."""

    def __init__(self, config: SamplerConfig, device: str) -> None:
        self.config = config
        self.device = device
        self._start_worker()

    def submit(self, request: Request) -> Future[list[Completion]]:
        future = self._call("sample", dataclasses.replace(request, on_tokens=None))  # a callback stays here
        if request.on_tokens:
            future.add_done_callback(functools.partial(_stream_whole, request.on_tokens))
        return future

    def step(self) -> bool:
        return False

    def load(self, chunks: Iterable[Mapping[str, Tensor]], version: int) -> None:
        if self.worker.failure and not isinstance(self.worker.failure, InputError):
            self._start_worker()
        for chunk in chunks:
            tensors = {name: tensor.contiguous() for name, tensor in chunk.items()}
            self._call("load_chunk", safetensors.torch.save(tensors)).result()
        self._call("resume").result()

    def close(self) -> None:
        self.worker.close()

    def _start_worker(self) -> None:
        start_timeout = max(START_TIMEOUT, self.config.recipe.sampler.timeout)
        self.worker = Worker(_SamplerService, self.config, self.device, start_timeout=start_timeout)
        # This never returns. If decoding fails, `_call` ends the worker, and every other call gets the error.
        self._call("decode_forever")

    def _call(self, method: str, *args: Any) -> Future[Any]:
        """Call the worker. The arguments are pickled in the caller's thread, since they may be a chunk of weights."""
        reply = self.worker.call(method, *args, timeout=self.config.recipe.sampler.timeout)
        future = event_loop.submit(_await_reply(self.worker, reply, is_request=method == "sample"))
        future.add_done_callback(lambda _: reply.cancel())  # it may be cancelled before the coroutine has started
        return future


async def _await_reply(worker: Worker, reply: Future[Any], is_request: bool) -> Any:
    """Return a call's result. A failure ends the worker, and is raised as SamplerLost unless input is at fault.

    A request with bad input fails alone.
    """
    try:
        return await asyncio.wrap_future(reply)
    except InputError as error:
        if not is_request:
            await _close(worker, error)
        raise
    except WorkerLost as error:
        raise SamplerLost(str(error)) from None
    except Exception as error:
        await _close(worker, error)
        raise SamplerLost(f"its process failed:\n{error.__cause__ or error}") from None


async def _close(worker: Worker, error: Exception) -> None:
    """Close the worker from another thread, since a killed process may take seconds to free its GPU."""
    await asyncio.wrap_future(in_thread(worker.close, error))


def _stream_whole(on_tokens: Callable[[int, Completion], object], future: Future[list[Completion]]) -> None:
    if not future.cancelled() and not future.exception():
        for index, completion in enumerate(future.result()):
            on_tokens(index, completion)


class _SamplerService:
    """The object in the sampler's worker. It decodes only while it holds a whole set of weights."""

    def __init__(self, config: SamplerConfig, device: str) -> None:
        self._sampler = _build_sampler(config, device)
        self._paused = True
        self._may_have_work = asyncio.Event()

    async def decode_forever(self) -> None:
        while True:
            await self._may_have_work.wait()
            if self._paused or not self._sampler.step():
                self._may_have_work.clear()
            for _ in range(LOOP_TURNS):
                await asyncio.sleep(0)

    async def sample(self, request: Request) -> list[Completion]:
        future = self._sampler.submit(request)
        self._may_have_work.set()
        return await asyncio.wrap_future(future)

    def load_chunk(self, serialised: bytes) -> None:
        self._paused = True
        self._sampler.load([safetensors.torch.load(serialised)], 0)

    def resume(self) -> None:
        self._paused = False
        self._may_have_work.set()


def _build_sampler(config: SamplerConfig, name: str) -> BuiltinSampler:
    """Build the sampler on the device of this name, such as `cuda:1`."""
    kind, _, index = name.partition(":")
    try:
        if int(index or 0) >= devices.count(devices.kind_of(kind)):
            raise InputError("there is no such device")
    except InputError:
        raise InputError(f"sampler.device: this machine has no {name}") from None
    device = devices.claim(kind, int(index or 0))
    source = SourceModel.open(config.recipe.model)
    source = source.prepared(config.new_tokens, FrozenBase.of(config.recipe.lora), config.frozen)
    source = with_adapter_merged(source, config.recipe.merged_adapter).adapted(config.adaptation)
    if kind == "cpu":  # the other half is the trainer's
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    traits = probe(source.config, source.trust_remote_code, config.max_length, device)
    if config.recipe.moe.routing_replay:
        traits = with_routes(traits, source.config, source.trust_remote_code, device)
    loader = MediaLoader(config.processor) if config.processor else None
    return BuiltinSampler(config, source, traits, device, {}, loader)
