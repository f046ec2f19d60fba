"""Writing a trained model as GGUF files, with a few rows of one tensor in memory at a time."""

import math
import os
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Self

import gguf
import numpy as np

from treadle.models.export import rounding
from treadle.models.export.gguf import quants
from treadle.models.export.gguf.hyperparameters import Hyperparameters
from treadle.models.export.gguf.ollama_limits import ollama_notes
from treadle.models.export.gguf.sampling import Sampling
from treadle.models.export.gguf.tensors import (
    EMBEDDING,
    HEAD,
    Conversion,
    GgufTensor,
    adapter_tensors,
    conversions_of,
    model_tensors,
    without_lora,
)
from treadle.models.export.gguf.vocabulary import Vocabulary
from treadle.models.export.trained_tensors import TrainedTensors
from treadle.models.stock import towers_of
from treadle.runtime.errors import InputError

VALUE_TYPES = {int: gguf.GGUFValueType.UINT32, float: gguf.GGUFValueType.FLOAT32, str: gguf.GGUFValueType.STRING}


@dataclass(frozen=True)
class Metadata:
    """What a GGUF file holds beside the weights and their hyperparameters."""

    name: str
    vocabulary: Vocabulary
    chat_template: str
    sampling: Sampling


def check_supported(trained: TrainedTensors, quant: str, as_adapter: bool) -> None:
    """Raise InputError if the model cannot be written as asked, or if llama.cpp would not run it as it was trained."""
    _Export.of(trained, quant, as_adapter)


def write_model(path: Path, trained: TrainedTensors, metadata: Metadata, quant: str) -> str | None:
    """Write the model with its adapter merged in. Returns a note for the user, if there is one."""
    export = _Export.of(trained, quant, as_adapter=False)
    export.write_model(path, export.trained, metadata)
    return export.note(metadata.vocabulary, rounded=export.trained)


def write_adapter(
    base_path: Path, adapter_path: Path, trained: TrainedTensors, metadata: Metadata, quant: str
) -> str | None:
    """Write the A and B matrices in f32, and the model under them. Returns a note for the user, if there is one.

    llama.cpp's adapters hold nothing else, so the base has the rest: trained whole weights and token rows, QLoRA's
    rounding, and what PiSSA took out.
    """
    export = _Export.of(trained, quant, as_adapter=True)
    base = without_lora(export.trained)
    export.write_model(base_path, base, metadata)
    export.write_adapter(adapter_path, metadata)
    return export.note(metadata.vocabulary, rounded=base)


