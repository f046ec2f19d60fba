"""`pytorch_model.bin`, read with torch's `weights_only`, which runs no code from the file."""

import fcntl
import hashlib
import json
import pickle
import struct
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from treadle.models.weights.storage import Span, TensorEntry, read_header, write_file
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.file_stamps import stamp_of
from treadle.runtime.machine import cache_folder

LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member: it ends with the lengths of the name and the extra field


def read_entries(path: Path) -> list[TensorEntry]:
    """Return the entries of a `.bin` file, sorted by key. They are mapped from it as those of safetensors are."""
    stamp = stamp_of(path)
    if members := _mappable_members(path):
        entries = []
        for key, tensor in sorted(_load(path, "meta").items()):
            storage = tensor.untyped_storage()
            start = storage._checkpoint_offset
            if start is None or members.get(start) != storage.nbytes():  # another program has zipped it again
                break
            start += int(tensor.storage_offset()) * tensor.itemsize  # tensors may be views of one storage
            span = Span(start, tuple(tensor.shape), tensor.dtype, stamp, read_entries, tensor.stride())
            entries.append(TensorEntry(path, key, span.shape, span.dtype, span))
        else:
            return entries
    return read_header(_converted(path))[0]


def exported_name(file: Path) -> str:
    """Return the name that a source's file of weights has in an export, which is always safetensors."""
    return file.name if file.suffix == ".safetensors" else f"{file.stem.removeprefix('pytorch_')}.safetensors"


def _mappable_members(path: Path) -> dict[int, int]:
    """Return the size of each member of a zip file by its offset, or nothing if its tensors cannot be mapped."""
    members = {}
    try:
        with zipfile.ZipFile(path) as archive, path.open("rb") as file:
            for member in archive.infolist():
                if member.compress_type != zipfile.ZIP_STORED:
                    return {}
                if member.filename.endswith("/byteorder") and archive.read(member) != b"little":
                    return {}
                file.seek(member.header_offset)
                lengths = LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))
                members[file.tell() + sum(lengths)] = member.file_size
    except (OSError, zipfile.BadZipFile, struct.error):
        return {}
    return members


def _load(path: Path, device: str) -> dict[str, Tensor]:
    try:
        contents = torch.load(path, map_location=device, weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"model.name: {path} is damaged, or holds more than tensors, so that loading it could run code. "
            "Download it again or, if you trust it, load it yourself and save it with save_pretrained"
        ) from None
    except Exception as error:  # a damaged pickle raises any kind
        raise InputError(f"model.name: {path} is not a readable PyTorch file ({first_line(error)})") from None
    named = contents.items() if isinstance(contents, dict) else ()
    tensors = {key: value for key, value in named if isinstance(key, str) and isinstance(value, Tensor)}
    if not tensors:
        raise InputError(f"model.name: {path} is not a state dict: it holds no tensors by name")
    return tensors


def _converted(path: Path) -> Path:
    """Return a safetensors copy, in the cache, of a file that cannot be mapped, such as one from before torch 1.6.

    It can only be loaded whole, so one process does that once, and all ranks read their shards from the copy.
    """
    digest = hashlib.sha256(json.dumps([str(path.resolve()), stamp_of(path)]).encode())
    copy = cache_folder() / f"converted-{digest.hexdigest()[:16]}" / exported_name(path)
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not copy.is_file():
                tensors = _load(path, "cpu")
                shapes = {key: (tuple(tensor.shape), tensor.dtype) for key, tensor in tensors.items()}
                write_file(copy.with_suffix(".partial"), shapes, lambda key: [tensors[key]], {})
                copy.with_suffix(".partial").rename(copy)
    except OSError as error:
        raise InputError(
            f"model.name: {path} has to be copied into {copy.parent} as safetensors: {error.strerror}. "
            "Make room there, or set XDG_CACHE_HOME to another folder"
        ) from None
    return copy
