"""The policy's weights as files for another engine: named and stored as the source model's are."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from treadle.models.lora import adapter_files, adapters, merging
from treadle.models.stock import stored_names
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import region
from treadle.recipe.settings import Recipe
from treadle.sampling.sampler import chunked

Chunks = Iterable[Mapping[str, Tensor]]


def write_adapter(folder: Path, chunks: Chunks, source: SourceModel, recipe: Recipe) -> None:
    assert recipe.lora
    adapters.peft_config(source.skeleton(), recipe.lora).save_pretrained(folder)
    tensors = {adapter_files.key_of(name): tensor.contiguous() for chunk in chunks for name, tensor in chunk.items()}
    save_file(tensors, folder / "adapter_model.safetensors")


def write_weights(folder: Path, chunks: Chunks, source: SourceModel, recipe: Recipe) -> None:
    """A file for each chunk. Adapters are merged in a temporary: merging and unmerging would erode a 16-bit base."""
    sized = (((key, tensor), tensor.nbytes) for key, tensor in _as_stored(chunks, source, recipe))
    for number, chunk in enumerate(chunked(sized, recipe.sampler.chunk_mb * 2**20)):
        save_file(
            {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in chunk},
            folder / f"model-{number}.safetensors",
        )


def _as_stored(chunks: Chunks, source: SourceModel, recipe: Recipe) -> Iterator[tuple[str, Tensor]]:
    model = source.skeleton()
    pieces = source.pieces or {}
    wholes = (pair for chunk in chunks for pair in chunk.items())
    trained = {name: tensor.cpu() for name, tensor in wholes} if recipe.lora else {}
    values = (
        (name, piece.entry, whole[region(piece.offset, piece.size)].reshape(piece.entry.shape))
        for name, whole in (trained.items() or wholes)
        for piece in pieces.get(name, ())
    )
    merged = (
        (name, piece.entry, merging.merged(piece.entry.read(), name, trained, source, model, settings, piece.offset))
        for name in pieces
        if (settings := recipe.lora) and name not in trained
        for piece in pieces[name]
    )
    # Without its own copy of a tied head, vLLM on a CPU keeps the old one and reports success.
    ties = {name: path for path, name in stored_names(model).items() if path != name and len(pieces[name]) == 1}
    for name, entry, value in itertools.chain(values, merged):
        yield from entry.stored(value).items()
        if name in ties:
            yield ties[name], value
