"""Which of a model's files hold its weights: safetensors if it has them, and else `pytorch_model.bin`."""

import json
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from treadle.runtime.errors import InputError

# In order of preference. Each may instead be cut into shards, which `NAME.index.json` lists.
WHOLE_FILES = ("model.safetensors", "pytorch_model.bin")
UNQUANTISED = "Name the run or the model that it was converted from"
# The files of other programs, with the format's name and what to do.
FOREIGN_FILES = {
    "*.gguf": ("GGUF", UNQUANTISED),
    "*.onnx": ("ONNX", UNQUANTISED),
    "*.npz": ("MLX", UNQUANTISED),
    "*.h5": ("TensorFlow", "Name a copy of it for PyTorch"),
    "*.msgpack": ("Flax", "Name a copy of it for PyTorch"),
    "consolidated*": ("Mistral's or Meta's own format", "Name a copy of it in transformers' format"),
}


def weight_names(folder: Path, names: Collection[str]) -> list[str]:
    """Return the names of the weights' files, or none. `names` are the model's files; `folder` has the small ones.

    If no kind of file is complete, the result is the shards of the first index, so that an error can name one.
    """
    incomplete: list[str] = []
    for whole in WHOLE_FILES:
        if whole in names:
            return [whole]
        if f"{whole}.index.json" in names:
            shards = _shards(folder / f"{whole}.index.json")
            if all(shard in names for shard in shards):
                return shards
            incomplete = incomplete or shards
    return incomplete


def weight_files(folder: Path) -> list[Path]:
    """Return the files that hold the weights of the model in `folder`."""
    names = _names_in(folder)
    wanted = weight_names(folder, names)
    if not wanted:
        refuse_foreign(str(folder), names)
        raise InputError(f"model.name: {folder} has no {' or '.join(WHOLE_FILES)}, nor an index of their shards")
    if missing := [name for name in wanted if name not in names]:
        raise InputError(f"model.name: {folder} lacks {missing[0]}, which its index lists. Download or copy it again")
    return [folder / name for name in wanted]


def has_weights(folder: Path) -> bool:
    """Return whether all the files of the model's weights are in `folder`."""
    names = _names_in(folder)
    wanted = weight_names(folder, names)
    return bool(wanted) and names.issuperset(wanted)


def refuse_foreign(model: str, names: Collection[str]) -> None:
    """Refuse a model that lacks transformers' files, if it has those of another program."""
    for pattern, (kind, advice) in FOREIGN_FILES.items():
        if any(fnmatchcase(name, pattern) for name in names):
            raise InputError(f"model.name: {model} has its weights only in {kind}, which treadle cannot read. {advice}")


def _names_in(folder: Path) -> set[str]:
    return {file.name for file in folder.iterdir() if file.is_file()}


def _shards(index: Path) -> list[str]:
    try:
        return sorted({str(name) for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"model.name: {index} has no readable weight_map") from None
