"""Finds a model's files: in a local folder, on the hub, or made with random weights from a seed."""

import difflib
import fcntl
import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from treadle.hub import llada2
from treadle.hub.config import auto_class, read_config
from treadle.hub.download import NotOnHub, download
from treadle.hub.files import read_tokenizer
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.machine import cache_folder


def fetch(model: ModelSettings, *, weights: bool) -> Path:
    """Return the model's folder, downloaded if need be. Without `weights` it may hold only the small files."""
    if weights and model.init_seed is not None:
        return _random_model(fetch(model, weights=False), model)
    folder = Path(model.name)
    if os.path.isdir(folder):  # noqa: PTH112 (never raises)
        return folder
    if not _is_hub_name(model.name):
        raise InputError(f"model.name: {_no_folder(folder)}")
    try:
        return download(model.name, model.revision, weights=weights)
    except NotOnHub as problem:
        raise InputError(f"model.name: {_no_folder(folder)}, and {problem}") from None


def folder_with(model: ModelSettings, pattern: str) -> Path:
    """Return the folder to read one of the model's small files from: its adapter's if that has it, or else its own."""
    if model.adapter and any(Path(model.adapter).glob(pattern)):
        return Path(model.adapter)
    return fetch(model, weights=False)


def model_tokenizer(model: ModelSettings) -> Any:
    """Load the model's tokenizer, which is its adapter's if that has one."""
    return read_tokenizer(folder_with(model, "tokenizer_config.json"), model.trust_remote_code)


def tokens_of_adapter(model: ModelSettings, tokenizer: Any, vocabulary: int) -> list[int]:
    """Return the tokens that an adapter's tokenizer has added beyond the base model's `vocabulary` rows."""
    if not model.adapter or len(tokenizer) <= vocabulary:
        return []
    base = read_tokenizer(fetch(model, weights=False), model.trust_remote_code)  # it may have rowless tokens too
    return list(range(max(vocabulary, len(base)), len(tokenizer)))


def model_config(model: ModelSettings) -> Any:
    """Return the model's transformers config, with `model.config` applied."""
    return read_config(fetch(model, weights=False), model.trust_remote_code, model.config)


def _is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def _no_folder(path: Path) -> str:
    """Say that the folder is missing, and name a neighbour that may have been meant."""
    if os.path.isfile(path):  # noqa: PTH113 (never raises)
        return f"{path} is a file, not a model's folder"
    neighbours = []
    with suppress(OSError):
        neighbours = [child.name for child in path.parent.iterdir() if child.is_dir()]
    similar = difflib.get_close_matches(path.name, neighbours, n=1)
    hint = f" (did you mean {path.parent / similar[0]}?)" if similar else ""
    return f"there is no folder {path}{hint}"


def _random_model(small_files: Path, model: ModelSettings) -> Path:
    """Save the model with random weights in the user's cache. All else then treats it as any other folder."""
    import torch

    config = read_config(small_files, model.trust_remote_code, model.config)
    if llada2.is_llada2(config) or getattr(config, "quantization_config", None):
        raise InputError("model.init_seed: give the config of a plain transformers model")
    digest = hashlib.sha256(f"{model.init_seed} ".encode() + (small_files / "config.json").read_bytes())
    digest.update(json.dumps(model.config, sort_keys=True).encode())
    folder = cache_folder() / f"random-{digest.hexdigest()[:16]}"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock, torch.random.fork_rng([]):
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.is_dir():
                torch.default_generator.manual_seed(model.init_seed or 0)
                random_model = auto_class(config).from_config(
                    config, dtype=torch.float32, trust_remote_code=model.trust_remote_code
                )
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                random_model.save_pretrained(partial)
                partial.rename(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"model.init_seed: cannot make the model in {folder}: {first_line(error)}") from None
    return folder
