"""CUDA graphs. Decoding is hundreds of small kernels, whose launches would take longer than they do."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.runtime.errors import first_line

# Records a function, and returns one that replays its kernels on the same memory.
Capture = Callable[[Callable[[], object]], Callable[[], object]]


def rounded(size: int, least: int, most: int) -> int:
    """Round a size up to 2 or 3 times a power of two, so that few graphs serve all sizes."""
    step = 1 << max(0, size.bit_length() - 2)
    return min(most, max(least, size + -size % step))


def capture_on(device: torch.device) -> Capture | None:
    """Return the function that captures graphs on a device, or None if it is not a CUDA device."""
    if device.type != "cuda":
        return None
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream(device)

    def capture(function: Callable[[], object]) -> Callable[[], object]:
        graph = torch.cuda.CUDAGraph()
        mode = torch.cuda.get_sync_debug_mode()
        stream.wait_stream(torch.cuda.current_stream(device))
        # A warm-up on the same stream. It also detects a wait for the device, which would break the capture.
        with torch.cuda.stream(stream), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream(device).wait_stream(stream)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            raise RuntimeError("the model waits for the device")
        with torch.cuda.device(device), torch.cuda.graph(graph, pool, stream, "thread_local"):
            function()
        return graph.replay

    return capture


class Graphs:
    """A function of tensors and one size, with a graph for each shape.

    A graph's first result is compared with the function's own. If any differs or fails, none is used again.
    """

    def __init__(self, function: Callable[..., Tensor], capture: Capture, device: torch.device) -> None:
        self.function = function
        self.capture = capture
        self.device = device
        self.usable = True
        self._graphs: dict[Any, tuple[Callable[[], object], list[Tensor], Tensor]] = {}
        self._results: dict[torch.Size, Tensor] = {}

    def __call__(
        self, size: int, inputs: Sequence[Tensor], changed: Iterable[Tensor] = (), rows: int | None = None
    ) -> Tensor:
        """Replay the graph for these shapes, or capture it if they are new. The inputs are on the host.

        `changed` has the tensors that the function updates, such that a second call would give another result.
        Only the result's first `rows` count. The others may differ between calls, since they write to the same place.
        """
        key = size, *(tensor.shape for tensor in inputs)
        if key not in self._graphs:
            buffers = [tensor.to(self.device, copy=True) for tensor in inputs]
            return self._record(key, size, buffers, changed, rows)[:rows]
        replay, buffers, result = self._graphs[key]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        replay()
        return result[:rows].clone()

    def _record(
        self, key: Any, size: int, inputs: Sequence[Tensor], changed: Iterable[Tensor], rows: int | None
    ) -> Tensor:
        """Capture and check a graph. That runs the function several times, each from the same state."""
        saved = [(tensor, tensor.to("cpu", copy=True)) for tensor in changed]  # the device may have no room for them

        def restore() -> None:
            for tensor, before in saved:
                tensor.copy_(before)

        expected = self.function(size, *inputs)
        result = self._results.setdefault(expected.shape, torch.empty_like(expected))
        try:
            replay = self.capture(lambda: result.copy_(self.function(size, *inputs)))
            restore()
            result.fill_(torch.nan)
            replay()
            if not torch.allclose(result[:rows], expected[:rows], rtol=0.02, atol=0.02):
                raise RuntimeError("a graph gave other logits")
        except RuntimeError as error:
            self.usable = False
            self._graphs.clear()
            warnings.warn(f"The sampler goes on without CUDA graphs: {first_line(error)}", stacklevel=2)
            restore()
            return self.function(size, *inputs)
        self._graphs[key] = replay, list(inputs), result
        return expected
