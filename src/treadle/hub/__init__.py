"""Resolves a model's name to a local folder, and reads its config, tokenizer and other small files."""

from treadle.hub.config import auto_class, config_json, needs_package, read_config
from treadle.hub.download import LICENCES, NAMED_TEMPLATES, SMALL_FILES, has_whole_weights
from treadle.hub.files import (
    BASE_CONFIG,
    DIFFUSION,
    MEDIA,
    ORIGINAL_TEMPLATES,
    TEMPLATE_ARGS,
    read_diffusion,
    read_generation_config,
    read_media,
    read_processor,
    read_tokenizer,
    with_exports_processor,
)
from treadle.hub.quantization import read_quantization, without_quantization
from treadle.hub.source import fetch, folder_with, model_config, model_tokenizer, tokens_of_adapter
from treadle.hub.weight_names import has_weights, weight_files
from treadle.runtime.file_names import CONFIG_OVERRIDES, PROMPTING, QUANTISED
from treadle.runtime.json_files import read_object

__all__ = [
    "BASE_CONFIG",
    "CONFIG_OVERRIDES",
    "DIFFUSION",
    "LICENCES",
    "MEDIA",
    "NAMED_TEMPLATES",
    "ORIGINAL_TEMPLATES",
    "PROMPTING",
    "QUANTISED",
    "SMALL_FILES",
    "TEMPLATE_ARGS",
    "auto_class",
    "config_json",
    "fetch",
    "folder_with",
    "has_weights",
    "has_whole_weights",
    "model_config",
    "model_tokenizer",
    "needs_package",
    "read_config",
    "read_diffusion",
    "read_generation_config",
    "read_media",
    "read_object",
    "read_processor",
    "read_quantization",
    "read_tokenizer",
    "tokens_of_adapter",
    "weight_files",
    "with_exports_processor",
    "without_quantization",
]
