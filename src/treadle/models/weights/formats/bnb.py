"""bitsandbytes' formats: nf4 and fp4 in blocks of the flattened weight, and int8 with a scale for each row.

The files hold their own tables of levels, so reading them needs no bitsandbytes, which decodes only whole tensors.
"""

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.models.stock import Model
from treadle.models.weights.formats.encoding import Blocking, Encoding
from treadle.models.weights.formats.grid import FP4_LEVELS, NF4_LEVELS, Blocks, Grid
from treadle.models.weights.formats.layers import Layer, layers_in
from treadle.models.weights.formats.scaled import PER_CHANNEL, Scaled, unpack
from treadle.models.weights.formats.stored_tensors import StoredTensors, block_of, check_shape, damaged
from treadle.models.weights.storage import Region, Shape, TensorEntry, size_of

STATE = ".quant_state.bitsandbytes__"  # and then nf4 or fp4. The tensor is the bytes of a JSON object
DEFAULT_BLOCK = 64
_BYTES = torch.arange(256, device="cpu")
NIBBLES = torch.stack([_BYTES >> 4, _BYTES & 15], 1)  # the codes in each byte, of which the high one is first


@dataclass(frozen=True)
class NestedScales:
    """The second level of double quantisation: scale = levels[code] * factor + offset."""

    levels: TensorEntry
    factors: TensorEntry
    block: int  # scales that share a factor
    offset: float


