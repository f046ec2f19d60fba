"""The source model's files, and where each of their tensors belongs in the model in memory.

The mapping serves both ways: to load slices and to export.
"""

import copy
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from treadle import hub
from treadle.hub.llada2 import is_llada2
from treadle.hub.quantization import Quantization
from treadle.models.stock import (
    ConfigKey,
    Model,
    allocate,
    cast_frozen_weights,
    skeleton,
    stored_names,
    tensors_of,
    with_frozen_towers,
)
from treadle.models.weights import placement
from treadle.models.weights.adaptation import Adaptation
from treadle.models.weights.extra_tensors import check_extras
from treadle.models.weights.formats import stored_model
from treadle.models.weights.formats.encoding import read_blocks
from treadle.models.weights.formats.grid import Blocks, Grid
from treadle.models.weights.four_bit.reading import fill_packed, rounded
from treadle.models.weights.four_bit.selection import NF4_BLOCK, FrozenBase, PackedWeight, select_weights
from treadle.models.weights.residuals import original_of, residual_of
from treadle.models.weights.storage import Piece, Shape, TensorEntry, read_into, region
from treadle.models.weights.token_rows import embedding_and_head_of, pieces_of_one_end, with_new_rows
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime.errors import InputError

RowReader = Callable[[slice], Tensor]  # from a span of a matrix's rows to their values in fp32


