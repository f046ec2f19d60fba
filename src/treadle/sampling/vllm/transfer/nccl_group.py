"""An NCCL group of the trainer and one server's workers, in which every wait has a time-out."""

import socket
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, cuda
from torch.distributed import TCPStore

from treadle.runtime.errors import first_line
from treadle.runtime.threads import in_thread
from treadle.sampling.sampler import SamplerLost
from treadle.sampling.vllm.server import Server
from treadle.sampling.vllm.transfer.nccl_support import VllmLibrary

# vLLM's limit on one broadcast. No chunk reaches it, so a server gives each chunk to its model in one call. That is
# faster than a call for each tensor, and vLLM refuses a tied head that comes without its embedding.
NO_LIMIT = 2**40


@dataclass
class PackedChunk:
    """Tensors as the bytes that a server expects. It is packed once, however many servers there are.

    To vLLM's packing function it is the group, and keeps the buffer that the function would broadcast.
    """

    device: torch.device
    update_info: dict[str, list[Any]]
    buffers: list[Tensor] = field(default_factory=list)

    def broadcast(self, tensor: Tensor, src: int) -> None:
        self.buffers.append(tensor)


def pack(tensors: Mapping[str, Tensor], device: torch.device, library: VllmLibrary) -> PackedChunk:
    """Return the tensors packed on the device, ready for any stream to read."""
    # vLLM 0.32 leaves no gaps between them, so only the widest dtypes first keeps each one aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    update_info: dict[str, list[Any]] = {
        "names": names,
        "dtype_names": [str(tensors[name].dtype).removeprefix("torch.") for name in names],
        "shapes": [list(tensors[name].shape) for name in names],
    }
    chunk = PackedChunk(device, update_info)
    on_device = [(name, tensors[name].to(device)) for name in names]
    with cuda.device(device):
        cuda.current_stream().synchronize()  # vLLM packs on a stream that does not wait for this one
        library.packed_broadcast(
            iterator=iter(on_device),
            group=chunk,
            src=0,
            post_iter_func=lambda pair: pair[1],
            buffer_size_bytes=NO_LIMIT,
        )
    return chunk


class NcclGroup:
    """The trainer is rank 0, and the server's workers follow. A failure raises SamplerLost or RequestFailed."""

    def __init__(self, server: Server, device: torch.device, library: VllmLibrary) -> None:
        self.server = server
        self.workers = server.workers()
        self.restarts = server.restarts  # a server that has restarted since is not in this group
        self._device = device
        self._library = library
        self._stream = cuda.Stream(device)  # its own, so that a dead server holds up no other

        # The workers meet the trainer at the address by which it reaches them: loopback for a server on loopback.
        address = server.local_address()
        listener = socket.create_server((address, 0))
        init_info = {
            "master_address": address,
            "master_port": listener.getsockname()[1],
            "rank_offset": 1,
            "world_size": 1 + self.workers,
            "packed": True,
            "packed_buffer_size_bytes": NO_LIMIT,
        }
        self._joined = self._in_thread(lambda: self._join(listener))
        self._meet(self._joined, "/init_weight_transfer_engine", {"init_info": init_info})

    def send(self, chunk: PackedChunk) -> None:
        """Broadcast a chunk, and wait until the workers have loaded it. An update must have been started."""

        def broadcast() -> None:
            for buffer in chunk.buffers:
                self._joined.result().broadcast(buffer, src=0, stream=self._stream)
            self._stream.synchronize()

        self._meet(self._in_thread(broadcast), "/update_weights", {"update_info": chunk.update_info})

    def destroy(self) -> None:
        """Abort the communicator, now or when it exists. That also ends a broadcast which waits for a dead worker."""
        self._joined.add_done_callback(lambda joined: joined.exception() or joined.result().destroy())

    def _join(self, listener: socket.socket) -> Any:
        host, port = listener.getsockname()
        # Not vLLM's `create`: after a time-out that closes the socket twice, and so perhaps another thread's file.
        store = TCPStore(
            host,
            port,
            world_size=1 + self.workers,
            is_master=True,
            timeout=timedelta(seconds=self.server.timeout),
            master_listen_fd=listener.detach(),
            use_libuv=False,  # as vLLM's own
        )
        group = self._library.process_group(rank=0, world_size=1 + self.workers, store=store)
        communicator = self._library.communicator(group, device=self._device)
        if communicator.disabled:  # its broadcasts would do nothing, and report no error
            raise RuntimeError("vLLM cannot load the NCCL library, or VLLM_DISABLE_PYNCCL is set")
        return communicator

    def _in_thread(self, work: Callable[[], Any]) -> Future[Any]:
        """Run NCCL's calls where they may hang, and where vLLM's change of the current stream affects nothing."""

        def on_device() -> Any:
            try:
                with cuda.device(self._device):
                    return work()
            except (RuntimeError, OSError) as error:
                raise SamplerLost(f"NCCL: {first_line(error)}") from None

        return in_thread(on_device)

    def _meet(self, trainer_side: Future[Any], route: str, body: Any) -> None:
        """Call the route that runs the workers' side of a collective, and wait for both. A failure ends the group."""
        sides = [trainer_side, in_thread(self.server.call, route, body)]
        try:
            done, pending = wait(sides, self.server.timeout, FIRST_EXCEPTION)
            for side in done:
                side.result()
            if pending:
                raise SamplerLost(f"{route} did not end within {self.server.timeout:g} seconds")
        except BaseException:
            self.destroy()
            raise
