"""The back ends that decode packed weights, and the choice among them.

Each takes a stack of packed matrices, [experts, outputs, bytes], and returns some blocks of every row as
[experts, outputs, weights]. Given the `ends` of the experts' groups of tokens, it may leave an idle expert unwritten.
"""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from treadle.kernels import cpu
from treadle.kernels.four_bit import native
from treadle.kernels.four_bit.layout import RowLayout, table_on
from treadle.runtime.errors import first_line
from treadle.runtime.extras import import_bitsandbytes

Decode = Callable[[Tensor, RowLayout, slice, torch.dtype, Tensor | None], Tensor]


def reference(packed: Tensor, layout: RowLayout, blocks: slice, dtype: torch.dtype, ends: Tensor | None) -> Tensor:
    """Decode in plain torch, an expert at a time. Each byte looks up both of its levels at once."""
    levels = table_on(layout.levels, packed.device)
    pairs = torch.cartesian_prod(levels, levels)
    width = (blocks.stop - blocks.start) * layout.block
    decoded = packed.new_empty(*packed.shape[:2], width, dtype=dtype)
    for matrix, result in zip(packed, decoded, strict=True):
        sections = layout.sections(matrix)
        codes = _codes_in(sections.codes, layout, blocks)
        values = pairs.index_select(0, codes.flatten().int()).view(len(matrix), -1, layout.block)
        if layout.has_zero_points:
            values -= levels[sections.zero_points[:, blocks, None].int()]
        result.copy_(values.mul_(layout.scales_of(sections, blocks)[:, :, None]).flatten(1))
    return decoded


def _bitsandbytes(packed: Tensor, layout: RowLayout, blocks: slice, dtype: torch.dtype, ends: Tensor | None) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    sections = layout.sections(packed)
    codes = _codes_in(sections.codes, layout, blocks)
    scales = layout.scales_of(sections, blocks).contiguous().flatten()
    shape = torch.Size([len(scales), layout.block])
    state = QuantState(scales, shape, blocksize=layout.block, quant_type="nf4", dtype=dtype)
    return dequantize_4bit(codes.contiguous().view(-1, 1), state).view(*packed.shape[:2], -1)


def _codes_in(codes: Tensor, layout: RowLayout, blocks: slice) -> Tensor:
    return codes.unflatten(-1, (layout.blocks, -1))[..., blocks, :]


def backend_of(name: str) -> Decode:
    """Return a back end. Triton's is imported only now."""
    if name == "triton":
        return importlib.import_module("treadle.kernels.triton.four_bit").decode
    return {"native": native.decode, "bitsandbytes": _bitsandbytes, "reference": reference}[name]


@functools.cache
def choose_backend(layout: RowLayout, device: torch.device, dtype: torch.dtype) -> str:
    """Return the fastest back end that passes its self-test with this layout."""
    candidates = {
        "triton": lambda: device.type == "cuda" and importlib.util.find_spec("triton"),
        "native": lambda: device.type == "cpu" and dtype != torch.float16 and not cpu.missing_requirement(),
        "bitsandbytes": lambda: _suits_bitsandbytes(layout),
    }
    for name, can_run in candidates.items():
        if not can_run():
            continue
        failure = self_test(name, layout, device, dtype)
        if failure is None:
            return name
        warnings.warn(f"4-bit weights are not decoded by the {name} kernel, because {failure}", stacklevel=2)
    return "reference"


def _suits_bitsandbytes(layout: RowLayout) -> bool:
    if layout.block != 64 or layout.has_zero_points or not importlib.util.find_spec("bitsandbytes"):
        return False
    import_bitsandbytes()
    from bitsandbytes.functional import get_4bit_type

    return torch.equal(get_4bit_type("nf4", device="cpu"), torch.tensor(layout.levels))


def self_test(name: str, layout: RowLayout, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare a back end with the reference on random rows, and return what went wrong, or None."""
    packed = random_rows(layout, (2, 5)).to(device)
    blocks = slice(0, layout.blocks)
    try:
        actual = backend_of(name)(packed, layout, blocks, dtype, None)
    except Exception as error:  # each compiler and library has errors of its own
        return f"it fails its self-test: {first_line(error)}"
    expected = reference(packed, layout, blocks, torch.float32, None)
    agrees = (actual - expected).norm() <= torch.finfo(dtype).eps * expected.norm()
    return None if agrees else "it differs from the reference in its self-test"


def random_rows(layout: RowLayout, shape: tuple[int, ...]) -> Tensor:
    """Return packed rows of random codes, with scales of an ordinary size."""
    generator = torch.Generator().manual_seed(0)

    def integers(least: int, limit: int, width: int) -> Tensor:
        return torch.randint(least, limit, (*shape, width), generator=generator, dtype=torch.uint8, device="cpu")

    scales = integers(118, 127, layout.blocks)
    if not layout.scale_levels:
        scales = scales / 999
    zero_points = integers(0, 16, layout.blocks) if layout.has_zero_points else None
    factors = (integers(1, 99, 1) / 999).expand(scales.shape)
    return layout.pack(integers(0, 256, layout.inputs // 2), scales, zero_points, factors, factors / 7)
