"""Writing trained tensors as a transformers or PEFT folder, with a few rows of one tensor in memory at a time."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from treadle import hub
from treadle.hub.llada2 import is_llada2
from treadle.models.export import metadata, rounding, source_files
from treadle.models.export.trained_tensors import TrainedTensors, place_of, read_region
from treadle.models.lora import adapter_files, adapters
from treadle.models.stock import stored_names, tensors_of
from treadle.models.weights import llada2
from treadle.models.weights.formats.pickles import exported_name
from treadle.models.weights.storage import (
    Piece,
    Shape,
    TensorEntry,
    bands,
    extent,
    read_whole,
    write_file,
)
from treadle.models.weights.token_rows import ROWS
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime.errors import TreadleError
from treadle.runtime.file_names import ADAPTER_WEIGHTS, EXTRA_TENSORS

DTYPES = {"auto": None, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class TrainedWeights(TrainedTensors):
    """A run's trained tensors, with the means to write them as a transformers or PEFT folder."""

    def write_adapter(self, out: Path, base: ModelSettings, dtype: torch.dtype | None) -> str | None:
        """Write a PEFT folder, in fp32 unless `dtype` is given. Returns a note for the user, if there is one."""
        assert self.adapter is not None
        tokens = list(self.source.trained_tokens)
        rows = {name.removesuffix(ROWS): tokens for name in self.tensors if name.endswith(ROWS)}
        ends = adapters.adapted_ends(self.source.architecture, self.adapter)
        as_whole = bool(ends) or self.source.untied  # then PEFT can hold no single rows, only whole weights
        with_rows = {adapter_files.base_key(module, module in ends): module for module in rows} if as_whole else {}
        tensors = {name: name for name in self.tensors if not (as_whole and name.endswith(ROWS))}
        whole = {path: name for path, name in stored_names(self.source.architecture).items() if name in self.tensors}
        config = adapters.peft_config(
            self.source.architecture,
            self.adapter,
            base_model_name_or_path=base.name,
            revision=base.revision,
            trainable_token_indices=None if as_whole else rows or None,
            modules_to_save=sorted({path.rpartition(".")[0] for path in whole}) or None,
            ensure_weight_tying=any(path != name for path, name in whole.items()),
        )
        if self.adapter.quantize:
            scheme = {"quantize": self.adapter.quantize, "scales": self.source.adaptation.nf4_scales}
            (out / hub.QUANTISED).write_text(json.dumps(scheme) + "\n")
        if change := self.source.adaptation.base_change:  # PEFT then makes the same change as it loads the adapter
            config.init_lora_weights = change.method
            if change.method == "loftq":
                config.loftq_config = {"loftq_bits": change.bits, "loftq_iter": change.iterations}
        config.inference_mode = True
        config.save_pretrained(out)
        dtype = dtype or torch.float32
        names = adapter_files.peft_names(self.source.architecture, tensors | whole)

        def values(key: str) -> list[Tensor]:
            if key in with_rows:
                return [_cast(key, self._with_trained_rows(with_rows[key]), dtype)]
            tensor = read_whole(self.tensors[names[key]])
            return [_cast(key, adapter_files.to_peft(names[key], tensor), dtype)]

        shapes = {}
        for key, name in names.items():
            blank = torch.empty(extent(self.tensors[name]), device="meta")
            shapes[key] = tuple(adapter_files.to_peft(name, blank).shape), dtype
        for key, module in with_rows.items():
            shapes[key] = tuple(self.source.architecture.get_submodule(module).weight.shape), dtype
        write_file(out / ADAPTER_WEIGHTS, shapes, values, {})
        source_files.copy_licences(self.source.folder, out)
        self._write_extra_tensors(out)

        notes = []
        if dtype in rounding.NAMES:
            notes.append(rounding.choose_dtype(dtype, dtype, self.adapter_rounding_loss(dtype))[1])
        if overrides := self.source.overrides:
            (out / hub.CONFIG_OVERRIDES).write_text(json.dumps(overrides, indent=2) + "\n")
            base_config = hub.config_json(self.source.folder, self.source.trust_remote_code, overrides)
            (out / hub.BASE_CONFIG).write_text(json.dumps(base_config, indent=2) + "\n")
            notes.append(f"PEFT does not apply model.config: load the base with {hub.BASE_CONFIG}, or merge.")
        return " ".join(filter(None, notes)) or None

    def _with_trained_rows(self, module: str) -> Tensor:
        """Return the whole weight of the embedding or the head, with its trained rows written in."""
        rows = len(self.source.architecture.get_submodule(module).weight)
        weight = self.source.row_reader(stored_names(self.source.architecture)[f"{module}.weight"])(slice(0, rows))
        weight[list(self.source.trained_tokens)] = read_whole(self.tensors[module + ROWS]).float()
        return weight

    def write_model(self, out: Path, dtype: torch.dtype | None, experts: str | None = None) -> str | None:
        """Write the source's files, names and ties, with adapters merged. Returns a note for the user, if there is one.

        Without a `dtype`, tensors keep the source's, unless that would round the training away.
        `experts` is the layout of a LLaDA2 model's.
        """
        return self.mergeable()._write_model(out, dtype, experts)

    def _write_model(self, out: Path, dtype: torch.dtype | None, experts: str | None) -> str | None:
        self._write_extra_tensors(out)
        source_files.copy_model_files(self.source.folder, out)
        dtype, note = self._choose_dtype(dtype)
        if self.source.pieces is None:
            self._write_through_transformers(out, dtype)
        else:
            self._write_in_bands(out, self.source.pieces, dtype, experts)
        return note

    def _write_extra_tensors(self, out: Path) -> None:
        if self.source.extra_tensors and self.source.spare:
            (out / EXTRA_TENSORS).write_text(json.dumps(self.source.extra_tensors) + "\n")

    def _choose_dtype(self, requested: torch.dtype | None) -> tuple[torch.dtype | None, str | None]:
        narrow = requested or self._narrow_source_dtype
        if narrow is None or narrow not in rounding.NAMES or not self.tensors:
            return requested, None
        return rounding.choose_dtype(requested, narrow, self.rounding_loss(narrow, self.changed_weights()))

    @property
    def _narrow_source_dtype(self) -> torch.dtype | None:
        """The 16-bit dtype in which the source's weights are stored, or else in which its config loads them."""
        spare = set(self.source.spare)
        stored = [entry.dtype for entry in self.source.entries if entry not in spare]
        loaded = getattr(self.source.config, "dtype", None)
        return next((dtype for dtype in (*stored, loaded) if dtype in rounding.NAMES), None)

    def _write_in_bands(
        self, out: Path, stored: dict[str, list[Piece]], dtype: torch.dtype | None, experts: str | None
    ) -> None:
        """Write each of the source's files again, one band of rows at a time."""
        places = stored
        if is_llada2(self.source.config):
            places = llada2.arranged(self.source.architecture, stored, merged=experts == "merged")
        owners = {piece.entry: (name, piece) for name, pieces in places.items() for piece in pieces}
        readable = {piece.entry for pieces in stored.values() for piece in pieces}
        buffers = dict(self.source.architecture.named_buffers())

        def dtype_of(entry: TensorEntry) -> torch.dtype:
            if not dtype or not entry.dtype.is_floating_point:
                return entry.dtype
            # A buffer is never narrowed: in 16 bits, DeepSeek's router bias would pick other experts.
            buffer = entry in owners and owners[entry][0] in buffers
            return torch.promote_types(dtype, entry.dtype) if buffer else dtype

        def values(entry: TensorEntry, band: tuple[slice, ...]) -> Tensor:
            if entry not in owners:  # a tensor that the model does not use
                return entry.read(band).to(dtype_of(entry))
            name, piece = owners[entry]
            offset, size = place_of(piece, band)
            shape = size[len(size) - len(band) :]

            def original() -> Tensor:
                return entry.read(band) if entry in readable else read_region(stored[name], offset, size)

            return _cast(entry.key, self._value(name, offset, size, original).view(shape), dtype_of(entry))

        def produce(tensors: dict[str, list[TensorEntry]], key: str) -> Iterator[Tensor]:
            for entry in tensors[key]:
                for band in bands(entry.shape):
                    rows = values(entry, band)
                    yield rows.mT if entry.stored_transposed else rows

        files: dict[str, dict[str, list[TensorEntry]]] = defaultdict(lambda: defaultdict(list))
        for entry in sorted([*owners, *self.source.spare], key=lambda entry: (entry.key, entry.start or 0)):
            files[exported_name(entry.file)][entry.key].append(entry)
        for name, tensors in files.items():
            shapes = {
                key: (_joined_shape([part.as_stored() for part in parts]), dtype_of(parts[0]))
                for key, parts in tensors.items()
            }
            write_file(out / name, shapes, functools.partial(produce, tensors), {})
        metadata.write_index(out)
        metadata.write_config(out, self.source, dtype, experts)

    @torch.no_grad()
    def _write_through_transformers(self, out: Path, dtype: torch.dtype | None) -> None:
        """Load the whole model and have transformers save it, for a layout that pieces cannot express."""
        model = self.source.load_whole(dtype or "auto")
        names = stored_names(model)
        for path, tensor in tensors_of(model):
            if names[path] == path:
                value = self._value(path, (0,) * tensor.ndim, tensor.shape, tensor.detach)
                tensor.copy_(_cast(path, value, tensor.dtype))
        model.generation_config = hub.read_generation_config(out, model.config)
        model.save_pretrained(out)
        spare = {entry.key: entry for entry in self.source.spare}
        if spare:
            if (out / "model.safetensors").exists():
                (out / "model.safetensors").rename(out / "model-trained.safetensors")
            shapes = {key: (entry.shape, entry.dtype) for key, entry in spare.items()}
            write_file(
                out / "model-spare.safetensors", shapes, lambda key: [spare[key].read().to(spare[key].dtype)], {}
            )
            metadata.write_index(out)


def _joined_shape(parts: list[TensorEntry]) -> Shape:
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:]) if parts[0].shape else ()


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    cast = tensor.to(dtype)
    if cast.dtype == torch.float16 and cast.isinf().any() and not tensor.isinf().any():
        raise TreadleError(f"{name} does not fit in fp16; export in bf16 or fp32")
    return cast
