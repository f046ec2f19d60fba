"""CUDA graphs. Decoding is hundreds of small kernels, whose launches would take longer than they do."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.runtime.errors import first_line

# From a function to one that repeats its work on the same memory.
Capture = Callable[[Callable[[], object]], Callable[[], object]]


def rounded(size: int, least: int, most: int) -> int:
    """Up to 2 or 3 times a power of two, so that few graphs serve all sizes."""
    step = 1 << max(0, size.bit_length() - 2)
    return min(most, max(least, size + -size % step))


def capture_on(device: torch.device) -> Capture | None:
    if device.type != "cuda":
        return None
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream(device)

    def capture(work: Callable[[], object]) -> Callable[[], object]:
        graph = torch.cuda.CUDAGraph()
        mode = torch.cuda.get_sync_debug_mode()
        stream.wait_stream(torch.cuda.current_stream(device))
        # A rehearsal on the same stream. A wait for the device is found here, since it would wreck a capture.
        with torch.cuda.stream(stream), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream(device).wait_stream(stream)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            raise RuntimeError("the model waits for the device")
        with torch.cuda.device(device), torch.cuda.graph(graph, pool, stream, "thread_local"):
            work()
        return graph.replay

    return capture


class Graphs:
    """A function of tensors and one size, with a graph for each shape. Calling it twice must do no harm.

    A graph's first result is compared with the function's own. If any differs or fails, none is used again.
    """

    def __init__(self, function: Callable[..., Tensor], capture: Capture, device: torch.device) -> None:
        self.function, self.capture, self.device, self.usable = function, capture, device, True
        self._graphs: dict[Any, tuple[Callable[[], object], list[Tensor], Tensor]] = {}
        self._results: dict[torch.Size, Tensor] = {}

    def __call__(self, size: int, *inputs: Tensor) -> Tensor:
        """The inputs are on the host."""
        key = size, *(tensor.shape for tensor in inputs)
        if key not in self._graphs:
            return self._record(key, size, [tensor.to(self.device, copy=True) for tensor in inputs])
        replay, places, result = self._graphs[key]
        for place, tensor in zip(places, inputs, strict=True):
            place.copy_(tensor, non_blocking=True)
        replay()
        return result.clone()

    def _record(self, key: Any, size: int, inputs: Sequence[Tensor]) -> Tensor:
        expected = self.function(size, *inputs)
        result = self._results.setdefault(expected.shape, torch.empty_like(expected))
        try:
            replay = self.capture(lambda: result.copy_(self.function(size, *inputs)))
            result.fill_(torch.nan)
            replay()
            if not torch.allclose(result, expected, rtol=0.02, atol=0.02):
                raise RuntimeError("a graph gave other logits")
            self._graphs[key] = replay, list(inputs), result
        except RuntimeError as error:
            self.usable = False
            self._graphs.clear()
            warnings.warn(f"The sampler goes on without CUDA graphs: {first_line(error)}", stacklevel=2)
        return expected
