"""The JSON files that describe an export's weights: its config, and the index of its safetensors files."""

import json
import math
from pathlib import Path

import torch

from treadle import hub
from treadle.hub.llada2 import TYPES, is_llada2
from treadle.hub.quantization import drop_quantization
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import read_header

INDEX = "model.safetensors.index.json"


def write_config(out: Path, source: SourceModel, dtype: torch.dtype | None, experts: str | None) -> None:
    """Write the source's `config.json`, corrected for the export's dtype, vocabulary, ties and layout of experts."""
    config = hub.config_json(source.folder, source.trust_remote_code, source.overrides)
    if is_llada2(source.config):
        config["model_type"] = TYPES[experts or "per-expert"]
    trained = config.get("thinker_config") or config  # of an omni model, only the thinker is trained
    if source.new_tokens:
        text = trained.get("text_config") or trained
        text["vocab_size"] = source.config.get_text_config().vocab_size
    drop_quantization(config)  # its weights are decoded
    sub_configs = [trained.get(f"{kind}_config") or {} for kind in ("text", "vision", "audio")]
    for part in (config, trained, *sub_configs):
        if dtype:
            part.pop("torch_dtype", None)
            part["dtype"] = str(dtype).removeprefix("torch.")
        if part.get("tie_word_embeddings"):
            part["tie_word_embeddings"] = source.config.tie_word_embeddings
    if not getattr(source.config, "tie_word_embeddings", True):  # the file may leave it to a default that ties
        trained["tie_word_embeddings"] = False
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_index(out: Path) -> None:
    """Write the index of the folder's safetensors files, unless all the weights are in `model.safetensors`."""
    if (out / "model.safetensors").exists():
        return
    entries = [entry for path in sorted(out.glob("*.safetensors")) for entry in read_header(path)[0]]
    size = sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in entries)
    weight_map = {entry.key: entry.file.name for entry in entries}
    (out / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2))
