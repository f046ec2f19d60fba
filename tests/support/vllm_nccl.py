"""A strict stand-in for vLLM's NCCL weight transfer, with the signatures and refusals of 0.32.0 and 0.36.0.

`installed` is the trainer's package, and `Workers` are a stand-in server's. They meet at a real `TCPStore`, and
sockets on loopback carry the bytes. As in NCCL, a broadcast waits for every rank, and a dead peer is no error: only
`destroy` ends that wait.
"""

import contextlib
import importlib.metadata
import math
import socket
import struct
import sys
import threading
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import torch
from torch.distributed import TCPStore

from treadle.sampling.vllm.transfer import nccl_group, nccl_support

ALIGNMENT = {"0.32.0": 1, "0.36.0": 16}  # of each tensor in a packed buffer
PATIENCE = 60  # seconds, after which a test has hung
NUMBER = struct.Struct("<q")


class Refusal(Exception):
    """A worker's error, which the server answers with 500."""


def _read(connection, size):
    data = connection.recv(size, socket.MSG_WAITALL)
    if len(data) < size:
        raise ConnectionError
    return data


def _offsets(sizes, version):
    """Return where each tensor starts in a packed buffer, and the buffer's size."""
    starts, end = [], 0
    for size in sizes:
        starts.append(end + -end % ALIGNMENT[version])
        end = starts[-1] + size
    return starts, end


@dataclass
class StatelessProcessGroup:
    rank: int
    world_size: int
    store: TCPStore


class PyNcclCommunicator:
    disabled = False

    def __init__(self, group, device, library_path=None):
        assert isinstance(group, StatelessProcessGroup)
        assert threading.current_thread() is not threading.main_thread(), "vLLM replaces this thread's stream"
        assert (group.rank, group.store.host) == (0, "127.0.0.1")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.settimeout(PATIENCE)
            group.store.set("unique id", str(listener.getsockname()[1]))
            self.peers = [listener.accept()[0] for _ in range(group.world_size - 1)]
        assert sorted(NUMBER.unpack(_read(peer, 8))[0] for peer in self.peers) == list(range(1, group.world_size))
        self.group, self.device, self.aborted = group, device, threading.Event()
        self.made.append(self)

    def broadcast(self, tensor, src, stream=None):
        assert (tensor.device, tensor.is_contiguous(), src, self.aborted.is_set()) == (self.device, True, 0, False)
        assert stream is not None
        with torch.cuda.stream(stream) if tensor.is_cuda else contextlib.nullcontext():
            data = tensor.cpu().numpy().tobytes()
        try:
            for peer in self.peers:
                peer.sendall(NUMBER.pack(len(data)) + data)
                _read(peer, 1)
        except OSError:
            self.aborted.wait(PATIENCE)

    def destroy(self):
        self.aborted.set()
        for peer in self.peers:
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
            peer.close()


def _producer(version):
    def packed_nccl_broadcast_producer(iterator, group, src, post_iter_func, buffer_size_bytes=2**30, num_buffers=2):
        assert iter(iterator) is iterator
        parts = [post_iter_func(item).contiguous().view(-1).view(torch.uint8) for item in iterator]
        starts, size = _offsets(map(len, parts), version)
        assert size < buffer_size_bytes, "the stand-in makes one buffer"
        buffer = torch.zeros(size, dtype=torch.uint8, device=group.device)
        for start, part in zip(starts, parts, strict=True):
            assert part.device == group.device
            buffer[start : start + len(part)] = part
        group.broadcast(buffer, src=src)

    return packed_nccl_broadcast_producer


