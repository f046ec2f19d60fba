"""`torch.cuda` and the launchers of compiled kernels, for the fake GPU."""

import contextlib
import importlib
import inspect
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import triton
from torch import Tensor

from fake_gpu import driver, operators
from fake_gpu.record import MixedDevicesError, note_launch, note_read_back, recording
from treadle.kernels.libraries import flex
from treadle.runtime.extras import import_bitsandbytes


@dataclass(frozen=True)
class Card:
    """The GPU that the fake one says it is."""

    name: str = "NVIDIA H100 80GB HBM3"
    memory: int = 81_559 * 2**20
    capability: tuple[int, int] = (9, 0)
    enforces_memory: bool = False  # whether an allocation beyond `memory` raises `torch.OutOfMemoryError`


H100 = Card()
_card = H100


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, "cuda:0")

    def synchronize(self):
        note_read_back("Stream.synchronize")


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda:0")

    def synchronize(self):
        note_read_back("Event.synchronize")


@contextlib.contextmanager
def _capturing(graph, *options):
    """Stand in for the capture of a CUDA graph, which fails if anything waits for the device."""
    with recording() as record:
        yield
    if record.read_backs:
        raise RuntimeError(f"operation not permitted when stream is capturing: {', '.join(record.read_backs)}")


def use_card(card):
    global _card
    _card = card
    driver.device_memory().limit = card.memory if card.enforces_memory else 2**62


def install():
    """Give this process a `cuda` device, for good."""
    # These would look for CUDA's libraries if they were imported later.
    import_bitsandbytes()
    for module in ("torch._dynamo", "torch.distributed.fsdp", "torch.nn.attention.varlen"):
        importlib.import_module(module)

    driver.library().install()
    operators.install()
    for name in ("quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise"):
        operators.stand_in_for(f"bitsandbytes::{name}")
    vars(torch.cuda).update(_cuda_module())
    torch.accelerator.synchronize = torch.cuda.synchronize
    torch.autograd.set_multithreading_enabled(False)  # so that a call site in the backward pass has its callers
    _add_storage_methods()
    triton.runtime.KernelInterface.__getitem__ = _launcher
    flex.kernel = lambda: _flex_attention


def _add_storage_methods():
    """Give storages on the device the two methods that a CPU build leaves out."""
    resize_on_host = torch.UntypedStorage.resize_
    clone_on_host = torch.UntypedStorage.clone

    def resize(storage, size):
        return driver.resize(storage, size) if storage.is_cuda else resize_on_host(storage, size)

    def clone(storage):
        if not storage.is_cuda:
            return clone_on_host(storage)
        return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage).clone().untyped_storage()

    torch.UntypedStorage.resize_ = resize
    torch.UntypedStorage.clone = clone


def _cuda_module():
    memory = driver.device_memory()

    def properties(device=None):
        major, minor = _card.capability
        return SimpleNamespace(
            name=_card.name, total_memory=_card.memory, major=major, minor=minor, multi_processor_count=132
        )

    def reset_peak(device=None):
        memory.peak = memory.live

    def nothing(*args, **kwargs):
        return None

    return {
        "_lazy_init": nothing,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": nothing,
        "_exchange_device": lambda index: 0,
        "_maybe_exchange_device": lambda index: 0,
        "get_device_properties": properties,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or _card.capability >= (8, 0),
        "Stream": Stream,
        "Event": Event,
        "current_stream": lambda device=None: torch.accelerator.current_stream(),
        "set_stream": torch.accelerator.set_stream,
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: note_launch("CUDA graph")),
        "graph": _capturing,
        "graph_pool_handle": nothing,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": nothing,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: note_read_back("synchronize"),
        "manual_seed": nothing,
        "manual_seed_all": nothing,
        "get_rng_state": lambda device="cuda": torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": nothing,
        "empty_cache": nothing,
        "memory_allocated": lambda device=None: memory.live,
        "max_memory_allocated": lambda device=None: memory.peak,
        "reset_peak_memory_stats": reset_peak,
        "mem_get_info": lambda device=None: (_card.memory - memory.live, _card.memory),
    }


def _launcher(kernel, grid):
    """Return what stands in for `kernel[grid]`. It checks the arguments against the kernel's signature."""

    def launch(*args, num_warps=None, num_stages=None, **kwargs):
        function = inspect.unwrap(kernel.fn)
        given = inspect.signature(function).bind(*args, **kwargs)
        for name, value in given.arguments.items():
            if isinstance(value, Tensor) and not value.is_cuda:
                raise MixedDevicesError(f"The Triton kernel {function.__name__} got its {name} on {value.device}")
        note_launch(f"triton {function.__name__}")

    return launch


def _flex_attention(query, key, value, score_mod, block_mask, scale, **options):
    """Stand in for compiled FlexAttention with flash attention, which saves the same tensors."""
    index = torch.zeros(1, dtype=torch.int64, device=query.device)
    block_mask.mask_mod(index, index, index, index)  # what it captures must be on the device too
    if not block_mask.kv_indices.is_cuda:
        raise MixedDevicesError("FlexAttention got a block mask on the host")
    output, logsumexp, *_ = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, scale=scale)
    return output, SimpleNamespace(lse=logsumexp)
