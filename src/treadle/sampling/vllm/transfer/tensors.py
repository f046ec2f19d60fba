"""The policy's weights for another engine: named and stored as the source model's are."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from treadle.models.lora import adapter_files, adapters, merging
from treadle.models.stock import Model, stored_names
from treadle.models.weights.formats.scaled import Scaled
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import Decoder, TensorEntry, region
from treadle.recipe.sections.model import LoraSettings
from treadle.recipe.settings import Recipe
from treadle.runtime.file_names import ADAPTER_WEIGHTS
from treadle.sampling.sampler import chunked

Chunks = Iterable[Mapping[str, Tensor]]  # as they are gathered, under the trainer's names
# By their keys in the files, in groups that must be loaded together: a weight with its scales, or with its tied copy.
StoredTensors = Iterable[Mapping[str, Tensor]]


def write_adapter(folder: Path, chunks: Chunks, source: SourceModel, recipe: Recipe) -> None:
    """Write the adapter as a PEFT folder."""
    assert recipe.lora
    adapters.peft_config(source.skeleton(), recipe.lora).save_pretrained(folder)
    tensors = {adapter_files.key_of(name): tensor.contiguous() for chunk in chunks for name, tensor in chunk.items()}
    save_file(tensors, folder / ADAPTER_WEIGHTS)


def write_weights(folder: Path, tensors: StoredTensors, chunk_bytes: float) -> None:
    """Write the whole model, as a file for each `chunk_bytes`."""
    sized = (((key, tensor), tensor.nbytes) for group in tensors for key, tensor in group.items())
    for number, chunk in enumerate(chunked(sized, chunk_bytes)):
        on_host = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in chunk}
        save_file(on_host, folder / f"model-{number}.safetensors")


def as_stored(chunks: Chunks, source: SourceModel, recipe: Recipe) -> StoredTensors:
    """Yield the whole model, with any adapters merged, under the keys and in the layouts of the source's files."""
    model = source.skeleton()
    pieces = source.pieces or {}
    # Without its own copy of a tied head, vLLM on a CPU keeps the old one and reports success.
    ties = {name: path for path, name in stored_names(model).items() if path != name and len(pieces[name]) == 1}
    encodings = {} if needs_unquantised_server(source) else {entry.key: entry.encoding for entry in source.entries}
    for name, entry, value in _current_values(chunks, source, model, recipe.lora):
        stored = value.mT.contiguous() if entry.stored_transposed else value
        encoding = encodings.get(entry.key)
        group = encoding.encode_fp8(stored) if isinstance(encoding, Scaled) else {entry.key: stored}
        if name in ties:
            group[ties[name]] = value
        yield group


def needs_unquantised_server(source: SourceModel) -> bool:
    """Return whether whole weights are sent decoded, although the source's files are quantised.

    Only fp8 with a scale for each block is quantised again. A 4-bit grid would round most of the training away.
    """
    return not all(_is_block_fp8(entry.encoding) for entry in source.entries if entry.encoding)


def _is_block_fp8(encoding: Decoder) -> bool:
    if not isinstance(encoding, Scaled) or encoding.packing:
        return False
    scales = encoding.scales
    return scales.key.endswith("_scale_inv") and len(scales.shape) == len(encoding.shape) and scales.dtype.itemsize > 1


def _current_values(
    chunks: Chunks, source: SourceModel, model: Model, lora: LoraSettings | None
) -> Iterator[tuple[str, TensorEntry, Tensor]]:
    """Yield each stored tensor's name in the model, its entry in the files, and the value that it has now.

    Adapters are merged into a copy of the base weight, since merging and unmerging would erode a 16-bit one. Frozen
    weights, such as a tower's, come from the files: vLLM 0.36 refuses an update that lacks any.
    """
    pieces = source.pieces or {}
    sent: Iterable[tuple[str, Tensor]] = (pair for chunk in chunks for pair in chunk.items())
    trained: dict[str, Tensor] = {}
    if lora:
        trained = {name: tensor.cpu() for name, tensor in sent}
        merging.check_mergeable(model, trained)
        sent = trained.items()
    unsent = dict(pieces)
    for name, whole in sent:
        for piece in unsent.pop(name, ()):
            yield name, piece.entry, whole[region(piece.offset, piece.size)].reshape(piece.entry.shape)
    for name, frozen_pieces in unsent.items():
        for piece in frozen_pieces:
            value = piece.entry.read()
            if lora:
                value = merging.merged(value, name, trained, source, model, lora, piece.offset)
            yield name, piece.entry, value
