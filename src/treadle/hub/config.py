"""A model's config, as transformers reads it and with the recipe's overrides."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from treadle.hub import llada2
from treadle.hub.overrides import check_in_effect, overridden
from treadle.hub.weight_names import refuse_foreign
from treadle.runtime.errors import InputError, ModelSettingError, NeedsRemoteCode, first_line
from treadle.runtime.file_names import ADAPTER_CONFIG, EXPORT_STAMP
from treadle.runtime.json_files import read_object

WITH_TOWERS = ("qwen3_5", "qwen3_5_moe", "llama4")  # their class for causal language models leaves the towers out
ADAPTER_ADVICE = ". It is an adapter, and the base of an adapter must be a whole model; merge it first"


def read_config(folder: Path, trust_remote_code: bool, overrides: Mapping[str, Any] | None = None) -> Any:
    """Return the transformers config of the model in `folder`. `overrides` is the recipe's `model.config`."""
    config = _stored_config(folder, trust_remote_code)
    if overrides:
        config = _with_overrides(folder, config, overrides)
    return getattr(config, "thinker_config", config)  # an omni model's talker is not trained


def config_json(folder: Path, trust_remote_code: bool, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the contents of the folder's `config.json`, with the overrides written in."""
    stored = read_object(folder / "config.json")
    if not overrides:
        return stored
    return overridden(stored, _stored_config(folder, trust_remote_code), overrides)


def auto_class(config: Any) -> Any:
    """Return the auto class that loads the language model, with its towers if it has any."""
    from transformers.models.auto import modeling_auto as auto

    causal = config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and config.model_type not in WITH_TOWERS
    takes_images = config.model_type in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    takes_media = config.model_type in auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    if causal or not takes_media:
        return auto.AutoModelForCausalLM
    return auto.AutoModelForImageTextToText if takes_images else auto.AutoModelForMultimodalLM


def llada2_config(folder: Path) -> Any:
    """Return the stock config that stands for a LLaDA2 model's, or None for any other model."""
    stored = read_object(folder / "config.json")
    if stored.get("model_type") not in llada2.TYPES.values():
        return None
    return llada2.translate(stored, f"model.name: {folder / 'config.json'}")


def _stored_config(folder: Path, trust_remote_code: bool) -> Any:
    if not (folder / "config.json").is_file():
        refuse_foreign(str(folder), [file.name for file in folder.iterdir()])
        advice = ADAPTER_ADVICE if (folder / ADAPTER_CONFIG).is_file() else ""
        if (folder / "model" / EXPORT_STAMP).is_file():
            advice = f". It is a run's folder; name its result, {folder / 'model'}"
        raise InputError(f"model.name: {folder} has no config.json{advice}")
    if config := llada2_config(folder):
        return config
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except StrictDataclassError as error:  # a value of the wrong type
        raise InputError(f"model.name: {folder / 'config.json'}: {' '.join(str(error).split())}") from None
    except ImportError as error:
        raise needs_package(error) from None
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise needs_remote_code(str(folder)) from None
        raise InputError(f"model.name: {first_line(error)}") from None
    vars(config).pop("from_llada2", None)  # a translated config that stock code has saved
    return config


def _with_overrides(folder: Path, config: Any, overrides: Mapping[str, Any]) -> Any:
    """Build the config again from the changed JSON, as it will be built from an export's."""
    changed = overridden(read_object(folder / "config.json"), config, overrides)
    if llada2.is_llada2(config):
        return llada2.translate(changed, "model.config")
    changed.pop("from_llada2", None)
    try:
        rebuilt = type(config).from_dict(copy.deepcopy(changed))
    except Exception as error:  # each class validates in its own way
        reason = " ".join(str(error).split())
        raise InputError(f"model.config: transformers refuses {', '.join(overrides)} as given: {reason}") from None
    rebuilt.name_or_path = config.name_or_path  # where a model's own code is found
    check_in_effect(rebuilt, overrides)
    return rebuilt


def needs_package(error: ImportError) -> InputError:
    """Return the error for a model that needs a package, such as timm for Gemma 3n. transformers' message names it."""
    return InputError(f"model.name: {' '.join(str(error).split()).partition(' Please note')[0]}")


def needs_remote_code(what: str) -> ModelSettingError:
    """Return the error for a model or a tokenizer that brings code which the user has not allowed."""
    return NeedsRemoteCode.of(
        f"{what} needs its own Python code.",
        "Read it, then set model.trust_remote_code: true",
        without_recipe="Read it, then give --trust-remote-code",
    )
