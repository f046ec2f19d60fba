"""Sending whole weights from GPU to GPU, by vLLM's NCCL weight transfer."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch

from treadle.sampling.sampler import RequestFailed, SamplerLost, chunked
from treadle.sampling.vllm.server import Server, on_each, try_each
from treadle.sampling.vllm.transfer.nccl_group import NcclGroup, PackedChunk, pack
from treadle.sampling.vllm.transfer.nccl_support import NcclUnavailable, check_device, check_server, import_library
from treadle.sampling.vllm.transfer.tensors import StoredTensors


class NcclTransfer:
    """Broadcasts each chunk to all servers at once, while they are paused.

    Each server has a group of its own. In a common one, a server that died would leave the others' workers waiting in a
    collective for ever.
    """

    def __init__(self, servers: Sequence[Server], device: torch.device, chunk_bytes: float, forced: bool) -> None:
        """Form the groups, or raise NcclUnavailable. `forced` says that the user has asked for NCCL."""
        self._servers = servers
        self._device = device
        self._chunk_bytes = chunk_bytes
        self._groups: dict[Server, NcclGroup] = {}
        check_device(device)
        try:
            on_each(servers, lambda server: check_server(server, device, forced))
            self._library = import_library()
            on_each(servers, self._connect)
        except (RequestFailed, SamplerLost) as error:
            self.close()
            raise NcclUnavailable(f"no group could be formed with {error}") from None

    @property
    def workers(self) -> int:
        return sum(group.workers for group in self._groups.values())

    def send(self, tensors: StoredTensors, label: str) -> None:
        """Run an update on every server. One that fails stays paused, and its error is raised after the others."""
        failures: dict[Server, Exception] = {}

        def on_the_rest(step: Callable[[Server], object]) -> None:
            failures.update(try_each([server for server in self._servers if server not in failures], step))

        sized = ((group, sum(tensor.nbytes for tensor in group.values())) for group in tensors)
        for index, groups in enumerate(chunked(sized, self._chunk_bytes)):
            named = dict(itertools.chain.from_iterable(group.items() for group in groups))
            chunk = pack(named, self._device, self._library)
            if index == 0:  # only now, so that weights which cannot be sent pause nothing
                on_the_rest(self._start)
            on_the_rest(functools.partial(self._send_chunk, chunk))
            del named, groups, chunk  # before the next one is gathered
            if len(failures) == len(self._servers):
                break
        on_the_rest(functools.partial(self._finish, label))

        for server in failures:
            self._disconnect(server)
        if failures:
            raise next(iter(failures.values()))

    def _start(self, server: Server) -> None:
        was_paused = server.pause()
        if was_paused:
            server.end_broken_update()
        if server not in self._groups or self._groups[server].restarts != server.restarts:
            self._disconnect(server)
            server.call("/shutdown_weight_transfer_engine", {})
            self._connect(server)
        server.call("/start_weight_update", {})

    def _send_chunk(self, chunk: PackedChunk, server: Server) -> None:
        self._groups[server].send(chunk)

    def _finish(self, label: str, server: Server) -> None:
        server.call("/finish_weight_update", {"weight_version": label})
        server.resume()

    def _connect(self, server: Server) -> None:
        self._groups[server] = NcclGroup(server, self._device, self._library)

    def _disconnect(self, server: Server) -> None:
        if group := self._groups.pop(server, None):
            group.destroy()

    def close(self) -> None:
        def leave(server: Server) -> None:
            self._disconnect(server)
            server.call("/shutdown_weight_transfer_engine", {}, server.short_timeout)

        try_each(list(self._groups), leave)
