"""Loading an export, an adapter or a hub model whole, onto one device, for inference."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from treadle import hub
from treadle.data.chat.positions import positions_of
from treadle.kernels.attention import Attend
from treadle.models.build import ModelSpec, build_model
from treadle.models.lora.peft_loading import base_under, with_peft_adapter
from treadle.models.probe import ModelTraits, probe
from treadle.models.stock import Model
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import read_header
from treadle.parallel import devices
from treadle.recipe.adapter_config import read_adapter_config
from treadle.recipe.adapter_folder import base_of, unused_tensors_of
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime.errors import InputError
from treadle.runtime.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, EXPORT_STAMP

PRECISIONS = ("auto", "fp32", "bf16", "fp16")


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
    model = with_peft_adapter(built.model, folder) if adapter else built.model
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


def _diffusion_length(settings: dict[str, Any], positions: int | None, traits: ModelTraits) -> int | None:
    """Return the most tokens that the block decoder can take. It has no sliding window and no chunks."""
    size = settings.get("block_size")
    windows = (call.rule.reach for call in traits.calls)
    trained_length = None if size else settings.get("max_length")
    limit = min(filter(None, [positions, trained_length, *windows]), default=None)
    if limit and isinstance(size, int) and 0 < size <= limit:
        limit -= limit % size  # the last block is decoded at its full width
    return limit
