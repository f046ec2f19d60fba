"""The small files in a model's folder: its tokenizer, its processor, and what treadle adds to an export."""

import importlib.util
import re
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers
from transformers import AutoTokenizer, GenerationConfig

from treadle.hub import tekken
from treadle.hub.config import llada2_config, needs_remote_code
from treadle.recipe.sections.media import MediaSettings
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.extras import require
from treadle.runtime.json_files import read_object

TEMPLATE_ARGS = "template_args.json"  # in an export: the variables that its template had in training
ORIGINAL_TEMPLATES = "original_templates.json"  # its templates before those settings were written into them
MEDIA = "media.json"  # the limits that its media had
DIFFUSION = "diffusion.json"
BASE_CONFIG = "base_config.json"  # in an adapter: its base model's whole config with `model.config` applied
PLAIN_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt")  # these need no further package
TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")  # a `tokenizer.model` is such text, or SentencePiece's


def read_diffusion(folder: Path) -> dict[str, Any] | None:
    """Return the settings that a diffusion model was trained with, or None for any other model."""
    if (folder / DIFFUSION).is_file():
        return read_object(folder / DIFFUSION)
    return {"block_size": 32, "shift": False} if llada2_config(folder) else None


def read_media(folder: Path) -> MediaSettings:
    """Return the media limits that an export was trained with, or the defaults for any other model."""
    try:
        return MediaSettings.model_validate(read_object(folder / MEDIA))
    except ValueError as error:
        raise InputError(f"{folder / MEDIA}: {first_line(error)}") from None


def with_exports_processor(media: MediaSettings, folder: Path) -> MediaSettings:
    """Add the `media.processor` that an export was trained with. A processor's class overrides some saved settings."""
    return media.model_copy(update={"processor": read_media(folder).processor | media.processor})


def read_generation_config(folder: Path, config: Any) -> Any:
    """Return the folder's generation config, or the one that the model's config implies."""
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_model_config(config)


def read_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """Load the folder's tokenizer, with its processor's chat template if it has one."""
    _require_vocabulary_reader(folder)
    config = llada2_config(folder)
    options = {"config": config} if config else tekken.loading_options(folder)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
    except Exception as error:  # the tokenizers library raises plain Exception
        if "trust_remote_code" in str(error):
            raise needs_remote_code(f"the tokenizer in {folder}") from None
        reason = first_line(error) + _if_cached(folder)
        raise InputError(f"model.name: cannot load a tokenizer from {folder}: {reason}") from None
    # Given only a config, transformers makes a tokenizer of nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"model.name: {folder} has no tokenizer files{_if_cached(folder)}")
    if not (folder / "chat_template.jinja").is_file():
        _take_processor_template(tokenizer, folder)
    _take_original_templates(tokenizer, folder)
    tokenizer.chat_template = tokenizer.chat_template or tekken.chat_template(folder)
    return tokenizer


def _require_vocabulary_reader(folder: Path) -> None:
    """Name the packages that read a vocabulary without a `tokenizer.json`. transformers would name the wrong one."""
    if any((folder / name).is_file() for name in PLAIN_VOCABULARIES):
        return
    for file in folder.glob("*.model"):
        with suppress(OSError), file.open("rb") as stream:
            what = f"model.name: {file}"
            if TIKTOKEN_LINE.match(stream.read(100)):
                require("tiktoken", what)
            else:
                require("sentencepiece", what)
                require("protobuf", what, "google.protobuf")


def _take_processor_template(tokenizer: Any, folder: Path) -> None:
    """Make the processor's template, which knows of media, the default one. Other named templates stay."""
    template = read_object(folder / "chat_template.json").get("chat_template")
    if isinstance(template, str) and isinstance(tokenizer.chat_template, dict):
        tokenizer.chat_template = tokenizer.chat_template | {"default": template}
    elif template:
        tokenizer.chat_template = template


def _take_original_templates(tokenizer: Any, folder: Path) -> None:
    """Go back to an export's templates of training, since treadle applies the settings itself. An edited one stays."""
    records = read_object(folder / ORIGINAL_TEMPLATES)
    if not records:
        return
    loaded = tokenizer.chat_template
    templates = dict(loaded) if isinstance(loaded, dict) else {"default": loaded}
    for name, record in records.items():
        if not isinstance(record, dict) or not isinstance(record.get("original"), str | None):
            raise InputError(f"{folder / ORIGINAL_TEMPLATES}: {name} is not as treadle wrote it; delete the file")
        if name in templates and templates[name] == record.get("exported"):
            templates[name] = record.get("original")
    named = {name: text for name, text in templates.items() if text}
    tokenizer.chat_template = named if isinstance(loaded, dict) else named.get("default")


def _if_cached(folder: Path) -> str:
    """Return advice for a folder in the hub's cache, which holds only the files that were once downloaded."""
    return ". If the hub has them, run again with a network" if folder.parent.name == "snapshots" else ""


def read_processor(folder: Path, trust_remote_code: bool, changes: dict[str, Any]) -> Any:
    """Load the folder's processor. `changes` override its saved settings."""
    options = {"trust_remote_code": trust_remote_code, **tekken.loading_options(folder), **changes}
    try:
        if importlib.util.find_spec("torchvision"):
            return transformers.AutoProcessor.from_pretrained(folder, **options)
        return _processor_without_video(folder, options)
    except Exception as error:  # each part of a processor raises its own kinds
        raise InputError(f"model.name: cannot load the processor in {folder}: {first_line(error)}") from None


def _processor_without_video(folder: Path, options: dict[str, Any]) -> Any:
    """Load a processor with a placeholder for its video part, which is the only part that needs torchvision."""
    configs = [read_object(file) for file in sorted(folder.glob("*process*_config.json"))]
    name = next(config["processor_class"] for config in configs if config.get("processor_class"))
    without_checks = {"check_argument_for_proper_class": lambda *_: None, "__repr__": object.__repr__}
    processor_class: Any = type(name, (getattr(transformers, name),), without_checks)
    if "video_processor" in processor_class.get_attributes():
        options = options | {"video_processor": SimpleNamespace()}
    return processor_class.from_pretrained(folder, **options)
