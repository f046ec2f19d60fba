"""The source model's files, and where each of their tensors belongs in the model in memory.

The mapping serves both ways: to load slices and to export.
"""

import copy
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import FineGrainedFP8Config
from transformers.pytorch_utils import Conv1D

from treadle import hub
from treadle.hub.llada2 import is_llada2
from treadle.models.stock import (
    ConfigKey,
    Model,
    allocate,
    cast_frozen_weights,
    fp8_block,
    skeleton,
    stored_names,
    tensors_of,
    tower_weights,
)
from treadle.models.weights import llada2, nf4
from treadle.models.weights.adaptation import Adaptation
from treadle.models.weights.extra_tensors import check_extras
from treadle.models.weights.placement import place_entries
from treadle.models.weights.residuals import original_of, residual_of
from treadle.models.weights.storage import Piece, Shape, TensorEntry, extent, read_header, read_into, region
from treadle.models.weights.token_rows import embedding_and_head_of, with_new_rows
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime.errors import InputError, ModelSettingError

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
    nf4: frozenset[str] = frozenset()  # the weights that the model in memory holds in 4 bits
    frozen: tuple[str, ...] = ()  # parts of the towers
    adaptation: Adaptation = field(default_factory=Adaptation)
    overrides: Mapping[str, Any] = field(default_factory=dict)  # `model.config`, which `config` already has
    extra_tensors: tuple[str, ...] = ()  # `model.extra_tensors`

    @classmethod
    def open(cls, settings: ModelSettings) -> Self:
        """Fetch the model's files, and check that their tensors match its config."""
        config = hub.model_config(settings)
        model = _shared_skeleton(ConfigKey.of(config, settings.trust_remote_code), frozen=())
        folder = hub.fetch(settings, weights=True)
        entries = [entry for path in _weight_files(folder) for entry in read_header(path)[0]]
        if block := fp8_block(config):
            entries = _with_scales(entries, block)
        placed: dict[str, list[Piece]] | None
        spare: list[TensorEntry] = []
        if is_llada2(config):
            placed = llada2.place(model, entries, folder)
        else:
            placed, spare = place_entries(model, entries)
        check_extras(model, spare, settings.extra_tensors, folder)
        source = cls(
            folder,
            config,
            settings.trust_remote_code,
            entries,
            spare,
            pieces=None,
            overrides=settings.config,
            extra_tensors=settings.extra_tensors,
        )
        if placed is None:
            return source
        if _stored_untied(model, placed):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            model = _shared_skeleton(ConfigKey.of(config, settings.trust_remote_code), frozen=())
        pieces: dict[str, list[Piece]] = defaultdict(list)
        for path, name in stored_names(model).items():
            pieces[name] += placed.get(path, [])
        for name, weight in model.named_parameters():
            if not pieces[name]:
                raise InputError(
                    f"model.name: {folder} has no tensor for {name}. Check that its files are whole, and that its "
                    "config.json and any model.config describe them"
                )
            if extent(pieces[name]) != weight.shape:
                raise ModelSettingError.of(
                    f"{name} is {extent(pieces[name])}, but its config says {(*weight.shape,)}.",
                    "Correct its config.json, or override keys with model.config",
                    without_recipe="Correct its config.json",
                )
        return replace(source, pieces={name: own for name, own in pieces.items() if own})

    @property
    def size(self) -> int:
        """The number of its weights."""
        return sum(math.prod(entry.shape) for entry in self.entries)

    def skeleton(self) -> Model:
        """Build a new stock model on the meta device, with the frozen parts of its towers frozen."""
        return _with_frozen_towers(skeleton(self.config, self.trust_remote_code), self.frozen)

    @cached_property
    def architecture(self) -> Model:
        """A skeleton that is built once and shared. Read its structure, but never change it."""
        return _shared_skeleton(ConfigKey.of(self.config, self.trust_remote_code), frozen=self.frozen)

    def prepared(self, tokens: Sequence[int], quantised: bool, frozen: Sequence[str] = ()) -> Self:
        """Return the model as a run uses it: with new tokens, NF4 weights and frozen parts of its towers."""
        packed = nf4.names_in(self.architecture) if quantised else frozenset()
        return replace(self._with_tokens(tokens), nf4=packed, frozen=tuple(frozen))

    def adapted(self, adaptation: Adaptation) -> Self:
        """Return the model as the base of a LoRA run with this adaptation, in place of any earlier one."""
        source = replace(self.bare(), adaptation=adaptation)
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
        return replace(self, pieces=pieces, adaptation=Adaptation())

    @property
    def trained_tokens(self) -> tuple[int, ...]:
        """The tokens whose rows in the embedding and the head are trained under LoRA."""
        return (*self.new_tokens, *self.adaptation.token_rows)

    def with_nf4_rounding(self, name: str, rows: Tensor) -> Tensor:
        """Return whole rows of a weight as the model computes with them: rounded to NF4, if the weight is quantised."""
        return nf4.unpack(nf4.pack(rows), torch.float32) if name in self.nf4 else rows

    def _with_tokens(self, tokens: Sequence[int]) -> Self:
        """Return the model with rows for these new tokens. It grows only if they lie outside it."""
        if not tokens:
            return self
        if self.pieces is None:
            raise InputError("model.name: treadle cannot add a token to a model whose tensors transformers rearranges")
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
        """Load the whole stock model onto the CPU."""
        beyond_transformers = is_llada2(self.config) or self.new_tokens or self.adaptation.base_change
        if isinstance(dtype, torch.dtype) and beyond_transformers:
            model = self.skeleton().requires_grad_(False)
            cpu = torch.device("cpu")
            cast_frozen_weights(model, dtype)
            allocate(model, cpu, cpu)
            self.fill([(name, tensor, (0,) * tensor.ndim) for name, tensor in tensors_of(model)])
            return model
        options = {}
        if fp8_block(self.config):
            options["quantization_config"] = FineGrainedFP8Config(dequantize=True)
        model, report = hub.auto_class(self.config).from_pretrained(
            self.folder,
            config=copy.deepcopy(self.config),
            dtype=dtype,
            trust_remote_code=self.trust_remote_code,
            use_safetensors=True,
            use_kernels=False,  # on CUDA, transformers would otherwise fetch kernels from the hub and run them
            output_loading_info=True,
            **options,
        )
        if report["missing_keys"]:
            raise InputError(f"model.name: {self.folder} has no tensor for {min(report['missing_keys'])}")
        return model

    @torch.no_grad()
    def fill(self, targets: list[tuple[str, Tensor, Shape]]) -> None:
        """Read values into each target: a stored name, a tensor, and that tensor's offset in the whole.

        A buffer that the files lack stays as it was built.
        """
        whole = dict(tensors_of(self.load_whole(torch.float32))) if self.pieces is None and targets else {}

        def read(name: str, tensor: Tensor, offset: Shape) -> Tensor:
            if self.pieces is None:
                tensor.copy_(whole[name][region(offset, tensor.shape)])
            elif name in self.pieces:
                read_into(tensor, offset, self.pieces[name])
            return tensor

        for name, tensor, offset in targets:
            if name not in self.nf4:
                read(name, tensor, offset)
            elif tensor.numel():
                start = nf4.columns(offset[1])
                width = nf4.columns(tensor.shape[1])
                unpacked = read(name, tensor.new_empty(len(tensor), width, dtype=torch.float32), (offset[0], start))
                tensor.copy_(nf4.pack(unpacked))

    @cached_property
    def fingerprint(self) -> str:
        """A digest that tells one model from another cheaply, from its config and the first rows of some tensors."""
        config = json.loads((self.folder / "config.json").read_bytes())
        config.pop("transformers_version", None)
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
        if self.overrides:
            digest.update(json.dumps(self.overrides, sort_keys=True).encode())
        entries = sorted(self.entries, key=lambda entry: entry.key)
        for entry in entries[:: 1 + len(entries) // 512]:
            first = entry.read((slice(0, 1),) * (len(entry.shape) - 1))
            digest.update(entry.key.encode() + first.flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()


@lru_cache(maxsize=8)  # a run makes several `SourceModel`s of one config, and a large skeleton takes seconds
def _shared_skeleton(key: ConfigKey, *, frozen: tuple[str, ...]) -> Model:
    return _with_frozen_towers(skeleton(key.config, key.trust_remote_code), frozen)


def _with_frozen_towers(model: Model, frozen: tuple[str, ...]) -> Model:
    for _, weight, parts in tower_weights(model):
        weight.requires_grad_(parts.isdisjoint(frozen))
    return model


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if not index.is_file():
        raise InputError(
            f"model.name: {folder} has no model.safetensors. Other formats are pickles, which can run code; "
            "if you trust this one, load it with transformers and save it again"
        )
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"model.name: {index} has no readable weight_map") from None


def _with_scales(entries: list[TensorEntry], block: Shape) -> list[TensorEntry]:
    """Join each fp8 tensor and its scales into one entry, which is exported in bf16."""
    scales = {entry.key.removesuffix("_scale_inv"): entry for entry in entries if entry.key.endswith("_scale_inv")}
    for entry in entries:
        if entry.dtype == torch.float8_e4m3fn and entry.key not in scales:
            raise InputError(f"model.name: {entry.key} is in fp8, and has no {entry.key}_scale_inv")
    return [
        replace(entry, dtype=torch.bfloat16, scales=scales[entry.key], block=block) if entry.key in scales else entry
        for entry in entries
        if not entry.key.endswith("_scale_inv")
    ]


def _stored_untied(model: Model, placed: dict[str, list[Piece]]) -> bool:
    """Return whether weights that the config ties are stored with different values. As in transformers, those win."""
    pairs = [(path, name) for path, name in stored_names(model).items() if path != name]
    rows = (slice(0, 1024),)
    return any(
        not torch.equal(placed[path][0].entry.read(rows), placed[name][0].entry.read(rows))
        for path, name in pairs
        if path in placed and name in placed
    )
