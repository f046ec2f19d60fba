"""Loading an export, an adapter or a hub model whole, onto one device, for inference."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from treadle import hub
from treadle.data.chat.positions import positions_of
from treadle.kernels.attention import Attend
from treadle.models.build import ModelSpec, build_model
from treadle.models.lora.adapter_files import spare_keys
from treadle.models.lora.other_classes import key_mapping, mapped, module_of
from treadle.models.lora.packed_base import adapting_packed_stacks, base_under
from treadle.models.probe import ModelTraits, probe
from treadle.models.replacements.experts import stock_layouts_for_peft
from treadle.models.stock import Model
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import TensorEntry, read_header
from treadle.models.weights.token_rows import embedding_and_head_of
from treadle.parallel import devices
from treadle.recipe.adapter_config import read_adapter_config
from treadle.recipe.adapter_folder import base_of, unused_tensors_of
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.extras import import_bitsandbytes
from treadle.runtime.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, EXPORT_STAMP

PRECISIONS = ("auto", "fp32", "bf16", "fp16")
UNPLACED = "unexpected adapter keys: "  # in a warning of PEFT's


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready for inference, with its tokenizer."""

    model: Model
    attend: Attend | None  # the attention back end, or None for the model's own
    dtype: torch.dtype
    tokenizer: Any
    tokenizer_folder: Path
    weights_folder: Path  # for an adapter, its base model's
    diffusion: dict[str, Any] | None
    max_length: int | None  # of a prompt with its answer


def load_model(folder: Path, trust_remote_code: bool, device: torch.device, precision: str) -> LoadedModel:
    """Load the model or adapter in a folder. `precision` is one of `PRECISIONS`."""
    adapter = read_adapter_config(folder) if (folder / ADAPTER_CONFIG).is_file() else {}
    base = _base_settings(folder, adapter, trust_remote_code)
    source = SourceModel.open(base)
    tokenizer_folder = folder if (folder / "tokenizer_config.json").is_file() else hub.fetch(base, weights=False)
    tokenizer = hub.read_tokenizer(tokenizer_folder, trust_remote_code)
    if adapter:
        if not (folder / ADAPTER_WEIGHTS).is_file():
            raise InputError(f"{folder} has no {ADAPTER_WEIGHTS}; other formats are pickles")
        added = range(source.config.get_text_config().vocab_size, len(tokenizer))
        has_rows = _has_token_rows(folder, adapter)
        source = base_under(source.prepared(added if has_rows else (), base=None), folder)
    else:
        source = source.as_frozen()

    positions = positions_of(source.config)
    traits = probe(source.config, trust_remote_code, positions or 1, device)
    dtype = _compute_dtype(precision, device, folder, source)
    built = build_model(ModelSpec(source, traits, device, dtype, load_weights=True))
    model = _with_adapter(built.model, folder) if adapter else built.model
    model.to(device).eval()

    diffusion = hub.read_diffusion(folder)
    if diffusion is None:
        diffusion = hub.read_diffusion(source.folder)
    max_length = _diffusion_length(diffusion, positions, traits) if diffusion else positions
    return LoadedModel(
        model, built.attention.attend, dtype, tokenizer, tokenizer_folder, source.folder, diffusion, max_length
    )


def _base_settings(folder: Path, adapter: dict[str, Any], trust_remote_code: bool) -> ModelSettings:
    """Return the model whose weights are loaded: the folder itself, or an adapter's base as it was in training."""
    settings = base_of(folder) if adapter else {"name": str(folder), "extra_tensors": unused_tensors_of(folder)}
    return ModelSettings(**settings, trust_remote_code=trust_remote_code)


def _has_token_rows(folder: Path, adapter: dict[str, Any]) -> bool:
    """Return whether an adapter brings rows of the embedding, as it must if tokens were added."""
    if adapter.get("trainable_token_indices"):
        return True
    return any(".lora_" not in entry.key for entry in read_header(folder / ADAPTER_WEIGHTS)[0])


def _compute_dtype(precision: str, device: torch.device, folder: Path, source: SourceModel) -> torch.dtype:
    """Return the dtype to compute in. `auto` keeps an fp32 export in fp32, as 16 bits could round its training away."""
    exported = (folder / EXPORT_STAMP).is_file() and (folder / "config.json").is_file()
    fits = 4 * source.size < 0.75 * devices.memory(device, 1)  # the rest is for the KV cache
    if precision == "auto" and exported and source.config.dtype == torch.float32 and fits:
        return torch.float32
    return devices.compute_dtype(precision, device)


def _with_adapter(model: Model, folder: Path) -> Model:
    import_bitsandbytes()
    from peft import PeftConfig, PeftModel

    with _explaining_peft(folder):
        config = PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning:
        raise InputError(f"{folder} is a learned prompt, and only adapters of layers are supported")
    entries = read_header(folder / ADAPTER_WEIGHTS)[0]
    mapping = key_mapping(model, (entry.key for entry in entries))
    _resize_as_in_training(model, entries, mapping)
    spare = spare_keys(model, {mapped(entry.key, mapping) for entry in entries})
    with (
        adapting_packed_stacks(model),
        stock_layouts_for_peft(model),
        _refusing_unplaced_tensors(folder, spare),
        _explaining_peft(folder),
    ):
        return PeftModel.from_pretrained(model, str(folder), key_mapping=mapping).get_base_model()


def _resize_as_in_training(model: Model, entries: list[TensorEntry], mapping: dict[str, str]) -> None:
    """Give the embedding and the head as many rows as the adapter's copies of them have, which PEFT insists on."""
    ends = embedding_and_head_of(model)
    copies = [entry for entry in entries if entry.key.endswith(".weight") and ".lora_" not in entry.key]
    rows = next((entry.shape[0] for entry in copies if module_of(mapped(entry.key, mapping)) in ends), None)
    if rows and rows != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows, mean_resizing=False)


@contextmanager
def _explaining_peft(folder: Path) -> Iterator[None]:
    """Turn PEFT's refusal of an adapter into an `InputError`."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        raise InputError(f"PEFT cannot follow {folder / ADAPTER_CONFIG}: {first_line(error)}") from None
    except RuntimeError as error:
        if not (mismatch := re.search(r"size mismatch for .*", str(error))):
            raise
        raise InputError(f"{folder} does not fit its base model or its own config: {mismatch[0]}") from None


@contextmanager
def _refusing_unplaced_tensors(folder: Path, spare: set[str]) -> Iterator[None]:
    """Refuse a tensor that PEFT has no place for, unless it is `spare`. PEFT only warns, and answers without it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", f".*{UNPLACED}")
        yield
    for warning in caught:
        _, is_about_keys, listed = str(warning.message).partition(UNPLACED)
        keys = re.findall(r"'([^']+)'", listed.partition("]")[0])
        if unplaced := next((key for key in keys if key not in spare), None):
            raise InputError(f"{folder} does not fit its base model, which has no place for {unplaced}")
        if not is_about_keys:
            warnings.warn(warning.message, stacklevel=1)


def _diffusion_length(settings: dict[str, Any], positions: int | None, traits: ModelTraits) -> int | None:
    """Return the most tokens that the block decoder can take. It has no sliding window and no chunks."""
    size = settings.get("block_size")
    windows = (call.rule.reach for call in traits.calls)
    trained_length = None if size else settings.get("max_length")
    limit = min(filter(None, [positions, trained_length, *windows]), default=None)
    if limit and isinstance(size, int) and 0 < size <= limit:
        limit -= limit % size  # the last block is decoded at its full width
    return limit
