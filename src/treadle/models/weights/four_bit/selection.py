"""Which of a model's weights are held in 4 bits, and in which layout."""

import functools
import inspect
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from treadle.hub.quantization import Quantization
from treadle.kernels.four_bit.layout import RowLayout
from treadle.models.families.names import ROUTERS, UNCALLED_LINEARS
from treadle.models.moe import experts_of
from treadle.models.stock import Model, layers_of, shared_by_layers, towers_of
from treadle.models.weights.adaptation import Nf4Scales
from treadle.models.weights.formats.grid import NF4_LEVELS, Grid
from treadle.recipe.sections.model import LoraSettings

NF4_BLOCK = 64
# Every block's largest weight is its scale. fp16 holds it exactly in an fp16 model and, from 2^-17 up, in a bf16 one.
SCALE_DTYPES = {"fp16": torch.float16, "fp32": torch.float32}
LONGEST_BLOCK = 128  # a longer one, such as a whole row, is held as several, so that the row can be split


@dataclass(frozen=True)
class FrozenBase:
    """What decides which weights of a frozen model, or of the base under an adapter, are held in 4 bits."""

    quantize: bool = False  # those that are stored in more bits are quantised to NF4
    trained_whole: tuple[str, ...] = ()  # the endings of the names of modules that are not frozen
    reads_linear_weights: bool = False  # the adapter needs them as plain tensors, as DoRA does

    @classmethod
    def of(cls, lora: LoraSettings | None) -> Self | None:
        """Return the base of a run with this adapter, or None if the run trains every weight."""
        return cls(bool(lora.quantize), lora.modules_to_save, lora.dora) if lora else None


@dataclass(frozen=True)
class PackedWeight:
    """A matrix, or a stack of them, that is held as packed rows: [outputs, bytes] or [experts, outputs, bytes]."""

    layout: RowLayout
    transposed: bool  # the stock model has its inputs before its outputs
    stored_as: Grid | None  # None if it is quantised as it is read

    @property
    def kind(self) -> str:
        """The name of its format."""
        return self.stored_as.name if self.stored_as else "nf4"


@dataclass(frozen=True)
class _Matrix:
    """A weight that a matmul with a packed one can stand in for."""

    name: str
    inputs: int
    transposed: bool
    is_stack: bool
    in_decoder: bool


def select_weights(
    model: Model, base: FrozenBase, stored: Mapping[str, Grid], nf4_scales: Nf4Scales
) -> dict[str, PackedWeight]:
    """Return the weights to hold in 4 bits, by name. `stored` has those that the files hold in 4 bits."""
    shared = shared_by_layers(model)  # packing would untie them, and the files hold only one of each
    matrices = [matrix for matrix in _matrices_of(model) if matrix.name not in shared]
    packed = {}
    for matrix in matrices:
        grid = stored.get(matrix.name)
        if grid and _can_stay_packed(model, matrix, base) and (layout := _layout_of(grid, matrix.inputs)):
            packed[matrix.name] = PackedWeight(layout, matrix.transposed, grid)
    if not base.quantize:
        return packed

    for matrix in _to_quantise(model, matrices, stored, nf4_scales):
        layout = RowLayout(matrix.inputs, NF4_BLOCK, NF4_LEVELS, SCALE_DTYPES[nf4_scales])
        packed[matrix.name] = PackedWeight(layout, matrix.transposed, None)
    return packed


def _matrices_of(model: Model) -> Iterator[_Matrix]:
    """Yield the weights of the linear layers and of the experts, in the decoder's layers and in the towers."""
    in_decoder = set(layers_of(model).modules())
    in_towers = {module for tower in towers_of(model).values() for module in tower.modules()}
    for path, module in model.named_modules():
        if type(module) in (nn.Linear, Conv1D) and (module in in_decoder or module in in_towers):
            transposed = isinstance(module, Conv1D)
            inputs = module.weight.shape[0 if transposed else 1]
            yield _Matrix(f"{path}.weight", inputs, transposed, False, module in in_decoder)
    for path, stack in experts_of(model).items():
        for name, weight in stack.named_parameters(path, recurse=False):
            if weight.ndim == 3:
                inputs = weight.shape[1 if stack.is_transposed else 2]
                yield _Matrix(name, inputs, stack.is_transposed, True, stack in in_decoder)


def _can_stay_packed(model: Model, matrix: _Matrix, base: FrozenBase) -> bool:
    if any(f".{ending}." in f".{matrix.name}" for ending in base.trained_whole):
        return False
    return matrix.is_stack or not (base.reads_linear_weights or _is_read_directly(model, matrix.name))