@dataclass(frozen=True)
class _Export:
    """A model that has passed every check, and the form in which to write it."""

    trained: TrainedTensors
    hyperparameters: Hyperparameters
    conversions: list[Conversion]
    quant: str
    as_adapter: bool

    @classmethod
    def of(cls, trained: TrainedTensors, quant: str, as_adapter: bool) -> Self:
        quants.check_quant(quant)
        hyperparameters = Hyperparameters.of(trained.source.architecture)
        # llama.cpp would apply a tied embedding's adapter to the head too, so the adapter form unties them as well.
        trained = trained.mergeable()
        conversions = conversions_of(trained.source.architecture, hyperparameters)
        if as_adapter and trained.adapter and trained.adapter.dora:
            raise InputError("lora.dora: llama.cpp's adapters cannot hold DoRA's magnitudes; leave out --no-merge")
        if as_adapter and not adapter_tensors(trained, conversions):
            raise InputError("merge: the language model has no LoRA adapter to keep apart; leave out --no-merge")
        return cls(trained, hyperparameters, conversions, quant.lower(), as_adapter)

    def write_model(self, path: Path, weights: TrainedTensors, metadata: Metadata) -> None:
        writer = self._new_writer(gguf.GGUFType.MODEL, metadata)
        for key, value in self.hyperparameters.keys.items():
            writer.add_key_value(f"{writer.arch}.{key}", value, VALUE_TYPES[type(value)])
        metadata.vocabulary.write(writer)
        writer.add_chat_template(metadata.chat_template)
        metadata.sampling.write(writer)
        tensors = model_tensors(weights, self.conversions)
        for table, factors in self.hyperparameters.rope_factors.items():
            tensors.append(GgufTensor.holding(f"{table}.weight", factors))

        if self.quant in quants.BY_PACKAGE:
            _write_file(path, writer, tensors, self.quant)
            return
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # /tmp is often too small, or in memory
            unquantised = Path(folder, "f16.gguf")
            _write_file(unquantised, writer, tensors, "f16")
            quants.run_llama_quantize(unquantised, path, self.quant)

    def write_adapter(self, path: Path, metadata: Metadata) -> None:
        lora = self.trained.adapter
        assert lora is not None
        writer = self._new_writer(gguf.GGUFType.ADAPTER, metadata)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, lora.scale * lora.rank)  # llama.cpp knows no rsLoRA
        _write_file(path, writer, adapter_tensors(self.trained, self.conversions), "f32")

    def _new_writer(self, kind: str, metadata: Metadata) -> gguf.GGUFWriter:
        writer = gguf.GGUFWriter(None, self.hyperparameters.family.architecture)
        writer.add_type(kind)
        name = PurePath(metadata.name).name  # a model's name may be its path
        writer.add_name(metadata.vocabulary.model_name(name))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        return writer

    def note(self, vocabulary: Vocabulary, rounded: TrainedTensors) -> str | None:
        """Return what the user should know of the files. `rounded` has the trained tensors that went into `quant`."""
        source = self.trained.source
        notes = list(self.hyperparameters.notes)
        if towers_of(source.architecture):
            notes.append("The GGUF is the language model alone, so it takes no images.")
        if spare := [entry.key for entry in source.spare if not entry.key.endswith("inv_freq")]:
            notes.append(f"Tensors that the model does not use were left out: {len(spare)}, such as {min(spare)}.")
        notes += ollama_notes(self.hyperparameters, self.as_adapter)
        notes += vocabulary.ollama_notes(self.hyperparameters.family.architecture)
        if note := self._rounding_note(rounded):
            notes.append(note)
        return "\n".join(notes) or None

    def _rounding_note(self, rounded: TrainedTensors) -> str | None:
        dtype = quants.FLOATS.get(self.quant)
        narrowed = {each.stored_name for each in self.conversions if not quants.stays_f32(each.name, each.shape)}
        changed = [name for name in rounded.changed_weights() if name in narrowed]
        if dtype not in rounding.NAMES or not changed:
            return None
        lost = self.trained.rounding_loss(dtype, changed)
        if lost is not None and lost <= rounding.MAX_LOST:
            return None
        advice = ["--quant f32 keeps it all"]
        if self.quant == "bf16":
            advice.append("--quant f16 keeps more at the same size")
        lora = self.trained.adapter
        if lora and not lora.dora and not self.as_adapter:
            advice.append("--no-merge keeps the adapter in f32")
        return f"Rounding to {self.quant} has lost {rounding.describe(lost)}. {'; '.join(advice)}."


def _write_file(path: Path, writer: gguf.GGUFWriter, tensors: list[GgufTensor], quant: str) -> None:
    """Write the keys and then each tensor's bands in turn. The package's own method wants a tensor whole."""
    head = HEAD if any(tensor.name == HEAD for tensor in tensors) else EMBEDDING
    types = [quants.type_of(tensor, quant, is_head=tensor.name == head) for tensor in tensors]
    sizes = []
    for tensor, stored_as in zip(tensors, types, strict=True):
        in_bytes = gguf.quant_shape_to_byte_shape(tensor.shape, stored_as)
        sizes.append(math.prod(in_bytes))
        writer.add_tensor_info(tensor.name, in_bytes, np.dtype(np.uint8), sizes[-1], stored_as)
    writer.add_file_type(quants.file_type(quant))

    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        assert writer.fout is not None
        (file,) = writer.fout
        writer.write_padding(file, file.tell())
        for tensor, stored_as, size in zip(tensors, types, sizes, strict=True):
            written = sum(file.write(quants.encode(tensor.name, band, stored_as).data) for band in tensor.bands())
            assert written == size, tensor.name
            writer.write_padding(file, size)
        file.flush()
        os.fsync(file.fileno())