@dataclass(frozen=True, eq=False)
class FourBit(Encoding):
    """A weight in nf4 or fp4. A block is a run of the flattened weight, so it may go on into the next row."""

    name: str
    shape: Shape
    codes: TensorEntry  # bytes, which `bnb_4bit_quant_storage` may have typed as floats
    levels: TensorEntry
    scales: TensorEntry
    block: int
    nested: NestedScales | None

    def decode(self, region: Region) -> Tensor:
        run = self._run_of(region)
        values = self._looked_up(run, self.levels.read().float()[NIBBLES])
        values = values.view(-1, self.block).mul_(self._scale_parts(run)["scales"][:, None])
        return self._select(values.flatten(), run, region, step=1)

    @functools.cached_property
    def blocking(self) -> Blocking | None:
        if len(self.shape) < 2 or self.shape[-1] % self.block:
            return None
        scale_levels = tuple(self.nested.levels.read().tolist()) if self.nested else ()
        return _shared(
            Grid(self.name, tuple(self.levels.read().tolist()), self.block, self.scales.dtype, scale_levels)
        ), -1

    def blocks(self, region: Region) -> Blocks:
        run = self._run_of(region)
        codes = self._select(self._looked_up(run, NIBBLES.to(torch.uint8)), run, region, step=1)
        parts = {name: self._select(part, run, region, self.block) for name, part in self._scale_parts(run).items()}
        return Blocks(codes, **parts)

    def _run_of(self, region: Region) -> slice:
        """Return the blocks from the region's first element to its last."""
        first = self._flat_index([span.start for span in region])
        last = self._flat_index([span.stop - 1 for span in region])
        return slice(first // self.block, last // self.block + 1)

    def _flat_index(self, index: list[int]) -> int:
        return sum(place * math.prod(self.shape[dim + 1 :]) for dim, place in enumerate(index))

    def _looked_up(self, run: slice, table: Tensor) -> Tensor:
        """Return the table's two values for each byte of a run of blocks, flat. A short last block is padded."""
        width = self.block // 2
        packed = self.codes.read().flatten().view(torch.uint8)[run.start * width : run.stop * width]
        return unpack(F.pad(packed, (0, -len(packed) % width)), table)

    def _scale_parts(self, run: slice) -> dict[str, Tensor]:
        """Return the scales of a run of blocks, and what they are made of, under the names of `Blocks`."""
        stored = self.scales.read((run,))
        if self.nested is None:
            return {"scales": stored.float()}
        factors = self.nested.factors.read().float()[
            torch.arange(run.start, run.stop, device="cpu") // self.nested.block
        ]
        offsets = torch.full_like(factors, self.nested.offset)
        scales = self.nested.levels.read().float()[stored.int()] * factors + offsets
        return {"scales": scales, "scale_codes": stored, "factors": factors, "offsets": offsets}

    def _select(self, flat: Tensor, run: slice, region: Region, step: int) -> Tensor:
        """Return the region of `flat`, which has one element for every `step` weights of the run."""
        *outer, columns = size_of(region)
        strides = [math.prod(self.shape[dim + 1 :]) // step for dim in range(len(outer))]
        start = (self._flat_index([span.start for span in region]) - run.start * self.block) // step
        return flat[start:].as_strided((*outer, columns // step), (*strides, 1))


def join(tensors: StoredTensors, settings: Mapping[str, Any], model: Model) -> None:
    """Replace each weight's codes and quantisation state with one entry."""
    # GPT-2 holds its matrices as [inputs, outputs], and bitsandbytes turns them into linear layers.
    prefix = f"{model.base_model_prefix}."
    turned = {
        layer.weight.removeprefix(prefix) for layer in layers_in(model) if layer.input_dim == -2 and not layer.is_stack
    }
    encodings: dict[str, FourBit | Scaled] = {}
    for key in dict.fromkeys(tensors.stems(f"{STATE}nf4", f"{STATE}fp4", ".absmax")):
        encodings[key] = _four_bit(tensors, key)
    for module in tensors.stems(".SCB"):
        encodings[f"{module}.weight"] = _eight_bit(tensors, module)
    for key, encoding in encodings.items():
        tensors.add(key, encoding.shape, encoding, encoding.codes, transposed=key.removeprefix(prefix) in turned)


def expected_grid(layer: Layer, settings: Mapping[str, Any], config: Any) -> Grid | None:
    """Return the 4-bit grid that the config puts this layer on. Only the files have nested scales' levels."""
    skipped = settings.get("llm_int8_skip_modules")
    if not settings.get("load_in_4bit") or layer.is_head or layer.is_listed(skipped):
        return None
    # bitsandbytes converts only linear layers, which most experts were until transformers 5.
    if layer.is_stack and not str(config.transformers_version).startswith("4."):
        return None
    name = settings.get("bnb_4bit_quant_type") or "fp4"
    levels = NF4_LEVELS if name == "nf4" else FP4_LEVELS
    if settings.get("bnb_4bit_use_double_quant"):
        return Grid(name, levels, DEFAULT_BLOCK, torch.uint8, scale_levels=(0.0,) * 256)
    return Grid(name, levels, DEFAULT_BLOCK, torch.float32)


@functools.lru_cache(maxsize=16)
def _shared(grid: Grid) -> Grid:
    """Return the first equal grid, so that an MoE model's thousands of weights hold one copy of its tables."""
    return grid


def _four_bit(tensors: StoredTensors, key: str) -> FourBit:
    stored_state = tensors.take_optional(f"{key}{STATE}fp4") or tensors.take(f"{key}{STATE}nf4")
    try:
        state = json.loads(stored_state.read().numpy().tobytes())
        shape = tuple(int(size) for size in state["shape"])
        block = int(state["blocksize"])
        nesting = (int(state["nested_blocksize"]), float(state["nested_offset"])) if "nested_offset" in state else None
        if block < 2 or block % 2 or min(shape) < 1 or (nesting and nesting[0] < 1):
            raise ValueError
    except (ValueError, LookupError, TypeError):
        raise damaged(f"{stored_state.key} is not a quantisation state") from None

    codes = tensors.take(key)
    if math.prod(codes.shape) * codes.dtype.itemsize != math.ceil(math.prod(shape) / 2):
        raise damaged(f"{key} is {codes.shape} in {codes.dtype}, but {stored_state.key} says {shape}")
    levels = tensors.take(f"{key}.quant_map")
    check_shape(levels, (16,))
    scales = tensors.take(
        f"{key}.absmax", *([torch.uint8] if nesting else [torch.float32, torch.float16, torch.bfloat16])
    )
    check_shape(scales, (math.ceil(math.prod(shape) / block),))
    nested = None
    if nesting:
        nested = NestedScales(tensors.take(f"{key}.nested_quant_map"), tensors.take(f"{key}.nested_absmax"), *nesting)
        check_shape(nested.levels, (256,))
        check_shape(nested.factors, (math.ceil(scales.shape[0] / nested.block),))
    return FourBit(stored_state.key[-3:], shape, codes, levels, scales, block, nested)


def _eight_bit(tensors: StoredTensors, module: str) -> Scaled:
    codes = tensors.take(f"{module}.weight", torch.int8)
    scales = tensors.take(f"{module}.SCB")
    order = tensors.take_optional(f"{module}.weight_format")
    if order and order.read().any():
        raise damaged(f"{codes.key} is in the tiled order of one kind of GPU")
    block = block_of(codes.shape, scales, [PER_CHANNEL])
    return Scaled(codes.shape, codes, scales, block, factor=lambda: torch.tensor(1 / 127, device="cpu"))
