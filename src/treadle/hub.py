"""From a model's name to a folder on this machine, and the small files in it."""

import fcntl
import functools
import hashlib
import importlib.util
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from huggingface_hub import hf_hub_download, list_repo_files, model_info, snapshot_download
from huggingface_hub.utils import disable_progress_bars, filter_repo_objects
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from treadle import llada2
from treadle.errors import InputError, first_line
from treadle.machine import cache_folder
from treadle.recipe.media import MediaSettings
from treadle.recipe.model import ModelSettings

TEMPLATE_ARGS = "template_args.json"  # in an export: the variables that its template had in training
MEDIA = "media.json"  # the limits that its media had
DIFFUSION = "diffusion.json"
QUANTISED = "base_quantization.json"  # in an adapter that was trained on a quantised model
WITH_TOWERS = ("qwen3_5", "qwen3_5_moe")  # their class for causal language models leaves the towers out
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "spk_dict.pt"]  # the last is only copied
WEIGHTS = ["model*.safetensors", "adapter_model.safetensors"]


def fetch(model: ModelSettings, *, weights: bool) -> Path:
    """The model's folder, downloaded if need be. Weights are safetensors only: other formats are pickles."""
    if weights and model.init_seed is not None:
        return _random(fetch(model, weights=False), model)
    folder = Path(model.name)
    if not folder.is_dir():
        if folder.is_absolute():
            raise InputError(f"model.name: there is no folder {folder}")
        try:
            with disable_progress_bars():
                folder = _download(model, SMALL_FILES)
            if weights and not (folder / "model.safetensors").exists():
                folder = _download(model, SMALL_FILES + WEIGHTS)
        except (OSError, ValueError) as error:
            raise InputError(
                f"model.name: {model.name} is not a folder, and the hub did not give it: {first_line(error)}"
            ) from None
    return folder


def auto_class(config: Any) -> Any:
    """That of a language model, with its towers if it has any."""
    from transformers.models.auto import modeling_auto as auto

    causal = config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and config.model_type not in WITH_TOWERS
    sees = config.model_type in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return auto.AutoModelForImageTextToText if sees and not causal else auto.AutoModelForCausalLM


def _random(small: Path, model: ModelSettings) -> Path:
    """The model with random weights, as a folder in the user's cache. All else then treats it as any other."""
    import torch

    config = read_config(small, model.trust_remote_code)
    if llada2.is_llada2(config) or getattr(config, "quantization_config", None):
        raise InputError("model.init_seed: give the config of a plain transformers model")
    digest = hashlib.sha256(f"{model.init_seed} ".encode() + (small / "config.json").read_bytes()).hexdigest()[:16]
    folder = cache_folder() / f"random-{digest}"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock, torch.random.fork_rng([]):
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.is_dir():
                torch.default_generator.manual_seed(model.init_seed or 0)
                made = auto_class(config).from_config(
                    config, dtype=torch.float32, trust_remote_code=model.trust_remote_code
                )
                shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
                made.save_pretrained(partial)
                partial.rename(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"model.init_seed: cannot make the model in {folder}: {first_line(error)}") from None
    return folder


def _download(model: ModelSettings, patterns: list[str]) -> Path:
    """File by file: where a mirror cannot list a commit, `snapshot_download` takes a half-filled cache for whole."""
    commit, listed = _listing(model.name, model.revision)
    if not (names := list(filter_repo_objects(listed, allow_patterns=patterns, ignore_patterns="*/*"))):
        # This finds the model in the cache, or says why it cannot be had.
        found = snapshot_download(model.name, revision=model.revision, allow_patterns=patterns, ignore_patterns="*/*")
        return Path(found)
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda name: hf_hub_download(model.name, name, revision=commit), names))
    return Path(paths[0]).parent