@contextlib.contextmanager
def installed(version="0.32.0", device="cpu"):
    """Give the trainer vLLM's package, and let a CPU pass for a GPU. Yields the communicators that it makes."""
    communicator = type("PyNcclCommunicator", (PyNcclCommunicator,), {"made": []})
    modules = {
        "vllm.distributed.utils": SimpleNamespace(StatelessProcessGroup=StatelessProcessGroup),
        "vllm.distributed.device_communicators.pynccl": SimpleNamespace(PyNcclCommunicator=communicator),
        "vllm.distributed.weight_transfer.packed_tensor": SimpleNamespace(
            packed_nccl_broadcast_producer=_producer(version)
        ),
    }
    real_version = importlib.metadata.version
    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            sys.modules[name] = module
            stack.callback(sys.modules.pop, name)
        stack.enter_context(
            mock.patch("importlib.metadata.version", lambda name: version if name == "vllm" else real_version(name))
        )
        if device == "cpu":
            stream = SimpleNamespace(synchronize=lambda: None)
            cuda = SimpleNamespace(
                Stream=lambda _: stream, current_stream=lambda: stream, device=contextlib.nullcontext
            )
            stack.enter_context(mock.patch.object(nccl_group, "cuda", cuda))
            stack.enter_context(mock.patch.object(nccl_support, "DEVICE_TYPE", "cpu"))
        yield communicator.made


class Workers:
    """The workers of a server that was started with the NCCL back end. Each method is a route."""

    def __init__(self, tensor=1, data=1, version="0.32.0", gpus="7", device_ids=None):
        self.count, self.version = tensor * data, version
        self.gpus, self.device_ids = gpus, device_ids  # its CUDA_VISIBLE_DEVICES, and what --device-ids chose of them
        self.connections = []
        self.restart()

    def restart(self):
        self.active, self.chunks, self.loaded = False, [], {}
        self.shutdown_weight_transfer_engine()

    def init_weight_transfer_engine(self, init_info):
        self._join(**init_info)

    def _join(
        self, *, master_address, master_port, rank_offset, world_size, packed=False, packed_buffer_size_bytes=2**30
    ):
        assert (packed, world_size) == (True, rank_offset + self.count)
        self.limit, self.connections = packed_buffer_size_bytes, []
        patience = timedelta(seconds=PATIENCE)
        ranks = range(rank_offset, world_size)
        stores = [TCPStore(master_address, master_port, world_size, timeout=patience, use_libuv=False) for _ in ranks]
        ports = [int(store.get("unique id")) for store in stores]
        for rank, port in zip(ranks, ports, strict=True):
            self.connections.append(socket.create_connection((master_address, port), PATIENCE))
            self.connections[-1].sendall(NUMBER.pack(rank))

    def shutdown_weight_transfer_engine(self):
        if self.active:
            raise Refusal("Cannot release a trainer connection during a weight update")
        while self.connections:
            self.connections.pop().close()

    def start_weight_update(self):
        if self.active:
            raise Refusal("start_weight_update called while a weight update is already active")
        self.active, self.chunks = True, []

    def update_weights(self, update_info):
        if not self.active:
            raise Refusal("start_weight_update must be called before update_weights")
        try:
            self._receive(**update_info)
        except (Refusal, OSError) as error:
            self.active = False
            raise Refusal(error) from None

    def _receive(self, names, dtype_names, shapes):
        if not self.connections:
            raise Refusal("NCCL weight transfer not initialized")
        dtypes = [getattr(torch, name) for name in dtype_names]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
        starts, size = _offsets(sizes, self.version)
        assert size < self.limit
        received = set()
        for connection in self.connections:
            assert NUMBER.unpack(_read(connection, 8)) == (size,)
            connection.settimeout(None)  # with one, MSG_WAITALL does not wait
            received.add(_read(connection, size))
            connection.sendall(b".")
        (data,) = received
        buffer = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        parts = zip(names, starts, sizes, dtypes, shapes, strict=True)
        chunk = {name: buffer[at : at + size].view(dtype).view(shape) for name, at, size, dtype, shape in parts}
        self.chunks.append(chunk)
        # A layer counts its weights until an update is finished. One that comes twice leaves a part of it unwritten.
        self.loaded |= {name: torch.zeros_like(part) if name in self.loaded else part for name, part in chunk.items()}

    def finish_weight_update(self, weight_version=None):
        """Return the tensors that the model has been given."""
        if not self.active:
            raise Refusal("finish_weight_update called without a matching start_weight_update")
        loaded, self.loaded, self.active = self.loaded, {}, False
        return loaded