@dataclass(frozen=True)
class SourceModel:
    """The model that a run starts from, as files. No weight is loaded until it is asked for."""

    folder: Path
    config: Any
    trust_remote_code: bool
    entries: list[TensorEntry]
    spare: list[TensorEntry]  # those that the model's class does not hold
    # By stored name. None if transformers must rearrange the tensors, which it does with the whole model in memory.
    pieces: dict[str, list[Piece]] | None
    new_tokens: tuple[int, ...] = ()
    base: FrozenBase | None = None  # None if every weight is trained, so that none can be held in 4 bits
    frozen: tuple[str, ...] = ()  # parts of the towers
    adaptation: Adaptation = field(default_factory=Adaptation)
    overrides: Mapping[str, Any] = field(default_factory=dict)  # `model.config`, which `config` already has
    extra_tensors: tuple[str, ...] = ()  # `model.extra_tensors`
    quantization: Quantization | None = None  # of the files
    merged_adapter: str = ""  # the digest of an adapter that `pieces` merge in as they are read
    untied: bool = False  # an adapter has given it a head of its own, where its files tie the head to the embedding

    @classmethod
    def from_config(cls, settings: ModelSettings) -> Self:
        """Return the model without its weights' files, as `plan` needs it. A format that cannot be read is refused."""
        folder = hub.fetch(settings, weights=False)
        quantization = hub.read_quantization(folder)
        return cls(
            folder,
            hub.model_config(settings),
            settings.trust_remote_code,
            entries=[],
            spare=[],
            pieces=None,
            overrides=settings.config,
            extra_tensors=settings.extra_tensors,
            quantization=quantization,
        )

    @classmethod
    def open(cls, settings: ModelSettings) -> Self:
        """Fetch the model's files, and check that their tensors match its config."""
        source = cls.from_config(settings)
        model = source.architecture
        folder = hub.fetch(settings, weights=True)
        entries = stored_model.read_entries(folder, source.quantization, model)
        placed, spare = placement.place(model, entries, folder, quantised=bool(source.quantization))
        check_extras(model, spare, settings.extra_tensors, folder)
        source = replace(source, folder=folder, entries=entries, spare=spare)
        if placed is None:
            return source
        if placement.stored_untied(model, placed):
            source.config.tie_word_embeddings = source.config.get_text_config().tie_word_embeddings = False
        return replace(source, pieces=placement.by_stored_name(source.architecture, placed, folder))

    @property
    def size(self) -> int:
        """The number of its weights."""
        return sum(math.prod(entry.shape) for entry in self.entries)

    @property
    def needs_decoding(self) -> bool:
        """Whether its files are quantised or pickled. transformers is given only plain safetensors to read."""
        return bool(self.quantization) or hub.weight_files(self.folder)[0].suffix != ".safetensors"

    def skeleton(self) -> Model:
        """Build a new stock model on the meta device, with the frozen parts of its towers frozen."""
        return with_frozen_towers(skeleton(self.config, self.trust_remote_code), self.frozen)

    @cached_property
    def architecture(self) -> Model:
        """A skeleton that is built once and shared. Read its structure, but never change it."""
        return _shared_skeleton(ConfigKey.of(self.config, self.trust_remote_code), frozen=self.frozen)

    @cached_property
    def stored_grids(self) -> dict[str, Grid]:
        """The weights that are stored in 4 bits, in whole blocks of inputs. Without files, as the config says."""
        if self.quantization is None:
            return {}
        if not self.entries:
            return stored_model.grids_in_config(self.architecture, self.quantization, self.config)
        return stored_model.grids_in_files(self.architecture, self.pieces or {})

    def read_blocks(self, name: str, offset: Shape, size: Shape) -> Blocks:
        """Return the codes and scales of a region of one of the `stored_grids`, as [..., outputs, inputs].

        The region is in the model's orientation, and must be whole blocks.
        """
        assert self.pieces is not None
        return read_blocks(self.pieces[name], offset, size)

    def prepared(self, tokens: Sequence[int], base: FrozenBase | None, frozen: Sequence[str] = ()) -> Self:
        """Return the model as a run uses it: with new tokens, a frozen base and frozen parts of its towers."""
        source = replace(self._with_tokens(tokens), base=base, frozen=tuple(frozen))
        if base and base.quantize and not source.packed and not source.stored_grids:
            raise InputError(
                f"lora.quantize: the model has no linear layer whose inputs are a multiple of {NF4_BLOCK}; "
                "remove lora.quantize"
            )
        return source

    def as_frozen(self) -> Self:
        """Return the model as a reference or a teacher holds it, with what is stored in 4 bits kept so."""
        return self if self.base else replace(self, base=FrozenBase())

    @cached_property
    def packed(self) -> dict[str, PackedWeight]:
        """The weights that the model in memory holds in 4 bits."""
        if self.base is None or not (self.base.quantize or self.quantization):
            return {}
        return select_weights(self.architecture, self.base, self.stored_grids, self.adaptation.nf4_scales)

    def frozen_bytes(self, dtype: torch.dtype) -> int:
        """Return the bytes of its weights if none is trained, and those that are not packed are in `dtype`."""
        total = 0
        for name, weight in self.architecture.named_parameters():
            if packed := self.packed.get(name):
                total += weight.numel() // packed.layout.inputs * packed.layout.row_bytes
            else:
                total += weight.numel() * dtype.itemsize
        return total

    def adapted(self, adaptation: Adaptation) -> Self:
        """Return the model as the base of a LoRA run with this adaptation, in place of any earlier one."""
        source = replace(self.bare(), adaptation=adaptation)
        if adaptation.own_head:
            source = source.with_own_head()
        if not (change := adaptation.base_change):
            return source
        model = self.architecture
        pieces = dict(source.pieces or {})
        for name in change.weights:
            (piece,) = pieces[name]
            transposed = isinstance(model.get_submodule(name.removesuffix(".weight")), Conv1D)
            pieces[name] = [replace(piece, entry=residual_of(piece.entry, change, transposed))]
        return replace(source, pieces=pieces)

    def bare(self) -> Self:
        """Return the model without anything that an adapter has done to it."""
        pieces = self.pieces and {
            name: [replace(piece, entry=original_of(piece.entry)) for piece in own] for name, own in self.pieces.items()
        }
        return replace(self, pieces=pieces, adaptation=Adaptation(nf4_scales=self.adaptation.nf4_scales))

    def with_own_head(self) -> Self:
        """Return the model with its head untied, and starting as a copy of the embedding."""
        ends = embedding_and_head_of(self.architecture)
        (embedding_path, embedding), (_, head) = ends.items()
        if embedding.weight is not head.weight:
            return self
        config = copy.deepcopy(self.config)
        config.tie_word_embeddings = False
        config.get_text_config().tie_word_embeddings = False
        if not self.entries:  # only its config is known
            return replace(self, config=config, untied=True)
        if self.pieces is None:
            raise InputError("model.name: its adapter unties the head, which treadle cannot do to this model")
        shared = self.pieces[f"{embedding_path}.weight"]
        own = {f"{path}.weight": pieces_of_one_end(path, shared) for path in ends}
        return replace(self, config=config, pieces=self.pieces | own, untied=True)

    @property
    def trained_tokens(self) -> tuple[int, ...]:
        """The tokens whose rows in the embedding and the head are trained under LoRA."""
        return (*self.new_tokens, *self.adaptation.token_rows)

    def as_computed(self, name: str, rows: Tensor, offset: Shape) -> Tensor:
        """Return whole rows of a weight as the model computes with them: rounded to NF4, if the run quantises it."""
        weight = self.packed.get(name)
        if not weight or weight.stored_as:
            return rows
        return rounded(rows, offset, weight, partial(read_into, pieces=(self.pieces or {}).get(name, [])))

    def _with_tokens(self, tokens: Sequence[int]) -> Self:
        """Return the model with rows for these new tokens. It grows only if they lie outside it."""
        if not tokens:
            return self
        if self.pieces is None:
            raise InputError("model.name: treadle cannot add a token to a model whose tensors transformers rearranges")
        if hasattr(getattr(self.config, "audio_config", None), "vocab_offset"):
            raise InputError(
                "model.name: treadle cannot add a token to this model, which takes every higher id for an audio "
                "token; use one of its <unused> tokens"
            )
        config = copy.deepcopy(self.config)
        ends = embedding_and_head_of(self.architecture)
        size = max(config.get_text_config().vocab_size, max(tokens) + 1)
        config.get_text_config().vocab_size = size
        pieces = {
            name: [part for piece in stored for part in with_new_rows(piece.entry, tokens, size)]
            for name, stored in self.pieces.items()
            if name.rpartition(".")[0] in ends
        }
        return replace(self, config=config, pieces=self.pieces | pieces, new_tokens=tuple(tokens))

    def first_rows(self, module: str) -> Tensor:
        """Return the first values of the trained tokens' rows in the embedding or the head."""
        read = self.row_reader(f"{module}.weight")
        return torch.cat([read(slice(token, token + 1)) for token in self.trained_tokens])

    def row_reader(self, name: str) -> RowReader:
        """Return a function that reads a span of this matrix's rows."""
        if self.pieces is None:
            whole = self.load_whole().get_parameter(name).detach()
            return lambda span: whole[span].float()
        pieces = self.pieces[name]

        def read(span: slice) -> Tensor:
            rows = torch.empty(span.stop - span.start, pieces[0].size[1])
            read_into(rows, (span.start, 0), pieces)
            return rows

        return read

    def load_whole(self, dtype: torch.dtype | str = "auto") -> Model:
        """Load the whole stock model onto the CPU, with no weight packed."""
        differs_from_files = self.new_tokens or self.adaptation.base_change or self.merged_adapter or self.untied
        beyond_transformers = differs_from_files or self.needs_decoding or is_llada2(self.config)
        if isinstance(dtype, torch.dtype) and self.pieces is not None and beyond_transformers:
            model = self.skeleton().requires_grad_(False)
            cpu = torch.device("cpu")
            cast_frozen_weights(model, dtype)
            allocate(model, cpu, cpu)
            replace(self, base=None).fill_whole(model)
            return model
        options = {
            "config": hub.without_quantization(self.config),
            "dtype": dtype,
            "use_kernels": False,  # on CUDA, transformers would otherwise fetch kernels from the hub and run them
            "output_loading_info": True,
        }
        if self.needs_decoding:
            decoded = {entry.key: _decoded(entry, dtype) for entry in self.entries}
            model, report = type(self.architecture).from_pretrained(None, state_dict=decoded, **options)
        else:
            model, report = hub.auto_class(self.config).from_pretrained(
                self.folder,
                trust_remote_code=self.trust_remote_code,
                use_safetensors=True,
                **options,
            )
        if report["missing_keys"]:
            raise InputError(f"model.name: {self.folder} has no tensor for {min(report['missing_keys'])}")
        return model

    def fill_whole(self, model: Model) -> None:
        """Read values into every tensor of a model that is not sharded."""
        names = stored_names(model)
        tensors = {names[path]: tensor for path, tensor in tensors_of(model)}
        self.fill([(name, tensor, (0,) * tensor.ndim) for name, tensor in tensors.items()])

    @torch.no_grad()
    def fill(self, targets: list[tuple[str, Tensor, Shape]]) -> None:
        """Read values into each target: a stored name, a tensor, and that tensor's offset in the whole.

        A buffer that the files lack stays as it was built.
        """
        whole = dict(tensors_of(self.load_whole(torch.float32))) if self.pieces is None and targets else {}

        def read(name: str, tensor: Tensor, offset: Shape) -> None:
            if self.pieces is None:
                tensor.copy_(whole[name][region(offset, tensor.shape)])
            elif name in self.pieces:
                read_into(tensor, offset, self.pieces[name])
            elif name not in dict(self.architecture.named_buffers()):
                raise RuntimeError(f"{self.folder} has no tensor for {name}, which would be left uninitialised")

        for name, tensor, offset in targets:
            if weight := self.packed.get(name):
                fill_packed(tensor, offset, weight, partial(read, name), partial(self.read_blocks, name))
            else:
                read(name, tensor, offset)

    @cached_property
    def fingerprint(self) -> str:
        """A digest that tells one model from another cheaply, from its config and the first rows of some tensors."""
        config = json.loads((self.folder / "config.json").read_bytes())
        config.pop("transformers_version", None)
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
        digest.update(self.merged_adapter.encode())
        if self.overrides:
            digest.update(json.dumps(self.overrides, sort_keys=True).encode())
        entries = sorted(self.entries, key=lambda entry: entry.key)
        for entry in entries[:: 1 + len(entries) // 512]:
            first = entry.read((slice(0, 1),) * (len(entry.shape) - 1))
            digest.update(entry.key.encode() + first.flatten().contiguous().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()


@lru_cache(maxsize=8)  # a run makes several `SourceModel`s of one config, and a large skeleton takes seconds
def _shared_skeleton(key: ConfigKey, *, frozen: tuple[str, ...]) -> Model:
    return with_frozen_towers(skeleton(key.config, key.trust_remote_code), frozen)


def _decoded(entry: TensorEntry, dtype: torch.dtype | str) -> Tensor:
    if entry.encoding is None:
        return entry.read()
    return entry.read().to(dtype if isinstance(dtype, torch.dtype) else entry.dtype)