@functools.cache
def _listing(name: str, revision: str | None) -> tuple[str | None, list[str]]:
    """The commit, which then holds even if the branch moves, and its files. None if the hub does not answer."""
    try:
        model_info(name, revision=revision)  # fails at once without a network; the next call would try again and again
        names = list_repo_files(name, revision=revision)
        # A download by the branch's name also notes its commit in the cache, for use without a network.
        first = next(file for file in names if file.endswith("config.json") and "/" not in file)
        return Path(hf_hub_download(name, first, revision=revision)).parent.name, names
    except Exception:  # the client's errors share no base
        return None, []


def read_config(folder: Path, trust_remote_code: bool) -> Any:
    if not (folder / "config.json").is_file():
        adapter = (folder / "adapter_config.json").is_file()
        advice = "; it is an adapter, so merge it first with `treadle export --merge`" if adapter else ""
        raise InputError(f"model.name: {folder} has no config.json{advice}")
    if config := _llada2(folder):
        return config
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"model.name: {folder} needs its own Python code. Read it, then set model.trust_remote_code: true"
            ) from None
        raise InputError(f"model.name: {first_line(error)}") from None
    vars(config).pop("from_llada2", None)  # a translated config that stock code has saved
    return getattr(config, "thinker_config", config)  # an omni model's talker is not trained


def _llada2(folder: Path) -> Any:
    given = _read_object(folder / "config.json") if (folder / "config.json").is_file() else {}
    return llada2.translate(given, folder / "config.json") if given.get("model_type") in llada2.TYPES.values() else None


def _read_object(file: Path) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"model.name: {file} is not a JSON object ({first_line(error)})") from None


def read_diffusion(folder: Path) -> dict[str, Any] | None:
    """How a diffusion model was trained. None for any other."""
    if (folder / DIFFUSION).is_file():
        return _read_object(folder / DIFFUSION)
    return {"block_size": 32, "shift": False} if _llada2(folder) else None


def read_media(folder: Path) -> MediaSettings:
    try:
        return MediaSettings.model_validate(_read_object(folder / MEDIA) if (folder / MEDIA).is_file() else {})
    except ValueError as error:
        raise InputError(f"{folder / MEDIA}: {first_line(error)}") from None


def read_generation_config(folder: Path, config: Any) -> Any:
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_model_config(config)


def read_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    known = {"config": config} if (config := _llada2(folder)) else {}
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **known)
    except Exception as error:  # the tokenizers library raises plain Exception
        if "trust_remote_code" in str(error):
            raise InputError(
                f"model.name: the tokenizer in {folder} needs its own Python code. Read it, then set "
                "model.trust_remote_code: true"
            ) from None
        raise InputError(f"model.name: cannot load a tokenizer from {folder}: {first_line(error)}") from None
    # Given only a config, transformers makes a tokenizer of nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"model.name: {folder} has no tokenizer files")
    if (own := folder / "chat_template.json").is_file() and not (folder / "chat_template.jinja").is_file():
        tokenizer.chat_template = _read_object(own).get("chat_template")  # the processor's, which knows of media
    return tokenizer


def read_processor(folder: Path, trust_remote_code: bool, changes: dict[str, Any]) -> Any:
    import transformers

    options = {"trust_remote_code": trust_remote_code, **changes}
    try:
        if importlib.util.find_spec("torchvision"):
            return transformers.AutoProcessor.from_pretrained(folder, **options)
        # Only its part for video needs torchvision, so images and sound do without.
        files = sorted(folder.glob("*process*_config.json"))
        name = next(filter(None, (_read_object(file).get("processor_class") for file in files)))
        unchecked = {"check_argument_for_proper_class": lambda *_: None, "__repr__": object.__repr__}
        lenient: Any = type(name, (getattr(transformers, name),), unchecked)
        absent = {"video_processor": SimpleNamespace()} if "video_processor" in lenient.get_attributes() else {}
        return lenient.from_pretrained(folder, **absent, **options)
    except Exception as error:  # four kinds of part, each with its own
        raise InputError(f"model.name: cannot load the processor in {folder}: {first_line(error)}") from None
