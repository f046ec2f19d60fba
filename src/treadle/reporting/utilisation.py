"""Counting a step's FLOPs, the model FLOPs utilisation (MFU) that follows, and profiler traces."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch

from treadle.data.packing.pack import Pack
from treadle.kernels.attention import AttentionCall
from treadle.models.moe import experts_of, picks_per_token
from treadle.models.stock import Model, layers_of, stored_names
from treadle.parallel import devices
from treadle.parallel.cards import card_of
from treadle.parallel.mesh import Mesh
from treadle.runs.folder import Metrics, RunFolder
from treadle.runs.ownership import OwnFiles, staging_folder


def peak_of(name: str, dtype: torch.dtype) -> float | None:
    """Return a device's peak FLOP/s, or None for an unknown device or a dtype that is not 16-bit."""
    card = card_of(name)
    return card.teraflops * 1e12 if card and dtype.itemsize == 2 else None


@dataclass(frozen=True)
class FlopCounter:
    """Counts the FLOPs of the decoder's matmuls, forward and backward, with a multiply-add as two.

    Per token, a weight takes 2 on the way forward, 2 for its input's gradient and, if it is trained, 2 for its own.
    """

    per_token: float  # of the layers' weights
    per_target: float  # of the head
    calls: list[AttentionCall]
    sharers: int  # ranks that have the same packs
    peak: float | None  # FLOP/s of all ranks

    @classmethod
    def of(
        cls,
        model: Model,
        trained: Mapping[str, tuple[int, ...]],
        calls: list[AttentionCall],
        mesh: Mesh,
        dtype: torch.dtype,
    ) -> Self:
        """Build the counter of a whole model without adapters. `trained` has each trained weight's shape."""
        paths = {module: name for name, module in model.named_modules()}
        layers_prefix = f"{paths[layers_of(model)]}."
        top_k = picks_per_token(model.config.get_text_config())
        routed = {f"{name}.": top_k / stack.num_experts for name, stack in experts_of(model).items()}
        shapes = dict(trained) | {name: tuple(weight.shape) for name, weight in model.named_parameters()}

        def flops_per_weight(name: str) -> int:
            return 6 if name in trained else 4

        per_token = sum(
            flops_per_weight(name) * torch.Size(shape).numel() * _token_share(name, routed)
            for name, shape in shapes.items()
            if name.startswith(layers_prefix) and len(shape) > 1
        )
        head = model.get_output_embeddings()
        head_name = stored_names(model)[f"{paths[head]}.weight"]
        per_target = flops_per_weight(head_name) * head.weight.numel()
        peak = peak_of(devices.describe(mesh.device), dtype)
        return cls(per_token, per_target, calls, mesh.world // mesh.data.size, peak and peak * mesh.world)

    def share(self, packs: Sequence[Pack]) -> float:
        """Return this rank's addend of a step's FLOPs. A shared prefix counts once, and padding not at all."""
        # The FLOPs of a query and a key in all layers, by sliding window and chunk size.
        per_pair: Counter[tuple[int | None, int | None]] = Counter()
        for call in self.calls:
            per_pair[call.rule.window, call.rule.chunk] += 6 * call.heads * (call.key_size + call.value_size)
        total = 0.0
        for pack in packs:
            total += len(pack.weights) * self.per_target
            for queries, keys in _segments(pack):
                total += queries * self.per_token
                total += sum(
                    flops * (_pairs(keys, *limits) - _pairs(keys - queries, *limits))
                    for limits, flops in per_pair.items()
                )
        return total / self.sharers

    def utilisation(self, flops: float, seconds: float) -> Metrics:
        """Return the FLOP/s of a step and, on a known device, its MFU."""
        rate = flops / seconds
        metrics = {"time/flops_per_second": rate}
        if self.peak:
            metrics["time/mfu"] = rate / self.peak
        return metrics


def _segments(pack: Pack) -> list[tuple[int, int]]:
    """Return the number of queries and of keys in each of a pack's segments, without padding."""
    if pack.rows > 1:  # each sample is followed by its padding
        return [(len(sample), len(sample)) for sample in pack.samples]
    segments = list(zip(pack.layout.lengths, pack.layout.key_lengths, strict=True))
    return segments[:-1] if pack.layout.padded else segments


def _token_share(name: str, routed: dict[str, float]) -> float:
    """Return the share of the tokens that meet this weight: all, unless it is an expert's."""
    return next((share for stack, share in routed.items() if name.startswith(stack)), 1)


def _pairs(length: int, window: int | None, chunk: int | None) -> int:
    """Return how many pairs of a query and a key causal attention has in a sequence."""
    if chunk:
        whole_chunks, rest = divmod(length, chunk)
        return whole_chunks * _pairs(chunk, window, None) + _pairs(rest, window, None)
    visible = min(length, window or length)
    return visible * (visible + 1) // 2 + (length - visible) * visible


@contextmanager
def traced(folder: RunFolder, name: str, warn: Callable[[str], None]) -> Iterator[None]:
    """Write a Chrome trace of the host and the device to this file of the run folder."""
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        yield
    path = folder.path / name
    try:
        path.parent.mkdir(exist_ok=True)
        with staging_folder(path) as staging:
            profiler.export_chrome_trace(str(staging / path.name))
            OwnFiles(folder.path).put(staging / path.name, path)
    except (OSError, RuntimeError) as error:
        warn(f"{path} could not be written: {error}")
