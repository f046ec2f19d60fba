"""Writing trained tensors as a transformers or PEFT folder, with a few rows of one tensor in memory at a time."""

import functools
import json
import math
import operator
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from treadle import hub
from treadle.errors import TreadleError
from treadle.models import lora
from treadle.models.stock import Model, stored_names, tensors_of
from treadle.models.storage import (
    Entry,
    Piece,
    Shape,
    bands,
    extent,
    read_header,
    read_into,
    read_whole,
    write_file,
)
from treadle.models.weights import SourceModel
from treadle.recipe.settings import LoraSettings, ModelSettings

DTYPES = {"auto": None, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Trained:
    """What a run changed: whole weights, or adapters."""

    source: SourceModel
    tensors: dict[str, list[Piece]]
    adapter: LoraSettings | None

    def write_adapter(self, out: Path, base: ModelSettings, dtype: torch.dtype | None) -> None:
        assert self.adapter is not None
        config = lora.peft_config(
            self._skeleton, self.adapter, base_model_name_or_path=base.name, revision=base.revision
        )
        config.inference_mode = True
        config.save_pretrained(out)
        kind = dtype or torch.float32
        keys = {lora.PEFT + name: pieces for name, pieces in self.tensors.items()}
        shapes = {key: (extent(pieces), kind) for key, pieces in keys.items()}
        write_file(out / "adapter_model.safetensors", shapes, lambda key: [_cast(key, read_whole(keys[key]), kind)], {})

    def write_model(self, out: Path, dtype: torch.dtype | None) -> None:
        """The source's files, names and ties, with adapters merged. Tensors that were not trained are copied."""
        for pattern in hub.SMALL_FILES:
            for file in self.source.folder.glob(pattern):
                if file.name != INDEX and not (out / file.name).exists() and not file.name.startswith("chat_template"):
                    shutil.copyfile(file, out / file.name)
        if self.source.pieces is None:
            self._write_through_transformers(out, dtype)
            return
        homes = {piece.entry: (name, piece) for name, pieces in self.source.pieces.items() for piece in pieces}

        buffers = dict(self._skeleton.named_buffers())

        def kind(entry: Entry) -> torch.dtype:
            if not dtype or not entry.dtype.is_floating_point:
                return entry.dtype
            # A buffer is never narrowed: in 16 bits, DeepSeek's router bias would pick other experts.
            buffer = entry in homes and homes[entry][0] in buffers
            return torch.promote_types(dtype, entry.dtype) if buffer else dtype

        def produce(entries: dict[str, Entry], key: str) -> Iterator[Tensor]:
            entry = entries[key]
            for band in bands(entry.shape):
                original = functools.partial(entry.read, band)
                if entry not in homes:
                    yield original().to(kind(entry))
                    continue
                name, piece = homes[entry]
                stacked, shape = len(piece.offset) - len(band), tuple(span.stop - span.start for span in band)
                starts = [0] * stacked + [span.start for span in band]
                offset = tuple(map(operator.add, piece.offset, starts))
                yield _cast(key, self._value(name, offset, (1,) * stacked + shape, original).view(shape), kind(entry))

        files: dict[str, dict[str, Entry]] = defaultdict(dict)
        for entry in self.source.entries:
            files[entry.file.name][entry.key] = entry
        for name, entries in files.items():
            shapes = {key: (entry.shape, kind(entry)) for key, entry in entries.items()}
            write_file(out / name, shapes, functools.partial(produce, entries), {})
        _write_index(out)
        self._correct_config(out / "config.json", dtype)

    def _value(self, name: str, offset: Shape, size: Shape, original: Callable[[], Tensor]) -> Tensor:
        if name in self.tensors:
            value = torch.empty(size, dtype=self.tensors[name][0].entry.dtype)
            read_into(value, offset, self.tensors[name])
            return value
        if self.adapter is None:
            return original()
        module = name.removesuffix(".weight") + "."
        adapters = {key: read_whole(pieces) for key, pieces in self.tensors.items() if key.startswith(module)}
        return lora.merged(original(), name, adapters, self._skeleton, self.adapter, offset)

    @functools.cached_property
    def _skeleton(self) -> Model:
        return self.source.skeleton()

    @torch.no_grad()
    def _write_through_transformers(self, out: Path, dtype: torch.dtype | None) -> None:
        model = self.source.load_whole(dtype or "auto")
        names = stored_names(model)
        for path, tensor in tensors_of(model):
            if names[path] == path:
                tensor.copy_(
                    _cast(path, self._value(path, (0,) * tensor.ndim, tensor.shape, tensor.detach), tensor.dtype)
                )
        model.generation_config = hub.read_generation_config(out, model.config)
        model.save_pretrained(out)
        if spare := {entry.key: entry for entry in self.source.spare}:
            if (out / "model.safetensors").exists():
                (out / "model.safetensors").rename(out / "model-trained.safetensors")
            shapes = {key: (entry.shape, entry.dtype) for key, entry in spare.items()}
            write_file(out / "model-spare.safetensors", shapes, lambda key: [spare[key].read()], {})
            _write_index(out)

    def _correct_config(self, path: Path, dtype: torch.dtype | None) -> None:
        config = json.loads(path.read_bytes())
        config.pop("quantization_config", None)  # fp8 weights have been widened
        for part in (config, config.get("text_config") or {}):
            if dtype:
                part.pop("torch_dtype", None)
                part["dtype"] = str(dtype).removeprefix("torch.")
            if part.get("tie_word_embeddings"):
                part["tie_word_embeddings"] = self.source.config.tie_word_embeddings
        path.write_text(json.dumps(config, indent=2) + "\n")


def _write_index(out: Path) -> None:
    if not (out / "model.safetensors").exists():
        entries = [entry for path in sorted(out.glob("*.safetensors")) for entry in read_header(path)[0]]
        size = sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in entries)
        where = {entry.key: entry.file.name for entry in entries}
        (out / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": where}, indent=2))


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    cast = tensor.to(dtype)
    if cast.dtype == torch.float16 and cast.isinf().any() and not tensor.isinf().any():
        raise TreadleError(f"{name} does not fit in fp16; export in bf16 or fp32")
    return cast
