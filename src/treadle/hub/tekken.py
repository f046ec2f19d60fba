"""Mistral's `tekken.json`, as an ordinary tokenizer with a Jinja chat template.

Where mistral-common is installed, transformers would load it as a class that has neither a template nor offsets.
"""

import importlib.util
from pathlib import Path
from typing import Any

FILE = "tekken.json"
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}


def loading_options(folder: Path) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` that give a tokenizer or a processor the usual class."""
    if not (folder / FILE).is_file():
        return {}
    if (folder / "tokenizer_config.json").is_file():
        return {"mistral_format": False}
    return {"mistral_format": False, "add_bos_token": True, **SPECIAL_TOKENS}


def chat_template(folder: Path) -> str | None:
    """Return the template that mistral-common writes for the folder's `tekken.json`, or None if either is missing."""
    if not (folder / FILE).is_file() or not _has_mistral_common():
        return None
    from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template

    return str(convert_tokenizer_to_chat_template(folder / FILE))


def template_advice(folder: Path) -> str:
    """Return the start of the advice for a model without a template, if a package would supply one."""
    if not (folder / FILE).is_file() or _has_mistral_common():
        return ""
    return f"its {FILE} gets one from mistral-common: run `pip install -U mistral-common`, or "


def _has_mistral_common() -> bool:
    """Return whether mistral-common is installed, in a version that writes templates."""
    try:
        return importlib.util.find_spec("mistral_common.integrations.chat_templates") is not None
    except ModuleNotFoundError:
        return False
