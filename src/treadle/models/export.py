"""Writing trained tensors as a transformers or PEFT folder, with a few rows of one tensor in memory at a time."""

import functools
import json
import math
import operator
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from treadle import hub
from treadle.errors import TreadleError
from treadle.llada2 import TYPES, is_llada2
from treadle.models import adapter_files, llada2, lora, merging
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
from treadle.models.tokens import ROWS
from treadle.models.weights import SourceModel
from treadle.recipe.model import LoraSettings, ModelSettings

DTYPES = {"auto": None, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Trained:
    """What a run changed: whole weights, or adapters."""

    source: SourceModel
    tensors: dict[str, list[Piece]]
    adapter: LoraSettings | None
    _adapters: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    def write_adapter(self, out: Path, base: ModelSettings, dtype: torch.dtype | None) -> None:
        assert self.adapter is not None
        rows = {name.removesuffix(ROWS): list(self.source.new_tokens) for name in self.tensors if name.endswith(ROWS)}
        whole = {path: name for path, name in stored_names(self._skeleton).items() if name in self.tensors}
        more = {
            "trainable_token_indices": rows or None,
            "modules_to_save": sorted({path.rpartition(".")[0] for path in whole}) or None,
        }
        tied = {"ensure_weight_tying": True} if any(path != name for path, name in whole.items()) else {}
        config = lora.peft_config(
            self._skeleton, self.adapter, base_model_name_or_path=base.name, revision=base.revision, **more, **tied
        )
        if self.adapter.quantize:
            (out / hub.QUANTISED).write_text(json.dumps({"quantize": self.adapter.quantize}) + "\n")
        config.inference_mode = True
        config.save_pretrained(out)
        kind = dtype or torch.float32
        spelt = adapter_files.peft_names(self._skeleton, {**{name: name for name in self.tensors}, **whole})

        def values(key: str) -> list[Tensor]:
            return [_cast(key, adapter_files.to_peft(spelt[key], read_whole(self.tensors[spelt[key]])), kind)]

        blanks = {key: torch.empty(extent(self.tensors[name]), device="meta") for key, name in spelt.items()}
        shapes = {key: (tuple(adapter_files.to_peft(spelt[key], blank).shape), kind) for key, blank in blanks.items()}
        write_file(out / "adapter_model.safetensors", shapes, values, {})

    def write_model(self, out: Path, dtype: torch.dtype | None, experts: str | None = None) -> None:
        """The source's files, names and ties, with adapters merged. Tensors that were not trained are copied.

        `experts` is the layout of a LLaDA2 model's.
        """
        for pattern in hub.SMALL_FILES:
            for file in self.source.folder.glob(pattern):
                if file.name != INDEX and not (out / file.name).exists() and not file.name.startswith("chat_template"):
                    shutil.copyfile(file, out / file.name)
        if self.source.pieces is None:
            self._write_through_transformers(out, dtype)
            return
        stored = places = self.source.pieces
        if is_llada2(self.source.config):
            places = llada2.arranged(self._skeleton, stored, merged=experts == "merged")
        homes = {piece.entry: (name, piece) for name, pieces in places.items() for piece in pieces}
        readable = {piece.entry for pieces in stored.values() for piece in pieces}
        buffers = dict(self._skeleton.named_buffers())

        def kind(entry: Entry) -> torch.dtype:
            if not dtype or not entry.dtype.is_floating_point:
                return entry.dtype
            # A buffer is never narrowed: in 16 bits, DeepSeek's router bias would pick other experts.
            buffer = entry in homes and homes[entry][0] in buffers
            return torch.promote_types(dtype, entry.dtype) if buffer else dtype

        def values(entry: Entry, band: tuple[slice, ...]) -> Tensor:
            if entry not in homes:
                return entry.read(band).to(kind(entry))
            name, piece = homes[entry]
            stacked, shape = len(piece.offset) - len(band), tuple(span.stop - span.start for span in band)
            offset = tuple(map(operator.add, piece.offset, [0] * stacked + [span.start for span in band]))
            size = (1,) * stacked + shape
            original = (
                functools.partial(entry.read, band) if entry in readable else lambda: _read(stored[name], offset, size)
            )
            return _cast(entry.key, self._value(name, offset, size, original).view(shape), kind(entry))

        def produce(tensors: dict[str, list[Entry]], key: str) -> Iterator[Tensor]:
            found = ((part, values(part, band)) for part in tensors[key] for band in bands(part.shape))
            return (band.mT if part.turned else band for part, band in found)

        files: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
        for entry in sorted([*homes, *self.source.spare], key=lambda entry: (entry.key, entry.start or 0)):
            files[entry.file.name][entry.key].append(entry)
        for name, tensors in files.items():
            shapes = {
                key: (_joined_shape([part.as_stored() for part in parts]), kind(parts[0]))
                for key, parts in tensors.items()
            }
            write_file(out / name, shapes, functools.partial(produce, tensors), {})
        _write_index(out)
        self._correct_config(out / "config.json", dtype, experts)

    def _value(self, name: str, offset: Shape, size: Shape, original: Callable[[], Tensor]) -> Tensor:
        if name in self.tensors:
            return _read(self.tensors[name], offset, size)
        if self.adapter is None:
            return original()
        if name not in self._adapters:  # those of one weight, whose pieces come in turn
            self._adapters.clear()
            self._adapters[name] = {key: read_whole(self.tensors[key]) for key in merging.beside(name, self.tensors)}
        return merging.merged(original(), name, self._adapters[name], self.source, self._skeleton, self.adapter, offset)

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

    def _correct_config(self, path: Path, dtype: torch.dtype | None, experts: str | None) -> None:
        config = json.loads(path.read_bytes())
        if is_llada2(self.source.config):
            config["model_type"] = TYPES[experts or "per-expert"]
        thinker = config.get("thinker_config") or config
        if self.source.new_tokens:
            (thinker.get("text_config") or thinker)["vocab_size"] = self.source.config.get_text_config().vocab_size
        config.pop("quantization_config", None)  # fp8 weights have been widened
        for part in (config, thinker, *(thinker.get(f"{kind}_config") or {} for kind in ("text", "vision", "audio"))):
            if dtype:
                part.pop("torch_dtype", None)
                part["dtype"] = str(dtype).removeprefix("torch.")
            if part.get("tie_word_embeddings"):
                part["tie_word_embeddings"] = self.source.config.tie_word_embeddings
        path.write_text(json.dumps(config, indent=2) + "\n")


def _read(pieces: list[Piece], offset: Shape, size: Shape) -> Tensor:
    value = torch.empty(size, dtype=pieces[0].entry.dtype)
    read_into(value, offset, pieces)
    return value


def _joined_shape(parts: list[Entry]) -> Shape:
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:]) if parts[0].shape else ()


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
