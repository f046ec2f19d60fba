"""How much arithmetic a step takes, how much the device could do, and a trace of where the time goes."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch

from treadle.data.packing.pack import Pack
from treadle.kernels.attention import AttentionCall
from treadle.models.moe import experts_of
from treadle.models.stock import Model, layers_of, stored_names
from treadle.parallel import devices
from treadle.runs.folder import Metrics, RunFolder
from treadle.runs.ownership import OwnFiles, staging_folder
from treadle.training.trainer import Trainer

# Dense 16-bit TFLOPS with fp32 sums, by the makers' figures. The first that fits the device's name counts.
PEAKS = {
    r"GB[23]00": 2500,
    r"B[23]00": 2250,
    r"H[128]00 NVL": 835,
    r"H[18]00 PCIe": 756,
    r"G?H[128]00": 989,
    r"H20": 148,
    r"A[18]00": 312,
    r"L40S": 362,
    r"L4": 121,
    r"RTX 4090": 165,
    r"V100-SXM2": 125,
    r"T4": 65,
    r"MI3(00|25)X": 1307,
}


def peak_of(name: str, dtype: torch.dtype) -> float | None:
    """A device's operations in a second."""
    known = (peak for pattern, peak in PEAKS.items() if re.search(rf"\b{pattern}\b(?! Laptop)", name))
    return next((peak * 1e12 for peak in known if dtype.itemsize == 2), None)


@dataclass(frozen=True)
class FlopCounter:
    """The operations of the decoder's products, forward and backward, with a multiply-add as two.

    A weight takes 2 on the way forward, 2 for its input's gradient and, if it is trained, 2 for its own.
    """

    of_token: float
    of_target: float
    calls: list[AttentionCall]
    sharers: int  # ranks that have the same packs
    peak: float | None  # of all ranks

    @classmethod
    def of(cls, trainer: Trainer, model: Model) -> Self:
        """`model` is whole, and has no adapters. All ranks call it."""
        mesh = trainer.model.mesh
        layers = layers_of(model)
        own = {shard.name: shard.whole for shard in trainer.changing if shard.tensor.requires_grad}
        trained = {name: shape for rank in mesh.gather(own) for name, shape in rank.items()}
        paths = {module: name for name, module in model.named_modules()}
        picks = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
        shares = {f"{name}.": picks / stack.num_experts for name, stack in experts_of(model).items()}
        stock = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
        of_token = sum(
            (4 + 2 * (name in trained)) * torch.Size(shape).numel() * _share(name, shares)
            for name, shape in (trained | stock).items()
            if name.startswith(f"{paths[layers]}.") and len(shape) > 1
        )
        head = model.get_output_embeddings()
        of_target = (4 + 2 * (stored_names(model)[f"{paths[head]}.weight"] in trained)) * head.weight.numel()
        peak = peak_of(devices.describe(mesh.device), trainer.model.network.dtype)
        return cls(of_token, of_target, trainer.traits.calls, mesh.world // mesh.data.size, peak and peak * mesh.world)

    def share(self, packs: Sequence[Pack]) -> float:
        """This rank's addend. A prefix that samples share counts once, and padding not at all."""
        widths: dict[int | None, int] = {}
        for call in self.calls:
            width = 6 * call.heads * (call.key_size + call.value_size)
            widths[call.rule.window] = widths.get(call.rule.window, 0) + width
        total = 0.0
        for pack in packs:
            layout = pack.layout
            segments = list(zip(layout.lengths, layout.key_lengths, strict=True))
            if pack.rows > 1:  # each sample is followed by its padding
                segments = [(len(sample), len(sample)) for sample in pack.samples]
            elif layout.padded:
                segments.pop()
            total += len(pack.weights) * self.of_target
            for own, keys in segments:
                total += own * self.of_token
                total += sum(width * (_pairs(keys, w) - _pairs(keys - own, w)) for w, width in widths.items())
        return total / self.sharers

    def utilisation(self, flops: float, seconds: float) -> Metrics:
        rate = flops / seconds
        return {"time/flops_per_second": rate, **({"time/mfu": rate / self.peak} if self.peak else {})}


def _share(name: str, shares: dict[str, float]) -> float:
    """Of the tokens that meet this weight."""
    return next((share for stack, share in shares.items() if name.startswith(stack)), 1)


def _pairs(length: int, window: int | None) -> int:
    """Of a query and a key that it sees."""
    seen = min(length, window or length)
    return seen * (seen + 1) // 2 + (length - seen) * seen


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