def _to_quantise(
    model: Model, matrices: list[_Matrix], stored: Mapping[str, Grid], nf4_scales: Nf4Scales
) -> list[_Matrix]:
    """Return the weights that `lora.quantize` applies to."""
    fitting = [matrix for matrix in matrices if matrix.in_decoder and matrix.inputs % NF4_BLOCK == 0]
    if stored:
        # Its publisher chose which layers to leave in 16 bits. But bitsandbytes leaves every stack, since it must.
        has_packed_stacks = any(matrix.is_stack and matrix.name in stored for matrix in matrices)
        return [] if has_packed_stacks else [matrix for matrix in fitting if matrix.is_stack]
    if nf4_scales == "fp32":  # the releases that wrote such runs quantised every `nn.Linear`, and nothing else
        return [matrix for matrix in fitting if not matrix.is_stack and not matrix.transposed]
    routers = tuple(f"{path.rpartition('.')[0]}.{router}." for path in experts_of(model) for router in ROUTERS)
    return [
        matrix
        for matrix in fitting
        if not matrix.name.startswith(routers) and (matrix.is_stack or not _is_read_directly(model, matrix.name))
    ]


def _layout_of(grid: Grid, inputs: int) -> RowLayout | None:
    """Return the layout that holds a stored weight's own codes and scales, or None if its blocks split a byte."""
    block = grid.block if grid.block <= LONGEST_BLOCK else math.gcd(grid.block, LONGEST_BLOCK)
    if block % 8:
        return None
    if grid.scale_dtype != torch.uint8:
        return RowLayout(inputs, block, grid.levels, grid.scale_dtype, grid.zero_points)
    if grid.name == "mxfp4":
        return RowLayout(inputs, block, grid.levels, torch.uint8, scale_levels=grid.scale_levels)
    if grid.name == "nvfp4":
        return RowLayout(inputs, block, grid.levels, torch.uint8, scale_levels=grid.scale_levels, factors="row")
    # bitsandbytes' nested scales. Their runs are counted in the stored blocks, and a short row is smaller without them.
    nested = RowLayout(inputs, block, grid.levels, torch.uint8, scale_levels=grid.scale_levels, factors="runs")
    decoded = RowLayout(inputs, block, grid.levels, torch.float32)
    return nested if block == grid.block and nested.row_bytes < decoded.row_bytes else decoded


def _is_read_directly(model: Model, name: str) -> bool:
    """Return whether the model's own code uses this linear layer's weight, and does not just call the layer.

    It would multiply by the packed bytes, as Mamba does by `dt_proj.weight`, or cast an input to their dtype.
    """
    parts = name.split(".")
    if parts[-2] in UNCALLED_LINEARS:
        return True
    holders = ((model.get_submodule(".".join(parts[:depth])), parts[depth:]) for depth in range(len(parts) - 1))
    return any(".".join(rest) in _weights_named_by(holder.__class__) for holder, rest in holders)


@functools.cache
def _weights_named_by(cls: Any) -> frozenset[str]:
    """Return the paths, such as `dt_proj.weight`, of the weights that a module's methods use once it is built."""
    own_classes = (base for base in cls.__mro__ if issubclass(base, nn.Module) and base not in PreTrainedModel.__mro__)
    methods = (item for base in own_classes for item in vars(base).items() if inspect.isfunction(item[1]))
    names = set()
    for name, method in methods:
        if "init" not in name:
            with suppress(OSError):  # it has no source file
                source = re.sub(r"\[(\d+)\]", r".\1", inspect.getsource(method))
                names.update(re.findall(r"self\.([\w.]+\.weight)\b(?!\.device)", source))
    return frozenset(names)


def describe_weights(
    model: Model, packed: Mapping[str, PackedWeight], stored: Mapping[str, Grid], quantization: Quantization | None
) -> list[str]:
    """Return phrases that say which weights are held in 4 bits, and which are not. `quantization` is the files'."""
    phrases = []
    if quantization and not stored:
        fate = "decoded and quantised again" if packed else "decoded"
        phrases.append(f"its {quantization.format} weights cannot be held as stored, so they are {fate}")
    if not packed and not stored:
        return phrases
    for (kind, is_stored), count in Counter((w.kind, bool(w.stored_as)) for w in packed.values()).items():
        phrases.append(f"{count} weights stay in {kind}, as stored" if is_stored else f"{count} weights are in {kind}")
    others = [matrix for matrix in _matrices_of(model) if matrix.name not in packed]
    if widened := [matrix for matrix in others if matrix.name in stored]:
        phrases.append(f"widened, as they are needed as plain tensors: {_kinds(widened)}")
    if wide := [matrix for matrix in others if matrix.in_decoder and matrix.name not in stored]:
        phrases.append(f"not quantised: {_kinds(wide)}")
        stacks = [matrix for matrix in _matrices_of(model) if matrix.is_stack]
        if all(matrix in wide for matrix in stacks) and any(matrix.inputs % NF4_BLOCK == 0 for matrix in stacks):
            phrases.append("lora.quantize: nf4 would quantise the experts too")
    return phrases


def _kinds(matrices: list[_Matrix]) -> str:
    """List the ends of these weights' names, such as `o_proj` and `experts.down_proj`, each once."""
    ends = (".".join(matrix.name.split(".")[-2:]).removesuffix(".weight") for matrix in matrices)
    return ", ".join(dict.fromkeys(ends))
