"""Where each of a model's tensors goes in a GGUF file, and how its rows change on the way."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from treadle.models.export.gguf.families import unsupported
from treadle.models.export.gguf.hyperparameters import Hyperparameters
from treadle.models.export.trained_tensors import TrainedTensors
from treadle.models.lora import adapters
from treadle.models.replacements import experts
from treadle.models.stock import Model, stored_names, tensors_of, towers_of
from treadle.models.vocabulary_lora import EMBEDDING_A, EMBEDDING_B
from treadle.models.weights import storage
from treadle.models.weights.storage import Piece, Shape, extent, read_whole

PATH = re.compile(r"(model\.(language_model\.)?)?(layers\.(?P<layer>\d+)\.)?(?P<module>.+?)(\.(?P<kind>weight|bias))?")
LORA_SUFFIXES = (adapters.A, adapters.B, experts.A, experts.B, EMBEDDING_A, EMBEDDING_B)
EMBEDDING = "token_embd.weight"
HEAD = "output.weight"


@dataclass(frozen=True)
class GgufTensor:
    """A tensor to be written. It is not read until then."""

    name: str
    shape: Shape
    bands: Callable[[], Iterable[Tensor]]  # its rows in order, in fp32

    @classmethod
    def holding(cls, name: str, value: Tensor) -> "GgufTensor":
        return cls(name, tuple(value.shape), lambda: [value])


@dataclass(frozen=True)
class Conversion:
    """How one tensor of the file is made from one of the model."""

    name: str  # in the file
    stored_name: str  # in the model
    shape: Shape  # in the file
    first_row: int = 0  # of each matrix in a fused stack
    permuted_head: int | None = None  # the rows in a head, if its two halves are interleaved
    shift: float = 0
    scale: float = 1  # after the shift

    def apply(self, rows: Tensor) -> Tensor:
        """Convert some whole heads' rows of the weight, of its bias, or of its adapter's B."""
        if self.permuted_head:
            halves = rows.unflatten(0, (-1, 2, self.permuted_head // 2))
            rows = halves.transpose(1, 2).flatten(0, 2)
        if self.shift or self.scale != 1:
            rows = (rows + self.shift) * self.scale
        return rows


def conversions_of(model: Model, hyperparameters: Hyperparameters) -> list[Conversion]:
    """Return the conversions of all tensors outside the model's towers. A tensor that has no place is refused."""
    family = hyperparameters.family
    names = stored_names(model)
    towers = tuple(f"{tower}." for tower in towers_of(model))
    conversions = {}
    for path, tensor in tensors_of(model):
        if not path.startswith(towers):
            for conversion in _placed(path, names[path], tuple(tensor.shape), hyperparameters):
                conversions[conversion.name] = conversion

    tied = conversions[HEAD].stored_name == conversions[EMBEDDING].stored_name
    if tied and family.head != "untied":
        del conversions[HEAD]
    if not tied and family.head == "tied":
        raise unsupported(
            "its head is not tied to its embedding (tie_word_embeddings is false, or an adapter trained them apart), "
            f"and llama.cpp has no separate head for {family.architecture}"
        )

    layers = hyperparameters.config.num_hidden_layers
    for layer in range(layers):
        # A norm on the queries would undo a scale on their projection.
        query = conversions.get(f"blk.{layer}.attn_q_norm.weight") or conversions.get(f"blk.{layer}.attn_q.weight")
        if query:
            conversions[query.name] = replace(query, scale=hyperparameters.query_scale)
    first_layer = [each for each in conversions.values() if each.name.startswith("blk.0.")]
    empty_layer = [replace(each, name=each.name.replace("0", str(layers), 1), scale=0) for each in first_layer]
    return [*conversions.values(), *(empty_layer if hyperparameters.adds_empty_layer else ())]


def _placed(path: str, stored_name: str, shape: Shape, hyperparameters: Hyperparameters) -> Iterator[Conversion]:
    family = hyperparameters.family
    parts = PATH.fullmatch(path)
    if not parts or parts["module"] not in family.modules:
        raise unsupported(f"llama.cpp has no place for its tensor {path}")
    prefix = f"blk.{parts['layer']}." if parts["layer"] else ""
    modules = family.modules[parts["module"]].split()
    if len(modules) > 1:
        shape = (shape[0], shape[1] // len(modules), shape[2])
    for index, module in enumerate(modules):
        permuted = family.rotates_neighbours and module in ("attn_q", "attn_k")
        yield Conversion(
            f"{prefix}{module}.{parts['kind'] or 'weight'}",
            stored_name,
            shape,
            first_row=shape[1] * index if index else 0,
            permuted_head=hyperparameters.head_dim if permuted else None,
            shift=family.norm_shift if module.endswith("_norm") else 0,
        )


def model_tensors(trained: TrainedTensors, conversions: list[Conversion]) -> list[GgufTensor]:
    """Return the model's tensors, with whatever `trained` holds merged in."""
    return [GgufTensor(each.name, each.shape, functools.partial(_bands, trained, each)) for each in conversions]


def _bands(trained: TrainedTensors, conversion: Conversion) -> Iterator[Tensor]:
    if len(conversion.shape) == 1:
        yield conversion.apply(trained.read(conversion.stored_name, (0,), conversion.shape))
        return
    *stack, rows, columns = conversion.shape
    head = conversion.permuted_head or 1
    step = head * max(1, storage.BAND // (head * columns))
    matrices = [(expert,) for expert in range(stack[0])] if stack else [()]
    for matrix in matrices:
        for start in range(0, rows, step):
            offset = (*matrix, conversion.first_row + start, 0)
            size = (*(1 for _ in matrix), min(step, rows - start), columns)
            yield conversion.apply(trained.read(conversion.stored_name, offset, size).reshape(-1, columns))


def without_lora(trained: TrainedTensors) -> TrainedTensors:
    """Return the model under the A and B matrices. It keeps trained whole weights and token rows."""
    rest = {name: pieces for name, pieces in trained.tensors.items() if not name.endswith(LORA_SUFFIXES)}
    return replace(trained, tensors=rest)


def adapter_tensors(trained: TrainedTensors, conversions: list[Conversion]) -> list[GgufTensor]:
    """Return the A and B matrix of each adapted tensor, as llama.cpp multiplies them."""
    tensors = []
    for conversion in conversions:
        weight = conversion.stored_name
        module = weight.removesuffix(".weight")
        pairs = (
            (module + adapters.A, module + adapters.B),
            (weight + experts.A, weight + experts.B),
            (module + EMBEDDING_A, module + EMBEDDING_B),
        )
        for a, b in pairs:
            if a in trained.tensors:
                tensors.append(_lora_half(f"{conversion.name}.lora_a", trained.tensors[a], conversion, _converted_a))
                tensors.append(_lora_half(f"{conversion.name}.lora_b", trained.tensors[b], conversion, _converted_b))
    return tensors


def _lora_half(
    name: str, pieces: list[Piece], conversion: Conversion, convert: Callable[[Tensor, Conversion], Tensor]
) -> GgufTensor:
    shape = convert(torch.empty(extent(pieces), device="meta"), conversion).shape
    return GgufTensor(name, tuple(shape), lambda: [convert(read_whole(pieces).float(), conversion)])


def _converted_a(a: Tensor, conversion: Conversion) -> Tensor:
    return a.T if conversion.name == EMBEDDING else a  # llama.cpp looks a token's row up in it


def _converted_b(b: Tensor, conversion: Conversion) -> Tensor:
    if b.ndim == 3:
        return b.narrow(1, conversion.first_row, conversion.shape[1])
    return conversion.apply(b)
